//! From logits to a token.
//!
//! The GPU's `sampling.cu` takes the same steps. So that every device and instruction set draws the same
//! token, floats are never fused, probabilities are integers, and cuts are defined by a total order.

use std::cmp::Reverse;
use std::f32::consts::{LN_2, LOG2_E};

use bytemuck::{Pod, Zeroable};

use crate::Isa;
use crate::isa::with_simd;
use crate::simd::Simd;

/// Logits are kept within this, so that no sum or difference of them overflows. `-inf` is left to
/// mean "not allowed".
pub const LOGIT_LIMIT: f32 = 1e30;

/// The likeliest token has a weight of two to this power. One that would have less than 1 is never drawn.
const WEIGHT_BITS: u32 = 30;

/// Most runs of this many tokens have none that matters, which a few vector instructions show.
const RUN: usize = 64;

/// One choice of a token. The steps are applied in the order of the fields.
#[derive(Clone, Debug)]
pub struct Draw<'a> {
    /// At most one for each token.
    pub edits: Vec<Edit>,
    /// See [`Edit::repeat`].
    pub repetition_penalty: f32,
    /// Token `i` is allowed if bit `i % 32` of word `i / 32` is set.
    pub mask: Option<&'a [u32]>,
    /// 0 is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens, or all if it is 0.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that have this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Like `top_p`, but prefers the tokens whose surprise is nearest to the entropy.
    pub typical_p: f32,
    /// Picks among those that are left.
    pub random: u64,
}

/// A change to one logit.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Edit {
    token: u32,
    /// Is added first.
    pub bias: f32,
    /// Is taken off last.
    pub penalty: f32,
}

impl Edit {
    const IS_REPEATED: u32 = 1 << 31;

    /// One that changes nothing yet.
    pub fn of(token: u32) -> Self {
        Self { token, bias: 0.0, penalty: 0.0 }
    }

    /// Has the repetition penalty divide the logit if it is positive, and multiply it otherwise.
    pub fn repeat(&mut self) {
        self.token |= Self::IS_REPEATED;
    }

    fn token(self) -> usize {
        (self.token & !Self::IS_REPEATED) as usize
    }

    fn apply(self, score: f32, repetition_penalty: f32) -> f32 {
        let score = match bounded(score + self.bias) {
            score if self.token & Self::IS_REPEATED == 0 => score,
            score if score > 0.0 => score / repetition_penalty,
            score => score * repetition_penalty,
        };
        bounded(score - self.penalty)
    }
}

impl Isa {
    /// It is `None` when the mask allows nothing. It allocates at most 12 bytes for each logit, and no
    /// more than 4 until it has dropped the edits.
    pub fn draw(self, logits: &[f32], draw: Draw<'_>) -> Option<u32> {
        let mut keys = vec![0.0; logits.len()];
        with_simd!(self, _s => for (key, &logit) in keys.iter_mut().zip(logits) {
            *key = bounded(logit);
        });
        let mut draw = draw;
        for edit in std::mem::take(&mut draw.edits) {
            keys[edit.token()] = edit.apply(keys[edit.token()], draw.repetition_penalty);
        }
        if let Some(mask) = draw.mask {
            with_simd!(self, _s => apply_mask(&mut keys, mask));
        }
        let highest = self.max(&keys);
        (highest > f32::NEG_INFINITY).then(|| with_simd!(self, _s => draw.choose(&mut keys, highest)) as u32)
    }
}

impl Draw<'_> {
    /// Halvings of probability for each unit of score, or 0 if it is greedy.
    pub fn scale(&self) -> f32 {
        if self.temperature > 0.0 {
            (LOG2_E / self.temperature).clamp(f32::MIN_POSITIVE, f32::MAX)
        } else {
            0.0
        }
    }

    /// The least weight that `min_p` keeps.
    pub fn min_weight(&self) -> u32 {
        (self.min_p.min(1.0) * (1 << WEIGHT_BITS) as f32) as u32
    }

    #[inline(always)]
    fn choose(&self, keys: &mut [f32], highest: f32) -> usize {
        let (scale, min_weight) = (self.scale(), self.min_weight());
        if scale == 0.0 {
            let mut likeliest = usize::MAX;
            each_within(keys, highest, f32::INFINITY, |token| likeliest = likeliest.min(token));
            return likeliest;
        }
        let mut weights = vec![0; keys.len()];
        for (own, &key) in weights.iter_mut().zip(&*keys) {
            *own = weight(halvings(key, highest, scale));
        }

        // Only a guide to where the weights end.
        let range = ((highest - 31.0 / scale).max(-LOGIT_LIMIT), highest);
        if self.top_k > 0 {
            cut::<true>(keys, &mut weights, range, self.top_k as u64);
        }
        if self.top_p < 1.0 {
            let wanted = share(self.top_p, total(&weights));
            cut::<false>(keys, &mut weights, range, wanted);
        }
        if min_weight > 1 {
            for weight in &mut weights {
                *weight = if *weight < min_weight { 0 } else { *weight };
            }
        }
        if self.typical_p < 1.0 {
            let (mut sum, total) = (0u64, total(&weights));
            for (&weight, &key) in weights.iter().zip(&*keys) {
                sum += (u64::from(weight) * u64::from(surprise(halvings(key, highest, scale)))) >> 16;
            }
            let mean = (sum as f64 * 65536.0 / total as f64) as u32;
            for key in &mut *keys {
                *key = -(surprise(halvings(*key, highest, scale)).abs_diff(mean) as f32);
            }
            cut::<false>(keys, &mut weights, (-(surprise(31.0) as f32), 0.0), share(self.typical_p, total));
        }
        find(&weights, ((u128::from(self.random) * u128::from(total(&weights))) >> 64) as u64)
    }
}

