//! The files that `torch.save` writes: their pickles, zip archives and storages.

use std::fs;
use std::path::Path;

use bulkhead_checkpoint::Catalog;
use tempfile::TempDir;

use crate::{check_each, check_model, fixture, mutate, parse, seeded};

const WEIGHTS: &str = "pytorch_model.bin";

/// The most that a pickle can make the parser allocate, whatever it holds.
const PICKLE_LIMIT_BYTES: u64 = 80 << 20;

/// The three pickles with which the older layout starts.
const LEGACY_START: &[u8] =
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";

/// Damages each file of a checkpoint in the pickle at its start, and in the zip directory at its end.
fn damage(name: &str, seeds: u64, check: impl Fn(&Path) -> bool) {
    let folder = TempDir::new().unwrap();
    let files =
        Vec::from_iter(fs::read_dir(fixture("torch").join(name)).unwrap().map(|file| file.unwrap().path()));
    let copy = |file: &Path| {
        let path = folder.path().join(file.file_name().unwrap());
        fs::copy(file, &path).map(|_| path).unwrap()
    };
    let settings = ["config.json", "tokenizer.json"].map(|file| fixture(name).join(file));
    files.iter().chain(&settings).for_each(|file| _ = copy(file));
    for file in files.iter().filter(|file| file.extension().unwrap() == "bin") {
        let original = fs::read(file).unwrap();
        let ends = [0..5000, original.len() - 2500..original.len(), original.len() - 100..original.len()];
        // The last records of an archive are short but matter most, so they are chosen more often.
        let offsets = Vec::from_iter([0, 1].into_iter().chain([2; 10]).flat_map(|end| ends[end].clone()));
        let cases = seeded(seeds, |random| mutate::random_bytes(&original, &offsets, random));
        check_each(&copy(file), cases, || check(folder.path()));
        copy(file);
    }
}

fn is_listed(folder: &Path, limit_bytes: u64) -> bool {
    parse(limit_bytes, &[".bin"], || Ok(Catalog::read(folder)?)).is_some()
}

#[test]
fn pickles_and_archives() {
    for name in ["t5", "gpt2", "gptq"] {
        damage(name, 250, |folder| is_listed(folder, 512 << 10));
    }
}

#[test]
fn views_that_are_accepted_can_be_read() {
    for name in ["t5", "gpt2", "gptq"] {
        damage(name, 40, |folder| check_model(folder, &[".bin", ".bin.index.json", "/config.json"]));
    }
}

fn is_listed_as_legacy(pickle: &[u8], rest: &[u8]) -> bool {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(WEIGHTS), [LEGACY_START, b"\x80\x02", pickle, b".", rest].concat()).unwrap();
    is_listed(folder.path(), PICKLE_LIMIT_BYTES)
}

/// Python 2 passes an `OrderedDict` its items, and writes strings and `None` for hooks. This test also shows that
/// the pickles below get past the start of the file.
#[test]
fn a_state_dict_from_python_2_is_read() {
    let tensor: &[u8] = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x017U\x03cpu\x8a\x01\x01NtQ\
        \x8a\x00\x8a\x01\x01\x85\x8a\x01\x01\x85\x89NtR";
    let pickle = [b"ccollections\nOrderedDict\n]](U\x01w", tensor, b"ea\x85R"].concat();
    assert!(is_listed_as_legacy(&pickle, b"\x80\x02]U\x017a.\x01\0\0\0\0\0\0\0\0\0\x80\x3f"));
}

#[test]
fn no_pickle_fills_memory_or_the_stack() {
    let pairs =
        [&b"ccollections\nOrderedDict\nq\0NN\x86q\x01]("[..], &b"h\x01".repeat(200_000), b"e\x85q\x02"]
            .concat();
    for pickle in [
        // Each tuple holds the one before it twice, so a copy of the last would have 2^100,000 elements.
        [&b"N"[..], &b"q\0h\0\x86".repeat(100_000)].concat(),
        // Tuples nested a million deep.
        [&b"N"[..], &b"\x85".repeat(1_000_000)].concat(),
        // A list that holds itself.
        b"]q\0h\0a".to_vec(),
        // One long list, from which a dict is made again and again.
        [pairs, b"h\0h\x02R".repeat(200_000)].concat(),
        b"]".repeat(3_000_000),
        b"X\xff\xff\xff\xff".to_vec(),
        b"Nr\xff\xff\xff\xff".to_vec(),
    ] {
        assert!(!is_listed_as_legacy(&pickle, b"\x80\x02]."));
    }
}
