//! The parameters of attention: which keys a query may see, and how they are scored.

use std::ops::Range;

/// Consecutive rows of a batch that belong to one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// The position of the first row in its sequence.
    pub position: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The positions before this hold an encoder's input. It is 0 where there is no encoder.
    pub encoder_tokens: usize,
    /// The pages of the layers with full attention in order, as indices into the pages of the forward pass.
    pub block_table: Vec<usize>,
    /// The same for the sliding layers. An entry before the first row's window is some valid index, and is not read.
    pub sliding_table: Vec<usize>,
    /// The index of the page that holds the state of the recurrent layers, if the model has any.
    pub state_page: usize,
    /// Whether the rows are rotated by LongRoPE's second set of frequencies.
    pub uses_long_rope: bool,
}

/// Sliding layers have pages of their own, so that those can be freed when they have left the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvKind {
    /// The layers with full attention.
    Full,
    /// The layers with sliding-window attention.
    Sliding,
}

/// Where one layer's keys and values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// Which pages hold them.
    pub kind: KvKind,
    /// Their place among the layers in such a page.
    pub index: usize,
}

/// The parameters of one attention call.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The keys and values that are read.
    pub layer: KvLayer,
    /// The positions that each row may see.
    pub window: AttentionWindow,
    /// How the product of a query and a key becomes a score.
    pub scoring: Scoring,
    /// The relative position bias, if the model has one. It is added before the product is scaled.
    pub bias: Option<Bias<'a>>,
    /// For each head, the score of an extra key whose value is zero, so that the head can attend to nothing.
    pub sinks: Option<&'a [f32]>,
}

/// How the product of a query and a key becomes a score.
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// A positive factor.
    pub scale: f32,
    /// Makes the factor grow with the query's position.
    pub growth: Option<ScaleGrowth>,
    /// The scaled product `x` becomes `cap * tanh(x / cap)`.
    pub soft_cap: Option<f32>,
}

/// Llama 4's attention temperature, a factor of `1 + rate * ln(1 + floor(position / period_tokens))`.
#[derive(Clone, Copy, Debug)]
pub struct ScaleGrowth {
    /// It is not negative.
    pub rate: f32,
    /// The factor is constant over this many positions.
    pub period_tokens: usize,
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

impl Span {
    /// The sequence's pages of one kind.
    pub fn table(&self, kind: KvKind) -> &[usize] {
        match kind {
            KvKind::Full => &self.block_table,
            KvKind::Sliding => &self.sliding_table,
        }
    }
}

impl KvLayer {
    /// A layer with full attention.
    pub const fn full(index: usize) -> Self {
        Self { kind: KvKind::Full, index }
    }
}

impl Scoring {
    /// Only multiplies by `scale`.
    pub const fn scaled(scale: f32) -> Self {
        Self { scale, growth: None, soft_cap: None }
    }

    /// The factor for a query at this position.
    pub fn scale_at(self, position: usize) -> f32 {
        let factor =
            |growth: ScaleGrowth| 1.0 + growth.rate * ((position / growth.period_tokens) as f32).ln_1p();
        self.scale * self.growth.map_or(1.0, factor)
    }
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
