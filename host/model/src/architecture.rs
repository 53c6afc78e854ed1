//! A model as data. A family of models is a function from its `config.json` to an [`Architecture`].

use bulkhead_kernels::{Activation, Heads, Normalization};
use serde_json::Value;

use crate::token::Token;
use crate::weights::{Linear, MatrixId, Norm, VectorId, Weights};

/// What the forward pass does, and with which tensors.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The sizes.
    pub shape: Shape,
    /// The kind of every norm.
    pub normalization: Normalization,
    /// The function in every feed-forward block.
    pub activation: Activation,
    /// Whether a feed-forward block reads its layer's input, without what the mixer has added.
    pub has_parallel_residual: bool,
    /// How a token learns where it is.
    pub positions: Positions,
    /// A row for each token of the vocabulary.
    pub embedding: MatrixId,
    /// The encoder of an encoder-decoder model.
    pub encoder: Option<Encoder>,
    /// The decoder's layers.
    pub layers: Vec<Layer>,
    /// The norm before the output layer.
    pub final_norm: Norm,
    /// Gives the logits. Its matrix is `embedding` when the two are tied.
    pub output: Linear,
    /// The tensors that all the ids refer to.
    pub weights: Weights,
}

/// The sizes of a model.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The numbers in a token's hidden state.
    pub hidden_width: usize,
    /// The numbers in a feed-forward block's activations.
    pub mlp_width: usize,
    /// The rows of the output layer, which may be more than the tokenizer has tokens.
    pub logits_len: usize,
    /// How many layers the decoder has.
    pub layers: usize,
    /// The heads of attention.
    pub heads: Heads,
    /// The longest sequence. With an encoder, this limits the input and the output separately.
    pub context_tokens: usize,
}

/// How a token learns where it is.
#[derive(Clone, Debug)]
pub enum Positions {
    /// Queries and keys are rotated by their position.
    Rotary(Rope),
    /// A table has a row for each position, which is added to the embedding.
    Learned(MatrixId),
    /// Attention's scores get a bias for the distance from the query to the key.
    Relative(RelativeBias),
}

/// Rotary position embeddings.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, for each pair of a head's dimensions that is rotated.
    pub frequencies: Vec<f32>,
    /// Multiplies the rotated dimensions.
    pub amplitude: f32,
}

/// A learned bias for each head and distance, as in T5.
#[derive(Clone, Debug)]
pub struct RelativeBias {
    /// The bucket of each distance from a query to a key, with the distance 0 in the middle.
    pub buckets: Vec<u32>,
    /// A row for each bucket and a column for each head.
    pub weights: VectorId,
}

/// Layers that read the prompt in both directions. They have the decoder's shape.
#[derive(Clone, Debug)]
pub struct Encoder {
    /// The layers.
    pub layers: Vec<Layer>,
    /// The bias in every layer's attention.
    pub bias: RelativeBias,
    /// The norm after the last layer.
    pub final_norm: Norm,
    /// The decoder's first token.
    pub start_token: Token,
}

/// A mixer and then a feed-forward block. Each reads the normalized hidden state and adds to the hidden state.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// The norm before the mixer.
    pub mixer_norm: Norm,
    /// Carries information between the tokens of a sequence.
    pub mixer: Mixer,
    /// Runs between the two, in the decoder of an encoder-decoder model.
    pub cross_attention: Option<CrossAttention>,
    /// The norm before the feed-forward block.
    pub feed_forward_norm: Norm,
    /// Works on each token alone.
    pub feed_forward: FeedForward,
}

/// The part of a layer that carries information between tokens.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    /// Full or sliding-window attention.
    Attention(SelfAttention),
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Copy, Debug)]
pub enum FeedForward {
    /// Every token goes through the same MLP.
    Dense(Mlp),
}

/// Attention to the tokens of the same sequence.
#[derive(Clone, Copy, Debug)]
pub struct SelfAttention {
    /// Gives the queries, then the keys, then the values.
    pub qkv: Linear,
    /// The weights of a norm over each query head, followed by those of a norm over each key head.
    pub head_norms: Option<VectorId>,
    /// The most keys that a query sees, or `None` for full attention.
    pub sliding_window_tokens: Option<usize>,
    /// Multiplies the product of a query and a key.
    pub score_scale: f32,
    /// Projects the heads' results back to the hidden width.
    pub output: Linear,
}

/// Attention to the encoder's output. Its scores are not scaled.
#[derive(Clone, Copy, Debug)]
pub struct CrossAttention {
    /// The norm before the queries are projected.
    pub norm: Norm,
    /// Reads the decoder's hidden state.
    pub queries: Linear,
    /// Reads the encoder's output.
    pub keys_values: Linear,
    /// Projects the heads' results back to the hidden width.
    pub output: Linear,
}

/// `down(activation(up(x)))`.
#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    /// If the MLP is gated, this has twice [`Shape::mlp_width`] rows, with the gates first.
    pub up: Linear,
    /// Projects the activations back to the hidden width.
    pub down: Linear,
}

/// A family that the paged decoder cannot describe, and that candle-transformers runs one sequence at a time.
/// Each variant has the checked settings, under the names that candle reads.
#[derive(Clone, Debug)]
pub enum UnbatchedFamily {
    /// Gemma 2.
    Gemma2(Value),
    /// StarCoder2.
    StarCoder2(Value),
}

impl Architecture {
    /// The layers of the decoder and of the encoder.
    pub fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(self.encoder.iter().flat_map(|encoder| &encoder.layers))
    }

    /// The relative biases of the decoder and of the encoder.
    pub fn relative_biases(&self) -> impl Iterator<Item = &RelativeBias> {
        let own = if let Positions::Relative(bias) = &self.positions { Some(bias) } else { None };
        own.into_iter().chain(self.encoder.as_ref().map(|encoder| &encoder.bias))
    }
}

impl SelfAttention {
    /// The most keys that a query sees, which is `usize::MAX` for full attention.
    pub fn window_tokens(&self) -> usize {
        self.sliding_window_tokens.unwrap_or(usize::MAX)
    }
}
