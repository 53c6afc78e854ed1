//! GGUF headers and vocabularies.

use std::fs;
use std::path::Path;

use bulkhead_checkpoint::gguf::Header;
use tempfile::TempDir;

use crate::{check_model, check_tokenizer, fixture, for_each_damage, mutate, parse};

const FILE: &str = "model.gguf";

/// A damaged length may take in the rest of the file, about 200 KB, as a string. Decoding can triple that.
const HEADER_LIMIT_BYTES: u64 = 1 << 20;

#[test]
fn headers() {
    damage(1500, &["GGUF", "general.", "llama.", "qwen", "tokenizer.", ".weight"], |path| {
        parse(HEADER_LIMIT_BYTES, &[FILE], || Ok(Header::read(path)?)).is_some()
    });
}

#[test]
fn settings_and_tensors() {
    damage(250, &["llama.", "qwen", ".weight", ".bias"], |path| check_model(path, &[FILE]));
}

#[test]
fn vocabularies() {
    damage(200, &["tokenizer.ggml.", "</s>"], |path| check_tokenizer(path, &[FILE]));
}

/// Damages the bytes that follow any of `landmarks`, where the types, lengths and values are.
fn damage(seeds: u64, landmarks: &[&str], check: impl Fn(&Path) -> bool) {
    for name in ["llama.gguf", "qwen2.gguf"] {
        let (folder, original) = (TempDir::new().unwrap(), fs::read(fixture(name)).unwrap());
        let path = folder.path().join(FILE);
        fs::write(&path, &original).unwrap();
        let is_landmark =
            |&at: &usize| landmarks.iter().any(|text| original[at..].starts_with(text.as_bytes()));
        let offsets = Vec::from_iter((0..20_000).filter(is_landmark).flat_map(|at| at..at + 56));
        for_each_damage(
            &path,
            seeds,
            |bytes, random| mutate::bytes(bytes, &offsets, random),
            || check(&path),
        );
    }
}
