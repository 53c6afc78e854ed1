//! The keys and tensors that describe rotary positions.

use serde_json::{Value, json};

use crate::architecture::Rope;
use crate::families::gguf::keys::Keys;

const DEFAULT_THETA: f32 = 10_000.0;
const TRAINED_TOKENS: &str = "original_max_position_embeddings";

/// The divisor that the converter gives to a frequency of Gemma 4 that is zero.
const STOPPING_DIVISOR: f32 = 1e30;

/// The `rope_parameters` of `config.json`.
pub(super) fn parameters(keys: &Keys<'_>) -> Result<Value, String> {
    let factor = keys.factor("rope.scaling.factor")?.or(keys.factor("rope.scale_linear")?);
    let mut rope = json!({
        "rope_theta": theta(keys, "rope.freq_base")?,
        "factor": factor.unwrap_or(1.0),
        TRAINED_TOKENS: keys.setting(TRAINED_TOKENS, "rope.scaling.original_context_length")?,
        "short_factor": keys.divisors("short_factor", "rope_factors_short.weight")?,
        "long_factor": keys.divisors("long_factor", "rope_factors_long.weight")?,
    });
    let kind = keys.get::<String>("rope.scaling.type")?;
    // Phi-3's files name no type.
    let has_long_rope = !rope["short_factor"].is_null() || !rope["long_factor"].is_null();
    rope["rope_type"] = match if has_long_rope { "longrope" } else { kind.as_deref().unwrap_or("linear") } {
        "none" => "default",
        "linear" => "linear",
        "longrope" => {
            // The file has the amplitude in a key that `adapt` reads.
            rope["attention_factor"] = 1.into();
            "longrope"
        }
        "yarn" => {
            add_yarn(keys, &mut rope)?;
            "yarn"
        }
        _ => return Err(keys.error("rope.scaling.type", "must be none, linear, yarn or longrope")),
    }
    .into();
    Ok(rope)
}

/// Like [`parameters`], for Gemma, whose sliding layers have a rope of their own that is never scaled.
pub(super) fn parameters_by_layer_type(keys: &Keys<'_>) -> Result<Value, String> {
    let sliding = json!({ "rope_theta": theta(keys, "rope.freq_base_swa")? });
    Ok(json!({ "full_attention": parameters(keys)?, "sliding_attention": sliding }))
}

/// The `partial_rotary_factor` of a family that may rotate only part of each head.
pub(super) fn fraction(keys: &Keys<'_>, head_dim: Option<u64>) -> Result<f64, String> {
    let key = "rope.dimension_count";
    match keys.get::<u64>(key)?.zip(head_dim).filter(|(rotated, dim)| rotated != dim) {
        None => Ok(1.0),
        // The family multiplies again and rounds down, so the half keeps it from losing a dimension.
        Some((rotated, dim)) if (2..dim).contains(&rotated) && rotated.is_multiple_of(2) => {
            Ok((rotated as f64 + 0.5) / dim as f64)
        }
        Some((_, dim)) => Err(keys.error(key, &format!("must be even and from 2 to {dim}"))),
    }
}

/// Applies what `config.json` has no setting for. Llama 3's scaling and Gemma 4's stopped frequencies come as a
/// divisor for each frequency, which does not concern a rope for sliding layers.
pub(super) fn adapt(keys: &Keys<'_>, ropes: &mut [Rope]) -> Result<(), String> {
    let amplitude = keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    ropes.iter_mut().for_each(|rope| rope.amplitude *= amplitude);
    let Some(Rope { frequencies, long: None, .. }) = ropes.first_mut() else { return Ok(()) };
    let Some(divisors) = keys.divisors("rope_freqs", "rope_freqs.weight")? else { return Ok(()) };
    if divisors.len() != frequencies.len() {
        return Err(format!("the tensor rope_freqs.weight must have {} numbers", frequencies.len()));
    }
    for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
        *frequency = if divisor < STOPPING_DIVISOR { *frequency / divisor } else { 0.0 };
    }
    Ok(())
}

fn theta(keys: &Keys<'_>, key: &'static str) -> Result<f32, String> {
    Ok(keys.factor(key)?.unwrap_or(DEFAULT_THETA))
}

fn add_yarn(keys: &Keys<'_>, rope: &mut Value) -> Result<(), String> {
    rope["beta_fast"] = keys.factor("rope.scaling.yarn_beta_fast")?.into();
    rope["beta_slow"] = keys.factor("rope.scaling.yarn_beta_slow")?.into();
    rope["truncate"] = keys.get::<bool>("rope.scaling.yarn_truncate")?.into();
    rope["mscale"] = 1.into();
    rope["mscale_all_dim"] = keys.factor("rope.scaling.yarn_log_multiplier")?.into();
    // The converter fills this key from `attention_factor`, which is the amplitude, or else from `attn_factor`, which
    // `transformers` and llama.cpp both ignore. YaRN sharpens attention, so a number below 1 is the second.
    let amplitude = keys.factor("rope.scaling.yarn_attn_factor")?;
    rope["attention_factor"] = amplitude.filter(|&amplitude| amplitude >= 1.0).into();
    Ok(())
}
