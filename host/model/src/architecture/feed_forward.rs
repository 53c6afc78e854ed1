//! The part of a layer that works on each token alone.

use crate::weights::{Linear, Norm, VectorId};

/// A layer's feed-forward block.
#[derive(Clone, Debug)]
pub enum FeedForward {
    /// Every token goes through the same MLP.
    Dense(Mlp),
    /// Each token goes through a few of many MLPs.
    Experts(Experts),
    /// Both at once, as in Gemma 4.
    Parallel(Box<ParallelExperts>),
}

/// `down(activation(up(x)))`.
#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    /// If the MLP is gated, this has twice `width` rows, with the gates first.
    pub up: Linear,
    /// The numbers in the activations.
    pub width: usize,
    /// Projects the activations back to the hidden width.
    pub down: Linear,
}

/// A mixture of experts. Its result is the weighted sum of the chosen experts' results.
#[derive(Clone, Debug)]
pub struct Experts {
    /// Gives a logit for each expert. The highest are chosen, and of equal ones the first.
    pub router: Linear,
    /// How many experts each token goes through.
    pub active: usize,
    /// Whether the weights are a softmax over the chosen experts' logits alone, and not over all the logits.
    pub renormalizes: bool,
    /// A further factor for each expert's weight.
    pub scales: Option<VectorId>,
    /// The experts, which all have the same shape.
    pub mlps: Vec<Mlp>,
    /// An expert that every token goes through as well.
    pub shared: Option<SharedExpert>,
}

/// An expert that is always chosen.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    /// Gives one number, whose sigmoid is the expert's weight.
    pub gate: Linear,
    /// The expert.
    pub mlp: Mlp,
}

/// The sum of a dense MLP and a mixture of experts, each with a norm after it. The dense MLP reads the layer's
/// feed-forward norm. The router and the experts read the hidden state through norms of their own.
#[derive(Clone, Debug)]
pub struct ParallelExperts {
    /// The dense MLP.
    pub dense: Mlp,
    /// The norm after the dense MLP.
    pub dense_post_norm: Norm,
    /// The norm before the router.
    pub router_norm: Norm,
    /// The norm before the experts.
    pub experts_norm: Norm,
    /// The experts.
    pub experts: Experts,
    /// The norm after the experts' sum.
    pub experts_post_norm: Norm,
}

impl FeedForward {
    /// The block's mixture of experts, if it has one.
    pub fn experts(&self) -> Option<&Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
            Self::Parallel(parallel) => Some(&parallel.experts),
        }
    }

    /// The MLP that every token goes through, if there is one.
    pub fn dense(&self) -> Option<Mlp> {
        match self {
            Self::Dense(mlp) => Some(*mlp),
            Self::Experts(experts) => experts.shared.map(|shared| shared.mlp),
            Self::Parallel(parallel) => Some(parallel.dense),
        }
    }

    /// Every MLP of the block.
    pub fn mlps(&self) -> impl Iterator<Item = Mlp> {
        self.dense()
            .into_iter()
            .chain(self.experts().into_iter().flat_map(|experts| experts.mlps.iter().copied()))
    }
}
