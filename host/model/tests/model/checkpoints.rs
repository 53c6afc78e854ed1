//! Checkpoints in the forms that publishers ship, and broken ones.

use std::fs;
use std::path::Path;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, DType, Error};
use serde_json::json;

use crate::OPTIONS;
use crate::tiny::{Tiny, VOCABULARY, logits, random_tokens};

#[test]
fn every_form_of_a_model_gives_the_same_logits() {
    for backend in [BackendKind::Cpu, BackendKind::Candle] {
        let runtime = CpuRuntime::new(backend, 2).unwrap();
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
        logits(&large.load(&CpuRuntime::new(backend, 2).unwrap(), Some(DType::F32)), &[120_000], 1).concat()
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
        (json!({"quantization_config": {"quant_method": "aqlm"}}), "config.json", "aqlm"),
        (json!({"rope_scaling": {"type": "mrope", "factor": 2.0}}), "config.json", "\"mrope\""),
        (json!({"rope_parameters": {"rope_type": "yarn"}}), "config.json", "factor is missing"),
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
    let (folder, runtime) = (Tiny::default().write(), CpuRuntime::new(BackendKind::Cpu, 2).unwrap());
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
fn the_context_is_known_even_for_a_model_that_cannot_run() {
    for (settings, expected) in [
        (json!({"max_position_embeddings": 99}), 99),
        (json!({"model_type": "mistral", "architectures": null}), 131_072),
        (json!({"model_type": "mamba", "max_position_embeddings": 99}), 99),
        (json!({"model_type": "llava", "text_config": {"max_position_embeddings": 99}}), 99),
        (json!({"model_type": "mamba"}), 2048),
    ] {
        let folder = Tiny::with(settings).write();
        assert_eq!(bulkhead_model::context_tokens(folder.path()).unwrap(), expected);
        assert!(Checkpoint::open(folder.path()).ok().is_none_or(|model| model.context_tokens() == expected));
    }
}

#[track_caller]
pub fn assert_blames<T>(result: Result<T, impl Into<Error>>, name: &str, part: &str) {
    match result.map_err(Into::into) {
        Err(Error::Checkpoint { file, cause }) => {
            assert!(file.ends_with(Path::new(name)) && cause.contains(part), "{}: {cause}", file.display());
        }
        other => panic!("expected {name} to be blamed for {part:?}, and got {:?}", other.err()),
    }
}
