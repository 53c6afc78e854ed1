//! The settings of rotary positions, wherever a version of `transformers` has put them.

use std::f32::consts::TAU;

use bulkhead_checkpoint::unsupported;
use bulkhead_kernels::ScaleGrowth;
use serde_json::{Map, Value};

use crate::architecture::{LongRope, Rope};
use crate::families::config::{MAX_TOKENS, ModelConfig};
use crate::families::description::Sizes;

const KINDS: [&str; 7] = ["default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"];
const DEFAULT_THETA: f32 = 10_000.0;
const TRAINED_TOKENS: &str = "original_max_position_embeddings";
const FRACTION: &str = "partial_rotary_factor";

/// Reads a model's rope, and lengthens the context in `sizes` if the rope is stretched further. If a family lets rope
/// rotate only part of each head, `default_fraction` is the part that it rotates by default.
pub(super) fn read(
    config: &ModelConfig<'_>,
    sizes: &mut Sizes,
    default_fraction: Option<f32>,
) -> Result<Rope, String> {
    config.refuse_flag("rope_interleaved", true)?;
    from_settings(&merged_settings(config)?, sizes.heads.dim, &mut sizes.context_tokens, default_fraction)
}

/// Reads Gemma's ropes for its layers with full and with sliding attention, whose heads have these dimensions.
pub(super) fn read_by_layer_type(
    config: &ModelConfig<'_>,
    [full_dim, sliding_dim]: [usize; 2],
    context_tokens: &mut usize,
) -> Result<Vec<Rope>, String> {
    let by_type = ModelConfig::new(
        config.get::<Map<_, _>>("rope_parameters")?.unwrap_or_default().into(),
        config.has_tensor,
    );
    let (mut full, mut sliding) = (Merged::default(), Merged::default());
    full.set("rope_theta", &config.positive("rope_theta", Some(1e6))?.into());
    full.set_table(&by_type, "full_attention")?;
    full.set_table(config, "rope_scaling")?;
    sliding.set("rope_theta", &config.json["rope_local_base_freq"]);
    sliding.set_table(&by_type, "sliding_attention")?;
    let ropes = [(full, full_dim), (sliding, sliding_dim)].into_iter();
    ropes
        .map(|(settings, dim)| from_settings(&settings.into_config(config), dim, context_tokens, None))
        .collect()
}

/// Reads `rope_theta` for a family whose rope cannot be scaled, and refuses any scaling.
pub(super) fn plain_theta(config: &ModelConfig<'_>) -> Result<f32, String> {
    let rope = merged_settings(config)?;
    match rope.get::<String>("rope_type")?.as_deref() {
        None | Some("default") => rope.positive("rope_theta", Some(DEFAULT_THETA)),
        Some(other) => Err(unsupported("for this family, the rope type", other, ["default"])),
    }
}

/// Reads how attention sharpens past the trained context, which Ministral 3 keeps among the settings of its rope.
pub(super) fn scale_growth(config: &ModelConfig<'_>) -> Result<Option<ScaleGrowth>, String> {
    let rope = merged_settings(config)?;
    if rope.get::<f32>("llama_4_scaling_beta")?.unwrap_or(0.0) == 0.0 {
        return Ok(None);
    }
    let rate = rope.positive("llama_4_scaling_beta", None)?;
    Ok(Some(ScaleGrowth { rate, period_tokens: rope.size(TRAINED_TOKENS, None, MAX_TOKENS)? }))
}

fn from_settings(
    rope: &ModelConfig<'_>,
    head_dim: usize,
    context_tokens: &mut usize,
    default_fraction: Option<f32>,
) -> Result<Rope, String> {
    let kind = rope.get("rope_type")?.unwrap_or_else(|| "default".to_owned());
    let fraction = rope.positive(FRACTION, default_fraction.or(Some(1.0)))?;
    let rotated_dim = (head_dim as f32 * fraction) as usize;
    // Proportional rope has a frequency for every pair of a head, and stops the slowest.
    let dim = if kind == "proportional" { head_dim } else { rotated_dim };
    if fraction > 1.0 || dim == 0 || !dim.is_multiple_of(2) || (default_fraction.is_none() && dim != head_dim)
    {
        return Err(format!("{FRACTION} {fraction} is not supported for this family and head size"));
    }
    let theta = rope.positive("rope_theta", Some(DEFAULT_THETA))?;
    let frequencies = (0..dim).step_by(2).map(|i| theta.powf(i as f32 / dim as f32).recip()).collect();
    let mut result = Rope { frequencies, amplitude: 1.0, long: None };

    match kind.as_str() {
        // Dynamic scaling begins only past the context.
        "default" | "dynamic" => {}
        "linear" => result.stretch(rope.positive("factor", None)?, |_, _| 0.0),
        "proportional" => {
            result.stretch(rope.positive("factor", Some(1.0))?, |_, _| 0.0);
            result.frequencies[rotated_dim / 2..].fill(0.0);
        }
        "llama3" => result.scale_as_llama3(rope)?,
        // Phi-3's first checkpoints called LongRoPE by the other two names.
        "yarn" if rope.json["short_factor"].is_null() => result.scale_as_yarn(rope, theta, context_tokens)?,
        "longrope" | "su" | "yarn" => result.scale_as_longrope(rope, *context_tokens)?,
        other => return Err(unsupported("the rope type", other, KINDS)),
    }
    Ok(result)
}

