//! Checkpoints in the forms that publishers ship, and broken ones.

use std::fs;
use std::path::Path;

use bulkhead_models::{BackendKind, Checkpoint, DType, Error, Manifest, Runtime};
use serde_json::json;

use crate::OPTIONS;
use crate::tiny::{Tiny, VOCABULARY, logits, random_tokens};

#[test]
fn every_form_of_a_model_gives_the_same_logits() {
    for backend in [BackendKind::Cpu, BackendKind::Candle] {
        let runtime = Runtime::new(backend, 2).unwrap();
        let run = |tiny: Tiny| logits(&tiny.load(&runtime, Some(DType::F32)), &random_tokens(0, 9), 9);
        let expected = run(Tiny::default());

        let mut leftovers = Tiny::default();
        leftovers.shapes.insert("model.layers.0.self_attn.rotary_emb.inv_freq".to_owned(), vec![10]);
        assert!(run(leftovers) == expected);
        assert!(run(Tiny { shards: 3, ..Tiny::default() }) == expected);
        assert!(run(Tiny { dtype: DType::F16, ..Tiny::default() }) == expected);
        assert!(run(Tiny { dtype: DType::F32, ..Tiny::default() }) == expected);
        let newer =
            json!({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}});
        assert!(run(Tiny::with(newer)) == expected);

        assert!(run(Tiny::with(json!({"rope_theta": null}))) != expected);
        let mut untied = Tiny::with(json!({"tie_word_embeddings": false}));
        untied.shapes.insert("lm_head.weight".to_owned(), vec![VOCABULARY, 38]);
        assert!(run(untied) != expected);
    }
}

/// A load is cut into jobs and reads by bytes, which seldom comes out even in rows.
#[test]
fn a_matrix_of_several_jobs_is_read_whole() {
    let mut large = Tiny::with(json!({"vocab_size": 120_001}));
    large.shapes.insert("model.embed_tokens.weight".to_owned(), vec![120_001, 38]);
    let [cpu, candle] = [BackendKind::Cpu, BackendKind::Candle].map(|backend| {
        logits(&large.load(&Runtime::new(backend, 2).unwrap(), Some(DType::F32)), &[120_000], 1).concat()
    });
    assert!(cpu.iter().zip(&candle).all(|(a, b)| (a - b).abs() < 5e-3 && *a != 0.0));
}

#[test]
fn the_dtype_is_that_of_the_tensors() {
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let folder = Tiny { dtype, ..Tiny::with(json!({"torch_dtype": "float16"})) }.write();
        assert_eq!(Checkpoint::open(folder.path()).unwrap().dtype(), dtype);
    }
}

#[test]
fn settings_that_are_unsupported_or_wrong_are_refused_by_name() {
    for (settings, file, cause) in [
        (json!({"model_type": "mamba"}), "config.json", "\"mamba\" is not supported"),
        (
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "config.json",
            "SequenceClassification",
        ),
        (json!({"quantization_config": {"quant_method": "awq"}}), "config.json", "awq"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "config.json", "\"dynamic\""),
        (json!({"rope_parameters": {"rope_type": "yarn"}}), "config.json", "\"yarn\""),
        (json!({"partial_rotary_factor": 0.5}), "config.json", "partial_rotary_factor"),
        (json!({"attention_bias": true}), "model.safetensors", "q_proj.bias is missing"),
        (json!({"hidden_act": "mish"}), "config.json", "\"mish\""),
        (json!({"hidden_size": "wide"}), "config.json", "hidden_size"),
        (json!({"head_dim": 21}), "config.json", "head_dim must be even"),
        (json!({"num_attention_heads": 0}), "config.json", "num_attention_heads must be from 1"),
        (json!({"num_key_value_heads": 4}), "config.json", "must divide"),
        (json!({"num_hidden_layers": 1u64 << 60}), "config.json", "num_hidden_layers"),
        (json!({"rms_norm_eps": -1}), "config.json", "rms_norm_eps"),
        (
            json!({"num_hidden_layers": 3}),
            "model.safetensors",
            "model.layers.2.self_attn.q_proj.weight is missing",
        ),
        (json!({"tie_word_embeddings": false}), "model.safetensors", "lm_head.weight is missing"),
        (json!({"vocab_size": 100}), "model.safetensors", "has the shape [101, 38]"),
    ] {
        assert_blames(Checkpoint::open(Tiny::with(settings).write().path()), file, cause);
    }
}

