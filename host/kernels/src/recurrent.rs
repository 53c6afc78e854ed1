//! The mixers that keep a state of fixed size instead of keys and values.
//!
//! Both take a sequence's tokens one at a time, so a row's result does not depend on where chunks are cut. A state
//! lies in its sequence's state page from an offset on, and counts as zero at position 0.

use crate::isa::with_simd;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd};
use crate::window::row_width;
use crate::{Activation, Kernels, Mapping, Span};

/// The channels in one task of a convolution.
const TASK_CHANNELS: usize = 16 * LANES;

/// Keeps the length of a query or a key from being zero.
pub const L2_EPSILON: f32 = 1e-6;

/// The shape of a causal convolution in which each channel reads only its own past.
#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    /// How many of a row's first columns are convolved.
    pub channels: usize,
    /// How many tokens an output depends on.
    pub taps: usize,
    /// Follows the convolution and its bias.
    pub activation: Option<Activation>,
}

/// The heads of a gated delta net.
///
/// A row of its input holds the queries, the keys, the values and the output's gates. After them come a logit of
/// the learning rate for each value head, and then a time step for each.
#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    /// The number of query heads, and of key heads.
    pub keys: usize,
    /// The number of value heads, which is a multiple of `keys`.
    pub values: usize,
    /// The numbers in a query or a key.
    pub key_dim: usize,
    /// The numbers in a value.
    pub value_dim: usize,
    /// Whether the value heads take the key heads in turns, as llama.cpp orders them. Otherwise neighbours share one.
    pub is_tiled: bool,
}

/// What a gated delta net has learned for each value head. The head's state decays by
/// `e^(rate * softplus(step + bias))` at each token.
#[derive(Clone, Copy)]
pub struct Decay<'a> {
    /// These are negative.
    pub rates: &'a [f32],
    /// Added to the time steps.
    pub biases: &'a [f32],
}

/// One layer's state for each sequence of a batch.
pub struct States<'a> {
    /// The sequences.
    pub spans: &'a [Span],
    /// The pages of the pass.
    pub pages: &'a mut [Mapping],
    /// Where the layer's state starts in a state page, counted in `f32`.
    pub offset: usize,
}

impl ConvShape {
    /// The numbers in its state, which is a row for each earlier token that it reads, oldest first.
    pub fn state_len(self) -> usize {
        (self.taps - 1) * self.channels
    }
}

impl DeltaHeads {
    /// The width of the queries, the keys and the values together, which is where the gates start.
    pub fn qkv_width(self) -> usize {
        2 * self.keys * self.key_dim + self.value_width()
    }

    /// The width of the values, of the gates and of the result.
    pub fn value_width(self) -> usize {
        self.values * self.value_dim
    }

    /// The numbers in a row of the input.
    pub fn input_width(self) -> usize {
        self.qkv_width() + self.value_width() + 2 * self.values
    }

    /// The numbers in its state. Each value head has a matrix with a row for each dimension of a key.
    pub fn state_len(self) -> usize {
        self.key_dim * self.value_width()
    }

    /// The query and key head that a value head uses.
    pub fn key_head(self, value_head: usize) -> usize {
        if self.is_tiled { value_head % self.keys } else { value_head / (self.values / self.keys) }
    }
}

impl<'a> States<'a> {
    /// Each span with the index of its first row, and with its state page from the offset on.
    fn by_span(self) -> Vec<(&'a Span, usize, SharedOutput<'a, f32>)> {
        let mut pages: Vec<_> = self.pages.iter_mut().map(Some).collect();
        let mut end = 0;
        let states = self.spans.iter().map(|span| {
            let page = pages[span.state_page].take().expect("no two spans share a state");
            end += span.rows;
            (span, end - span.rows, SharedOutput::new(&mut page.get_mut()[self.offset..]))
        });
        states.collect()
    }
}

