//! The settings and tokenizers of GGUF files that the tiny checkpoints do not have.

#[path = "../../../../tests/writers/gguf.rs"]
mod writer;

use bulkhead_model::{Checkpoint, GenerationConfig};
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
        ("llama.expert_count", json!(0), json!(8), "llama.expert_used_count is missing"),
        ("llama.attention.sliding_window", json!(0), json!(64), "attention.sliding_window"),
        ("llama.attention.scale", json!(0.0), json!(0.5), "attention.scale"),
        ("llama.attention.causal", json!(true), json!(false), "attention.causal"),
        ("llama.attention.value_length", json!(64), json!(32), "attention.value_length"),
        ("llama.rope.dimension_count", json!(64), json!(32), "rope.dimension_count"),
        ("llama.attention.head_count_kv", json!([4]), json!([4, 4]), "attention.head_count_kv"),
        ("llama.attention.rope_pattern", json!([true]), json!([false]), "attention.rope_pattern"),
        ("llama.expert_gating_func", json!(1), json!(2), "expert_gating_func"),
        ("llama.rope.scaling.attn_factor", json!(1.5), json!(-1.5), "rope.scaling.attn_factor"),
        ("llama.rope.scaling.type", json!("yarn"), json!("longrope"), "rope.scaling.original_context_length"),
        ("llama.rope.scaling.type", json!("none"), json!("ntk"), "rope.scaling.type"),
    ] {
        open(json!({ key: harmless })).unwrap();
        assert_blames(open(json!({ key: harmful })), "model.gguf", cause);
    }
    assert_blames(open(json!({ "prism.hadamard.version": 1 })), "model.gguf", "prism.hadamard.version");
    open(json!({ "tokenizer.ggml.model": "bert" })).unwrap();
    assert_blames(Manifest::read(&path), "model.gguf", "\"bert\" is not supported");
}

#[test]
fn suppressed_tokens_mean_what_they_do_in_a_folder() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    writer::write(&path, 256, 16, &json!({ "tokenizer.ggml.suppress_tokens": [3, 9] }));
    std::fs::write(folder.path().join("generation_config.json"), r#"{"suppress_tokens": [3, 9]}"#).unwrap();
    let config = GenerationConfig::read(&path, 16);
    assert_ne!(config, GenerationConfig::default());
    assert_eq!(config, GenerationConfig::read(folder.path(), 16));
}
