//! The tiny checkpoints that `scripts/tiny/make.py` writes: batching, variants of their files, and damage.
//! The end-to-end tests compare them with `transformers`.

use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_cpu::{BackendKind, CpuRuntime, Isa};
use bulkhead_model::{Adapter, Checkpoint, Chunk, KvKind, LoadOptions, Model, Token};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::OPTIONS;
use crate::checkpoints::assert_blames;
use crate::support::HostForward;
use crate::tiny::{logits, logits_in_slot, random_tokens};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/tiny").join(name)
}

/// One checkpoint for each kind of layer that the plain families lack.
pub const NEWER_LAYERS: [&str; 10] = [
    "gemma2",
    "gemma4",
    "gemma4-experts",
    "gpt_oss",
    "gpt_oss-mxfp4",
    "lfm2",
    "ministral3",
    "phi3-long",
    "qwen3_5_moe",
    "qwen3_moe",
];

#[test]
fn a_row_is_bit_identical_in_any_batch_in_every_family() {
    let names = ["mistral", "qwen3", "phi", "gpt2", "t5", "gptq-act-order", "llama.gguf"]
        .into_iter()
        .chain(NEWER_LAYERS);
    let quantized = ["gpt2", "t5", "gemma4", "granitemoe", "qwen3_5"];
    for (name, q8) in names.map(|name| (name, false)).chain(quantized.map(|name| (name, true))) {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        let encoder_tokens = if checkpoint.start_token().is_some() { 270 } else { 0 };
        let sequences = [300, 281].map(|len| random_tokens(len as u64, len));
        for isa in Isa::available() {
            let load = |threads| {
                checkpoint.load(&CpuRuntime::with_isa(isa, threads).unwrap(), LoadOptions { q8, ..OPTIONS })
            };
            let together = run(&checkpoint, &load(3).unwrap(), &sequences, encoder_tokens, 77);
            let alone = run(&checkpoint, &load(1).unwrap(), &sequences[1..], encoder_tokens, 1);
            assert!(
                alone[0].len() == 281 - encoder_tokens && alone[0] == together[1],
                "{name} on {}",
                isa.name()
            );
        }
    }
}

#[test]
fn an_unbatched_model_scores_a_prompt_as_it_would_generate_it() {
    let model = Checkpoint::open(&fixture("starcoder2"))
        .unwrap()
        .load(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap(), OPTIONS)
        .unwrap();
    let tokens = random_tokens(0, 40);
    let run = |chunk_tokens| logits_in_slot(&model, Some(5), &tokens, chunk_tokens);
    assert!(run(1) == run(25));
    let step = |position| {
        let (pages, state_slot) = (&[0, 1], Some(5));
        let next =
            Chunk { tokens: &[1], position, block_table: pages, state_slot, logits: 0, ..Chunk::default() };
        model.step(&[next], &mut |_| Ok(()))
    };
    assert!(step(39).unwrap_err().is_callers());
    assert!(model.remove_page(KvKind::Full, 0).is_none());
    step(40).unwrap();
    assert!(model.remove_state_slot(5).is_some());
    assert!(step(41).unwrap_err().is_callers());
}

#[test]
fn gpt2_loads_under_every_naming() {
    let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
    let run = |folder: &Path| {
        logits(&Checkpoint::open(folder).unwrap().load(&runtime, OPTIONS).unwrap(), &[1, 2, 3], 3)
    };
    let original = fs::read(fixture("gpt2/model.safetensors")).unwrap();
    for (old, new) in [("transformer.", ""), ("transformer.wte", "lm_head")] {
        let folder = with("gpt2", json!({}));
        let mask = TensorView::new(safetensors::Dtype::U8, vec![1, 1, 2, 2], &[1, 0, 1, 1]).unwrap();
        let tensors = SafeTensors::deserialize(&original).unwrap().tensors();
        assert!(tensors.iter().any(|(name, _)| name.contains(old)));
        let tensors = tensors.into_iter().chain([("transformer.h.0.attn.bias".to_owned(), mask)]);
        let renamed = tensors.map(|(name, tensor)| (name.replace(old, new), tensor));
        safetensors::serialize_to_file(renamed, None, &folder.path().join("model.safetensors")).unwrap();
        assert!(run(folder.path()) == run(&fixture("gpt2")));
    }
}

#[test]
fn a_checkpoint_may_name_the_class_of_a_relative() {
    for (name, class) in [
        ("ministral", "MistralForCausalLM"),
        ("gemma3_text", "Gemma3ForConditionalGeneration"),
        ("qwen3_5", "Qwen3_5ForCausalLM"),
    ] {
        Checkpoint::open(with(name, json!({ "architectures": [class] })).path()).unwrap();
    }
}