impl Rope {
    /// Blends each frequency with the same one divided by `factor`. `kept` gives the share of the original, from the
    /// frequency's index and the frequency itself.
    fn stretch(&mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) {
        for (index, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(index, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency * kept + *frequency * (1.0 - kept) / factor;
        }
    }

    /// Wavelengths that are long compared with the trained context are stretched, short ones are kept, and those in
    /// between are blended.
    fn scale_as_llama3(&mut self, rope: &ModelConfig<'_>) -> Result<(), String> {
        let (factor, trained) = (rope.positive("factor", None)?, rope.positive(TRAINED_TOKENS, None)?);
        let (low, high) = (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
        if high < low {
            return Err(format!("high_freq_factor ({high}) is below low_freq_factor ({low})"));
        }
        self.stretch(factor, |_, frequency| (trained * frequency / TAU - low) / (high - low));
        Ok(())
    }

    /// YaRN blends as Llama 3 does, but evenly over the frequencies' indices, and it also sharpens attention.
    fn scale_as_yarn(
        &mut self,
        rope: &ModelConfig<'_>,
        theta: f32,
        context_tokens: &mut usize,
    ) -> Result<(), String> {
        let trained = rope.size(TRAINED_TOKENS, Some(*context_tokens), MAX_TOKENS)? as f64;
        let implied_factor = rope.json.get(TRAINED_TOKENS).map(|_| (*context_tokens as f64 / trained) as f32);
        let factor = rope.positive("factor", implied_factor)?;
        // `transformers` takes 0 in these settings to mean that they are absent.
        let nonzero = |name| Ok::<_, String>(rope.get::<f32>(name)?.filter(|&value| value != 0.0));
        let pairs = self.frequencies.len() as f64;
        // The index of the frequency that makes this many turns within the trained context.
        let index_of = |turns: f32| pairs * (trained / f64::from(turns * TAU)).ln() / f64::from(theta).ln();
        let mut first = index_of(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = index_of(nonzero("beta_slow")?.unwrap_or(1.0));
        if rope.flag("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let ramp_len = if last == first { 0.001 } else { last - first };
        self.stretch(factor, |index, _| (1.0 - (index as f64 - first) / ramp_len) as f32);

        let sharpening = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weights = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
        let amplitude = weights.map_or(sharpening(1.0), |(own, all)| sharpening(own) / sharpening(all));
        self.amplitude = rope.positive("attention_factor", Some(amplitude))?;
        // Model cards say to switch YaRN on by adding its settings, and leave `max_position_embeddings` as it was.
        *context_tokens = (*context_tokens).max((trained * f64::from(factor)) as u32 as usize);
        Ok(())
    }

    /// LongRoPE has a divisor for each frequency, and another for sequences that are longer than the trained context.
    fn scale_as_longrope(&mut self, rope: &ModelConfig<'_>, context_tokens: usize) -> Result<(), String> {
        let short_tokens = rope.size(TRAINED_TOKENS, None, MAX_TOKENS)?;
        let divided_by = |name: &str| match rope.require::<Vec<f32>>(name)? {
            divisors
                if divisors.len() == self.frequencies.len()
                    && divisors.iter().all(|&divisor| divisor > 0.0) =>
            {
                Ok(self
                    .frequencies
                    .iter()
                    .zip(divisors)
                    .map(|(frequency, divisor)| frequency / divisor)
                    .collect())
            }
            _ => Err(format!("{name} must be {} positive numbers", self.frequencies.len())),
        };
        let frequencies = divided_by("short_factor")?;
        let long = (context_tokens > short_tokens).then(|| divided_by("long_factor")).transpose()?;
        let stretch = rope.positive("factor", Some(context_tokens as f32 / short_tokens as f32))?.max(1.0);
        *self = Self {
            frequencies,
            amplitude: rope
                .positive("attention_factor", Some((1.0 + stretch.log(short_tokens as f32)).sqrt()))?,
            long: long.map(|frequencies| LongRope { short_tokens, frequencies }),
        };
        Ok(())
    }
}

/// Gathers all the settings of rope under their newest names.
fn merged_settings<'a>(config: &ModelConfig<'a>) -> Result<ModelConfig<'a>, String> {
    let mut settings = Merged::default();
    for (older, name) in [("rotary_emb_base", "rope_theta"), ("rotary_pct", FRACTION)] {
        settings.set(name, &config.json[name]);
        settings.set(name, &config.json[older]);
    }
    settings.set_table(config, "rope_parameters")?;
    settings.set_table(config, "rope_scaling")?;
    settings.set(TRAINED_TOKENS, &config.json[TRAINED_TOKENS]);
    Ok(settings.into_config(config))
}

/// Settings from several places. If one is set twice, the later value wins.
#[derive(Default)]
struct Merged(Map<String, Value>);

impl Merged {
    fn set(&mut self, name: &str, value: &Value) {
        if !value.is_null() {
            self.0.insert(name.to_owned(), value.clone());
        }
    }

    fn set_table(&mut self, config: &ModelConfig<'_>, table: &str) -> Result<(), String> {
        let settings: Map<String, Value> = config.get(table)?.unwrap_or_default();
        if let Some((name, _)) = settings.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("{table} has settings for {name} alone, which is not supported"));
        }
        self.set("rope_type", &config.json[table]["type"]);
        settings.iter().for_each(|(name, value)| self.set(name, value));
        Ok(())
    }

    fn into_config<'a>(self, config: &ModelConfig<'a>) -> ModelConfig<'a> {
        ModelConfig::new(self.0.into(), config.has_tensor)
    }
}
