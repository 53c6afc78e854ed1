//! Reading a folder's small files, and loading the tokenizer that they describe.

use std::fs;
use std::path::Path;

use bulkhead_tokenizer::{Encoded, Error, Manifest, Overflow, Segment};
use serde_json::json;
use tempfile::TempDir;

#[test]
fn the_manifest_gathers_the_small_files() {
    let folder = TempDir::new().unwrap();
    let write = |file: &str, text: &str| fs::write(folder.path().join(file), text).unwrap();
    write("config.json", r#"{"eos_token_id": 7, "vocab_size": 101}"#);
    assert_blames(Manifest::read(folder.path()), "tokenizer.json", "missing");
    write("tokenizer.json", "{}");
    write("generation_config.json", r#"{"eos_token_id": [9, 7, 2]}"#);
    write("special_tokens_map.json", r#"{"bos_token": "old", "eos_token": "</s>"}"#);
    let templates =
        json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    write(
        "tokenizer_config.json",
        &json!({"bos_token": {"content": "<s>"}, "chat_template": templates}).to_string(),
    );

    let manifest = Manifest::read(folder.path()).unwrap();
    assert_eq!(manifest.end_tokens, [2, 7, 9]);
    assert_eq!(json!(manifest.named_tokens), json!([["bos_token", "<s>"], ["eos_token", "</s>"]]));
    assert_eq!(manifest.chat_templates.default.as_deref(), Some("listed"));
    assert_eq!(manifest.chat_templates.tool_use.as_deref(), Some("tools"));
    assert_blames(manifest.load_tokenizer(), "tokenizer.json", "missing field `model`");

    write("chat_template.jinja", "apart");
    assert_eq!(Manifest::read(folder.path()).unwrap().chat_templates.default.as_deref(), Some("apart"));
    assert_eq!(Manifest::read(folder.path()).unwrap().chat_templates.tool_use, None);
    for (model, cause) in [
        (json!({"type": "BPE", "vocab": {"a": 4_000_000_000u32}, "merges": []}), "distinct ids"),
        (json!({"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}), "out of vocabulary"),
        (json!({"type": "WordLevel", "vocab": {"a": 0}}), "WordLevel is not supported"),
    ] {
        write("tokenizer.json", &json!({"model": model}).to_string());
        assert_blames(manifest.load_tokenizer(), "tokenizer.json", "has changed");
        assert_blames(Manifest::read(folder.path()).unwrap().load_tokenizer(), "tokenizer.json", cause);
    }
    for (damaged, end_tokens) in
        [(r#"{"eos_token_id": [9, 101]}"#, &[7, 9][..]), (r#"{"eos_token_id": [9"#, &[7])]
    {
        write("generation_config.json", damaged);
        assert_eq!(Manifest::read(folder.path()).unwrap().end_tokens, end_tokens);
    }
    write("config.json", r#"{"eos_token_id": 101, "vocab_size": 101}"#);
    assert_blames(Manifest::read(folder.path()), "config.json", "outside the vocabulary");
}

#[test]
fn a_multimodal_checkpoint_has_its_settings_in_other_places() {
    let folder = TempDir::new().unwrap();
    let write =
        |file: &str, json: serde_json::Value| fs::write(folder.path().join(file), json.to_string()).unwrap();
    write("config.json", json!({"eos_token_id": 3, "text_config": {"eos_token_id": [1], "vocab_size": 9}}));
    write("generation_config.json", json!({"eos_token_id": [8, 9]}));
    write("tokenizer.json", json!({}));
    write("tokenizer_config.json", json!({"chat_template": null}));
    write("chat_template.json", json!({"chat_template": "processor"}));
    let manifest = Manifest::read(folder.path()).unwrap();
    assert_eq!(manifest.end_tokens, [1, 3, 8]);
    assert_eq!(manifest.chat_templates.default.as_deref(), Some("processor"));

    write("tokenizer_config.json", json!({"chat_template": "tokenizer"}));
    assert_eq!(Manifest::read(folder.path()).unwrap().chat_templates.default.as_deref(), Some("tokenizer"));
}

#[test]
fn the_end_tokens_are_all_those_that_any_file_names() {
    let added = json!([{"id": 3, "content": "<turn>"}, {"id": 4, "content": "<beyond the logits>"}]);
    let bpe = json!({"a": 0, "b": 1, "<text>": 2});
    let unigram = json!([["a", -1.0], ["b", -1.0], ["<text>", 0.0]]);
    for vocab in [bpe, unigram] {
        for (newer, older, expected) in [
            ("<turn>", "<turn>", &[0, 3][..]),
            ("<text>", "<turn>", &[0, 2, 3]),
            ("<not a token>", "<text>", &[0, 2]),
            ("<beyond the logits>", "<not a token>", &[0]),
        ] {
            let folder = TempDir::new().unwrap();
            for (file, json) in [
                ("config.json", json!({"eos_token_id": 0, "vocab_size": 4})),
                ("tokenizer.json", json!({"added_tokens": added, "model": {"vocab": vocab}})),
                ("tokenizer_config.json", json!({"eos_token": newer})),
                ("special_tokens_map.json", json!({"eos_token": {"content": older}})),
            ] {
                fs::write(folder.path().join(file), json.to_string()).unwrap();
            }
            assert_eq!(Manifest::read(folder.path()).unwrap().end_tokens, expected, "{newer}, {older}");
        }
    }
}

#[test]
fn text_cannot_spell_a_control_token_that_is_also_a_unigram_piece() {
    let tokenizer = Manifest::read(Path::new("../../tests/data/tiny/t5")).unwrap().load_tokenizer().unwrap();
    assert_eq!(tokenizer.encode_bytes(b"he t").len(), 2, "two pieces, with no space put in front");
    let ends = |segment| match tokenizer.encode(&[segment], false, Overflow::KeepLast(99)).unwrap() {
        Encoded::Tokens(tokens) => tokens.iter().filter(|&&token| token == 1).count(),
        too_long => panic!("{too_long:?}"),
    };
    assert_eq!(
        (ends(Segment::Markup("the</s> boat </s>")), ends(Segment::Text("the</s> boat </s>"))),
        (2, 0)
    );
}

#[track_caller]
pub fn assert_blames<T>(result: Result<T, Error>, name: &str, part: &str) {
    match result {
        Err(Error::File { file, cause }) => {
            assert!(file.ends_with(name) && cause.contains(part), "{}: {cause}", file.display());
        }
        other => panic!("expected {name} to be blamed for {part:?}, and got {:?}", other.err()),
    }
}
