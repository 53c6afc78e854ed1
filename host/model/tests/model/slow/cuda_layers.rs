//! Experts, sliding layers, recurrent layers and Gemma's extra steps on the `cuda` back end.

use std::fs;
use std::path::Path;

use bulkhead_model::{Checkpoint, Chunk, DType, LoadOptions, Runtime};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::OPTIONS;
use crate::families::{NEWER_LAYERS, fixture, run, with};
use crate::gpu::{GPU, error_of, twin};
use crate::layers::{assert_freed_sliding_pages_are_not_read, assert_sequences_go_on_from_a_saved_state};
use crate::pair::{distance, logits_of};
use crate::tiny::{Tiny, random_tokens};

pub(super) const F32: LoadOptions = LoadOptions { dtype: Some(DType::F32), ..OPTIONS };

/// A tensor's name, type, shape and bytes.
type Tensor = (String, Dtype, Vec<usize>, Vec<u8>);

#[test]
fn every_kind_of_layer_matches_the_twin() {
    // llama.cpp orders the value heads of a delta net differently.
    for name in NEWER_LAYERS.into_iter().chain(["granitemoe", "smollm3", "gguf/qwen35.gguf"]) {
        // Queries are rounded to f16. That matters most in Gemma 4, which does not scale its scores down.
        let tolerance = if name.ends_with("mxfp4") || name.starts_with("gemma4") { 1e-2 } else { 5e-3 };
        let error = error_of(&*GPU, name, F32);
        assert!(error < tolerance, "{name} is off by {error}");
    }
}

#[test]
fn every_kind_of_layer_matches_the_twin_with_rounded_inputs() {
    // Rounding can change which experts a token chooses, unless it chooses them all. Even then the tiny
    // delta net magnifies it: `transformers` moves by 1% or more when its products are rounded to f16.
    let mut config: Value =
        serde_json::from_slice(&fs::read(fixture("qwen3_5_moe/config.json")).unwrap()).unwrap();
    config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_experts"].clone();
    let (all_experts, q8) = (with("qwen3_5_moe", config), LoadOptions { q8: true, ..F32 });
    for (name, options, tolerance) in
        [(all_experts.path().to_str().unwrap(), q8, 4e-2), ("gemma4", q8, 1e-2), ("lfm2", OPTIONS, 4e-2)]
    {
        let error = error_of(&*GPU, name, options);
        assert!(error < tolerance, "{name} is off by {error}");
    }
}

/// A sequence alone ends with a decode step. After 128 tokens that step is split over the keys, and after 256 the
/// first segment has left the window. The recurrent layers get chunks that are shorter than their convolutions.
#[test]
fn a_row_is_bit_identical_in_any_batch_in_every_kind_of_layer() {
    for (name, q8, len, chunk_tokens) in [
        ("gpt_oss", false, 265, 33),
        ("gemma4", true, 133, 44),
        ("gemma4-experts", false, 21, 5),
        ("qwen3_5_moe", true, 15, 2),
        ("lfm2", false, 9, 1),
    ] {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        let sequences = [len + 2, len].map(|len| random_tokens(len as u64, len));
        let load = || checkpoint.load(&*GPU, LoadOptions { q8, ..OPTIONS }).unwrap();
        let together = run(&checkpoint, &load(), &sequences, 0, 77);
        let alone = run(&checkpoint, &load(), &sequences[1..], 0, chunk_tokens);
        assert!(alone[0].len() == len && alone[0] == together[1], "{name}");
    }
}

#[test]
fn a_sliding_layer_never_reads_a_page_that_has_left_its_window() {
    assert_freed_sliding_pages_are_not_read("gemma2", &*GPU);
}

#[test]
fn several_sequences_go_on_from_one_saved_state() {
    assert_sequences_go_on_from_a_saved_state("qwen3_5", &*GPU);
    assert_sequences_go_on_from_a_saved_state("lfm2", &*GPU);
}

#[test]
fn gemmas_heads_of_256_and_512_match_the_twin() {
    let folder = wide_gemma().write();
    let [ours, expected] =
        [&*GPU as &dyn Runtime, &twin()].map(|runtime| logits_in(folder.path(), runtime, F32, 37, 36));
    let error = distance(&ours, &expected);
    assert!(error < 5e-3, "it is off by {error}");
}

#[test]
fn states_of_128_by_128_and_512_experts_match_the_twin() {
    let folder = wide_qwen(512).write();
    let [ours, expected] =
        [&*GPU as &dyn Runtime, &twin()].map(|runtime| logits_in(folder.path(), runtime, F32, 11, 5));
    let error = distance(&ours, &expected);
    assert!(error < 2e-3, "it is off by {error}");
}

