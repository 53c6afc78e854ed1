//! The kernels that take one row at a time.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::isa::with_simd;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd};
use crate::softmax::soft_cap;
use crate::{Kernels, Matrix};

/// Fewer rows than this are not worth handing to another thread.
const TASK_ROWS: usize = 4;

/// The parameters of an RMS norm or a layer norm.
#[derive(Clone, Copy, Debug)]
pub struct Normalization {
    /// Whether the mean is subtracted first, which makes an RMS norm a layer norm.
    pub subtracts_mean: bool,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// Heads that lie side by side in each row.
#[derive(Clone, Copy, Debug)]
pub struct HeadColumns {
    /// The column where the first head starts.
    pub start: usize,
    /// How many heads there are.
    pub count: usize,
    /// The numbers in a head.
    pub dim: usize,
}

/// The function in the middle of an MLP, or in a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `x` times the normal distribution function.
    Gelu,
    /// GPT-2's approximation of GELU.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
    /// `1 / (1 + e^-x)`.
    Sigmoid,
    /// gpt-oss's gate, `x * sigmoid(alpha * x)` with `x` at most `limit`. What it multiplies is first clamped to
    /// `±limit` and raised by 1.
    ClampedSwiglu {
        /// The steepness of the sigmoid.
        alpha: f32,
        /// Bounds both inputs.
        limit: f32,
    },
}

impl Kernels {
    /// Looks up a row of `table` for each token.
    pub fn embed(&self, table: Matrix<'_>, tokens: &[u32], out: &mut [f32]) {
        self.for_each_row(out, table.columns, |row, out| table.read_row(tokens[row] as usize, out));
    }

    /// Adds `addend` to `sum`. `addend` has as many rows as `sum`, or one row that is added to each.
    pub fn add(&self, addend: &[f32], width: usize, sum: &mut [f32]) {
        self.for_each_row(sum, width, |row, sum| {
            let addend = &addend[row * width % addend.len()..][..width];
            with_simd!(self.isa, _s => sum.iter_mut().zip(addend).for_each(|(sum, addend)| *sum += addend));
        });
    }

    /// Normalizes each row and multiplies it by `weight`.
    pub fn norm(&self, params: Normalization, x: &[f32], weight: &[f32], out: &mut [f32]) {
        let width = weight.len();
        self.for_each_row(out, width, |row, out| {
            out.copy_from_slice(&x[row * width..][..width]);
            with_simd!(self.isa, s => params.apply(s, weight, out));
        });
    }

    /// Normalizes some heads in each row of `width`, and multiplies each head by `weight`.
    pub fn norm_heads(
        &self,
        params: Normalization,
        heads: HeadColumns,
        weight: &[f32],
        width: usize,
        x: &mut [f32],
    ) {
        self.for_each_row(x, width, |_, row| {
            with_simd!(self.isa, s => for head in heads.heads_of(row) {
                params.apply(s, weight, head);
            });
        });
    }

    /// Adds each row of `x`, times its weight, to the row of `sum` that `targets` gives with that weight.
    pub fn scatter_add(&self, x: &[f32], targets: &[(u32, f32)], sum: &mut [f32]) {
        let width = x.len() / targets.len();
        with_simd!(self.isa, _s => for (x, &(row, weight)) in x.chunks_exact(width).zip(targets) {
            sum[row as usize * width..][..width].iter_mut().zip(x).for_each(|(sum, x)| *sum += weight * x);
        });
    }

    /// Multiplies rows of `width` by the columns of `gates` from `start` on, after `function` if there is one.
    pub fn gate(
        &self,
        function: Option<Activation>,
        gates: &[f32],
        start: usize,
        width: usize,
        x: &mut [f32],
    ) {
        let gates_width = gates.len() / (x.len() / width);
        self.for_each_row(x, width, |row, x| {
            let gates = &gates[row * gates_width..][start..start + width];
            with_simd!(self.isa, s => for (x, gate) in x.chunks_mut(LANES).zip(gates.chunks(LANES)) {
                let mut gate = s.load_or(gate, 0.0);
                if let Some(function) = function {
                    gate = function.apply(s, gate);
                }
                s.store(s.mul(s.load_or(x, 0.0), gate), x);
            });
        });
    }

    /// Multiplies rows of `width` by `factor`.
    pub fn scale(&self, factor: f32, width: usize, x: &mut [f32]) {
        self.for_each_row(x, width, |_, x| x.iter_mut().for_each(|x| *x *= factor));
    }

    /// Replaces each number in rows of `width` by `cap * tanh(x / cap)`.
    pub fn soft_cap(&self, cap: f32, width: usize, x: &mut [f32]) {
        self.for_each_row(x, width, |_, x| with_simd!(self.isa, s => soft_cap(s, cap, x)));
    }

