//! Qwen2 and Qwen3, with or without experts, and the hybrid Qwen3.5.

use bulkhead_kernels::{Activation, DeltaHeads};
use serde_json::json;

use crate::families::base::{attention_biases, base_description, with_ropes};
use crate::families::config::{MAX_COUNT, MAX_WIDTH, ModelConfig};
use crate::families::description::{Biases, DenseBesideExperts, Description, MixerKind};
use crate::families::rope;

const EXPERT_SETTINGS: [&str; 2] = ["num_experts_per_tok", "moe_intermediate_size"];

pub(super) fn qwen2(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({ "max_position_embeddings": 32_768, "sliding_window": 4096 }));
    if !config.json["dual_chunk_attention_config"].is_null() {
        return Err("dual_chunk_attention_config is not supported".to_owned());
    }
    let mut model = base_description(config)?;
    model.biases = Biases { qkv: true, ..Biases::default() };
    let first_sliding = config.get("max_window_layers")?.unwrap_or(28);
    model.read_sliding_layers(config, |index| index >= first_sliding)?;
    if !config.flag("use_sliding_window", false)? {
        model.window_tokens = None;
    }
    Ok(model)
}

pub(super) fn qwen3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({ "head_dim": 128 }));
    Ok(Description { has_head_norms: true, biases: attention_biases(config)?, ..qwen2(config)? })
}

/// Its rope has three axes, for images and video. In text all three have the token's position.
pub(super) fn qwen3_vl(config: &ModelConfig<'_>) -> Result<Description, String> {
    qwen3(&config.with_defaults(json!({ "max_position_embeddings": 128_000, "rope_theta": 500_000 })))
}

pub(super) fn qwen3_moe(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 4,
        "head_dim": null,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }));
    // Published checkpoints have this setting, but this family's window holds for every layer.
    config.json["max_window_layers"] = 0.into();
    let mut model = qwen3(&config)?;
    model.read_experts(&config, EXPERT_SETTINGS, DenseBesideExperts::Absent)?;
    let renormalizes = config.flag("norm_topk_prob", false)?;
    let interval = config.size("decoder_sparse_step", Some(1), MAX_COUNT)?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.experts.take_if(|_| dense_layers.contains(&index) || !(index + 1).is_multiple_of(interval));
        layer.experts.iter_mut().for_each(|experts| experts.renormalizes = renormalizes);
    }
    Ok(model)
}

/// Three layers in four have a gated delta net in place of attention.
pub(super) fn qwen3_5(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(
        json!({ "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768 }),
    );
    let mut sizes = config.sizes()?;
    let rope = rope::read(config, &mut sizes, Some(0.25))?;
    let mut model = Description {
        biases: attention_biases(config)?,
        norm_offset: 1.0,
        has_head_norms: true,
        has_attention_gates: true,
        ..with_ropes(config, sizes, vec![rope])?
    };
    if model.activation != Activation::Silu {
        return Err("hidden_act is supported for this family only where it is silu".to_owned());
    }
    let taps = config.size("linear_conv_kernel_dim", Some(4), MAX_COUNT)?;
    let interval = config.size("full_attention_interval", Some(4), MAX_COUNT)?;
    let delta_net = ("linear_attention", MixerKind::DeltaNet { heads: delta_heads(config)?, taps });
    model.read_layer_types(config, delta_net, |index| !(index + 1).is_multiple_of(interval))?;
    Ok(model)
}

pub(super) fn qwen3_5_moe(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
    }));
    let shared_width = config.even_size("shared_expert_intermediate_size", Some(512), MAX_WIDTH)?;
    config.json["intermediate_size"] = shared_width.into();
    let mut model = qwen3_5(&config)?;
    model.read_experts(&config, EXPERT_SETTINGS, DenseBesideExperts::SharedExpert)?;
    Ok(model)
}

fn delta_heads(config: &ModelConfig<'_>) -> Result<DeltaHeads, String> {
    let keys = config.size("linear_num_key_heads", Some(16), MAX_COUNT)?;
    let values = config.size("linear_num_value_heads", Some(32), MAX_COUNT)?;
    if !values.is_multiple_of(keys) {
        return Err(format!("linear_num_key_heads ({keys}) must divide linear_num_value_heads ({values})"));
    }
    Ok(DeltaHeads {
        keys,
        values,
        key_dim: config.even_size("linear_key_head_dim", Some(128), MAX_COUNT)?,
        value_dim: config.even_size("linear_value_head_dim", Some(128), MAX_COUNT)?,
        is_tiled: false,
    })
}
