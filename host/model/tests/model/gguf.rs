//! The settings and tokenizers of GGUF files that the tiny checkpoints do not have.

#[path = "../../../../tests/writers/gguf.rs"]
mod writer;

use bulkhead_model::Checkpoint;
use bulkhead_tokenizer::Manifest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::assert_blames;

#[test]
fn a_key_that_would_change_the_result_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let open = |settings: Value| {
        writer::write(&path, 256, 16, &settings);
        Checkpoint::open(&path)
    };
    for (key, harmless, harmful, cause) in [
        ("split.count", json!(1), json!(2), "one of 2 parts"),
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
