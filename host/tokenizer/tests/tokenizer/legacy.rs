//! Tokenizers without `tokenizer.json`, against the ids that `scripts/tiny/legacy_tokenizers.py` got from
//! `transformers`.

use std::fs;
use std::path::Path;

use bulkhead_tokenizer::{Encoded, Manifest, Overflow, Segment, Token, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::manifest::assert_blames;

pub const DATA: &str = "../../tests/data/tokenizers";

pub fn lines(file: &str) -> Vec<Value> {
    let text = fs::read_to_string(Path::new(DATA).join(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn encode(tokenizer: &Tokenizer, segment: Segment<'_>) -> Vec<Token> {
    match tokenizer.encode(&[segment], true, Overflow::Refuse(usize::MAX)).unwrap() {
        Encoded::Tokens(tokens) => tokens,
        too_long => panic!("{too_long:?}"),
    }
}

fn cases() -> impl Iterator<Item = Value> {
    ["legacy.jsonl", "fastchat.jsonl"].into_iter().flat_map(lines)
}

fn assemble(case: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, original) in case["copy"].as_object().unwrap() {
        fs::copy(Path::new(DATA).join(original.as_str().unwrap()), folder.path().join(name)).unwrap();
    }
    for (name, contents) in case["write"].as_object().unwrap() {
        write(&folder, name, contents.to_string());
    }
    folder
}

fn folder_of(name: &str) -> TempDir {
    assemble(&cases().find(|case| case["name"] == name).unwrap())
}

fn write(folder: &TempDir, file: &str, contents: impl AsRef<[u8]>) {
    fs::write(folder.path().join(file), contents).unwrap();
}

fn load(folder: &TempDir) -> Result<Tokenizer, bulkhead_tokenizer::Error> {
    Manifest::read(folder.path())?.load_tokenizer()
}

#[test]
fn the_ids_are_those_of_transformers() {
    let mut wrong = Vec::new();
    for case in cases() {
        let folder = assemble(&case);
        let manifest = Manifest::read(folder.path()).unwrap();
        assert!(manifest.end_tokens.iter().any(|&id| case["eos"] == id), "{}", case["name"]);
        let tokenizer = manifest.load_tokenizer().unwrap();
        for (text, expected) in case["ids"].as_object().unwrap() {
            let ids = json!(encode(&tokenizer, Segment::Markup(text)));
            if ids != *expected {
                wrong.push(format!("{} on {text:?}:\n{ids}\n{expected}", case["name"]));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn exact_bytes_keep_their_spaces() {
    for case in cases() {
        let tokenizer = load(&assemble(&case)).unwrap();
        let tokens = tokenizer.encode_bytes(b"the  boat ");
        let bytes = tokens.iter().flat_map(|&token| tokenizer.vocabulary().token_bytes(token));
        assert_eq!(Vec::from_iter(bytes.copied()), b"the  boat ", "{}", case["name"]);
    }
}

#[test]
fn a_control_token_in_text_does_not_hide_the_added_token_that_it_starts_with() {
    let tokenizer = load(&folder_of("fastchat")).unwrap();
    let parts = ["<", "/s>"].map(|part| encode(&tokenizer, Segment::Markup(part)));
    assert_eq!(encode(&tokenizer, Segment::Text("</s>")), [&parts[0][..1], &parts[1]].concat());
}

#[test]
fn the_first_llama_checkpoints_get_their_bos() {
    let folder = folder_of("llama");
    let config =
        json!({"bos_token": "", "eos_token": "", "unk_token": "", "tokenizer_class": "LLaMATokenizer"});
    write(&folder, "tokenizer_config.json", config.to_string());
    assert_eq!(encode(&load(&folder).unwrap(), Segment::Text("")), [1]);
    assert_eq!(Manifest::read(folder.path()).unwrap().end_tokens, [2]);
}

#[test]
fn merges_may_be_saved_as_windows_saves_text() {
    let (folder, text) = (folder_of("gpt2"), Segment::Text("The ferry leaves"));
    let expected = encode(&load(&folder).unwrap(), text);
    let merges = fs::read_to_string(folder.path().join("merges.txt")).unwrap();
    write(&folder, "merges.txt", format!("\u{feff}{}\r\n", merges.replace('\n', "\r\n")));
    assert_eq!(encode(&load(&folder).unwrap(), text), expected);
}

#[test]
fn the_digest_covers_all_that_the_ids_depend_on() {
    let digests = cases().map(|case| Manifest::read(assemble(&case).path()).unwrap().tokenizer_digest);
    assert_eq!(std::collections::HashSet::<_>::from_iter(digests).len(), cases().count());

    for (name, file, more) in
        [("gpt2", "merges.txt", "\n"), ("gpt2", "vocab.json", " "), ("t5", "spiece.model", "\x78\x01")]
    {
        let folder = folder_of(name);
        let manifest = Manifest::read(folder.path()).unwrap();
        write(&folder, file, [fs::read(folder.path().join(file)).unwrap(), more.into()].concat());
        assert!(manifest.load_tokenizer().is_err_and(|error| error.to_string().contains("has changed")));
        load(&folder).unwrap();
    }
}

#[test]
fn an_error_names_the_file_and_the_cause() {
    for (name, file, contents, cause) in [
        (
            "llama",
            "tokenizer.model",
            "version https://git-lfs.github.com/spec/v1\n",
            "not a SentencePiece model",
        ),
        ("llama", "tokenizer.model", "\x0a\x03\x0a\x01a", "ends before its normalizer_spec"),
        ("llama", "tokenizer.model", "\x12\x02\x18\x04", "model_type is not supported"),
        ("llama", "added_tokens.json", r#"{"a": 4000000000}"#, "far beyond"),
        ("gpt2", "merges.txt", "#version: 0.2\nz z\n", "line 2"),
        ("gpt2", "tokenizer_config.json", r#"{"tokenizer_class": "T5Tokenizer"}"#, "how to split words"),
    ] {
        let folder = folder_of(name);
        write(&folder, file, contents);
        assert_blames(load(&folder), file, cause);
    }
}
