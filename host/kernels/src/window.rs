//! Which keys a query sees, and how they are scored.

use std::ops::Range;

/// Consecutive rows of a batch that belong to one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The position of the first row in its sequence.
    pub position: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The positions before this hold an encoder's input. It is 0 where there is no encoder.
    pub encoder_tokens: usize,
    /// The sequence's pages, as indices into those of the pass.
    pub table: Vec<usize>,
}

/// One use of attention.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// Whose keys and values in each page.
    pub layer: usize,
    /// Which of them.
    pub window: AttentionWindow,
    /// Multiplies a score, with its bias. It is positive.
    pub scale: f32,
    /// Added to each score.
    pub bias: Option<Bias<'a>>,
}

/// Which positions of its sequence a row attends to.
#[derive(Clone, Copy, Debug)]
pub enum AttentionWindow {
    /// Its own and those before it, back to the end of the input, and at most this many.
    Causal(usize),
    /// All of the input.
    EncoderInput,
}

/// A learned number for each head and each distance from a query to a key, as in T5.
#[derive(Clone, Copy, Debug)]
pub struct Bias<'a> {
    /// The bucket of each distance, with 0 in the middle. Further ones take those at the ends.
    pub buckets: &'a [u32],
    /// A row for each bucket and a column for each head.
    pub weights: &'a [f32],
}

/// The width of `x`, which has the rows of all the spans.
pub(crate) fn row_width(spans: &[Span], x: &[f32]) -> usize {
    x.len() / spans.iter().map(|span| span.rows).sum::<usize>()
}

impl AttentionWindow {
    /// The keys of the row at `position`. Neither end falls as that rises.
    pub fn keys(self, span: &Span, position: usize) -> Range<usize> {
        match self {
            Self::Causal(most) => (position + 1).saturating_sub(most).max(span.encoder_tokens)..position + 1,
            Self::EncoderInput => 0..span.encoder_tokens,
        }
    }
}

impl Bias<'_> {
    /// The row of `weights` for a query and a key at these positions.
    #[inline(always)]
    pub fn bucket(buckets: &[u32], query: usize, key: usize) -> u32 {
        buckets[(key + buckets.len() / 2).saturating_sub(query).min(buckets.len() - 1)]
    }
}
