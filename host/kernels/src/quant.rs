//! Quantized weights: small integer codes, in groups that share a scale.
//!
//! Every quantized file format is converted to a [`Quant`] as it loads, so one kernel serves them all.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::DType;

/// The weights in a [`Group`].
pub const GROUP_COLUMNS: usize = 32;

/// The groups in a [`SuperBlock`].
pub const SUPER_BLOCK_GROUPS: usize = 8;

/// Adding this, which is 1.5 * 2^23, rounds a float to an integer and leaves that integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// What a group's codes and its factors `[a, b]` mean.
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
    /// [`Quant::Q6`] in a [`SuperBlock`] whose two factors are equal.
    Q6K,
    /// [`Quant::Q5Offset`] in a [`SuperBlock`] whose multipliers are from 0 to 63.
    Q5K,
    /// [`Quant::Q4Offset`] in a [`SuperBlock`] whose multipliers are from 0 to 63.
    Q4K,
}

/// Neighbouring weights of one row, before they are packed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    pub(crate) codes: [u8; GROUP_COLUMNS],
    pub(crate) factors: [u16; 2],
}

/// Neighbouring groups of one row, before they are packed. A group's factors are the super-block's factors times
/// the group's multipliers, as in GGML's K types, which takes fewer bits than two f16 for each group.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SuperBlock {
    pub(crate) codes: [[u8; GROUP_COLUMNS]; SUPER_BLOCK_GROUPS],
    pub(crate) multipliers: [[i8; 2]; SUPER_BLOCK_GROUPS],
    pub(crate) factors: [u16; 2],
}

impl Group {
    /// The factors are rounded to f16.
    pub fn new(codes: [u8; GROUP_COLUMNS], factors: [f32; 2]) -> Self {
        Self { codes, factors: factors.map(|factor| f16::from_f32(factor).to_bits()) }
    }

    /// The nearest group in [`Quant::Q8`] to the little-endian numbers in `source`. Its codes are from -127 to 127.
    pub fn q8(dtype: DType, source: &[u8]) -> Self {
        let numbers: [f32; GROUP_COLUMNS] = match dtype {
            // With the type a constant, these loops vectorise.
            DType::Bf16 => from_fn(|i| DType::Bf16.read(&source[2 * i..])),
            DType::F16 => from_fn(|i| DType::F16.read(&source[2 * i..])),
            DType::F32 => from_fn(|i| DType::F32.read(&source[4 * i..])),
        };
        // The bits of positive floats sort as the floats do, and that maximum vectorises.
        let largest = f32::from_bits(numbers.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
        let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
        let mut codes = [0; GROUP_COLUMNS];
        for (code, x) in codes.iter_mut().zip(numbers) {
            *code = (x * inverse + ROUNDER).to_bits() as u8;
        }
        Self::new(codes, [largest / 127.0, 0.0])
    }

    /// Whether its factors are finite, and so its weights.
    #[inline]
    pub fn is_finite(&self) -> bool {
        are_finite(self.factors)
    }

    /// The weights that the codes and factors stand for.
    pub fn dequantize(&self, quant: Quant) -> [f32; GROUP_COLUMNS] {
        quant.dequantize(&self.codes, self.factors.map(|bits| f16::from_bits(bits).to_f32()))
    }
}

impl SuperBlock {
    /// `group` gives the codes and the multipliers of the group with each index.
    pub fn new(factors: [f16; 2], group: impl FnMut(usize) -> ([u8; GROUP_COLUMNS], [i8; 2])) -> Self {
        let groups: [_; SUPER_BLOCK_GROUPS] = from_fn(group);
        Self {
            codes: groups.map(|(codes, _)| codes),
            multipliers: groups.map(|(_, multipliers)| multipliers),
            factors: factors.map(f16::to_bits),
        }
    }

    /// The same codes for [`Quant::flat`], with each group's factors multiplied out and rounded to f16.
    pub fn flatten(&self) -> [Group; SUPER_BLOCK_GROUPS] {
        from_fn(|group| Group::new(self.codes[group], self.group_factors(group)))
    }

    /// Whether its factors are finite, and so its weights.
    #[inline]
    pub fn is_finite(&self) -> bool {
        are_finite(self.factors)
    }

    /// The weights that the codes, multipliers and factors stand for.
    pub fn dequantize(&self, quant: Quant) -> [[f32; GROUP_COLUMNS]; SUPER_BLOCK_GROUPS] {
        from_fn(|group| quant.dequantize(&self.codes[group], self.group_factors(group)))
    }

    fn group_factors(&self, group: usize) -> [f32; 2] {
        from_fn(|i| f16::from_bits(self.factors[i]).to_f32() * f32::from(self.multipliers[group][i]))
    }
}

impl Quant {
    /// The format with the same codes, in which each group has factors of its own.
    pub const fn flat(self) -> Self {
        match self {
            Self::Q6K => Self::Q6,
            Self::Q5K => Self::Q5Offset,
            Self::Q4K => Self::Q4Offset,
            flat => flat,
        }
    }

    /// Whether a row is made of [`SuperBlock`]s, and not of [`Group`]s.
    pub const fn has_super_blocks(self) -> bool {
        matches!(self, Self::Q6K | Self::Q5K | Self::Q4K)
    }

    /// Whether a group's second factor is added to each weight.
    pub(crate) const fn has_offset(self) -> bool {
        matches!(self.flat(), Self::Q5Offset | Self::Q4Offset)
    }

    /// Whether a group's second factor is the scale of its second half.
    pub(crate) const fn has_half_scales(self) -> bool {
        matches!(self.flat(), Self::Q6)
    }

    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Q8 => 8,
            Self::Q6 | Self::Q6K => 6,
            Self::Q5 | Self::Q5Offset | Self::Q5K => 5,
            Self::Q4 | Self::Q4Offset | Self::Q4K => 4,
        }
    }

    /// The packed code that stands for a weight of zero, or for the offset in a format that has one.
    pub(crate) const fn zero_point(self) -> i32 {
        if self.has_offset() { 0 } else { 1 << (self.bits() - 1) }
    }

    fn dequantize(self, codes: &[u8; GROUP_COLUMNS], [a, b]: [f32; 2]) -> [f32; GROUP_COLUMNS] {
        from_fn(|i| match (i32::from(codes[i]) - self.zero_point()) as f32 {
            _ if self == Self::Q8 => a * f32::from(codes[i].cast_signed()),
            code if self.has_offset() => a * code + b,
            code if self.has_half_scales() && i >= GROUP_COLUMNS / 2 => b * code,
            code => a * code,
        })
    }
}

#[inline]
fn are_finite(factors: [u16; 2]) -> bool {
    factors.iter().all(|&bits| f16::from_bits(bits).is_finite())
}
