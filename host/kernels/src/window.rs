//! The parameters of attention: which keys a query may see, and how they are scored.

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
    /// The sequence's KV pages in order, as indices into the pages of the forward pass.
    pub block_table: Vec<usize>,
}

/// The parameters of one attention call.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The layer whose keys and values are read from each page.
    pub layer: usize,
    /// The positions that each row may see.
    pub window: AttentionWindow,
    /// A positive factor for each score, applied after the bias is added.
    pub scale: f32,
    /// The relative position bias, if the model has one.
    pub bias: Option<Bias<'a>>,
}

/// Which positions of its sequence a row attends to.
#[derive(Clone, Copy, Debug)]
pub enum AttentionWindow {
    /// The row's own position and earlier ones, at most this many in all. An encoder's input is left out.
    Causal(usize),
    /// Every position of the encoder's input.
    EncoderInput,
}

/// T5's relative position bias: a learned number for each head and each distance from a query to a key.
#[derive(Clone, Copy, Debug)]
pub struct Bias<'a> {
    /// The bucket of each distance, with distance 0 in the middle. Greater distances use the first or
    /// the last bucket.
    pub buckets: &'a [u32],
    /// A row for each bucket and a column for each head.
    pub weights: &'a [f32],
}

/// The width of `x`, which has the rows of all the spans.
pub(crate) fn row_width(spans: &[Span], x: &[f32]) -> usize {
    x.len() / spans.iter().map(|span| span.rows).sum::<usize>()
}

impl AttentionWindow {
    /// The keys that the row at `position` may see. Neither end of the range decreases as `position` grows.
    pub fn keys(self, span: &Span, position: usize) -> Range<usize> {
        match self {
            Self::Causal(window_tokens) => {
                (position + 1).saturating_sub(window_tokens).max(span.encoder_tokens)..position + 1
            }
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