impl Kernels {
    /// Convolves the first columns of `x` in place. `weights` has a row for each tap, oldest first.
    pub fn convolve(
        &self,
        shape: ConvShape,
        weights: &[f32],
        bias: Option<&[f32]>,
        states: States<'_>,
        x: &mut [f32],
    ) {
        let (ConvShape { channels, taps, activation }, width) = (shape, row_width(states.spans, x));
        assert!(channels <= width && weights.len() == taps * channels);
        let (states, x, strips) = (states.by_span(), SharedOutput::new(x), channels.div_ceil(TASK_CHANNELS));
        self.pool.run(states.len() * strips, &|task| {
            let (&(span, first_row, ref state), first) = (&states[task / strips], task % strips * TASK_CHANNELS);
            with_simd!(self.isa, s => for channel in (first..channels.min(first + TASK_CHANNELS)).step_by(LANES) {
                let lanes = LANES.min(channels - channel);
                for row in 0..span.rows {
                    // SAFETY: no other task has these channels of this span.
                    let x = unsafe { x.slice((first_row + row) * width + channel, lanes) };
                    let mut sum = s.load_or(bias.map_or(&[], |bias| &bias[channel..][..lanes]), 0.0);
                    // Each input moves one tap back as it is used.
                    let mut input = s.load_or(x, 0.0);
                    for tap in (0..taps).rev() {
                        sum = s.mul_add(input, s.load_or(&weights[tap * channels + channel..][..lanes], 0.0), sum);
                        let Some(earlier) = tap.checked_sub(1) else { break };
                        // SAFETY: as above.
                        let kept = unsafe { state.slice(earlier * channels + channel, lanes) };
                        let older = if span.position + row == 0 { s.splat(0.0) } else { s.load_or(kept, 0.0) };
                        s.store(input, kept);
                        input = older;
                    }
                    if let Some(function) = activation {
                        sum = function.apply(s, sum);
                    }
                    s.store(sum, x);
                }
            });
        });
    }

    /// Applies the gated delta rule. At each token a head's state decays, moves what it recalls for the key towards
    /// the value, and is then read with the query. Queries and keys are scaled to unit length first.
    pub fn delta_rule(
        &self,
        heads: DeltaHeads,
        decay: Decay<'_>,
        states: States<'_>,
        x: &[f32],
        out: &mut [f32],
    ) {
        let DeltaHeads { keys, values, key_dim, value_dim, .. } = heads;
        let width = heads.input_width();
        assert!(width == row_width(states.spans, x) && out.len() == x.len() / width * heads.value_width());
        let (states, out) = (states.by_span(), SharedOutput::new(out));
        self.pool.run(states.len() * values, &|task| {
            let (&(span, first_row, ref state), head) = (&states[task / values], task % values);
            // SAFETY: each pair of a span and a head belongs to one task.
            let state = unsafe { state.slice(head * key_dim * value_dim, key_dim * value_dim) };
            if span.position == 0 {
                state.fill(0.0);
            }
            let mut correction = vec![0.0; value_dim];
            for row in first_row..first_row + span.rows {
                let x = &x[row * width..][..width];
                let (rate_logit, step) = (x[width - 2 * values + head], x[width - values + head]);
                let token = DeltaToken {
                    query: &x[heads.key_head(head) * key_dim..][..key_dim],
                    key: &x[(keys + heads.key_head(head)) * key_dim..][..key_dim],
                    value: &x[2 * keys * key_dim + head * value_dim..][..value_dim],
                    learning_rate: (1.0 + (-rate_logit).exp()).recip(),
                    decay: (decay.rates[head] * softplus(step + decay.biases[head])).exp(),
                };
                // SAFETY: as above.
                let out = unsafe { out.slice((row * values + head) * value_dim, value_dim) };
                with_simd!(self.isa, _s => token.apply(state, &mut correction, out));
            }
        });
    }
}

/// What one token gives to one value head.
struct DeltaToken<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    learning_rate: f32,
    decay: f32,
}

impl DeltaToken<'_> {
    /// The inner loops run along the state's rows, so the compiler vectorises them without reordering a sum.
    #[inline(always)]
    fn apply(&self, state: &mut [f32], correction: &mut [f32], out: &mut [f32]) {
        let inverse_length = |x: &[f32]| (x.iter().map(|x| x * x).sum::<f32>() + L2_EPSILON).sqrt().recip();
        let key_scale = inverse_length(self.key);
        let query_scale = inverse_length(self.query) / (self.query.len() as f32).sqrt();

        correction.copy_from_slice(self.value);
        for (row, key) in state.chunks_exact(out.len()).zip(self.key) {
            let factor = key * key_scale * self.decay;
            correction.iter_mut().zip(row).for_each(|(correction, kept)| *correction -= factor * kept);
        }
        out.fill(0.0);
        for ((row, key), query) in state.chunks_exact_mut(out.len()).zip(self.key).zip(self.query) {
            let (key, query) = (key * key_scale * self.learning_rate, query * query_scale);
            for ((kept, correction), out) in row.iter_mut().zip(&*correction).zip(&mut *out) {
                *kept = *kept * self.decay + key * correction;
                *out += query * *kept;
            }
        }
    }
}

/// `ln(1 + e^x)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