#[test]
fn broken_files_are_named() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    fn replace(mut bytes: Vec<u8>, old: &str, new: &str) -> Option<Vec<u8>> {
        let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        bytes.splice(at..at + old.len(), new.bytes());
        Some(bytes)
    }
    let cases: [(_, Damage, _); 10] = [
        ("config.json", |_| None, "missing"),
        ("config.json", |bytes| Some(bytes[..20].to_vec()), "EOF"),
        ("model-1.safetensors", |_| None, "missing"),
        ("model-1.safetensors", |_| Some(Vec::new()), "header is cut short"),
        ("model-1.safetensors", |bytes| Some(bytes[..bytes.len() - 1].to_vec()), "file is cut short"),
        ("model-1.safetensors", |_| Some(b"version https://git-lfs".to_vec()), "not a safetensors file"),
        ("model-1.safetensors", |bytes| replace(bytes, "\"BF16\"", "\"I16\" "), "is I16"),
        ("model-1.safetensors", |bytes| replace(bytes, "[0,", "[2,"), "offset"),
        ("model.safetensors.index.json", |bytes| replace(bytes, "model-1", "../model-1"), "beside it"),
        ("model.safetensors.index.json", |_| Some(b"{}".to_vec()), "weight_map"),
    ];
    for (file, damage, cause) in cases {
        let folder = Tiny { shards: 2, ..Tiny::default() }.write();
        let path = folder.path().join(file);
        damage(fs::read(&path).unwrap())
            .map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))
            .unwrap();
        assert_blames(Checkpoint::open(folder.path()), file, cause);
    }
}

#[test]
fn a_file_that_is_cut_short_fails_a_load_and_spares_a_loaded_model() {
    let (folder, runtime) = (Tiny::default().write(), Runtime::new(BackendKind::Cpu, 2).unwrap());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let model = checkpoint.load(&runtime, OPTIONS).unwrap();
    let before = logits(&model, &[1, 2, 3], 3);
    assert!(checkpoint.is_unchanged());

    fs::File::options()
        .write(true)
        .open(folder.path().join("model.safetensors"))
        .unwrap()
        .set_len(3000)
        .unwrap();
    assert!(!checkpoint.is_unchanged());
    assert_blames(checkpoint.load(&runtime, OPTIONS), "model.safetensors", "has changed");
    assert!(logits(&model, &[1, 2, 3], 3) == before);
}

#[test]
fn the_manifest_gathers_the_small_files() {
    let folder = Tiny::with(json!({"eos_token_id": 7, "max_position_embeddings": 99})).write();
    let write = |file: &str, text: &str| fs::write(folder.path().join(file), text).unwrap();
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
    assert_eq!((manifest.context_tokens, &manifest.end_tokens[..]), (99, &[2, 7, 9][..]));
    assert_eq!(json!(manifest.named_tokens), json!([["bos_token", "<s>"], ["eos_token", "</s>"]]));
    assert_eq!(manifest.chat_template.as_deref(), Some("listed"));
    assert_blames(manifest.load_tokenizer(), "tokenizer.json", "missing field `model`");

    write("chat_template.jinja", "apart");
    assert_eq!(Manifest::read(folder.path()).unwrap().chat_template.as_deref(), Some("apart"));
    for (model, cause) in [
        (json!({"type": "BPE", "vocab": {"a": 4_000_000_000u32}, "merges": []}), "distinct ids"),
        (json!({"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}), "out of vocabulary"),
        (json!({"type": "WordLevel", "vocab": {"a": 0}}), "WordLevel is not supported"),
    ] {
        write("tokenizer.json", &json!({"model": model}).to_string());
        assert_blames(manifest.load_tokenizer(), "tokenizer.json", "has changed");
        assert_blames(Manifest::read(folder.path()).unwrap().load_tokenizer(), "tokenizer.json", cause);
    }
    write("generation_config.json", r#"{"eos_token_id": 101}"#);
    assert_blames(Manifest::read(folder.path()), "generation_config.json", "outside the vocabulary");
}

#[track_caller]
pub fn assert_blames<T>(result: Result<T, Error>, name: &str, part: &str) {
    match result {
        Err(Error::Checkpoint { file, cause }) => {
            assert!(file.ends_with(Path::new(name)) && cause.contains(part), "{}: {cause}", file.display());
        }
        other => panic!("expected {name} to be blamed for {part:?}, and got {:?}", other.err()),
    }
}
