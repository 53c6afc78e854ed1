//! Gemma 2, 3 and 4: a norm on both sides of each block, and sliding layers between the full ones.

use std::collections::BTreeMap;

use bulkhead_kernels::{Heads, Scoring};
use serde::Deserialize;
use serde_json::json;

use crate::architecture::RopeId;
use crate::families::base::{attention_biases, base_description, with_ropes};
use crate::families::config::{MAX_COUNT, MAX_WIDTH, ModelConfig};
use crate::families::description::{DenseBesideExperts, Description, KvSource, MixerKind};
use crate::families::names::{ExpertNames, ModuleNames, NAMES};
use crate::families::rope;

const GEMMA_NAMES: ModuleNames = ModuleNames {
    mlp_norm: "pre_feedforward_layernorm",
    experts: &[
        ExpertNames::tensors("router.proj", &["experts.gate_up_proj"], "experts.down_proj"),
        ExpertNames::modules(
            "router.proj",
            &["experts.{}.gate_proj", "experts.{}.up_proj"],
            "experts.{}.down_proj",
        ),
    ],
    ..NAMES
};

pub(super) fn gemma2(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &with_shared_defaults(&config.with_defaults(json!({
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    })));
    config.refuse_flag("use_bidirectional_attention", true)?;
    let mut model = gemma(config, base_description(config)?)?;
    model.scoring.soft_cap = config.optional_positive("attn_logit_softcapping")?;
    model.read_sliding_layers(config, |index| index.is_multiple_of(2))?;
    Ok(model)
}

pub(super) fn gemma3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &with_shared_defaults(&config.with_defaults(json!({ "vocab_size": 262_208 })));
    config.refuse_flag("use_bidirectional_attention", true)?;
    let mut sizes = config.sizes()?;
    let ropes = rope::read_by_layer_type(config, [sizes.heads.dim; 2], &mut sizes.context_tokens)?;
    let mut model = Description { has_head_norms: true, ..gemma(config, with_ropes(config, sizes, ropes)?)? };
    let interval = config.size("sliding_window_pattern", Some(6), MAX_COUNT)?;
    model.read_sliding_layers(config, |index| !(index + 1).is_multiple_of(interval))?;
    choose_ropes_by_layer_type(&mut model);
    Ok(model)
}

pub(super) fn gemma4(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &with_shared_defaults(&config.with_defaults(json!({
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": { "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 } },
    })));
    // The other value, `vision`, concerns only the tokens of images.
    if config.json["use_bidirectional_attention"] == "all" {
        return Err("use_bidirectional_attention is all, which is not supported".to_owned());
    }
    let mut sizes = config.sizes()?;
    let sliding_heads = sizes.heads;
    let mut model = Description {
        scoring: Scoring::scaled(1.0),
        norm_offset: 0.0,
        has_head_norms: true,
        normalizes_values: true,
        has_output_scales: true,
        sliding_heads: Some(sliding_heads),
        per_layer_width: per_layer_width(config, sizes.logits_len)?,
        ..gemma(config, with_ropes(config, sizes, Vec::new())?)?
    };
    model.read_sliding_layers(config, |index| !(index + 1).is_multiple_of(6))?;
    model.layers[sizes.layers - 1].mixer = MixerKind::FULL;
    sizes.heads = full_attention_heads(config, &model)?;
    model.ropes =
        rope::read_by_layer_type(config, [sizes.heads.dim, sliding_heads.dim], &mut sizes.context_tokens)?;
    model.sizes = sizes;
    choose_ropes_by_layer_type(&mut model);
    read_kv_sources(config, &mut model)?;
    if config.flag("enable_moe_block", false)? {
        model.read_experts(
            config,
            ["top_k_experts", "moe_intermediate_size"],
            DenseBesideExperts::Parallel,
        )?;
    }
    Ok(model)
}

/// The Gemma 4 models that take images without an encoder. Their text model has no per-layer embedding.
pub(super) fn gemma4_unified(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut config =
        config.with_defaults(json!({ "max_position_embeddings": 262_144, "sliding_window": 1024 }));
    config.json["hidden_size_per_layer_input"] = 0.into();
    gemma4(&config)
}

/// The text settings of a multimodal Gemma leave out every size that has its default.
fn with_shared_defaults<'a>(config: &ModelConfig<'a>) -> ModelConfig<'a> {
    config.with_defaults(json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    }))
}

