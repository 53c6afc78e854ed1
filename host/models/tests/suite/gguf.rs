//! The settings and tokenizers of GGUF files that the tiny checkpoints do not have.

#[path = "../support/gguf.rs"]
mod writer;

use std::fs;

use bulkhead_models::{Checkpoint, Encoded, Manifest, Overflow, Segment};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::assert_blames;
use crate::smollm2;

/// From Llama 3's `tokenizer.json`.
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[test]
fn a_key_that_would_change_the_result_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let open = |settings: Value| {
        writer::write(&path, 256, 16, &settings);
        Checkpoint::open(&path)
    };
    for (key, harmless, harmful, cause) in [
        ("split.count", json!(1), json!(2), "llama-gguf-split"),
        ("llama.expert_count", json!(0), json!(8), "experts"),
        ("llama.attention.sliding_window", json!(0), json!(64), "attention.sliding_window"),
        ("llama.attention.scale", json!(0.0), json!(0.5), "attention.scale"),
        ("llama.attention.causal", json!(true), json!(false), "attention.causal"),
        ("llama.attention.value_length", json!(64), json!(32), "attention.value_length"),
        ("llama.rope.dimension_count", json!(64), json!(32), "rope.dimension_count"),
        ("llama.rope.scaling.attn_factor", json!(1.0), json!(1.5), "rope.scaling.attn_factor"),
        ("llama.rope.scaling.type", json!("none"), json!("yarn"), "\"yarn\""),
    ] {
        open(json!({ key: harmless })).unwrap();
        assert_blames(open(json!({ key: harmful })), "model.gguf", cause);
    }
    open(json!({ "tokenizer.ggml.model": "bert" })).unwrap();
    assert_blames(Manifest::read(&path), "model.gguf", "\"bert\" is not supported");
}

/// SmolLM2's merges under Llama 3's rules, with tokens that only those rules can reach.
#[test]
fn llama_bpe_tokenizes_as_llama_3_does() {
    let mut json: Value =
        serde_json::from_slice(&fs::read(smollm2().join("tokenizer.json")).unwrap()).unwrap();
    let vocabulary = json["model"]["vocab"].as_object_mut().unwrap();
    let first_new = vocabulary.len() as u32;
    vocabulary
        .extend(["123", "Ġzqxjk", "'LL"].map(str::to_owned).into_iter().zip((first_new..).map(Value::from)));
    let mut tokens: Vec<_> = vocabulary.iter().map(|(text, id)| (id.as_u64(), text.clone())).collect();
    tokens.sort();
    let controls = json["added_tokens"].as_array().unwrap().len();

    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let settings = json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": Vec::from_iter(tokens.iter().map(|token| &token.1)),
        "tokenizer.ggml.token_type": Vec::from_iter((0..tokens.len()).map(|id| if id < controls { 3 } else { 1 })),
        "tokenizer.ggml.merges": json["model"]["merges"],
        "tokenizer.ggml.bos_token_id": 1,
    });
    writer::write(&path, 256, tokens.len(), &settings);
    let ours = Manifest::read(&path).unwrap().load_tokenizer().unwrap();
    let encode =
        |text: &str| ours.encode(&[Segment::Markup(text)], true, Overflow::Refuse(usize::MAX)).unwrap();

    json["model"]["ignore_merges"] = true.into();
    json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
    ]});
    let theirs = tokenizers::Tokenizer::from_bytes(json.to_string()).unwrap();
    let prose = include_str!("../../../../tests/data/prose.txt");
    for text in [prose, "WE'LL pay 1234567.89\r\n\r\n  for\t(cafe\u{301} 寿司)   <|im_end|>x  "] {
        let ids = [&[1], theirs.encode(text, false).unwrap().get_ids()].concat();
        assert_eq!(encode(text), Encoded::Tokens(ids));
    }
    let [digits, word, suffix] = [0, 1, 2].map(|index| first_new + index);
    assert_eq!(encode("123123 zqxjk'LL"), Encoded::Tokens(vec![1, digits, digits, word, suffix]));
}
