//! One layer of a model.

use crate::architecture::feed_forward::{FeedForward, Mlp};
use crate::architecture::mixer::Mixer;
use crate::weights::{Linear, Norm, VectorId};

/// A mixer and then a feed-forward block. Each reads the normalized hidden state and adds to the hidden state.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The norm before the mixer.
    pub mixer_norm: Norm,
    /// Carries information between the tokens of a sequence.
    pub mixer: Mixer,
    /// Normalizes the mixer's result before it is added.
    pub mixer_post_norm: Option<Norm>,
    /// Runs between the two, in the decoder of an encoder-decoder model.
    pub cross_attention: Option<CrossAttention>,
    /// The norm before the feed-forward block.
    pub feed_forward_norm: Norm,
    /// Works on each token alone.
    pub feed_forward: FeedForward,
    /// Normalizes the feed-forward block's result before it is added.
    pub feed_forward_post_norm: Option<Norm>,
    /// Runs after the feed-forward block, in a model that has an embedding for each layer.
    pub per_layer_input: Option<PerLayerInput>,
    /// One number, which multiplies the hidden state at the end.
    pub output_scale: Option<VectorId>,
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

/// Adds `post_norm(down(activation(up(hidden)) * embedding))` to the hidden state, where `embedding` is this layer's
/// part of the [`PerLayerEmbedding`](crate::architecture::PerLayerEmbedding).
#[derive(Clone, Copy, Debug)]
pub struct PerLayerInput {
    /// The column where this layer's part starts.
    pub first_column: usize,
    /// It has no gate of its own, and reads the hidden state without a norm.
    pub mlp: Mlp,
    /// The norm of the result.
    pub post_norm: Norm,
}
