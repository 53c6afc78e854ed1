//! The part of a layer that carries information between tokens.

use bulkhead_kernels::{ConvShape, DeltaHeads, KvLayer, Scoring};

use crate::architecture::positions::RopeId;
use crate::weights::{Linear, VectorId};

/// What a layer does between its input projection and its output projection.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    /// Full or sliding-window attention.
    Attention(SelfAttention),
    /// Qwen3.5's linear attention.
    DeltaNet(DeltaNet),
    /// LFM2's gated convolution.
    ShortConv(ShortConv),
}

/// Attention to the tokens of the same sequence.
#[derive(Clone, Copy, Debug)]
pub struct SelfAttention {
    /// Gives the queries, then a gate for each of their numbers if the layer is gated, and then the keys and the
    /// values unless the layer reuses those.
    pub qkv: Linear,
    /// Where the keys and values are. Its kind gives the layer's heads and its window.
    pub layer: KvLayer,
    /// What is done to each query head.
    pub queries: HeadSteps,
    /// What is done to each key head, or `None` if the layer reuses the keys and values of an earlier layer.
    pub keys: Option<HeadSteps>,
    /// The weight of a norm over each value head.
    pub value_norm: Option<VectorId>,
    /// How a product of a query and a key becomes a score.
    pub scoring: Scoring,
    /// The score of each head's [sink](bulkhead_kernels::Attention::sinks).
    pub sinks: Option<VectorId>,
    /// Whether the heads' results are multiplied by the sigmoid of the gates.
    pub is_gated: bool,
    /// Projects the heads' results back to the hidden width.
    pub output: Linear,
}

/// What is done to each head of the queries or of the keys, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadSteps {
    /// The weight of a norm over the head.
    pub norm: Option<VectorId>,
    /// The rotation.
    pub rope: Option<RopeId>,
}

/// A causal convolution in which each channel reads only its own past.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    /// The sizes, and the function that follows.
    pub shape: ConvShape,
    /// A row for each tap, oldest first, and a column for each channel.
    pub weights: VectorId,
    /// Added to each channel.
    pub bias: Option<VectorId>,
    /// Where its earlier inputs are in a sequence's state.
    pub state_offset: usize,
}

/// A convolution over the queries, keys and values, then the [gated delta rule](bulkhead_kernels::Kernels::delta_rule),
/// a norm over each head's result, and a product with the SiLU of the gates.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    /// Gives the rows that [`DeltaHeads`] describes.
    pub input: Linear,
    /// The heads.
    pub heads: DeltaHeads,
    /// The convolution.
    pub conv: Conv,
    /// See [`Decay::rates`](bulkhead_kernels::Decay::rates).
    pub decay_rates: VectorId,
    /// See [`Decay::biases`](bulkhead_kernels::Decay::biases).
    pub decay_biases: VectorId,
    /// Where the heads' matrices are in a sequence's state.
    pub state_offset: usize,
    /// The weight of the norm.
    pub norm: VectorId,
    /// Projects the heads' results back to the hidden width.
    pub output: Linear,
}

/// `c * conv(b * x)`.
#[derive(Clone, Copy, Debug)]
pub struct ShortConv {
    /// Gives `b`, `c` and `x`, each with a number for every channel.
    pub input: Linear,
    /// The convolution.
    pub conv: Conv,
    /// Projects the result back to the hidden width.
    pub output: Linear,
}

impl Mixer {
    /// The projection of the layer's normalized input.
    pub fn input(&self) -> Linear {
        match *self {
            Self::Attention(SelfAttention { qkv: input, .. })
            | Self::DeltaNet(DeltaNet { input, .. })
            | Self::ShortConv(ShortConv { input, .. }) => input,
        }
    }

    /// The projection back to the hidden width.
    pub fn output(&self) -> Linear {
        match *self {
            Self::Attention(SelfAttention { output, .. })
            | Self::DeltaNet(DeltaNet { output, .. })
            | Self::ShortConv(ShortConv { output, .. }) => output,
        }
    }
}
