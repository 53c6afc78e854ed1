//! The bytes of added tokens, against the decoders of the `tokenizers` crate.

use std::fs;

use bulkhead_tokenizer::{Manifest, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Loads a tiny checkpoint's tokenizer with one more added token, here and in `tokenizers`, and returns its id too.
fn with_added(name: &str, content: &str, special: bool) -> (Tokenizer, tokenizers::Tokenizer, u32) {
    let original = fs::read(format!("../../tests/data/tiny/{name}/tokenizer.json")).unwrap();
    let id = tokenizers::Tokenizer::from_bytes(&original).unwrap().get_vocab_size(true) as u32;
    let mut json: Value = serde_json::from_slice(&original).unwrap();
    json["added_tokens"].as_array_mut().unwrap().push(json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    }));
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
    (Manifest::read(folder.path()).unwrap().load_tokenizer().unwrap(), json.to_string().parse().unwrap(), id)
}

#[test]
fn added_tokens_go_through_the_decoder() {
    for (name, content, expected) in [
        ("gemma2", "▁▁", "  "),
        ("gemma2", "<a▁b>", "<a b>"),
        ("gemma2", "\n\n", "\n\n"),
        ("t5", "▁▁", "  "),
        ("gpt2", "ĠĠzĊ", "  z\n"),
        ("gpt2", "   ", "   "),
        ("gpt2", "▁▁", "▁▁"),
    ] {
        let (ours, theirs, id) = with_added(name, content, false);
        assert_eq!(ours.vocabulary().token_bytes(id), expected.as_bytes(), "{name}");
        // A decoder may strip the space at the start of a text, so another token comes first.
        let decoded = theirs.decode(&[theirs.token_to_id("e").unwrap(), id], false).unwrap();
        assert_eq!(decoded, format!("e{expected}"), "{name}");
    }
}

#[test]
fn a_control_token_keeps_its_name_and_a_word_stays_valid_text() {
    for (name, content, special) in [("gemma2", "<end▁of▁turn>", true), ("gpt2", "café", false)] {
        let (ours, _, id) = with_added(name, content, special);
        assert_eq!(ours.vocabulary().token_bytes(id), content.as_bytes());
    }
}
