//! The layout of packed quantized weights.
//!
//! A *block* is one [`Group`] or [`SuperBlock`] of each row of a panel, with a row in each lane. It has a vector of
//! f16 for each factor, then vectors of words with a super-block's multipliers, and then for each group a vector of
//! words for each bit of a code. Packed codes are unsigned, because x86 multiplies an unsigned byte by a signed one.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use crate::simd::{LANES, Simd};
use crate::{GROUP_COLUMNS, Group, Quant, SUPER_BLOCK_GROUPS, SuperBlock};

/// A group is multiplied in steps of four codes, which fill a 32-bit word.
pub(crate) const GROUP_STEPS: usize = GROUP_COLUMNS / 4;

/// Flips four bytes between two's complement and an excess of 128.
const SIGN_BITS: u32 = 0x8080_8080;

type Words = [u32; LANES];

/// Where a block keeps some of the bits of a value, which is a step's four codes or one multiplier.
#[derive(Clone, Copy)]
struct BitField {
    word: usize,
    word_shift: u32,
    value_shift: u32,
    /// Selects the bits before either shift.
    mask: u32,
}

/// The low and the high bits of a value. The second field may be empty.
#[derive(Clone, Copy)]
struct BitFields([BitField; 2]);

/// A view of a packed block.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    quant: Quant,
    factors: &'a [[u16; LANES]],
    words: &'a [Words],
}

impl<'a> Block<'a> {
    /// The block at the start of `bytes`.
    #[inline(always)]
    pub(crate) fn new(quant: Quant, bytes: &'a [u8]) -> Self {
        let (factors, words) = bytes[..quant.block_bytes()].split_at(quant.factors_bytes());
        Self { quant, factors: cast_slice(factors), words: cast_slice(words) }
    }

    /// Four of a group's codes in each lane.
    #[inline(always)]
    pub(crate) fn codes<S: Simd>(self, s: S, group: usize, step: usize) -> S::W {
        self.quant.code_fields(step).load(s, &self.words[self.quant.first_code_word(group)..])
    }

    /// A group's first or second factor in each lane. It is the first again in a format that has only one.
    #[inline(always)]
    pub(crate) fn factor<S: Simd>(self, s: S, group: usize, index: usize) -> S::V {
        let factor = s.load_f16(&self.factors[index % self.factors.len()]);
        if !self.quant.has_super_blocks() {
            return factor;
        }
        let multiplier = self.quant.multiplier_fields(group, index).load(s, self.words);
        s.mul(factor, s.to_floats(s.add_words(multiplier, s.splat_word(-self.quant.multiplier_excess()))))
    }

    /// Fills `out` with the weights of one row.
    pub(crate) fn dequantize(self, lane: usize, out: &mut [f32]) {
        let quant = self.quant;
        let factors = from_fn(|i| self.factors[i % self.factors.len()][lane]);
        let codes = |group| {
            let words = &self.words[quant.first_code_word(group)..];
            cast::<[u32; GROUP_STEPS], _>(from_fn(|step| {
                quant.code_fields(step).read(words, lane) ^ quant.flipped_bits()
            }))
        };
        if !quant.has_super_blocks() {
            return out.copy_from_slice(&Group { codes: codes(0), factors }.dequantize(quant));
        }
        let multiplier = |group, index| {
            let packed = quant.multiplier_fields(group, index).read(self.words, lane);
            (packed.cast_signed() - quant.multiplier_excess()) as i8
        };
        let multipliers = from_fn(|group| from_fn(|index| multiplier(group, index)));
        let super_block = SuperBlock { codes: from_fn(codes), multipliers, factors };
        out.copy_from_slice(super_block.dequantize(quant).as_flattened());
    }
}

impl Quant {
    /// The groups of one row in a block.
    pub(crate) const fn block_groups(self) -> usize {
        if self.has_super_blocks() { SUPER_BLOCK_GROUPS } else { 1 }
    }

    pub(crate) const fn block_columns(self) -> usize {
        self.block_groups() * GROUP_COLUMNS
    }

    pub(crate) const fn block_bytes(self) -> usize {
        self.factors_bytes() + self.first_code_word(self.block_groups()) * size_of::<Words>()
    }

    /// Writes a row of [`Group`]s or [`SuperBlock`]s to its lane of a panel that was zeroed.
    pub(crate) fn pack_row(self, row: &[u8], lane: usize, panel: &mut [u8]) {
        let blocks = panel.chunks_mut(self.block_bytes());
        if self.has_super_blocks() {
            for (SuperBlock { codes, multipliers, factors }, block) in cast_slice(row).iter().zip(blocks) {
                self.pack(codes, multipliers, *factors, lane, block);
            }
        } else {
            for (Group { codes, factors }, block) in cast_slice(row).iter().zip(blocks) {
                self.pack(&[*codes], &[], *factors, lane, block);
            }
        }
    }

