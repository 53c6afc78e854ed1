//! The names that llama.cpp gives to tensors, and the ways in which its converter changes them.

use std::collections::HashSet;

use crate::families::description::{Biases, Description, KvSource, LayerDescription, MixerKind};
use crate::families::gguf::keys::Keys;
use crate::families::names::{DeltaNetNames, ExpertNames, Gemma4Names, MlpNames, ModuleNames};
use crate::weights::Weights;

const NAMES: ModuleNames = ModuleNames {
    bases: &[""],
    embedding: "token_embd",
    layers: "blk",
    mixer_norm: "attn_norm",
    qkv: &["attn_q", "attn_k", "attn_v"],
    head_norms: ["attn_q_norm", "attn_k_norm"],
    sinks: "attn_sinks.weight",
    attention_output: "attn_output",
    delta_net: DeltaNetNames {
        inputs: &["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"],
        conv: "ssm_conv1d",
        decay_rates: "ssm_a",
        has_log_rates: false,
        decay_biases: "ssm_dt.bias",
        norm: "ssm_norm",
        output: "ssm_out",
    },
    short_conv: ["shortconv.in_proj", "shortconv.conv", "shortconv.out_proj"],
    mlp_norm: "ffn_norm",
    mlp: MlpNames { up: &["ffn_gate", "ffn_up"], down: "ffn_down" },
    experts: &[
        ExpertNames::modules("ffn_gate_inp", &["ffn_gate_exps", "ffn_up_exps"], "ffn_down_exps"),
        ExpertNames::modules("ffn_gate_inp", &["ffn_gate_up_exps"], "ffn_down_exps"),
        // Mixtral's first files have these.
        ExpertNames::modules("ffn_gate_inp", &["ffn_gate.{}", "ffn_up.{}"], "ffn_down.{}"),
    ],
    shared_expert: MlpNames { up: &["ffn_gate_shexp", "ffn_up_shexp"], down: "ffn_down_shexp" },
    shared_expert_gate: "ffn_gate_inp_shexp",
    post_norms: ["post_attention_norm", "post_ffw_norm"],
    gemma4: Gemma4Names {
        per_layer_embedding: ["per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm"],
        per_layer_input: ["inp_gate", "proj", "post_norm"],
        output_scale: "layer_output_scale.weight",
        parallel_norms: ["post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"],
        router_scale: "ffn_gate_inp.scale",
        expert_scales: "ffn_down_exps.scale",
    },
    final_norm: "output_norm",
    outputs: &["output"],
};

/// Changes a description from a folder's tensors to those of this file.
pub(super) fn adapt(keys: &Keys<'_>, model: &mut Description) {
    let has = |tensor| keys.any_layer_has(tensor);
    model.names = NAMES;
    if has("attn_qkv_gate.weight") {
        model.names.delta_net.inputs = &["attn_qkv_gate", "ssm_beta_alpha"];
    }
    // In Qwen3.5, whose attention is gated, this is the name of a delta net's input.
    if has("attn_qkv.weight") && !model.has_attention_gates {
        model.names.qkv = &["attn_qkv"];
    }
    // No key says which modules have a bias.
    model.biases = Biases {
        qkv: has("attn_q.bias") || has("attn_qkv.bias"),
        attention_output: has("attn_output.bias"),
        mlp: has("ffn_down.bias") || has("ffn_down_exps.bias"),
        output: keys.has_tensor("output.bias"),
    };
    // The converter has added the offset to the weights, and has reordered the value heads of a delta net.
    model.norm_offset = 0.0;
    for layer in &mut model.layers {
        if let MixerKind::DeltaNet { heads, .. } = &mut layer.mixer {
            heads.is_tiled = true;
        }
    }
}

/// Refuses what `--fuse-qkv` writes, in an architecture that has to read the three projections in different ways.
pub(super) fn refuse_fused_qkv(model: &Description) -> Result<(), String> {
    match model.names.qkv {
        [_] => {
            Err("attn_qkv is not supported in this architecture; convert the model without --fuse-qkv"
                .to_owned())
        }
        _ => Ok(()),
    }
}

/// Converters write little that a model does not need, so any other unused tensor means a variant that is not
/// implemented.
pub(super) fn check_all_are_used(
    keys: &Keys<'_>,
    layers: &[LayerDescription],
    weights: &Weights,
) -> Result<(), String> {
    let tensors = weights.matrices.iter().chain(weights.vectors.iter().map(|vector| &vector.fused));
    let used: HashSet<_> = tensors.flat_map(|fused| &fused.parts).map(|part| part.name.as_str()).collect();
    let is_spare = |name: &str| {
        let (index, tensor) = name.strip_prefix("blk.")?.split_once('.')?;
        let index: usize = index.parse().ok()?;
        Some(layers.get(index).map_or(index < keys.blocks, |layer| {
            // Gemma 4 was published with these tensors even in the layers that reuse another's keys and values.
            layer.kv_source == KvSource::EarlierLayer
                && ["attn_k.weight", "attn_k_norm.weight", "attn_v.weight"].contains(&tensor)
        }))
    };
    let is_known = |name: &str| used.contains(name) || keys.was_read(name) || is_spare(name) == Some(true);
    match keys.header.tensor_names().filter(|name| !is_known(name)).min() {
        Some(name) => Err(format!("the tensor {name} is not supported in this architecture")),
        None => Ok(()),
    }
}
