//! GGUF headers and vocabularies.

use std::fs;
use std::ops::Range;
use std::path::Path;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_model::Checkpoint;
use tempfile::TempDir;

use crate::{
    INSPECTION_LIMIT_BYTES, check_each, check_model, check_tokenizer, fixture, mutate, parse, seeded,
};

const FILE: &str = "model.gguf";

/// The `gguf_type` of an array.
const ARRAY: u8 = 9;

/// A damaged length may take in the rest of the file, about 200 KB, as a string. Decoding can triple that.
const HEADER_LIMIT_BYTES: u64 = 1 << 20;

#[test]
fn headers() {
    damage(&[""], 500, |path| parse(HEADER_LIMIT_BYTES, &[FILE], || Ok(Header::read(path)?)).is_some());
}

#[test]
fn settings_and_tensors() {
    damage(&["llama.", "qwen2.", "blk.0.attn_q", "token_embd"], 60, |path| check_model(path, &[FILE]));
}

#[test]
fn vocabularies() {
    damage(&["tokenizer.ggml."], 60, |path| check_tokenizer(path, &[FILE]));
}

/// A model that is accepted is not loaded, since that would take minutes for so many files.
#[test]
fn settings_of_every_architecture() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(FILE);
    let files = fs::read_dir(fixture("gguf")).unwrap().map(|file| file.unwrap().path());
    for file in files.filter(|file| file.extension().unwrap() == "gguf") {
        let (original, header) = (fs::read(&file).unwrap(), Header::read(&file).unwrap());
        let prefix = format!("{}.", header.settings["general.architecture"].as_str().unwrap());
        let keys = Vec::from_iter(
            names(&original).filter(|name| original[name.start..].starts_with(prefix.as_bytes())),
        );
        // This is a key's value, or the first element of its array.
        let values =
            Vec::from_iter(keys.iter().map(|key| key.end + if original[key.end] == ARRAY { 16 } else { 4 }));
        let with = |at: usize, new: &[u8]| [&original[..at], new, &original[at + new.len()..]].concat();
        // As an `f32`, these are zero, two numbers that are nearly zero, and NaN.
        let each_value =
            values.iter().flat_map(|&at| [0, 1, 1024, u32::MAX].map(|new| with(at, &new.to_le_bytes())));
        let each_absent = keys.iter().map(|key| with(key.start, b"?"));
        let at_random = seeded(20, |random| mutate::random_bytes(&original, &values, random));

        fs::write(&path, &original).unwrap();
        check_each(&path, each_value.chain(each_absent).chain(at_random), || {
            parse(INSPECTION_LIMIT_BYTES, &[FILE], || Checkpoint::open(&path)).is_some()
        });
    }
}

/// Damages the keys and tensors whose names start with one of `prefixes`: first each field that follows a name, and then
/// the bytes around the names at random.
fn damage(prefixes: &[&str], seeds: u64, check: impl Fn(&Path) -> bool) {
    for name in ["llama.gguf", "qwen2.gguf"] {
        let (folder, original) = (TempDir::new().unwrap(), fs::read(fixture(name)).unwrap());
        let is_chosen = |name: &Range<usize>| {
            prefixes.iter().any(|prefix| original[name.start..].starts_with(prefix.as_bytes()))
        };
        let names = Vec::from_iter(names(&original).filter(is_chosen));
        // These are a value or a string's length, an array's length, and the length of its first string.
        let fields = names.iter().flat_map(|name| [4, 8, 16].map(|offset| name.end + offset));
        let each_field = fields.flat_map(|at| {
            [0u32, 4 << 20].map(|new| [&original[..at], &new.to_le_bytes(), &original[at + 4..]].concat())
        });
        let offsets =
            Vec::from_iter((0..24).chain(names.iter().flat_map(|name| name.start - 8..name.end + 48)));
        let at_random = seeded(seeds, |random| mutate::random_bytes(&original, &offsets, random));

        let path = folder.path().join(FILE);
        fs::write(&path, &original).unwrap();
        check_each(&path, each_field.chain(at_random), || check(&path));
    }
}

/// Finds the names of keys and tensors, as the strings in the header that have a dot and follow their length.
fn names(file: &[u8]) -> impl Iterator<Item = Range<usize>> {
    (8..20_000).filter_map(|start| {
        let len = u64::from_le_bytes(file[start - 8..start].try_into().unwrap());
        let name = (8..64).contains(&len).then(|| start..start + len as usize)?;
        let text = &file[name.clone()];
        (text.contains(&b'.') && text.iter().all(u8::is_ascii_graphic)).then_some(name)
    })
}
