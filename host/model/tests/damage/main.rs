//! Property tests of the parsers: a damaged file either loads or gets an error that names it, without a panic
//! and in bounded memory. This is a binary of its own because it replaces the allocator with one that counts.

mod adapters;
mod gguf;
mod json;
mod legacy_tokenizers;
mod mutate;
mod retrieval;
mod split;
mod torch;

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, Error, GenerationConfig, LoadOptions};
use bulkhead_tokenizer::{Manifest, Overflow, Segment};
use rand::SeedableRng;
use rand::rngs::StdRng;

/// Enough to describe a model with the most layers that settings may ask for.
const INSPECTION_LIMIT_BYTES: u64 = 8 << 20;

const OPTIONS: LoadOptions = LoadOptions { dtype: None, q8: false, step_tokens: 8, step_sequences: 1 };

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/tiny").join(name)
}

/// A damaged file for each seed. `DAMAGE_ROUNDS` multiplies the number of seeds, for a longer search.
fn seeded(seeds: u64, damage: impl Fn(&mut StdRng) -> Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    let seeds = seeds * std::env::var("DAMAGE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    (0..seeds).map(move |seed| damage(&mut StdRng::seed_from_u64(seed)))
}

/// Replaces `file` by each of `cases`, and runs `check`, which says whether the file was accepted.
fn check_each(file: &Path, cases: impl Iterator<Item = Vec<u8>>, check: impl Fn() -> bool) {
    assert!(check(), "{} is refused before it is damaged", file.display());
    let mut is_any_refused = false;
    for (index, damaged) in cases.enumerate() {
        fs::write(file, &damaged).unwrap();
        let Ok(is_accepted) = catch_unwind(AssertUnwindSafe(&check)) else {
            let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file.file_name().unwrap());
            fs::write(&kept, damaged).unwrap();
            panic!("case {index} fails, and its file is kept as {}", kept.display());
        };
        is_any_refused |= !is_accepted;
    }
    assert!(is_any_refused, "no damage to {} was noticed", file.display());
}

/// Runs one parser. It must stay within `limit_bytes`, and its error must name a file that ends in one of
/// `suspects`.
fn parse<T>(limit_bytes: u64, suspects: &[&str], parser: impl FnOnce() -> Result<T, Error>) -> Option<T> {
    let mut result = None;
    let allocated = allocation_counter::measure(|| result = Some(parser()));
    assert!(allocated.bytes_max <= limit_bytes, "{allocated:?} exceeds {limit_bytes} bytes");
    result.unwrap().inspect_err(|error| assert_names(error, suspects)).ok()
}

fn assert_names(error: &Error, suspects: &[&str]) {
    let Error::Checkpoint { file, cause } = error else { panic!("no file is named in: {error}") };
    assert!(
        suspects.iter().any(|name| file.to_str().unwrap().ends_with(name)),
        "another file is named: {error}"
    );
    assert!(cause.len() < 2000, "the message has {} bytes", cause.len());
    assert_ne!(cause, "it is malformed", "the `tokenizers` crate panicked");
}

/// Reads the settings and loads the weights, as the engine does. Returns whether all of that succeeded.
fn check_model(path: &Path, suspects: &[&str]) -> bool {
    let context = parse(INSPECTION_LIMIT_BYTES, suspects, || Ok(bulkhead_model::context_tokens(path)?));
    parse(INSPECTION_LIMIT_BYTES, suspects, || Ok(GenerationConfig::read(path, usize::MAX)));
    let manifest = parse(INSPECTION_LIMIT_BYTES, suspects, || Ok(Manifest::read(path)?));
    let checkpoint = parse(INSPECTION_LIMIT_BYTES, suspects, || Checkpoint::open(path));
    let model = checkpoint.and_then(|checkpoint| {
        // With one thread, the whole load runs on the thread whose allocations are counted.
        let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
        let footprint = checkpoint.footprint(&runtime, OPTIONS);
        parse(footprint.weights_bytes + footprint.workspace_bytes, suspects, || {
            checkpoint.load(&runtime, OPTIONS)
        })
    });
    context.is_some() && manifest.is_some() && model.is_some()
}

/// Loads the tokenizer within the memory that its manifest promises, and uses it. Returns whether it loaded.
fn check_tokenizer(path: &Path, suspects: &[&str]) -> bool {
    let manifest = parse(INSPECTION_LIMIT_BYTES, suspects, || Ok(Manifest::read(path)?));
    let tokenizer = manifest
        .and_then(|manifest| parse(manifest.tokenizer_bytes, suspects, || Ok(manifest.load_tokenizer()?)));
    let Some(tokenizer) = tokenizer else { return false };
    let text = "The café's  12 boats</s>\n寿司";
    // A damaged vocabulary may lack a token for this text, which is an error of the request.
    _ = tokenizer.encode(&[Segment::Markup(text)], true, Overflow::KeepLast(9));
    let spelled = tokenizer.encode_bytes(text.as_bytes()).into_iter();
    let spelled =
        Vec::from_iter(spelled.flat_map(|token| tokenizer.vocabulary().token_bytes(token)).copied());
    assert!(text.as_bytes().starts_with(&spelled), "{spelled:?}");
    true
}
