//! What the decoder-only families start from, and the settings that several of them share.

use bulkhead_checkpoint::{Layout, unsupported};
use bulkhead_kernels::Scoring;

use crate::architecture::{Rope, RopeId};
use crate::families::config::{MAX_COUNT, MAX_WIDTH, ModelConfig};
use crate::families::description::{
    Biases, DenseBesideExperts, Description, ExpertsDescription, KvSource, LayerDescription, MixerKind, Sizes,
};
use crate::families::names::NAMES;
use crate::families::rope;

/// The most experts in all the layers together. It is twice what any published model has, and it bounds the list of
/// tensors that a few bytes of settings can ask for.
const MAX_EXPERTS: usize = 1 << 16;

/// Llama with no option switched on: RMS norms, rope over whole heads, full attention and a gated MLP.
pub(super) fn base_description(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut sizes = config.sizes()?;
    let rope = rope::read(config, &mut sizes, None)?;
    with_ropes(config, sizes, vec![rope])
}

/// Like [`base_description`], for a family that reads its own sizes and ropes. Every layer uses the first rope.
pub(super) fn with_ropes(
    config: &ModelConfig<'_>,
    sizes: Sizes,
    ropes: Vec<Rope>,
) -> Result<Description, String> {
    let layer = LayerDescription {
        mixer: MixerKind::FULL,
        rope: (!ropes.is_empty()).then_some(RopeId(0)),
        kv_source: KvSource::TwoProjections,
        mlp_width: sizes.mlp_width,
        experts: None,
    };
    Ok(Description {
        names: NAMES,
        sizes,
        layers: vec![layer; sizes.layers],
        ropes,
        biases: Biases::default(),
        embedding_scale: 1.0,
        per_layer_width: None,
        is_tied: config.flag("tie_word_embeddings", false)?,
        logits_scale: 1.0,
        logits_soft_cap: None,
        normalization: config.normalization("rms_norm_eps", 1e-6, false)?,
        norm_offset: 0.0,
        has_post_norms: false,
        has_parallel_residual: false,
        has_output_scales: false,
        window_tokens: None,
        sliding_heads: None,
        scoring: Scoring::scaled((sizes.heads.dim as f32).sqrt().recip()),
        divides_scores_by_depth: false,
        has_head_norms: false,
        normalizes_values: false,
        has_sinks: false,
        has_attention_gates: false,
        activation: config.activation("hidden_act", "silu")?,
        is_gated: true,
        qk_layout: Layout::Plain,
        is_transposed: false,
    })
}

pub(super) fn attention_biases(config: &ModelConfig<'_>) -> Result<Biases, String> {
    let has_bias = config.flag("attention_bias", false)?;
    Ok(Biases { qkv: has_bias, attention_output: has_bias, ..Biases::default() })
}

impl Description {
    /// Gives the second mixer of a family to the layers that `layer_types` calls by its name. Without that setting,
    /// `is_default` picks those layers by their index. The others keep full attention.
    pub(super) fn read_layer_types(
        &mut self,
        config: &ModelConfig<'_>,
        (name, mixer): (&str, MixerKind),
        is_default: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let kinds = config.per_layer::<String>("layer_types", self.layers.len())?;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            match kinds.as_ref().map(|kinds| kinds[index].as_str()) {
                None if is_default(index) => layer.mixer = mixer,
                Some(kind) if kind == name => layer.mixer = mixer,
                None | Some("full_attention") => {}
                Some(other) => return Err(unsupported("the layer type", other, ["full_attention", name])),
            }
        }
        Ok(())
    }

    /// Reads `sliding_window`, and which layers it holds for.
    pub(super) fn read_sliding_layers(
        &mut self,
        config: &ModelConfig<'_>,
        is_default: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        self.window_tokens = config.window_tokens()?;
        self.read_layer_types(config, ("sliding_attention", MixerKind::SLIDING), is_default)
    }

    /// Gives every layer experts. `active` and `width` name the settings that say how many a token goes through,
    /// and how wide each is.
    pub(super) fn read_experts(
        &mut self,
        config: &ModelConfig<'_>,
        [active, width]: [&str; 2],
        dense: DenseBesideExperts,
    ) -> Result<(), String> {
        // `transformers` takes either name for the count, and has changed which of them it writes.
        let count =
            if config.json["num_local_experts"].is_null() { "num_experts" } else { "num_local_experts" };
        let count = config.size(count, None, MAX_COUNT.min(MAX_EXPERTS / self.layers.len()))?;
        let experts = ExpertsDescription {
            count,
            active: config.size(active, None, count)?,
            width: config.even_size(width, None, MAX_WIDTH)?,
            renormalizes: true,
            dense,
        };
        self.layers.iter_mut().for_each(|layer| layer.experts = Some(experts));
        Ok(())
    }
}