#[test]
fn sequences_that_decode_together_get_what_they_get_alone() {
    let model = Checkpoint::open(&fixture("qwen3_5_moe")).unwrap().load(&*GPU, OPTIONS).unwrap();
    let (tokens, pages) = (random_tokens(0, 8), [[0], [1], [2], [3]]);
    let chunk = |sequence: usize, position: usize| Chunk {
        tokens: &tokens[2 * sequence + position..][..1],
        position,
        block_table: &pages[sequence],
        state_slot: Some(sequence as u32),
        logits: 1,
        ..Chunk::default()
    };
    let alone = [0, 1, 2]
        .map(|sequence| [0, 1].map(|position| logits_of(&model, &[chunk(sequence, position)]).unwrap()));
    // The graph for four rows is used again for three, when the last row and its state must be left alone.
    logits_of(&model, &[0, 1, 2, 3].map(|sequence| chunk(sequence, 0))).unwrap();
    let together = logits_of(&model, &[2, 0, 1].map(|sequence| chunk(sequence, 1))).unwrap();
    assert!(together == [2, 0, 1].map(|sequence| &alone[sequence][1][..]).concat());
    let fourth = logits_of(&model, &[chunk(3, 1)]).unwrap();
    logits_of(&model, &[chunk(3, 0)]).unwrap();
    assert!(fourth == logits_of(&model, &[chunk(3, 1)]).unwrap());
}

#[test]
fn gemmas_activations_and_hidden_state_may_exceed_the_range_of_f16() {
    let folder = edited("gemma4", json!({}), |(name, dtype, shape, mut bytes)| {
        // The first norm makes the MLP's activations large, and the second the hidden state.
        for (norm, doublings) in
            [("pre_feedforward_layernorm.weight", 9), ("post_feedforward_layernorm.weight", 17)]
        {
            if name.ends_with(norm) {
                assert_eq!(dtype, Dtype::BF16);
                for number in bytes.as_chunks_mut().0 {
                    *number = (u16::from_le_bytes(*number) + (doublings << 7)).to_le_bytes();
                }
            }
        }
        vec![(name, dtype, shape, bytes)]
    });
    let options = LoadOptions { dtype: Some(DType::F16), ..OPTIONS };
    let [ours, expected] =
        [&*GPU as &dyn Runtime, &twin()].map(|runtime| logits_in(folder.path(), runtime, options, 9, 8));
    let error = distance(&ours, &expected);
    assert!(error < 1e-2, "it is off by {error}");
}

#[test]
fn an_experts_gate_may_have_an_encoding_of_its_own_but_an_expert_may_not() {
    let folder = mixtral_with_gptq("w1.weight", false);
    let [ours, expected] =
        [&*GPU as &dyn Runtime, &twin()].map(|runtime| logits_in(folder.path(), runtime, F32, 9, 8));
    let error = distance(&ours, &expected);
    assert!(error < 1e-2, "it is off by {error}");

    for (suffix, is_act_order) in [("experts.1.w2.weight", false), ("w1.weight", true)] {
        let folder = mixtral_with_gptq(suffix, is_act_order);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        assert!(!checkpoint.runs_on(&*GPU) && checkpoint.runs_on(&twin()), "{suffix}");
    }
}

/// All the logits of one sequence of random tokens.
pub(super) fn logits_in(
    folder: &Path,
    runtime: &dyn Runtime,
    options: LoadOptions,
    len: usize,
    chunk_tokens: usize,
) -> Vec<f32> {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let model = checkpoint.load(runtime, options).unwrap();
    run(&checkpoint, &model, &[random_tokens(0, len)], 0, chunk_tokens).concat().concat()
}

/// A copy of a tiny checkpoint in which `edit` has replaced each tensor.
fn edited(name: &str, settings: Value, mut edit: impl FnMut(Tensor) -> Vec<Tensor>) -> TempDir {
    let folder = with(name, settings);
    let path = folder.path().join("model.safetensors");
    let original = fs::read(&path).unwrap();
    let mut tensors = SafeTensors::deserialize(&original).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let tensors = tensors
        .into_iter()
        .map(|(name, view)| (name, view.dtype(), view.shape().to_vec(), view.data().to_vec()));
    let tensors = Vec::from_iter(tensors.flat_map(&mut edit));
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &path).unwrap();
    folder
}

