//! The keys that mean the same in every architecture.

use serde_json::{Value, json};

use crate::families::config::ModelConfig;
use crate::families::description::Description;
use crate::families::gguf::keys::Keys;
use crate::families::gguf::{rope, tensors};

pub(super) type Family = fn(&ModelConfig<'_>) -> Result<Description, String>;

/// Each setting of `config.json`, with its key.
const SETTINGS: [(&str, &str); 11] = [
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("max_position_embeddings", "context_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
];

/// Describes the file's model as one of `family`. `config` has the settings that are particular to the architecture,
/// and they take the place of the common ones. A setting whose key is absent is null, so that the family's defaults,
/// which are those of `transformers`, do not apply.
pub(super) fn describe_as(family: Family, keys: &Keys<'_>, mut config: Value) -> Result<Description, String> {
    for (name, key) in SETTINGS {
        if config.get(name).is_none() {
            config[name] = keys.setting(name, key)?;
        }
    }
    if config.get("rope_parameters").is_none() {
        config["rope_parameters"] = rope::parameters(keys)?;
    }
    let embedding = keys.header.tensor_shape("token_embd.weight");
    config["vocab_size"] = embedding.ok_or("the tensor token_embd.weight is missing")?[0].into();
    config["num_hidden_layers"] = keys.layers.into();
    config["tie_word_embeddings"] = (!keys.has_tensor("output.weight")).into();

    let mut model = family(&ModelConfig::new(config, &|_| false)).map_err(|cause| keys.reword(&cause))?;
    rope::adapt(keys, &mut model.ropes)?;
    tensors::adapt(keys, &mut model);
    Ok(model)
}

/// The size of a head, as far as the keys give one.
pub(super) fn head_dim(keys: &Keys<'_>) -> Result<Option<u64>, String> {
    Ok(keys.get("attention.key_length")?.or(width_per_head(keys)?))
}

pub(super) fn width_per_head(keys: &Keys<'_>) -> Result<Option<u64>, String> {
    let (width, heads) =
        (keys.get::<u64>("embedding_length")?, keys.common("attention.head_count", |_| true)?);
    Ok(width.zip(heads.as_u64()).and_then(|(width, heads)| width.checked_div(heads)))
}

/// Refuses a key that would change the result, unless the architecture has read it or its value changes nothing.
pub(super) fn check_unread_keys(keys: &Keys<'_>, model: &Description) -> Result<(), String> {
    let (heads, sliding_heads) = (model.sizes.heads, model.sliding_heads.unwrap_or(model.sizes.heads));
    let rotated_dims: Vec<_> = model.ropes.iter().map(|rope| 2 * rope.frequencies.len()).collect();
    let neutral_values = [
        ("attention.causal", json!(true)),
        ("attention.clamp_kqv", json!(0.0)),
        ("attention.key_length_swa", json!(sliding_heads.dim)),
        ("attention.max_alibi_bias", json!(0.0)),
        ("attention.rope_pattern", json!(true)),
        ("attention.scale", json!(0.0)),
        ("attention.shared_kv_layers", json!(0)),
        ("attention.sliding_window", json!(0)),
        ("attention.temperature_scale", json!(0.0)),
        ("attention.value_length", json!(heads.dim)),
        ("attention.value_length_swa", json!(sliding_heads.dim)),
        ("attn_logit_softcapping", json!(0.0)),
        ("embedding_scale", json!(1.0)),
        // This is the number of softmax.
        ("expert_gating_func", json!(1)),
        ("expert_group_count", json!(1)),
        ("expert_weights_norm", json!(true)),
        ("expert_weights_scale", json!(1.0)),
        ("final_logit_softcapping", json!(0.0)),
        ("logit_scale", json!(1.0)),
        ("residual_scale", json!(1.0)),
        ("rope.dimension_count", json!(rotated_dims.first())),
        ("rope.dimension_count_swa", json!(rotated_dims.last())),
        ("rope.freq_base_swa", keys.value("rope.freq_base")?),
        ("rope.scaling.yarn_ext_factor", json!(1.0)),
    ];
    for (key, neutral) in neutral_values.into_iter().filter(|(key, _)| !keys.was_read(key)) {
        let value = keys.common(key, |_| true)?;
        if !value.is_null() && value != neutral {
            return Err(keys.error(key, &format!("is supported in this model only where it is {neutral}")));
        }
    }
    match keys.header.settings.get("prism.hadamard.version") {
        Some(_) => {
            Err("prism.hadamard.version says that the weights are rotated, which is not supported".to_owned())
        }
        None => Ok(()),
    }
}