#[test]
fn a_setting_that_would_change_the_result_is_refused_by_name() {
    let gptq = |key: &str, value: Value| {
        let mut settings = json!({"quant_method": "gptq", "bits": 4, "group_size": 32});
        settings[key] = value;
        json!({"quantization_config": settings})
    };
    for (name, settings, cause) in [
        (
            "phi",
            json!({"model_type": "phi-msft", "auto_map": {}}),
            "smollm3, starcoder2, t5, xlm-roberta, and a checkpoint's own code is never run",
        ),
        ("phi", json!({"qk_layernorm": true}), "qk_layernorm"),
        ("qwen2", json!({"rope_scaling": {"type": "mrope"}}), "linear, llama3, longrope"),
        ("qwen3", json!({"layer_types": ["full_attention", "chunked_attention"]}), "chunked_attention"),
        ("phi3", json!({"partial_rotary_factor": 1.0}), "short_factor must be 4"),
        ("gpt2", json!({"add_cross_attention": true}), "add_cross_attention"),
        ("t5", json!({"relative_attention_num_buckets": 1}), "relative_attention_num_buckets"),
        ("t5", json!({"decoder_start_token_id": 384}), "decoder_start_token_id"),
        ("gemma2", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (
            "gemma3",
            json!({"architectures": ["Gemma3ForSequenceClassification"]}),
            "Gemma3ForConditionalGeneration",
        ),
        (
            "gemma3",
            json!({"text_config": {"model_type": "gemma3n_text"}}),
            "text_config: model_type \"gemma3n_text\"",
        ),
        ("gemma4-experts", json!({"num_kv_shared_layers": 4}), "num_kv_shared_layers (4) leaves no layer"),
        ("gemma4-experts", json!({"per_layer_config": {"2": {"head_dim": 32}}}), "per_layer_config"),
        ("gemma4-experts", json!({"per_layer_config": {"2": {"sliding_window": 3}}}), "sliding_window"),
        ("granitemoehybrid", json!({"layer_types": ["attention", "mamba", "mamba", "mamba"]}), "\"mamba\""),
        ("granitemoehybrid", json!({"layer_types": null}), "layer_types is missing"),
        ("granitemoehybrid", json!({"num_local_experts": 4}), "num_local_experts"),
        ("granitemoehybrid", json!({"position_embedding_type": "nope"}), "position_embedding_type"),
        ("mixtral", json!({"num_experts_per_tok": 5}), "num_experts_per_tok must be from 1 to 4"),
        ("lfm2", json!({"layer_types": ["conv", "conv", "conv", "mamba"]}), "mamba"),
        ("phi3-long", json!({"rope_scaling": {"type": "su", "short_factor": [1, 1, 1, 1]}}), "long_factor"),
        ("starcoder2", json!({"tie_word_embeddings": false}), "tie_word_embeddings"),
        ("starcoder2", json!({"rope_scaling": {"type": "linear", "factor": 2}}), "\"linear\""),
        ("gptq", gptq("bits", json!(3)), "3 bits"),
        ("gptq", gptq("group_size", json!(8)), "group_size"),
        ("gptq", gptq("checkpoint_format", json!("marlin")), "marlin"),
        ("gptq", gptq("quant_method", json!("exl2")), "GPTQ or GGUF"),
    ] {
        assert_blames(Checkpoint::open(with(name, settings).path()), "config.json", cause);
    }

    let folder = with("gptq-act-order", gptq("desc_act", json!(false)));
    let loaded = Checkpoint::open(folder.path())
        .unwrap()
        .load(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap(), OPTIONS);
    assert_blames(loaded, "model.safetensors", "g_idx does not agree");
}

pub fn has_state_slots(checkpoint: &Checkpoint) -> bool {
    checkpoint.footprint(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap(), OPTIONS).state_slot.is_some()
}

/// A copy with these settings added or replaced.
pub fn with(name: &str, settings: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::copy(fixture(name).join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let mut config: Value =
        serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// Each sequence's logits past its input, from passes that take `chunk_tokens` of each.
pub fn run(
    checkpoint: &Checkpoint,
    model: &Model,
    sequences: &[Vec<Token>],
    encoder_tokens: usize,
    chunk_tokens: usize,
) -> Vec<Vec<Vec<f32>>> {
    run_adapted(checkpoint, model, sequences, &vec![None; sequences.len()], encoder_tokens, chunk_tokens)
}

/// Like [`run`], with an adapter or none for each sequence. A model that only encodes gives one vector for each.
pub fn run_adapted(
    checkpoint: &Checkpoint,
    model: &Model,
    sequences: &[Vec<Token>],
    adapters: &[Option<&Adapter>],
    encoder_tokens: usize,
    chunk_tokens: usize,
) -> Vec<Vec<Vec<f32>>> {
    let pages: Vec<Vec<u32>> =
        (0..sequences.len() as u32).map(|i| (16 * i..16 * (i + 1)).collect()).collect();
    let has_state_slots = has_state_slots(checkpoint);
    let mut all = vec![Vec::new(); sequences.len()];
    for start in (0..sequences[0].len()).step_by(chunk_tokens) {
        let chunks = sequences.iter().zip(&pages).zip(0..).map(|((tokens, pages), slot)| {
            let [position, end] = [start, start + chunk_tokens].map(|at| at.min(tokens.len()));
            let is_pooled = checkpoint.only_encodes() && end == tokens.len();
            let logits = end - encoder_tokens.clamp(position, end) + usize::from(is_pooled);
            Chunk {
                tokens: &tokens[position..end],
                position,
                block_table: pages,
                logits,
                sliding_table: pages,
                state_slot: has_state_slots.then_some(slot),
                uses_long_rope: checkpoint.short_rope_tokens().is_some_and(|short| tokens.len() > short),
                encoder_input: &tokens[..encoder_tokens],
                adapter: adapters[slot as usize],
                ..Chunk::default()
            }
        });
        model.forward(&chunks.collect::<Vec<_>>(), &mut |i, _, logits| all[i].push(logits.to_vec())).unwrap();
    }
    all
}

#[test]
fn the_family_in_the_docs_is_the_one_in_the_source() {
    let (_, section) = include_str!("../../../../docs/models.md").split_once("## Adding a family").unwrap();
    let example = section.split("```").nth(1).unwrap().strip_prefix("rust\n").unwrap();
    assert!(example.contains("fn smollm3") && include_str!("../../src/families/llama.rs").contains(example));
}