/// Replaces the matrices whose names have this suffix with random ones in GPTQ.
fn mixtral_with_gptq(suffix: &str, is_act_order: bool) -> TempDir {
    const SCALE: u16 = 0x2800;
    let settings = json!({ "quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": is_act_order });
    let (mut random, mut replaced) = (StdRng::seed_from_u64(0), 0);
    let folder = edited("mixtral", json!({ "quantization_config": settings }), |tensor| {
        let (Some(module), true) = (tensor.0.strip_suffix(".weight"), tensor.0.ends_with(suffix)) else {
            return vec![tensor];
        };
        let (rows, columns, groups) = (tensor.2[0], tensor.2[1], tensor.2[1] / 32);
        let group_indices = (0..columns as u32).flat_map(|column| (column / 32).to_le_bytes());
        replaced += 1;
        [
            (
                "qweight",
                Dtype::I32,
                vec![columns / 8, rows],
                (0..rows * columns / 2).map(|_| random.random()).collect(),
            ),
            ("qzeros", Dtype::I32, vec![groups, rows / 8], vec![0x77; groups * rows / 2]),
            ("scales", Dtype::F16, vec![groups, rows], SCALE.to_le_bytes().repeat(groups * rows)),
            ("g_idx", Dtype::I32, vec![columns], group_indices.collect()),
        ]
        .map(|(part, dtype, shape, bytes)| (format!("{module}.{part}"), dtype, shape, bytes))
        .to_vec()
    });
    assert!(replaced > 0);
    folder
}

/// Adds tensors to one layer of a random checkpoint.
fn add(tiny: &mut Tiny, layer: usize, tensors: &[(&str, &[usize])]) {
    tiny.shapes
        .extend(tensors.iter().map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape.to_vec())));
}

/// A sliding layer and a full one, with Gemma 4's heads.
pub(super) fn wide_gemma() -> Tiny {
    let mut tiny = Tiny::with_heads(8, 1, 256);
    tiny.config = json!({
        "model_type": "gemma4_text", "vocab_size": tiny.config["vocab_size"], "hidden_size": 38, "intermediate_size": 70,
        "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256,
        "global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20,
        "hidden_size_per_layer_input": 0, "max_position_embeddings": 400,
    });
    for (layer, dim) in [256, 512].into_iter().enumerate() {
        let tensors: [(_, &[_]); 9] = [
            ("self_attn.q_proj.weight", &[8 * dim, 38]),
            ("self_attn.k_proj.weight", &[dim, 38]),
            ("self_attn.v_proj.weight", &[dim, 38]),
            ("self_attn.o_proj.weight", &[38, 8 * dim]),
            ("self_attn.q_norm.weight", &[dim]),
            ("self_attn.k_norm.weight", &[dim]),
            ("pre_feedforward_layernorm.weight", &[38]),
            ("post_feedforward_layernorm.weight", &[38]),
            ("layer_scalar", &[1]),
        ];
        add(&mut tiny, layer, &tensors);
    }
    tiny
}

/// One gated delta net with Qwen3.5's heads, and experts of which a token takes ten.
pub(super) fn wide_qwen(experts: usize) -> Tiny {
    let mut tiny = Tiny::default();
    tiny.config = json!({
        "model_type": "qwen3_5_moe_text", "vocab_size": tiny.config["vocab_size"], "hidden_size": 38,
        "num_hidden_layers": 1, "layer_types": ["linear_attention"], "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": experts,
        "num_experts_per_tok": 10, "moe_intermediate_size": 22, "shared_expert_intermediate_size": 70,
        "intermediate_size": 70, "tie_word_embeddings": true, "max_position_embeddings": 400,
    });
    tiny.shapes.retain(|name, _| !name.contains("layers.1") && !name.contains("_proj"));
    let tensors: [(_, &[_]); 16] = [
        ("linear_attn.in_proj_qkv.weight", &[1024, 38]),
        ("linear_attn.in_proj_z.weight", &[512, 38]),
        ("linear_attn.in_proj_a.weight", &[4, 38]),
        ("linear_attn.in_proj_b.weight", &[4, 38]),
        ("linear_attn.conv1d.weight", &[1024, 1, 4]),
        ("linear_attn.A_log", &[4]),
        ("linear_attn.dt_bias", &[4]),
        ("linear_attn.norm.weight", &[128]),
        ("linear_attn.out_proj.weight", &[38, 512]),
        ("mlp.gate.weight", &[experts, 38]),
        ("mlp.experts.gate_up_proj", &[experts, 44, 38]),
        ("mlp.experts.down_proj", &[experts, 38, 22]),
        ("mlp.shared_expert.gate_proj.weight", &[70, 38]),
        ("mlp.shared_expert.up_proj.weight", &[70, 38]),
        ("mlp.shared_expert.down_proj.weight", &[38, 70]),
        ("mlp.shared_expert_gate.weight", &[1, 38]),
    ];
    add(&mut tiny, 0, &tensors);
    tiny
}
