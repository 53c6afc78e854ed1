//! The pieces of a softmax, which attention and sampling share.

use crate::Isa;
use crate::isa::with_simd;
use crate::simd::{LANES, Simd};

impl Isa {
    /// The largest number, skipping NaN. The result is `-inf` if there is no number.
    pub fn max(self, x: &[f32]) -> f32 {
        with_simd!(self, s => max(s, x))
    }

    /// Replaces each `x` by `e^((x - max) * scale)` and returns their sum. NaN and `-inf` become 0.
    pub fn exp_and_sum(self, x: &mut [f32], max: f32, scale: f32) -> f32 {
        with_simd!(self, s => exp_and_sum(s, x, max, scale))
    }
}

#[inline(always)]
pub(crate) fn max<S: Simd>(s: S, x: &[f32]) -> f32 {
    let (vectors, rest) = x.as_chunks::<LANES>();
    let mut max = s.splat(f32::NEG_INFINITY);
    for x in vectors {
        max = s.max(s.load(x), max);
    }
    rest.iter().fold(s.max_lane(max), |max, &x| max.max(x))
}

#[inline(always)]
pub(crate) fn exp_and_sum<S: Simd>(s: S, x: &mut [f32], max: f32, scale: f32) -> f32 {
    let (max, scale) = (s.splat(max), s.splat(scale));
    let mut sum = s.splat(0.0);
    let (vectors, rest) = x.as_chunks_mut::<LANES>();
    for x in vectors {
        let weights = s.exp(s.mul(s.sub(s.load(x), max), scale));
        *x = s.to_array(weights);
        sum = s.add(sum, weights);
    }
    if !rest.is_empty() {
        let weights = s.exp(s.mul(s.sub(s.load_or(rest, f32::NEG_INFINITY), max), scale));
        s.store(weights, rest);
        sum = s.add(sum, weights);
    }
    s.sum_lanes(sum)
}

/// Replaces each `x` by `cap * tanh(x / cap)`.
#[inline(always)]
pub(crate) fn soft_cap<S: Simd>(s: S, cap: f32, x: &mut [f32]) {
    let (one, zero) = (s.splat(1.0), s.splat(0.0));
    for x in x.chunks_mut(LANES) {
        let uncapped = s.load_or(x, 0.0);
        // `tanh(u)` is `1 - 2 / (1 + e^2u)`.
        let rest = s.div(s.splat(2.0), s.add(one, s.exp(s.mul(uncapped, s.splat(2.0 / cap)))));
        // `exp` turns NaN into 0. Adding `0 * x` keeps a pass that has overflowed from looking sound.
        s.store(s.mul_add(s.sub(one, rest), s.splat(cap), s.mul(uncapped, zero)), x);
    }
}
