//! What is particular to each architecture: its own keys, and the constants that llama.cpp has in place of keys.

use bulkhead_checkpoint::Layout;
use serde_json::{Map, Value, json};

use crate::families::config::MAX_WIDTH;
use crate::families::description::Description;
use crate::families::gguf::config::{Family, describe_as, head_dim, width_per_head};
use crate::families::gguf::keys::Keys;
use crate::families::gguf::rope;
use crate::families::gguf::tensors::refuse_fused_qkv;
use crate::families::{gemma, gpt_oss, granite, lfm2, llama, mistral, qwen};

type Describe = fn(&Keys<'_>) -> Result<Description, String>;

/// By `general.architecture`.
pub(super) const ARCHITECTURES: [(&str, Describe); 17] = [
    ("gemma2", gemma2),
    ("gemma3", gemma3),
    ("gemma4", gemma4),
    ("gpt-oss", gpt_oss),
    ("granite", granite),
    ("granitemoe", granite),
    ("lfm2", lfm2),
    ("llama", llama),
    ("mistral3", mistral3),
    ("phi3", phi3),
    ("qwen2", |keys| describe_as(qwen::qwen2, keys, json!({}))),
    ("qwen3", |keys| describe_as(qwen::qwen3, keys, json!({}))),
    ("qwen35", |keys| qwen35(qwen::qwen3_5, keys)),
    ("qwen35moe", |keys| qwen35(qwen::qwen3_5_moe, keys)),
    ("qwen3moe", |keys| describe_as(qwen::qwen3_moe, keys, json!({ "norm_topk_prob": true }))),
    ("qwen3vl", |keys| describe_as(qwen::qwen3_vl, keys, json!({}))),
    ("smollm3", smollm3),
];

const KV_HEADS: &str = "attention.head_count_kv";
const WINDOW: &str = "attention.sliding_window";

/// The files of Mistral and Mixtral have this architecture too.
fn llama(keys: &Keys<'_>) -> Result<Description, String> {
    let family = if has_experts(keys)? { mistral::mixtral } else { llama::llama };
    with_permuted_heads(describe_as(family, keys, json!({}))?)
}

fn smollm3(keys: &Keys<'_>) -> Result<Description, String> {
    let config = json!({ "no_rope_layers": keys.per_layer::<u8>("attention.rope_pattern")? });
    with_permuted_heads(describe_as(llama::smollm3, keys, config)?)
}

fn mistral3(keys: &Keys<'_>) -> Result<Description, String> {
    let mut rope = rope::parameters(keys)?;
    rope["llama_4_scaling_beta"] = keys.factor("attention.temperature_scale")?.into();
    with_permuted_heads(describe_as(mistral::ministral3, keys, json!({ "rope_parameters": rope }))?)
}

fn granite(keys: &Keys<'_>) -> Result<Description, String> {
    let usual_scale = head_dim(keys)?.map(|dim| (dim as f32).sqrt().recip());
    let config = json!({
        "attention_multiplier": keys.factor("attention.scale")?.or(usual_scale),
        "embedding_multiplier": keys.factor("embedding_scale")?,
        "residual_multiplier": keys.factor("residual_scale")?,
        "logits_scaling": keys.factor("logit_scale")?,
    });
    let family = if has_experts(keys)? { granite::granite_moe } else { granite::granite };
    let mut model = describe_as(family, keys, config)?;
    // In this architecture the key says whether there is any rope.
    if keys.get("rope.scaling.finetuned")? == Some(false) {
        model.layers.iter_mut().for_each(|layer| layer.rope = None);
    }
    with_permuted_heads(model)
}

fn phi3(keys: &Keys<'_>) -> Result<Description, String> {
    let config = json!({
        "partial_rotary_factor": rope::fraction(keys, head_dim(keys)?)?,
        "sliding_window": keys.get::<usize>(WINDOW)?,
    });
    let mut model = describe_as(llama::phi3, keys, config)?;
    model.names.mlp.up = &["ffn_up"];
    Ok(model)
}

fn gpt_oss(keys: &Keys<'_>) -> Result<Description, String> {
    let mut rope = rope::parameters(keys)?;
    // The published models do not truncate, and their first files have no key that says so.
    if rope["truncate"].is_null() {
        rope["truncate"] = false.into();
    }
    let config = json!({
        "rope_parameters": rope,
        "intermediate_size": keys.setting("intermediate_size", "expert_feed_forward_length")?,
        "sliding_window": keys.get::<usize>(WINDOW)?,
        "layer_types": layer_types("sliding_attention", &sliding_layers(keys, 2)?),
    });
    let mut model = describe_as(gpt_oss::gpt_oss, keys, config)?;
    model.names.mlp_norm = "post_attention_norm";
    Ok(model)
}

fn qwen35(family: Family, keys: &Keys<'_>) -> Result<Description, String> {
    let value_heads = keys.setting("linear_num_value_heads", "ssm.time_step_rank")?;
    let value_width = keys.setting("linear_value_head_dim", "ssm.inner_size")?;
    let value_dim = match value_width.as_u64().zip(value_heads.as_u64()) {
        Some((width, heads)) if heads > 0 && width.is_multiple_of(heads) => width / heads,
        _ => return Err(keys.error("ssm.inner_size", "must be a multiple of ssm.time_step_rank")),
    };
    let recurrent = flags(keys, "attention.recurrent_layers")?;
    let config = json!({
        "partial_rotary_factor": rope::fraction(keys, head_dim(keys)?)?,
        "linear_conv_kernel_dim": keys.setting("linear_conv_kernel_dim", "ssm.conv_kernel")?,
        "linear_num_key_heads": keys.setting("linear_num_key_heads", "ssm.group_count")?,
        "linear_key_head_dim": keys.setting("linear_key_head_dim", "ssm.state_size")?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
        "full_attention_interval": keys.setting("full_attention_interval", "full_attention_interval")?,
        "layer_types": recurrent.map(|recurrent| layer_types("linear_attention", &recurrent)),
    });
    let mut model = describe_as(family, keys, config)?;
    model.names.mlp_norm = "post_attention_norm";
    Ok(model)
}

/// A layer with a convolution is one that has no key heads.
fn lfm2(keys: &Keys<'_>) -> Result<Description, String> {
    let kv_heads = keys.per_layer::<usize>(KV_HEADS)?.ok_or_else(|| keys.error(KV_HEADS, "is missing"))?;
    let is_conv: Vec<_> = kv_heads.iter().map(|&heads| heads == 0).collect();
    keys.blame("num_key_value_heads", KV_HEADS);
    let config = json!({
        "num_key_value_heads": keys.common(KV_HEADS, |index| !is_conv[index])?,
        "layer_types": layer_types("conv", &is_conv),
        "conv_L_cache": keys.setting("conv_L_cache", "shortconv.l_cache")?,
        "norm_eps": keys.setting("norm_eps", "attention.layer_norm_rms_epsilon")?,
        "block_auto_adjust_ff_dim": false,
    });
    let mut model = describe_as(lfm2::lfm2, keys, config)?;
    model.names.final_norm = "token_embd_norm";
    Ok(model)
}

/// The first files of Gemma 2 lack the keys that have a default here.
fn gemma2(keys: &Keys<'_>) -> Result<Description, String> {
    let config = json!({
        "query_pre_attn_scalar": gemma_score_divisor(keys, 46)?,
        "attn_logit_softcapping": keys.factor("attn_logit_softcapping")?.unwrap_or(50.0),
        "final_logit_softcapping": keys.factor("final_logit_softcapping")?.unwrap_or(30.0),
        "sliding_window": keys.get::<usize>(WINDOW)?.unwrap_or(4096),
        "layer_types": layer_types("sliding_attention", &sliding_layers(keys, 2)?),
    });
    describe_as(gemma::gemma2, keys, config)
}

fn gemma3(keys: &Keys<'_>) -> Result<Description, String> {
    let window = keys.get::<usize>(WINDOW)?.filter(|&tokens| tokens > 0);
    let sliding = if window.is_some() { sliding_layers(keys, 6)? } else { vec![false; keys.layers] };
    let config = json!({
        "query_pre_attn_scalar": gemma_score_divisor(keys, 62)?,
        "final_logit_softcapping": keys.factor("final_logit_softcapping")?,
        "rope_parameters": rope::parameters_by_layer_type(keys)?,
        "sliding_window": window,
        "layer_types": layer_types("sliding_attention", &sliding),
    });
    describe_as(gemma::gemma3, keys, config)
}

fn gemma4(keys: &Keys<'_>) -> Result<Description, String> {
    let sliding = sliding_layers(keys, 6)?;
    if sliding[keys.layers - 1] {
        return Err(keys.error("attention.sliding_window_pattern", "must give the last layer full attention"));
    }
    let full_layers: Vec<_> = (0..keys.layers).filter(|&index| !sliding[index]).collect();
    let full_heads = json!({
        "head_dim": keys.get::<usize>("attention.key_length")?,
        "num_key_value_heads": keys.common(KV_HEADS, |index| !sliding[index])?,
    });
    keys.blame("num_key_value_heads", KV_HEADS);
    let mlp_widths = mlp_widths(keys)?;
    let config = json!({
        "intermediate_size": mlp_widths[0],
        "head_dim": keys.setting("head_dim", "attention.key_length_swa")?,
        "num_key_value_heads": keys.common(KV_HEADS, |index| sliding[index])?,
        "per_layer_config": Map::from_iter(full_layers.iter().map(|index| (index.to_string(), full_heads.clone()))),
        "attention_k_eq_v": !keys.has_tensor(&format!("blk.{}.attn_v.weight", full_layers[0])),
        "num_kv_shared_layers": keys.setting("num_kv_shared_layers", "attention.shared_kv_layers")?,
        "hidden_size_per_layer_input": keys.setting("hidden_size_per_layer_input", "embedding_length_per_layer_input")?,
        "enable_moe_block": has_experts(keys)?,
        "top_k_experts": keys.setting("top_k_experts", "expert_used_count")?,
        "final_logit_softcapping": keys.factor("final_logit_softcapping")?,
        "rope_parameters": rope::parameters_by_layer_type(keys)?,
        "sliding_window": keys.get::<usize>(WINDOW)?,
        "layer_types": layer_types("sliding_attention", &sliding),
    });
    let mut model = describe_as(gemma::gemma4, keys, config)?;
    model.layers.iter_mut().zip(mlp_widths).for_each(|(layer, width)| layer.mlp_width = width);
    model.has_output_scales = keys.any_layer_has(model.names.gemma4.output_scale);
    refuse_fused_qkv(&model).map(|()| model)
}

/// No key has `query_pre_attn_scalar`. It is the size of a head in all but the 27B models, which llama.cpp knows by
/// their number of layers.
fn gemma_score_divisor(keys: &Keys<'_>, layers_in_27b: usize) -> Result<Option<u64>, String> {
    if keys.layers == layers_in_27b { width_per_head(keys) } else { head_dim(keys) }
}

fn mlp_widths(keys: &Keys<'_>) -> Result<Vec<usize>, String> {
    let key = "feed_forward_length";
    let is_valid = |width: &usize| (2..=MAX_WIDTH).contains(width) && width.is_multiple_of(2);
    let widths = keys.per_layer::<usize>(key)?.filter(|widths| widths.iter().all(is_valid));
    widths.ok_or_else(|| keys.error(key, &format!("must be even and from 2 to {MAX_WIDTH}")))
}

/// For Llama's relatives, the converter reorders the rows of each query and key head.
fn with_permuted_heads(model: Description) -> Result<Description, String> {
    refuse_fused_qkv(&model)?;
    Ok(Description { qk_layout: Layout::InterleavedRope(model.sizes.heads.dim), ..model })
}

fn has_experts(keys: &Keys<'_>) -> Result<bool, String> {
    Ok(keys.get::<usize>("expert_count")? > Some(0))
}

/// The key has a flag for each layer, or else a period whose last layer has full attention.
fn sliding_layers(keys: &Keys<'_>, default_period: usize) -> Result<Vec<bool>, String> {
    let key = "attention.sliding_window_pattern";
    if keys.value(key)?.is_array() {
        return flags(keys, key).map(Option::unwrap_or_default);
    }
    let period = keys.get(key)?.unwrap_or(default_period);
    Ok((1..=keys.layers).map(|number| !number.is_multiple_of(period)).collect())
}

fn flags(keys: &Keys<'_>, key: &'static str) -> Result<Option<Vec<bool>>, String> {
    Ok(keys.per_layer::<u8>(key)?.map(|flags| flags.iter().map(|&flag| flag != 0).collect()))
}

fn layer_types(name: &str, is_of_type: &[bool]) -> Value {
    is_of_type.iter().map(|&is_of_type| if is_of_type { name } else { "full_attention" }).collect()
}
