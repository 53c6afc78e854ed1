//! The ways in which decoder-only families differ.

use bulkhead_checkpoint::Layout;
use bulkhead_kernels::{Activation, DeltaHeads, Heads, KvKind, Normalization, Scoring};

use crate::architecture::{Rope, RopeId, Shape};
use crate::families::names::ModuleNames;

pub(crate) struct Description {
    pub names: ModuleNames,
    pub sizes: Sizes,
    /// What differs from layer to layer.
    pub layers: Vec<LayerDescription>,
    /// A family without any has learned positions.
    pub ropes: Vec<Rope>,
    pub biases: Biases,

    pub embedding_scale: f32,
    /// The width of each layer's part of the per-layer embedding, if there is one.
    pub per_layer_width: Option<usize>,
    pub is_tied: bool,
    pub logits_scale: f32,
    pub logits_soft_cap: Option<f32>,

    /// A layer norm has a bias, and an RMS norm has none.
    pub normalization: Normalization,
    /// Added to the weights of the norms, which some families store around 0 instead of 1.
    pub norm_offset: f32,
    /// Whether the results of a mixer and of a feed-forward block are normalized before they are added.
    pub has_post_norms: bool,
    pub has_parallel_residual: bool,
    /// Whether a learned number multiplies each layer's output.
    pub has_output_scales: bool,

    /// The sliding layers' window. With none, they have full attention.
    pub window_tokens: Option<usize>,
    /// The sliding layers' heads, if they differ from the others'.
    pub sliding_heads: Option<Heads>,
    pub scoring: Scoring,
    /// Whether the scores of the nth layer are divided by n too.
    pub divides_scores_by_depth: bool,
    pub has_head_norms: bool,
    /// Whether each value head is normalized, with no learned weight.
    pub normalizes_values: bool,
    pub has_sinks: bool,
    /// Whether the query projection also gives a gate for attention's result.
    pub has_attention_gates: bool,

    pub activation: Activation,
    pub is_gated: bool,

    /// How the file stores the tensors that make queries and keys.
    pub qk_layout: Layout,
    /// Whether the file has a layer's matrices with a row for each input.
    pub is_transposed: bool,
}

/// The sizes that nearly every `config.json` gives.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub hidden_width: usize,
    pub mlp_width: usize,
    pub logits_len: usize,
    pub layers: usize,
    pub heads: Heads,
    pub context_tokens: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct LayerDescription {
    pub mixer: MixerKind,
    pub rope: Option<RopeId>,
    pub kv_source: KvSource,
    /// The width of the MLP that every token goes through.
    pub mlp_width: usize,
    pub experts: Option<ExpertsDescription>,
}

#[derive(Clone, Copy)]
pub(crate) enum MixerKind {
    Attention(KvKind),
    DeltaNet { heads: DeltaHeads, taps: usize },
    ShortConv { taps: usize, has_bias: bool },
}

/// Where an attention layer's keys and values come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KvSource {
    TwoProjections,
    /// The key projection gives the values too.
    OneProjection,
    /// They are those of the last layer of the same kind that has its own.
    EarlierLayer,
}

#[derive(Clone, Copy)]
pub(crate) struct ExpertsDescription {
    pub count: usize,
    pub active: usize,
    pub width: usize,
    /// See [`Experts::renormalizes`](crate::architecture::Experts::renormalizes).
    pub renormalizes: bool,
    pub dense: DenseBesideExperts,
}

/// What a layer with experts does with the MLP that every token goes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DenseBesideExperts {
    Absent,
    SharedExpert,
    Parallel,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    /// A router has a bias if its experts do.
    pub mlp: bool,
    pub output: bool,
}

impl MixerKind {
    pub(super) const FULL: Self = Self::Attention(KvKind::Full);
    pub(super) const SLIDING: Self = Self::Attention(KvKind::Sliding);

    pub(super) fn is_sliding(self) -> bool {
        matches!(self, Self::Attention(KvKind::Sliding))
    }
}

impl Sizes {
    pub(super) fn shape(self) -> Shape {
        Shape {
            hidden_width: self.hidden_width,
            logits_len: self.logits_len,
            context_tokens: self.context_tokens,
        }
    }
}
