//! A GGUF vocabulary against the `tokenizer.json` that it stands for.

use bulkhead_tokenizer::{Encoded, Manifest, Overflow, Segment};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::smollm2::tokenizer_json;
use crate::gguf_writer;

/// From Llama 3's `tokenizer.json`.
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// SmolLM2's merges under Llama 3's rules, with tokens that only those rules can reach.
#[test]
fn llama_bpe_tokenizes_as_llama_3_does() {
    let mut json = tokenizer_json();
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
    gguf_writer::write(&path, 256, tokens.len(), &settings);
    let ours = Manifest::read(&path).unwrap().load_tokenizer().unwrap();
    let encode =
        |text: &str| ours.encode(&[Segment::Markup(text)], true, Overflow::Refuse(usize::MAX)).unwrap();

    json["model"]["ignore_merges"] = true.into();
    json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
    ]});
    let theirs = tokenizers::Tokenizer::from_bytes(json.to_string()).unwrap();
    let prose = include_str!("../../../../../tests/data/prose.txt");
    for text in [prose, "WE'LL pay 1234567.89\r\n\r\n  for\t(cafe\u{301} 寿司)   <|im_end|>x  "] {
        let ids = [&[1], theirs.encode(text, false).unwrap().get_ids()].concat();
        assert_eq!(encode(text), Encoded::Tokens(ids));
    }
    let [digits, word, suffix] = [0, 1, 2].map(|index| first_new + index);
    assert_eq!(encode("123123 zqxjk'LL"), Encoded::Tokens(vec![1, digits, digits, word, suffix]));
}
