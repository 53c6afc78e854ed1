//! A GGUF model in the three parts that `llama-gguf-split` made of it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use bulkhead_model::Checkpoint;
use bulkhead_tokenizer::Manifest;
use tempfile::TempDir;

use crate::checkpoints::assert_blames;
use crate::families::fixture;
use crate::torch::behaviour;

const PARTS: [&str; 3] =
    ["llama-00001-of-00003.gguf", "llama-00002-of-00003.gguf", "llama-00003-of-00003.gguf"];

fn copy() -> (TempDir, [PathBuf; 3]) {
    let folder = TempDir::new().unwrap();
    let paths = PARTS.map(|part| folder.path().join(part));
    PARTS
        .iter()
        .zip(&paths)
        .for_each(|(part, path)| _ = fs::copy(fixture("split").join(part), path).unwrap());
    (folder, paths)
}

#[test]
fn any_part_or_link_to_one_gives_the_whole_model() {
    let (whole, folder) = (fixture("llama.gguf"), TempDir::new().unwrap());
    let link = folder.path().join("model.gguf");
    symlink(fixture("split").join(PARTS[1]), &link).unwrap();
    let expected = (behaviour(&whole, false), Manifest::read(&whole).unwrap().tokenizer_digest);
    for path in PARTS.map(|part| fixture("split").join(part)).iter().chain([&link]) {
        let manifest = Manifest::read(path).unwrap();
        assert!((behaviour(path, false), manifest.tokenizer_digest) == expected, "{}", path.display());
        manifest.load_tokenizer().unwrap();
    }
}

#[test]
fn a_change_to_any_part_is_noticed() {
    for changed in 0..PARTS.len() {
        let (folder, paths) = copy();
        let checkpoint = Checkpoint::open(&paths[0]).unwrap();
        assert!(checkpoint.is_unchanged());
        let replacement = folder.path().join("new");
        fs::copy(&paths[changed], &replacement)
            .and_then(|_| fs::rename(replacement, &paths[changed]))
            .unwrap();
        assert!(!checkpoint.is_unchanged());
    }
}

#[test]
fn a_part_that_is_missing_or_out_of_place_is_named() {
    let (folder, paths) = copy();
    let last = fs::read(&paths[2]).unwrap();
    let open_with_last = |bytes: &[u8]| {
        fs::write(&paths[2], bytes).unwrap();
        Checkpoint::open(&paths[0])
    };
    let with_value = |bytes: &[u8], key: &str, value: u8| {
        let (mut bytes, key) = (bytes.to_vec(), key.as_bytes());
        let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
        bytes[at + key.len() + size_of::<u32>()] = value;
        bytes
    };
    let second = fs::read(&paths[1]).unwrap();
    assert_blames(open_with_last(&last[..last.len() - 100]), PARTS[2], "cut short");
    assert_blames(open_with_last(&second), PARTS[2], "should be part 3 of 3");
    assert_blames(open_with_last(&with_value(&second, "split.no", 2)), PARTS[2], "in an earlier part too");
    open_with_last(&last).unwrap();

    fs::write(&paths[0], with_value(&fs::read(&paths[0]).unwrap(), "split.tensors.count", 22)).unwrap();
    assert_blames(Checkpoint::open(&paths[2]), PARTS[0], "have 21 tensors and should have 22");
    let renamed = folder.path().join("model.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert_blames(Checkpoint::open(&paths[0]), PARTS[1], "missing");
    assert_blames(Checkpoint::open(&renamed), "model.gguf", "must be named NAME-00001-of-00003.gguf");
}
