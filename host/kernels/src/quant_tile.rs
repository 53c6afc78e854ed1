//! The formats of [`crate::tile`] for quantized weights, which multiply in 8-bit integers.
//!
//! The input rows are quantized to 8 bits, a group at a time. A group's sum is exact, and the groups are
//! scaled and added in order, so here too a row's result depends on that row alone.

use bytemuck::{Pod, Zeroable, bytes_of, cast};

use crate::quant::{GROUP_STEPS, quantize_q8};
use crate::simd::{LANES, Simd};
use crate::tile::{Format, Sums};
use crate::{GROUP_COLUMNS, Quant};

/// One group of an input row, quantized to 8 bits. It plays the part of llama.cpp's `block_q8_1`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct QuantizedInput {
    /// Four codes to a word.
    codes: [u32; GROUP_STEPS],
    /// The value that the integer sum starts from, for each scale of the weights. It cancels the weights'
    /// zero point, so the codes can be multiplied as they are.
    initial_sums: [i32; 2],
    scale: f32,
    /// The sum of the quantized inputs, which multiplies the offset of weights that have one.
    sum: f32,
}

impl QuantizedInput {
    #[inline(always)]
    pub(crate) fn new<S: Simd>(quant: Quant, numbers: &[f32; GROUP_COLUMNS]) -> Self {
        let (codes, scale) = quantize_q8(numbers);
        let mut half_sums = [0; 2];
        for (sum, codes) in half_sums.iter_mut().zip(codes.as_chunks::<{ GROUP_COLUMNS / 2 }>().0) {
            *sum = codes.iter().map(|code| i32::from(code.cast_signed())).sum();
        }
        let code_sum = half_sums[0] + half_sums[1];
        let zero = if quant == Quant::Q8 { S::I8_EXCESS } else { quant.zero_point() as i32 };
        let initial_sums = if quant == Quant::Q6 { half_sums } else { [code_sum, 0] }.map(|sum| -zero * sum);
        Self { codes: cast(codes), initial_sums, scale, sum: code_sum as f32 * scale }
    }
}

/// Defines a type for each [`Quant`], so that each gets a loop in which the shifts and masks are constants.
macro_rules! formats {
    ($($quant:ident)*) => {$(
        pub(crate) struct $quant;

        impl Format for $quant {
            type Input = QuantizedInput;
            type PanelSlice = [[u32; 8]; Quant::$quant.block_bytes() / size_of::<[u32; 8]>()];
            const IS_INTEGER: bool = true;

            #[inline(always)]
            fn multiply_add<S: Simd, const R: usize, const P: usize>(
                s: S,
                sums: &mut Sums<S, R, P>,
                x: [&QuantizedInput; R],
                w: [&Self::PanelSlice; P],
            ) {
                TileGroups { s, quant: Quant::$quant, x, w: w.map(bytes_of) }.add_to(sums);
            }
        }
    )*};
}
formats!(Q8 Q6 Q5 Q4 Q5Offset Q4Offset);

/// One group of each row and of each panel of a tile.
struct TileGroups<'a, S, const R: usize, const P: usize> {
    s: S,
    quant: Quant,
    x: [&'a QuantizedInput; R],
    w: [&'a [u8]; P],
}

impl<S: Simd, const R: usize, const P: usize> TileGroups<'_, S, R, P> {
    #[inline(always)]
    fn add_to(&self, sums: &mut Sums<S, R, P>) {
        let (s, mut integers) = (self.s, self.initial_sums(0));
        // The compiler would not unroll a loop this long, and the fields would then not be constants.
        macro_rules! multiply {
            ($($step:literal)*) => { $(self.multiply($step, &mut integers);)* };
        }
        multiply!(0 1 2 3);
        if self.quant == Quant::Q6 {
            self.scale(0, &integers, sums);
            integers = self.initial_sums(1);
        }
        multiply!(4 5 6 7);
        self.scale(usize::from(self.quant == Quant::Q6), &integers, sums);

        if matches!(self.quant, Quant::Q5Offset | Quant::Q4Offset) {
            for p in 0..P {
                let offsets = self.factor(p, 1);
                for (sums, x) in sums.iter_mut().zip(self.x) {
                    sums[p] = s.mul_add(offsets, s.splat(x.sum), sums[p]);
                }
            }
        }
    }

    #[inline(always)]
    fn initial_sums(&self, factor: usize) -> [[S::W; P]; R] {
        let mut integers = [[self.s.splat_word(0); P]; R];
        for (integers, x) in integers.iter_mut().zip(self.x) {
            *integers = [self.s.splat_word(x.initial_sums[factor]); P];
        }
        integers
    }

    /// Unpacks four codes of each row of weights, and multiplies them by every row of the tile.
    #[inline(always)]
    fn multiply(&self, step: usize, integers: &mut [[S::W; P]; R]) {
        let (s, [low, high]) = (self.s, self.quant.fields(step));
        let mut codes = [s.splat_word(0); P];
        for (codes, block) in codes.iter_mut().zip(self.w) {
            let words: &[[u32; LANES]] = self.quant.split(block).1;
            *codes = s.or_bits(*codes, s.load_words(&words[low.word]), low.word_shift, low.mask, 0);
            *codes = s.or_bits(
                *codes,
                s.load_words(&words[high.word]),
                high.word_shift,
                high.mask,
                high.code_shift,
            );
        }
        for (integers, x) in integers.iter_mut().zip(self.x) {
            for (sum, &codes) in integers.iter_mut().zip(&codes) {
                *sum = match self.quant {
                    Quant::Q8 => s.dot_i8(*sum, codes, x.codes[step]),
                    _ => s.dot_u7(*sum, codes, x.codes[step]),
                };
            }
        }
    }

    #[inline(always)]
    fn scale(&self, factor: usize, integers: &[[S::W; P]; R], sums: &mut Sums<S, R, P>) {
        let s = self.s;
        for p in 0..P {
            let scales = self.factor(p, factor);
            for r in 0..R {
                let product = s.mul(s.to_floats(integers[r][p]), scales);
                sums[r][p] = s.mul_add(product, s.splat(self.x[r].scale), sums[r][p]);
            }
        }
    }

    #[inline(always)]
    fn factor(&self, panel: usize, index: usize) -> S::V {
        self.s.load_f16(&self.quant.split(self.w[panel]).0[index])
    }
}