/// Adds what the three generations have in common.
fn gemma(config: &ModelConfig<'_>, base: Description) -> Result<Description, String> {
    Ok(Description {
        names: GEMMA_NAMES,
        biases: attention_biases(config)?,
        embedding_scale: (base.sizes.hidden_width as f32).sqrt(),
        logits_soft_cap: config.optional_positive("final_logit_softcapping")?,
        norm_offset: 1.0,
        has_post_norms: true,
        scoring: Scoring::scaled(config.positive("query_pre_attn_scalar", Some(256.0))?.sqrt().recip()),
        activation: config.activation("hidden_activation", "gelu_pytorch_tanh")?,
        ..base
    })
}

fn choose_ropes_by_layer_type(model: &mut Description) {
    for layer in &mut model.layers {
        layer.rope = Some(RopeId(layer.mixer.is_sliding().into()));
    }
}

fn per_layer_width(config: &ModelConfig<'_>, logits_len: usize) -> Result<Option<usize>, String> {
    if config.get::<usize>("hidden_size_per_layer_input")?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    if config.size("vocab_size_per_layer_input", Some(logits_len), MAX_WIDTH)? != logits_len {
        return Err("vocab_size_per_layer_input is supported only where it equals vocab_size".to_owned());
    }
    config.even_size("hidden_size_per_layer_input", None, MAX_COUNT).map(Some)
}

/// Published checkpoints give these heads in settings of their own. `transformers` now writes them as overrides for
/// each layer with full attention.
fn full_attention_heads(config: &ModelConfig<'_>, model: &Description) -> Result<Heads, String> {
    #[derive(Clone, Copy, Default, Deserialize, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Overrides {
        head_dim: Option<usize>,
        num_key_value_heads: Option<usize>,
    }

    let sliding = model.sizes.heads;
    let overrides = match config.get::<BTreeMap<String, Overrides>>("per_layer_config")? {
        Some(by_name) => {
            let by_layer: BTreeMap<_, _> =
                by_name.iter().map(|(name, &overrides)| (name.parse().ok(), overrides)).collect();
            let of = |index: usize| by_layer.get(&Some(index)).copied().unwrap_or_default();
            let full = of(model.layers.len() - 1);
            let expected = model
                .layers
                .iter()
                .map(|layer| if layer.mixer.is_sliding() { Overrides::default() } else { full });
            if !expected.eq((0..model.layers.len()).map(of)) {
                return Err("per_layer_config is supported only where it sets the same for every layer with full attention, and nothing for the others".to_owned());
            }
            full
        }
        None => Overrides {
            head_dim: Some(config.get("global_head_dim")?.unwrap_or(512)),
            num_key_value_heads: config
                .get("num_global_key_value_heads")?
                .filter(|_| config.json["attention_k_eq_v"] == true),
        },
    };
    let (dim, kv) =
        (overrides.head_dim.unwrap_or(sliding.dim), overrides.num_key_value_heads.unwrap_or(sliding.kv));
    if !(2..=MAX_COUNT).contains(&dim) || !dim.is_multiple_of(2) || !sliding.queries.is_multiple_of(kv) {
        return Err(format!("the layers with full attention cannot have {kv} key heads of {dim} dimensions"));
    }
    Ok(Heads { kv, dim, ..sliding })
}

/// The last layers have no keys and values of their own, and may have a wider MLP instead.
fn read_kv_sources(config: &ModelConfig<'_>, model: &mut Description) -> Result<(), String> {
    let shared_count: usize = config.get("num_kv_shared_layers")?.unwrap_or(0);
    let first_shared = model.layers.len().saturating_sub(shared_count);
    let (own, shared) = model.layers.split_at_mut(first_shared);
    if config.flag("attention_k_eq_v", false)? {
        let full = own.iter_mut().filter(|layer| !layer.mixer.is_sliding());
        full.for_each(|layer| layer.kv_source = KvSource::OneProjection);
    }
    for layer in shared {
        if !own.iter().any(|earlier| earlier.mixer.is_sliding() == layer.mixer.is_sliding()) {
            return Err(format!(
                "num_kv_shared_layers ({shared_count}) leaves no layer whose keys and values could be shared"
            ));
        }
        layer.kv_source = KvSource::EarlierLayer;
        if config.flag("use_double_wide_mlp", false)? {
            layer.mlp_width *= 2;
        }
    }
    Ok(())
}
