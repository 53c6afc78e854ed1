//! Which tokens of a GGUF vocabulary end generation. The expected values follow llama.cpp's `llama-vocab.cpp`.

use bulkhead_tokenizer::{Manifest, Segment};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gguf_writer;
use crate::legacy::{encode, lines};
use crate::manifest::assert_blames;

/// Writes a SentencePiece vocabulary of `<unk>`, `<s>` and then `texts`, all of the normal type.
fn write(texts: &[&str], more: Value) -> (TempDir, Result<Manifest, bulkhead_tokenizer::Error>) {
    let tokens = [&["<unk>", "<s>"], texts].concat();
    let mut settings = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": vec![1; tokens.len()],
        "tokenizer.ggml.scores": vec![0.5; tokens.len()],
    });
    for (key, value) in more.as_object().unwrap() {
        settings[format!("tokenizer.ggml.{key}")] = value.clone();
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    gguf_writer::write(&path, 256, tokens.len(), &settings);
    (folder, Manifest::read(&path))
}

#[test]
fn generation_ends_where_it_does_in_llama_cpp() {
    let cases: [(&[&str], Value, &[&str]); 9] = [
        // Without an id, a SentencePiece vocabulary ends at token 2. So it does with an id that is too large.
        (&["stop", "a"], json!({}), &["stop"]),
        (&["stop", "a"], json!({"eos_token_id": 99}), &["stop"]),
        (
            &["a", "b", "c", "d"],
            json!({"eos_token_id": 3, "eot_token_id": 4, "eom_token_id": 5}),
            &["b", "c", "d"],
        ),
        (
            &[
                "stop",
                "<|end|>",
                "<end_of_turn>",
                "</s>",
                "<|im_start|>",
                "<|im_end|>",
                "<｜end▁of▁sentence｜>",
            ],
            json!({}),
            &["stop", "<|end|>", "<end_of_turn>", "</s>", "<|im_end|>", "<｜end▁of▁sentence｜>"],
        ),
        (
            &["stop", "<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"],
            json!({}),
            &["stop", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"],
        ),
        (&["stop", "<|file_sep|>", "a"], json!({"fim_sep_token_id": 4}), &["stop", "a"]),
        (&["<|return|>", "<|end|>", "<|call|>"], json!({}), &["<|return|>", "<|call|>"]),
        (&["<|flush|>", "<|end|>", "<|calls|>"], json!({}), &["<|flush|>", "<|calls|>"]),
        (&["<eos>", "</s>", "<|tool_response>"], json!({}), &["<eos>", "<|tool_response>"]),
    ];
    for (texts, settings, expected) in cases {
        let end_tokens = write(texts, settings).1.unwrap().end_tokens;
        assert_eq!(Vec::from_iter(end_tokens.iter().map(|&id| texts[id as usize - 2])), expected);
    }
}

#[test]
fn an_end_token_that_is_recognised_by_its_text_is_a_control_token() {
    let (_folder, manifest) = write(&["a", "<|end|>", "</s>", "<|tool_response>", "<|file_sep|>"], json!({}));
    assert_eq!(manifest.unwrap().load_tokenizer().unwrap().vocabulary().special, [3, 5, 6]);
}

#[test]
fn every_token_needs_a_type_and_a_score() {
    for key in ["token_type", "scores"] {
        let (_folder, manifest) = write(&["a", "b"], json!({ key: [1, 1, 1] }));
        assert_blames(manifest.unwrap().load_tokenizer(), "model.gguf", &format!("{key} must have a number"));
    }
}

/// The ids are those that `scripts/tiny/gguf_tokenizers.py` got from llama.cpp.
#[test]
fn each_pre_tokenizer_splits_as_it_does_in_llama_cpp() {
    for case in lines("gguf.jsonl") {
        for (pre, expected) in case["ids"].as_object().unwrap() {
            let mut settings =
                json!({"general.architecture": case["architecture"], "tokenizer.ggml.pre": pre});
            for (key, value) in case["settings"].as_object().unwrap() {
                settings[format!("tokenizer.ggml.{key}")] = value.clone();
            }
            let file = tempfile::NamedTempFile::new().unwrap();
            gguf_writer::write(file.path(), 256, 1, &settings);
            let tokenizer = Manifest::read(file.path()).unwrap().load_tokenizer().unwrap();
            let ids = encode(&tokenizer, Segment::Markup(case["text"].as_str().unwrap()));
            assert_eq!(&json!(ids), expected, "{} {pre}", case["architecture"]);
        }
    }
}

#[test]
fn the_markers_that_gemma_4s_converter_retypes_are_still_control_tokens() {
    let settings = json!({"model": "gemma4", "merges": ["a b"], "token_type": [3, 3, 1, 1, 1, 4, 4, 4]});
    let (_folder, manifest) = write(&["a", "b", "ab", "<|channel>", "<channel|>", "<mine>"], settings);
    assert_eq!(manifest.unwrap().load_tokenizer().unwrap().vocabulary().special, [0, 1, 5, 6]);
}
