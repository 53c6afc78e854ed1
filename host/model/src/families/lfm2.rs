//! Liquid AI's LFM2, in which most layers have a short convolution in place of attention.

use serde_json::json;

use crate::families::base::base_description;
use crate::families::config::{MAX_COUNT, MAX_WIDTH, ModelConfig};
use crate::families::description::{Description, MixerKind};
use crate::families::names::{MlpNames, ModuleNames, NAMES};

const LFM2_NAMES: ModuleNames = ModuleNames {
    mixer_norm: "operator_norm",
    head_norms: ["self_attn.q_layernorm", "self_attn.k_layernorm"],
    attention_output: "self_attn.out_proj",
    mlp_norm: "ffn_norm",
    mlp: MlpNames { up: &["feed_forward.w1", "feed_forward.w3"], down: "feed_forward.w2" },
    final_norm: "embedding_norm",
    ..NAMES
};

pub(super) fn lfm2(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rope_theta": 1e6,
        "intermediate_size": 12_288,
        "block_ffn_dim_multiplier": 1,
    }));
    config.json["intermediate_size"] = mlp_width(&config)?.into();
    let mut model = Description {
        names: LFM2_NAMES,
        is_tied: config.flag("tie_embedding", config.flag("tie_word_embeddings", true)?)?,
        normalization: config.normalization("norm_eps", 1e-5, false)?,
        has_head_norms: true,
        ..base_description(&config)?
    };
    let conv = MixerKind::ShortConv {
        taps: config.size("conv_L_cache", Some(3), MAX_COUNT)?,
        has_bias: config.flag("conv_bias", false)?,
    };
    let attention_layers: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    let is_conv = |index| attention_layers.as_ref().is_some_and(|layers| !layers.contains(&index));
    model.read_layer_types(&config, ("conv", conv), is_conv)?;
    Ok(model)
}

/// The settings give the width that an MLP without a gate would have, and a rule for narrowing it.
fn mlp_width(config: &ModelConfig<'_>) -> Result<usize, String> {
    let name = if config.json["block_ff_dim"].is_null() { "intermediate_size" } else { "block_ff_dim" };
    let width = config.size(name, None, MAX_WIDTH)?;
    if !config.flag("block_auto_adjust_ff_dim", true)? {
        return Ok(width);
    }
    let Some(multiplier) = config.get::<f64>("block_ffn_dim_multiplier")? else { return Ok(2 * width / 3) };
    let width = (multiplier * (2 * width / 3) as f64) as u32 as usize;
    Ok(width.next_multiple_of(config.size("block_multiple_of", Some(256), MAX_WIDTH)?))
}
