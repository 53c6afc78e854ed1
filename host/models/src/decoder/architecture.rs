//! A model as data. A family of models is a function from its `config.json` to this.

use bulkhead_kernels::{Activation, Heads, Normalization};

use super::{MatrixId, VectorId, Weights};
use crate::Token;

/// What the forward pass does, and with which tensors.
#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub shape: Shape,
    pub normalization: Normalization,
    pub activation: Activation,
    /// Whether the MLP reads a layer's input, and not what attention has added to it.
    pub is_parallel: bool,
    pub positions: Positions,
    pub embedding: MatrixId,
    pub encoder: Option<Encoder>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    /// Its matrix is `embedding` when they are tied.
    pub output: Linear,
    pub weights: Weights,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub hidden_width: usize,
    pub mlp_width: usize,
    pub logits_len: usize,
    pub layers: usize,
    pub heads: Heads,
    pub context_tokens: usize,
}

/// How a token learns where it is.
#[derive(Clone, Debug)]
pub(crate) enum Positions {
    Rotary(Rope),
    /// A row for each position, added to the embedding.
    Learned(MatrixId),
    Relative(RelativeBias),
}

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Radians a position, for each pair of a head's dimensions that turns.
    pub frequencies: Vec<f32>,
    /// Multiplies what turns.
    pub amplitude: f32,
}

/// See [`bulkhead_kernels::Bias`].
#[derive(Clone, Debug)]
pub(crate) struct RelativeBias {
    pub buckets: Vec<u32>,
    pub weights: VectorId,
}

/// Layers that read the prompt in both directions. They have the decoder's shape.
#[derive(Clone, Debug)]
pub(crate) struct Encoder {
    pub layers: Vec<Layer>,
    pub bias: RelativeBias,
    pub final_norm: Norm,
    /// The decoder's first token.
    pub start_token: Token,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    /// The weights of a norm over each query head, and then of one over each key head.
    pub head_norms: Option<VectorId>,
    /// The most keys that a query sees.
    pub window_tokens: usize,
    pub score_scale: f32,
    pub attention_output: Linear,
    pub cross: Option<CrossAttention>,
    pub mlp_norm: Norm,
    /// Twice the MLP's width if it is gated, with the gates first.
    pub up: Linear,
    pub down: Linear,
}

/// Attention to the encoder's output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CrossAttention {
    pub norm: Norm,
    pub queries: Linear,
    pub keys_values: Linear,
    pub output: Linear,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Linear {
    pub matrix: MatrixId,
    pub bias: Option<VectorId>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub weight: VectorId,
    pub bias: Option<VectorId>,
}

impl Architecture {
    /// Those of the decoder and of the encoder.
    pub(crate) fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(self.encoder.iter().flat_map(|encoder| &encoder.layers))
    }

    /// Those of the decoder and of the encoder.
    pub(crate) fn relative_biases(&self) -> impl Iterator<Item = &RelativeBias> {
        let own = if let Positions::Relative(bias) = &self.positions { Some(bias) } else { None };
        own.into_iter().chain(self.encoder.as_ref().map(|encoder| &encoder.bias))
    }

    /// The numbers that a page keeps for each token beside its keys and values.
    pub(crate) fn saved_width(&self) -> usize {
        if self.encoder.is_some() { self.shape.hidden_width } else { 0 }
    }
}
