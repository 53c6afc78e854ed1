//! The settings of rotary positions, wherever a version of `transformers` has put them.

use std::f32::consts::TAU;

use bulkhead_checkpoint::unsupported;
use serde_json::{Map, Value};

use crate::architecture::{Rope, Shape};
use crate::families::config::{MAX_TOKENS, ModelConfig};

const KINDS: [&str; 4] = ["default", "linear", "llama3", "longrope"];
const DEFAULT_THETA: f32 = 10_000.0;
const TRAINED_TOKENS: &str = "original_max_position_embeddings";

/// Reads a model's rope, and shortens the context in `shape` if the frequencies hold for only part of it.
pub(super) fn read(
    config: &ModelConfig<'_>,
    shape: &mut Shape,
    default_fraction: Option<f32>,
) -> Result<Rope, String> {
    config.refuse_flag("rope_interleaved", true)?;
    let json = merged_settings(config)?;
    let rope = ModelConfig::new(&json, config.has_tensor);

    let fraction = rope.positive("partial_rotary_factor", default_fraction.or(Some(1.0)))?;
    let dim = (shape.heads.dim as f32 * fraction) as usize;
    if fraction > 1.0 || dim == 0 || !dim.is_multiple_of(2) || (default_fraction.is_none() && fraction != 1.0)
    {
        return Err(format!(
            "partial_rotary_factor {fraction} is not supported for this family and head size"
        ));
    }
    let theta = rope.positive("rope_theta", Some(DEFAULT_THETA))?;
    let unscaled = (0..dim).step_by(2).map(|i| theta.powf(i as f32 / dim as f32).recip());

    let mut amplitude = 1.0;
    let frequencies = match rope.get::<String>("rope_type")?.as_deref() {
        None | Some("default") => unscaled.collect(),
        Some("linear") => {
            let factor = rope.positive("factor", None)?;
            unscaled.map(|frequency| frequency / factor).collect()
        }
        // Wavelengths that are long compared with the trained context are stretched, short ones are kept, and those
        // in between are blended.
        Some("llama3") => {
            let (factor, trained) = (rope.positive("factor", None)?, rope.positive(TRAINED_TOKENS, None)?);
            let (low, high) =
                (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            if high < low {
                return Err(format!("high_freq_factor ({high}) is below low_freq_factor ({low})"));
            }
            let kept = |frequency: f32| ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            unscaled
                .map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor))
                .collect()
        }
        // Past the trained context, LongRoPE changes every frequency, which would spoil the keys that are already
        // in pages. So the context ends there.
        Some("longrope" | "su") => {
            let (trained, factors) =
                (rope.size(TRAINED_TOKENS, None, MAX_TOKENS)?, rope.require::<Vec<f32>>("short_factor")?);
            if factors.len() != dim / 2 || !factors.iter().all(|&factor| factor > 0.0) {
                return Err(format!("short_factor must be {} positive numbers", dim / 2));
            }
            let stretch =
                rope.positive("factor", Some(shape.context_tokens as f32 / trained as f32))?.max(1.0);
            amplitude =
                rope.positive("attention_factor", Some((1.0 + stretch.log(trained as f32)).sqrt()))?;
            shape.context_tokens = shape.context_tokens.min(trained);
            unscaled.zip(factors).map(|(frequency, factor)| frequency / factor).collect()
        }
        Some(other) => return Err(unsupported("the rope type", other, KINDS)),
    };
    Ok(Rope { frequencies, amplitude })
}

/// Reads `rope_theta` for a family whose rope cannot be scaled, and refuses any scaling.
pub(super) fn plain_theta(config: &ModelConfig<'_>) -> Result<f32, String> {
    let json = merged_settings(config)?;
    let rope = ModelConfig::new(&json, config.has_tensor);
    match rope.get::<String>("rope_type")?.as_deref() {
        None | Some("default") => rope.positive("rope_theta", Some(DEFAULT_THETA)),
        Some(other) => Err(unsupported("for this family, the rope type", other, ["default"])),
    }
}

/// Gathers all the settings of rope under their newest names. If a setting appears twice, the place that this
/// function reads later wins.
fn merged_settings(config: &ModelConfig<'_>) -> Result<Value, String> {
    let older_names = [("rotary_emb_base", "rope_theta"), ("rotary_pct", "partial_rotary_factor")];
    let mut settings = Map::new();
    let mut set = |name: &str, value: &Value| {
        _ = (!value.is_null()).then(|| settings.insert(name.into(), value.clone()))
    };
    for (older, name) in older_names {
        set(name, &config.json[name]);
        set(name, &config.json[older]);
    }
    for table in ["rope_parameters", "rope_scaling"] {
        let table_settings: Map<String, Value> = config.get(table)?.unwrap_or_default();
        if let Some((name, _)) = table_settings.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("{table} has settings for {name} alone, which is not supported"));
        }
        set("rope_type", &config.json[table]["type"]);
        table_settings.iter().for_each(|(name, value)| set(name, value));
    }
    set(TRAINED_TOKENS, &config.json[TRAINED_TOKENS]);
    Ok(settings.into())
}