/// NaN becomes the lowest logit. Unlike `clamp`, these comparisons are one vector instruction each.
#[inline(always)]
pub fn bounded(logit: f32) -> f32 {
    let logit = if logit > -LOGIT_LIMIT { logit } else { -LOGIT_LIMIT };
    if logit < LOGIT_LIMIT { logit } else { LOGIT_LIMIT }
}

#[inline(always)]
fn apply_mask(keys: &mut [f32], mask: &[u32]) {
    for (index, keys) in keys.chunks_mut(32).enumerate() {
        let word = mask.get(index).copied().unwrap_or(0);
        for (bit, key) in keys.iter_mut().enumerate() {
            *key = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *key };
        }
    }
}

/// How often the likeliest token's probability must be halved to get this one's: from 0 to 31.
#[inline(always)]
fn halvings(score: f32, highest: f32, scale: f32) -> f32 {
    let halvings = (highest - score) * scale;
    if halvings < 31.0 { halvings } else { 31.0 }
}

#[inline(always)]
fn weight(halvings: f32) -> u32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let rounded = halvings + ROUNDER;
    let rest = (rounded - ROUNDER) - halvings;
    let mut power = 0.001_333_355_8;
    for coefficient in [0.009_618_129, 0.055_504_11, 0.240_226_5, LN_2, 1.0] {
        power = power * rest + coefficient;
    }
    whole(power * f32::from_bits((127 + WEIGHT_BITS - (rounded.to_bits() & 31)) << 23))
}

/// `halvings` in fixed point.
#[inline(always)]
fn surprise(halvings: f32) -> u32 {
    whole(halvings * (1 << 24) as f32)
}

/// Unlike `as`, this is one vector instruction.
#[inline(always)]
fn whole(number: f32) -> u32 {
    const LIMIT: f32 = (1 << WEIGHT_BITS) as f32;
    let number = if number > 0.0 { number } else { 0.0 };
    // SAFETY: the number is from 0 to 2^30, even if it was NaN.
    unsafe { if number < LIMIT { number } else { LIMIT }.to_int_unchecked::<i32>() }.cast_unsigned()
}

#[inline(always)]
fn total(weights: &[u32]) -> u64 {
    let mut total = 0;
    for &weight in weights {
        total += u64::from(weight);
    }
    total
}

fn share(p: f32, total: u64) -> u64 {
    ((f64::from(p) * total as f64).ceil() as u64).max(1)
}

/// Keeps the fewest best-ranked tokens whose count or weight reaches `wanted`: the higher key first, and
/// of equals the lower token. Passes over all the tokens bisect `range`, until few need to be sorted.
#[inline(always)]
fn cut<const BY_COUNT: bool>(keys: &[f32], weights: &mut [u32], mut range: (f32, f32), wanted: u64) {
    const FEW: u32 = 256;
    const MAX_PASSES: usize = 12;
    let amount = |weight: u32| if BY_COUNT { u64::from(weight > 0) } else { u64::from(weight) };

    // The last to stay has a key from `low` to below `high`, and those two have so many tokens at or above them.
    let (mut low, mut high) = (-LOGIT_LIMIT, f32::INFINITY);
    let (mut from_low, mut from_high, mut kept) = (keys.len() as u32, 0, 0);
    for _ in 0..MAX_PASSES {
        if from_low - from_high <= FEW {
            break;
        }
        let (middle, mut count, mut mass) = (range.0.midpoint(range.1), 0, 0);
        for (&key, &weight) in keys.iter().zip(&*weights) {
            let weight = weight & u32::from(key >= middle).wrapping_neg();
            count += u32::from(weight > 0);
            mass += if BY_COUNT { 0 } else { u64::from(weight) };
        }
        match if BY_COUNT { u64::from(count) } else { mass } {
            enough if enough >= wanted => (low, range.0, from_low) = (middle, middle, count),
            short => (high, range.1, from_high, kept) = (middle, middle, count, short),
        }
    }

    let mut unsure = Vec::with_capacity((from_low - from_high) as usize);
    each_within(keys, low, high, |token| unsure.extend((weights[token] > 0).then_some(token as u32)));
    unsure.sort_unstable_by_key(|&token| Reverse(rank(keys[token as usize], token)));
    for token in unsure {
        let weight = &mut weights[token as usize];
        if kept < wanted { kept += amount(*weight) } else { *weight = 0 }
    }
    for (weight, &key) in weights.iter_mut().zip(keys) {
        *weight &= u32::from(key >= low).wrapping_neg();
    }
}

fn rank(key: f32, token: u32) -> u64 {
    // The sum makes -0 equal to 0.
    let bits = (key + 0.0).to_bits();
    u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }) << 32 | u64::from(!token)
}

/// Calls `f` with each token whose key is from `low` to below `high`.
#[inline(always)]
fn each_within(keys: &[f32], low: f32, high: f32, mut f: impl FnMut(usize)) {
    for (run, keys) in keys.chunks(RUN).enumerate() {
        let mut hits = 0u64;
        for (i, &key) in keys.iter().enumerate() {
            hits |= u64::from((key >= low) & (key < high)) << i;
        }
        while hits != 0 {
            f(run * RUN + hits.trailing_zeros() as usize);
            hits &= hits - 1;
        }
    }
}

/// The token whose weight covers `point`, with the weights laid end to end.
#[inline(always)]
fn find(weights: &[u32], mut point: u64) -> usize {
    let mut token = 0;
    for len in [16 * RUN, 1] {
        for part in weights[token..].chunks(len) {
            let Some(rest) = point.checked_sub(total(part)) else { break };
            (point, token) = (rest, token + len);
        }
    }
    token
}