    /// Applies `function` to rows of `width`. If the rows of `x` are twice as wide, their second
    /// halves multiply the result.
    pub fn activate(&self, function: Activation, x: &[f32], width: usize, out: &mut [f32]) {
        assert!(x.len() == out.len() || x.len() == 2 * out.len());
        let x_width = if x.len() == out.len() { width } else { 2 * width };
        self.for_each_row(out, width, |row, out| {
            let (gates, ups) = x[row * x_width..][..x_width].split_at(width);
            with_simd!(self.isa, s => {
                let mut ups = ups.chunks(LANES);
                for (out, gate) in out.chunks_mut(LANES).zip(gates.chunks(LANES)) {
                    let gate = function.apply(s, s.load_or(gate, 0.0));
                    match ups.next() {
                        Some(up) => s.store(s.mul(gate, function.gated_input(s, s.load_or(up, 0.0))), out),
                        None => s.store(gate, out),
                    }
                }
            });
        });
    }

    /// Applies rotary position embeddings to some heads in each row, in the layout of GPT-NeoX. A row of
    /// `rotations` holds cosines and then sines, and its width is the number of dimensions that rotate.
    pub fn rope(&self, heads: HeadColumns, rotations: &[f32], row_width: usize, x: &mut [f32]) {
        let width = rotations.len() / (x.len() / row_width);
        self.for_each_row(x, row_width, |row, x| {
            let (cosines, sines) = rotations[row * width..][..width].split_at(width / 2);
            with_simd!(self.isa, s => for head in heads.heads_of(x) {
                let (firsts, seconds) = head[..width].split_at_mut(width / 2);
                let angles = cosines.chunks(LANES).zip(sines.chunks(LANES));
                for ((first, second), (cos, sin)) in firsts.chunks_mut(LANES).zip(seconds.chunks_mut(LANES)).zip(angles) {
                    let (a, b) = (s.load_or(first, 0.0), s.load_or(second, 0.0));
                    let (cos, sin) = (s.load_or(cos, 0.0), s.load_or(sin, 0.0));
                    s.store(s.sub(s.mul(a, cos), s.mul(b, sin)), first);
                    s.store(s.add(s.mul(a, sin), s.mul(b, cos)), second);
                }
            });
        });
    }

    pub(crate) fn for_each_row<T: Send>(
        &self,
        out: &mut [T],
        width: usize,
        f: impl Fn(usize, &mut [T]) + Sync,
    ) {
        assert!(out.len().is_multiple_of(width));
        let rows = out.len() / width;
        let out = SharedOutput::new(out);
        self.pool.run(rows.div_ceil(TASK_ROWS), &|task| {
            for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                // SAFETY: each row belongs to one task.
                f(row, unsafe { out.slice(row * width, width) });
            }
        });
    }
}

impl Normalization {
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, weight: &[f32], x: &mut [f32]) {
        if self.subtracts_mean {
            let mut sum = s.splat(0.0);
            for x in x.chunks(LANES) {
                sum = s.add(sum, s.load_or(x, 0.0));
            }
            let mean = s.sum_lanes(sum) / x.len() as f32;
            x.iter_mut().for_each(|x| *x -= mean);
        }
        let mut squares = s.splat(0.0);
        for x in x.chunks(LANES) {
            let x = s.load_or(x, 0.0);
            squares = s.mul_add(x, x, squares);
        }
        let scale = (s.sum_lanes(squares) / x.len() as f32 + self.epsilon).sqrt().recip();
        for (x, weight) in x.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    }
}

impl HeadColumns {
    /// The numbers in all the heads.
    pub fn width(self) -> usize {
        self.count * self.dim
    }

    #[inline(always)]
    fn heads_of(self, row: &mut [f32]) -> impl Iterator<Item = &mut [f32]> {
        row[self.start..][..self.width()].chunks_exact_mut(self.dim)
    }
}

impl Activation {
    /// What a gate multiplies, given the second half of a gated MLP's projection.
    #[inline(always)]
    fn gated_input<S: Simd>(self, s: S, up: S::V) -> S::V {
        let Self::ClampedSwiglu { limit, .. } = self else { return up };
        s.add(s.max(s.splat(-limit), s.min(s.splat(limit), up)), s.splat(1.0))
    }

    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: S::V) -> S::V {
        let (zero, one) = (s.splat(0.0), s.splat(1.0));
        match self {
            Self::Relu => s.max(x, zero),
            Self::Silu => s.div(x, s.add(one, s.exp(s.sub(zero, x)))),
            Self::Sigmoid => s.div(one, s.add(one, s.exp(s.sub(zero, x)))),
            Self::ClampedSwiglu { alpha, limit } => {
                let x = s.min(s.splat(limit), x);
                s.div(x, s.add(one, s.exp(s.mul(x, s.splat(-alpha)))))
            }
            // `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
            Self::GeluTanh => {
                let cubic = s.mul_add(s.mul(x, x), s.mul(x, s.splat(0.044_715)), x);
                s.div(x, s.add(one, s.exp(s.mul(cubic, s.splat(-2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)))))
            }
            // With `erfc` from Abramowitz and Stegun's formula 7.1.26, which is good to 1.5e-7.
            Self::Gelu => {
                let size = s.max(x, s.sub(zero, x));
                let t = s.div(one, s.mul_add(size, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
                let mut series = zero;
                for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                    series = s.mul(s.add(series, s.splat(coefficient)), t);
                }
                let erfc = s.mul(series, s.exp(s.mul(s.mul(x, x), s.splat(-0.5))));
                s.mul_add(s.mul(size, s.splat(-0.5)), erfc, s.max(x, zero))
            }
        }
    }
}