    #[inline(always)]
    fn pack(
        self,
        codes: &[[u8; GROUP_COLUMNS]],
        multipliers: &[[i8; 2]],
        factors: [u16; 2],
        lane: usize,
        block: &mut [u8],
    ) {
        let (vectors, words) = block.split_at_mut(self.factors_bytes());
        for (vector, factor) in cast_slice_mut::<_, [u16; LANES]>(vectors).iter_mut().zip(factors) {
            vector[lane] = factor;
        }
        let words: &mut [Words] = cast_slice_mut(words);
        for (i, &multiplier) in multipliers.as_flattened().iter().enumerate() {
            let packed = (i32::from(multiplier) + self.multiplier_excess()).cast_unsigned();
            self.multiplier_fields(i / 2, i % 2).write(packed, words, lane);
        }
        for (group, &codes) in codes.iter().enumerate() {
            let words = &mut words[self.first_code_word(group)..];
            for (step, codes) in cast::<_, [u32; GROUP_STEPS]>(codes).into_iter().enumerate() {
                self.code_fields(step).write(codes ^ self.flipped_bits(), words, lane);
            }
        }
    }

    /// Counts its words from [`Quant::first_code_word`].
    #[inline(always)]
    const fn code_fields(self, step: usize) -> BitFields {
        let low =
            BitField { word: step % 4, word_shift: step as u32 / 4 * 4, value_shift: 0, mask: 0x0f0f_0f0f };
        BitFields(match self.bits() - 4 {
            0 => [low, BitField::EMPTY],
            4 => [BitField { word: step, mask: !0, ..BitField::EMPTY }, BitField::EMPTY],
            high_bits => {
                let (at, mask) = (step * high_bits, 0x0101_0101 * ((1 << high_bits) - 1));
                [low, BitField { word: 4 + at / 8, word_shift: at as u32 % 8, value_shift: 4, mask }]
            }
        })
    }

    /// Multipliers of eight bits lie side by side. Those of six fill two words with their low four bits, and a
    /// third with the rest.
    #[inline(always)]
    const fn multiplier_fields(self, group: usize, index: usize) -> BitFields {
        let (group, index) = (group as u32, index as u32);
        BitFields(if matches!(self, Self::Q6K) {
            let word_shift = group % 2 * 16 + index * 8;
            [BitField { word: group as usize / 2, word_shift, value_shift: 0, mask: 0xff }, BitField::EMPTY]
        } else {
            [
                BitField { word: index as usize, word_shift: 4 * group, value_shift: 0, mask: 0xf },
                BitField { word: 2, word_shift: 16 * index + 2 * group, value_shift: 4, mask: 3 },
            ]
        })
    }

    /// What is added to a multiplier to make it unsigned.
    const fn multiplier_excess(self) -> i32 {
        if matches!(self, Self::Q6K) { 128 } else { 0 }
    }

    /// The bits in which four packed codes differ from those of a [`Group`].
    const fn flipped_bits(self) -> u32 {
        if matches!(self, Self::Q8) { SIGN_BITS } else { 0 }
    }

    const fn first_code_word(self, group: usize) -> usize {
        let multiplier_words = match self {
            Self::Q6K => 4,
            Self::Q5K | Self::Q4K => 3,
            _ => 0,
        };
        multiplier_words + group * self.bits()
    }

    const fn factors_bytes(self) -> usize {
        let factors = if self.has_offset() || matches!(self, Self::Q6) { 2 } else { 1 };
        factors * size_of::<[u16; LANES]>()
    }
}

impl BitField {
    const EMPTY: Self = Self { word: 0, word_shift: 0, value_shift: 0, mask: 0 };
}

impl BitFields {
    #[inline(always)]
    fn load<S: Simd>(self, s: S, words: &[Words]) -> S::W {
        let mut value = s.splat_word(0);
        for BitField { word, word_shift, value_shift, mask } in self.0 {
            value = s.or_bits(value, s.load_words(&words[word]), word_shift, mask, value_shift);
        }
        value
    }

    fn read(self, words: &[Words], lane: usize) -> u32 {
        let bits =
            |field: BitField| (words[field.word][lane] >> field.word_shift & field.mask) << field.value_shift;
        self.0.map(bits).iter().sum()
    }

    #[inline(always)]
    fn write(self, value: u32, words: &mut [Words], lane: usize) {
        for field in self.0 {
            words[field.word][lane] |= (value >> field.value_shift & field.mask) << field.word_shift;
        }
    }
}
