//! The files of tokenizers that have no `tokenizer.json`.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::{check_each, check_tokenizer, mutate, seeded};

/// Each pair is a file's name in the checkpoint, and the fixture that it is a copy of.
fn folder_with(model_type: &str, files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), json!({ "model_type": model_type }).to_string()).unwrap();
    for (name, original) in files {
        fs::copy(Path::new("../../tests/data/tokenizers").join(original), folder.path().join(name)).unwrap();
    }
    folder
}

fn damage_bytes(folder: &TempDir, file: &str, suspects: &[&str]) {
    let path = folder.path().join(file);
    let original = fs::read(&path).unwrap();
    let offsets = Vec::from_iter(0..original.len());
    let cases = seeded(200, |random| mutate::random_bytes(&original, &offsets, random));
    check_each(&path, cases, || check_tokenizer(folder.path(), suspects));
}

/// The first two have a precompiled normalizer, which is most of T5's file.
#[test]
fn sentencepiece_model() {
    for (model_type, original) in
        [("t5", "t5.model"), ("mistral", "normalizing.model"), ("gemma2", "gemma.model")]
    {
        let folder = folder_with(model_type, &[("tokenizer.model", original)]);
        damage_bytes(&folder, "tokenizer.model", &["tokenizer.model"]);
    }
}

#[test]
fn vocab_and_merges() {
    let files = [("vocab.json", "vocab.json"), ("merges.txt", "merges.txt")];
    damage_bytes(&folder_with("gpt2", &files), "merges.txt", &["merges.txt"]);
    // A token that is lost shows only when a merge needs it.
    damage_bytes(&folder_with("gpt2", &files), "vocab.json", &["vocab.json", "merges.txt"]);
}

#[test]
fn added_tokens_and_their_settings() {
    let config = json!({
        "tokenizer_class": "T5Tokenizer", "extra_ids": 3, "legacy": true, "eos_token": {"content": "</s>"},
        "additional_special_tokens": ["<a>"], "added_tokens_decoder": {"53": {"content": " ", "special": false}},
    });
    for (file, contents) in [
        ("tokenizer_config.json", config),
        ("added_tokens.json", json!({" ": 150, "<": 151})),
        (
            "special_tokens_map.json",
            json!({"pad_token": "[PAD]", "extra_special_tokens": {"a": {"content": "<a>"}}}),
        ),
    ] {
        let folder = folder_with("t5", &[("spiece.model", "t5.model")]);
        let (path, original) = (folder.path().join(file), contents.to_string().into_bytes());
        fs::write(&path, &original).unwrap();
        let at_random = seeded(50, |random| mutate::random_json(&original, &[], random));
        check_each(&path, mutate::each_json_value(&original, &[]).chain(at_random), || {
            check_tokenizer(folder.path(), &[file])
        });
    }
}

/// Each byte of such a piece is a node of the trie, which takes hundreds of bytes.
#[test]
fn long_pieces_stay_within_the_estimate() {
    let folder = folder_with("t5", &[("spiece.model", "t5.model")]);
    let path = folder.path().join("spiece.model");
    let mut file = fs::read(&path).unwrap();
    for number in 0..1000 {
        file.extend([0x0a, 102, 0x0a, 100]);
        file.extend(format!("{number:x<100}").bytes());
    }
    fs::write(&path, file).unwrap();
    assert!(check_tokenizer(folder.path(), &[]));
}
