//! Quantized weights: small integer codes, in groups that share a scale.
//!
//! Every quantized file format is converted to a [`Quant`] as it loads, so one kernel serves them all.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use half::f16;

use crate::DType;
use crate::simd::LANES;

/// The weights in a [`Group`].
pub const GROUP_COLUMNS: usize = 32;

/// A group is multiplied in steps of four codes, which fill a 32-bit word.
pub(crate) const GROUP_STEPS: usize = GROUP_COLUMNS / 4;

/// What a [`Group`]'s codes and its factors `[a, b]` mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quant {
    /// `a * code`, where the code is signed.
    Q8,
    /// `a * (code - 32)` in the first half of the group, and `b * (code - 32)` in the second.
    Q6,
    /// `a * (code - 16)`.
    Q5,
    /// `a * (code - 8)`.
    Q4,
    /// `a * code + b`, with codes of 5 bits.
    Q5Offset,
    /// `a * code + b`, with codes of 4 bits.
    Q4Offset,
}

/// Neighbouring weights of one row, before they are packed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    codes: [u8; GROUP_COLUMNS],
    factors: [u16; 2],
}

/// Where a packed block keeps some of the bits of a step's four codes.
#[derive(Clone, Copy)]
pub(crate) struct BitField {
    pub word: usize,
    pub word_shift: u32,
    pub code_shift: u32,
    /// Selects the bits in all four bytes, before either shift.
    pub mask: u32,
}

impl Group {
    /// The factors are rounded to f16.
    pub fn new(codes: [u8; GROUP_COLUMNS], factors: [f32; 2]) -> Self {
        Self { codes, factors: factors.map(|factor| f16::from_f32(factor).to_bits()) }
    }

    /// The nearest group in [`Quant::Q8`] to the little-endian numbers in `source`.
    pub fn q8(dtype: DType, source: &[u8]) -> Self {
        let numbers = match dtype {
            // With the type a constant, these loops vectorise.
            DType::Bf16 => from_fn(|i| DType::Bf16.read(&source[2 * i..])),
            DType::F16 => from_fn(|i| DType::F16.read(&source[2 * i..])),
            DType::F32 => from_fn(|i| DType::F32.read(&source[4 * i..])),
        };
        let (codes, scale) = quantize_q8(&numbers);
        Self::new(codes, [scale, 0.0])
    }

    /// Whether its factors are finite, and so its weights.
    #[inline]
    pub fn is_finite(&self) -> bool {
        self.factors.iter().all(|&bits| f16::from_bits(bits).is_finite())
    }

    /// The weights that the codes and factors stand for.
    pub fn dequantize(&self, quant: Quant) -> [f32; GROUP_COLUMNS] {
        let [a, b] = self.factors.map(|bits| f16::from_bits(bits).to_f32());
        from_fn(|i| match (quant, f32::from(self.codes[i]) - quant.zero_point()) {
            (Quant::Q8, _) => a * f32::from(self.codes[i].cast_signed()),
            (Quant::Q6, code) if i >= GROUP_COLUMNS / 2 => b * code,
            (Quant::Q6 | Quant::Q5 | Quant::Q4, code) => a * code,
            (Quant::Q5Offset | Quant::Q4Offset, code) => a * code + b,
        })
    }
}

/// A block is one group of each row of a panel: a vector for each factor, and then a vector of
/// words for each bit of a code.
impl Quant {
    pub(crate) const fn block_bytes(self) -> usize {
        self.factors_bytes() + self.bits() * size_of::<[u32; LANES]>()
    }

    #[inline(always)]
    pub(crate) fn split(self, block: &[u8]) -> (&[[u16; LANES]], &[[u32; LANES]]) {
        let (factors, words) = block[..self.block_bytes()].split_at(self.factors_bytes());
        (cast_slice(factors), cast_slice(words))
    }

    /// Writes a group to its lane of a block that was zeroed.
    pub(crate) fn pack(self, group: &Group, lane: usize, block: &mut [u8]) {
        let (factors, words) = block.split_at_mut(self.factors_bytes());
        for (vector, factor) in cast_slice_mut::<_, [u16; LANES]>(factors).iter_mut().zip(group.factors) {
            vector[lane] = factor;
        }
        let words: &mut [[u32; LANES]] = cast_slice_mut(words);
        for (step, codes) in cast::<_, [u32; GROUP_STEPS]>(group.codes).into_iter().enumerate() {
            for field in self.fields(step) {
                words[field.word][lane] |= (codes >> field.code_shift & field.mask) << field.word_shift;
            }
        }
    }

    pub(crate) fn unpack(self, block: &[u8], lane: usize) -> Group {
        let (factors, words) = self.split(block);
        let bits =
            |field: BitField| (words[field.word][lane] >> field.word_shift & field.mask) << field.code_shift;
        let steps: [u32; GROUP_STEPS] = from_fn(|step| self.fields(step).map(bits).iter().sum());
        Group { codes: cast(steps), factors: [factors[0][lane], factors[factors.len() - 1][lane]] }
    }

    /// Where the low and the high bits of a step's codes are. With 4 or 8 bits the second field is empty.
    #[inline(always)]
    pub(crate) const fn fields(self, step: usize) -> [BitField; 2] {
        const NONE: BitField = BitField { word: 0, word_shift: 0, code_shift: 0, mask: 0 };
        let low =
            BitField { word: step % 4, word_shift: step as u32 / 4 * 4, code_shift: 0, mask: 0x0f0f_0f0f };
        match self.bits() - 4 {
            0 => [low, NONE],
            4 => [BitField { word: step, mask: !0, ..NONE }, NONE],
            high_bits => {
                let (at, mask) = (step * high_bits, 0x0101_0101 * ((1 << high_bits) - 1));
                [low, BitField { word: 4 + at / 8, word_shift: at as u32 % 8, code_shift: 4, mask }]
            }
        }
    }

    /// The code that stands for a weight of zero, or for the offset in a format that has one.
    pub(crate) const fn zero_point(self) -> f32 {
        match self {
            Self::Q6 | Self::Q5 | Self::Q4 => (1 << (self.bits() - 1)) as f32,
            Self::Q8 | Self::Q5Offset | Self::Q4Offset => 0.0,
        }
    }

    const fn bits(self) -> usize {
        match self {
            Self::Q8 => 8,
            Self::Q6 => 6,
            Self::Q5 | Self::Q5Offset => 5,
            Self::Q4 | Self::Q4Offset => 4,
        }
    }

    const fn factors_bytes(self) -> usize {
        match self {
            Self::Q8 | Self::Q5 | Self::Q4 => size_of::<[u16; LANES]>(),
            Self::Q6 | Self::Q5Offset | Self::Q4Offset => 2 * size_of::<[u16; LANES]>(),
        }
    }
}

/// Returns signed codes from -127 to 127, and the scale that takes them back to the numbers.
#[inline(always)]
pub(crate) fn quantize_q8(numbers: &[f32; GROUP_COLUMNS]) -> ([u8; GROUP_COLUMNS], f32) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The bits of positive floats sort as the floats do, and that maximum vectorises.
    let largest = f32::from_bits(numbers.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
    let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    let mut codes = [0; GROUP_COLUMNS];
    for (code, x) in codes.iter_mut().zip(numbers) {
        *code = (x * inverse + ROUNDER).to_bits() as u8;
    }
    (codes, largest / 127.0)
}
