//! Rounds the rows that multiply quantized weights to 8 bits, a group at a time.
//!
//! AVX2 has no instruction that adds products of bytes to a 32-bit sum. `vpmaddubsw` gives sums of two products in
//! 16 bits, and widening each of those would double the multiplications. So these *narrow sums* are added up as they
//! are for half a group or a whole one, starting from the zero point's correction and wrapping. The result is exact
//! if the true sum fits in 16 bits. That holds for any input with codes of up to 6 bits. With 8-bit codes it is
//! made to hold by the input's scale.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};

use crate::quant::ROUNDER;
use crate::quant_block::GROUP_STEPS;
use crate::simd::{LANES, Simd};
use crate::{GROUP_COLUMNS, Quant};

/// The largest code. It also bounds the sum of two neighbours that share a `vpmaddubsw` with 8-bit weights, since
/// that instruction saturates above 255 * 128.
const MAX_CODE: f32 = 127.0;

/// What the eight inputs of a narrow sum may add up to beside 8-bit weights. Rounding adds at most 4, and
/// 255 * 128 fits in 16 bits.
const MAX_NARROW_SUM: f32 = 251.0;

/// One group of an input row, quantized to 8 bits. It plays the part of llama.cpp's `block_q8_1`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct QuantizedInput {
    /// Four codes to a word.
    pub codes: [u32; GROUP_STEPS],
    /// The value that each integer sum of the group starts from. It cancels the weights' zero point, so the codes
    /// can be multiplied as they are.
    pub initial_sums: [i32; 2],
    pub scale: f32,
    /// The sum of the quantized inputs, which multiplies the offset of weights that have one.
    pub sum: f32,
}

/// Whether each half of a group has an integer sum of its own. A whole group's narrow sum has sixteen products, so
/// its weights must be within 16 of their zero point.
#[inline(always)]
pub(crate) const fn sums_by_halves<S: Simd>(quant: Quant) -> bool {
    let largest_weight = (1 << quant.bits()) - 1 - quant.zero_point();
    quant.has_half_scales() || S::HAS_NARROW_SUMS && largest_weight >= 16
}

/// What the format of the weights asks of their inputs.
#[derive(Clone, Copy)]
pub(crate) struct InputQuantizer {
    bounds_narrow_sums: bool,
    sums_by_halves: bool,
    zero_point: i32,
}

impl InputQuantizer {
    pub(crate) fn new<S: Simd>(quant: Quant) -> Self {
        Self {
            bounds_narrow_sums: quant == Quant::Q8,
            sums_by_halves: sums_by_halves::<S>(quant),
            zero_point: quant.zero_point() - S::BYTE_EXCESS,
        }
    }

    #[inline(always)]
    pub(crate) fn quantize<S: Simd>(self, s: S, numbers: &[f32; GROUP_COLUMNS]) -> QuantizedInput {
        let (halves, _) = numbers.as_chunks::<LANES>();
        let [first, second] = [s.load(&halves[0]), s.load(&halves[1])];
        let sizes = if S::HAS_NARROW_SUMS && self.bounds_narrow_sums {
            s.max(narrow_sizes(s, first), narrow_sizes(s, second))
        } else {
            s.max(s.abs(first), s.abs(second))
        };
        let largest = s.max_lane(sizes);
        let inverse = s.splat(if largest > 1e-30 { MAX_CODE / largest } else { 0.0 });
        let rounder = s.splat(ROUNDER);
        let rounded = [s.add(s.mul(first, inverse), rounder), s.add(s.mul(second, inverse), rounder)];

        // These are sums of small integers, so they are exact. They are NaN if an input is, and so is the scale.
        let halves = [pair_sums(s, s.sub(rounded[0], rounder)), pair_sums(s, s.sub(rounded[1], rounder))];
        let whole = [halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]];
        let code_sum = whole[0] + whole[1];
        let scale = largest / MAX_CODE + 0.0 * code_sum;

        let initial_sum = |sums: [f32; 2]| {
            let correction = |pair: usize| integer(sums[pair]).wrapping_mul(-self.zero_point);
            let (low, high) = (correction(0), correction(1));
            if S::HAS_NARROW_SUMS { low & 0xffff | high << 16 } else { low.wrapping_add(high) }
        };
        let initial_sums = if self.sums_by_halves {
            [initial_sum(halves[0]), initial_sum(halves[1])]
        } else {
            [initial_sum(whole), 0]
        };
        let codes = cast([s.to_low_bytes(rounded[0]), s.to_low_bytes(rounded[1])]);
        QuantizedInput { codes, initial_sums, scale, sum: code_sum * scale }
    }
}

/// For half a group, sizes whose largest may be scaled to [`MAX_CODE`] without overflowing a narrow sum.
#[inline(always)]
fn narrow_sizes<S: Simd>(s: S, x: S::V) -> S::V {
    let sizes = s.abs(x);
    // Packed codes are unsigned, so the products of two numbers with opposite signs cannot add up.
    let pairs = s.max(sizes, s.abs(s.add(x, s.swap_lanes::<1>(x))));
    let narrow_sums = step_sums(s, s.add(sizes, s.swap_lanes::<1>(sizes)));
    s.max(pairs, s.mul(narrow_sums, s.splat(MAX_CODE / MAX_NARROW_SUM)))
}

/// For half a group, the sum of the first two numbers of each step, and that of the last two.
#[inline(always)]
fn pair_sums<S: Simd>(s: S, x: S::V) -> [f32; 2] {
    let sums = s.to_array(step_sums(s, s.add(x, s.swap_lanes::<1>(x))));
    from_fn(|pair| sums[2 * pair])
}

/// Gives each lane the sum of the lanes that have its place in a step.
#[inline(always)]
fn step_sums<S: Simd>(s: S, x: S::V) -> S::V {
    let x = s.add(x, s.swap_lanes::<8>(x));
    s.add(x, s.swap_lanes::<4>(x))
}

/// Converts a small whole number. `as` saturates, which takes several instructions.
#[inline(always)]
fn integer(x: f32) -> i32 {
    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed()
}
