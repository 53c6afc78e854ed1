//! The ways in which a token learns where it is.

use crate::weights::{MatrixId, VectorId};

/// How a token learns where it is.
#[derive(Clone, Debug)]
pub enum Positions {
    /// Queries and keys are rotated by their position. Each layer uses one of these ropes, or none.
    Rotary(Vec<Rope>),
    /// A table has a row for each position, which is added to the embedding.
    Learned(MatrixId),
    /// Attention's scores get a bias for the distance from the query to the key.
    Relative(RelativeBias),
}

/// An index into [`Positions::Rotary`].
#[derive(Clone, Copy, Debug)]
pub struct RopeId(pub usize);

/// Rotary position embeddings.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, for each pair of a head's dimensions that is rotated.
    pub frequencies: Vec<f32>,
    /// Multiplies the rotated dimensions.
    pub amplitude: f32,
    /// Other frequencies, for long sequences.
    pub long: Option<LongRope>,
}

/// LongRoPE's second set of frequencies. They hold for every position of a long sequence, so a sequence that
/// becomes long has to be computed again from its start.
#[derive(Clone, Debug)]
pub struct LongRope {
    /// A sequence is long if it has more tokens than this.
    pub short_tokens: usize,
    /// As many as [`Rope::frequencies`].
    pub frequencies: Vec<f32>,
}

/// A learned bias for each head and distance, as in T5.
#[derive(Clone, Debug)]
pub struct RelativeBias {
    /// The bucket of each distance from a query to a key, with the distance 0 in the middle.
    pub buckets: Vec<u32>,
    /// A row for each bucket and a column for each head.
    pub weights: VectorId,
}

impl Positions {
    /// The ropes, which a model with other positions has none of.
    pub fn ropes(&self) -> &[Rope] {
        if let Self::Rotary(ropes) = self { ropes } else { &[] }
    }
}

impl Rope {
    /// The frequencies for a long or a short sequence.
    pub fn frequencies_for(&self, is_long: bool) -> &[f32] {
        self.long.as_ref().filter(|_| is_long).map_or(&self.frequencies, |long| &long.frequencies)
    }
}
