//! The layout of packed quantized weights.
//!
//! A *block* is one [`Group`] or [`SuperBlock`] of each row of a panel, with a row in each lane. It has a vector of
//! f16 for each factor, then vectors of words with a super-block's multipliers, and then for each group a vector of
//! words for each bit of a code. Packed codes are unsigned, because x86 multiplies an unsigned byte by a signed one.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use crate::simd::{LANES, Simd, unrolled};
use crate::{GROUP_COLUMNS, Group, Quant, SUPER_BLOCK_GROUPS, SuperBlock};

/// A group is multiplied in steps of four codes, which fill a 32-bit word.
pub(crate) const GROUP_STEPS: usize = GROUP_COLUMNS / 4;

/// A super-block's multipliers are packed as codes are, four to a step.
const MULTIPLIER_STEPS: usize = 2 * SUPER_BLOCK_GROUPS / 4;

/// Flips four bytes between two's complement and an excess of 128.
const SIGN_BITS: u32 = 0x8080_8080;

type Words = [u32; LANES];

/// Where a block keeps some of the bits of a step's four values.
#[derive(Clone, Copy)]
struct BitField {
    word: usize,
    word_shift: u32,
    value_shift: u32,
    /// Selects the bits in all four bytes, before either shift.
    mask: u32,
}

/// The low and the high bits of a step's values. With 4 or 8 bits the second field is empty.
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
    /// The block at the start of `packed`.
    #[inline(always)]
    pub(crate) fn new(quant: Quant, packed: &'a [u32]) -> Self {
        let (factors, words) = packed[..quant.block_bytes() / size_of::<u32>()]
            .split_at(quant.factors_bytes() / size_of::<u32>());
        Self { quant, factors: cast_slice(factors), words: cast_slice(words) }
    }

    /// Four of a group's codes in each lane.
    #[inline(always)]
    pub(crate) fn codes<S: Simd>(self, s: S, group: usize, step: usize) -> S::W {
        self.quant.code_fields(step).load(s, &self.words[self.quant.first_code_word(group)..])
    }

    /// Fills `out` with the two factors of each group. In a format that has only one, the second is the first again.
    #[inline(always)]
    pub(crate) fn factors<S: Simd>(self, s: S, out: &mut [[S::V; 2]; SUPER_BLOCK_GROUPS]) {
        let shared = [s.load_f16(&self.factors[0]), s.load_f16(&self.factors[self.factors.len() - 1])];
        if !self.quant.has_super_blocks() {
            out[0] = shared;
            return;
        }
        let (zero, minus_excess) = (s.splat_word(0), s.splat_word(-self.quant.multiplier_excess()));
        unrolled!(step in [0 1 2 3] {
            let multipliers = self.quant.multiplier_fields(step).load(s, self.words);
            unrolled!(byte in [0 1 2 3] {
                let multiplier = s.add_words(s.or_bits(zero, multipliers, 8 * byte as u32, 0xff, 0), minus_excess);
                out[2 * step + byte / 2][byte % 2] = s.mul(shared[byte % 2], s.to_floats(multiplier));
            });
        });
    }

    /// Fills `out` with the weights of one row.
    pub(crate) fn dequantize(self, lane: usize, out: &mut [f32]) {
        let quant = self.quant;
        let factors = from_fn(|i| self.factors[i % self.factors.len()][lane]);
        let codes = |group| {
            let words = &self.words[quant.first_code_word(group)..];
            cast::<[u32; GROUP_STEPS], _>(from_fn(|step| {
                quant.code_fields(step).read(words, lane) ^ quant.flipped_code_bits()
            }))
        };
        if !quant.has_super_blocks() {
            return out.copy_from_slice(&Group { codes: codes(0), factors }.dequantize(quant));
        }
        let multipliers = cast::<[u32; MULTIPLIER_STEPS], _>(from_fn(|step| {
            quant.multiplier_fields(step).read(self.words, lane) ^ quant.flipped_multiplier_bits()
        }));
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
        for (step, four) in multipliers.as_flattened().as_chunks::<4>().0.iter().enumerate() {
            self.multiplier_fields(step).write(
                cast::<_, u32>(*four) ^ self.flipped_multiplier_bits(),
                words,
                lane,
            );
        }
        for (group, &codes) in codes.iter().enumerate() {
            let words = &mut words[self.first_code_word(group)..];
            for (step, codes) in cast::<_, [u32; GROUP_STEPS]>(codes).into_iter().enumerate() {
                self.code_fields(step).write(codes ^ self.flipped_code_bits(), words, lane);
            }
        }
    }

    /// Counts its words from [`Quant::first_code_word`].
    #[inline(always)]
    const fn code_fields(self, step: usize) -> BitFields {
        BitFields::new(self.bits(), GROUP_STEPS, step)
    }

    #[inline(always)]
    const fn multiplier_fields(self, step: usize) -> BitFields {
        BitFields::new(self.multiplier_bits(), MULTIPLIER_STEPS, step)
    }

    const fn multiplier_bits(self) -> usize {
        match self {
            Self::Q6K => 8,
            Self::Q5K | Self::Q4K => 6,
            _ => 0,
        }
    }

    /// Values of eight bits are signed until they are packed.
    const fn multiplier_excess(self) -> i32 {
        if self.multiplier_bits() == 8 { 128 } else { 0 }
    }

    const fn flipped_multiplier_bits(self) -> u32 {
        if self.multiplier_bits() == 8 { SIGN_BITS } else { 0 }
    }

    const fn flipped_code_bits(self) -> u32 {
        if self.bits() == 8 { SIGN_BITS } else { 0 }
    }

    const fn first_code_word(self, group: usize) -> usize {
        (MULTIPLIER_STEPS * self.multiplier_bits() + group * GROUP_STEPS * self.bits()) / 8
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
    /// Values of fewer than eight bits have the low four bits of all the `steps` first, and then the rest.
    #[inline(always)]
    const fn new(bits: usize, steps: usize, step: usize) -> Self {
        let low_words = steps / 2;
        let word_shift = (step / low_words * 4) as u32;
        let low = BitField { word: step % low_words, word_shift, value_shift: 0, mask: 0x0f0f_0f0f };
        Self(match bits - 4 {
            0 => [low, BitField::EMPTY],
            4 => [BitField { word: step, mask: !0, ..BitField::EMPTY }, BitField::EMPTY],
            high_bits => {
                let (at, mask) = (step * high_bits, 0x0101_0101 * ((1 << high_bits) - 1));
                [low, BitField { word: low_words + at / 8, word_shift: at as u32 % 8, value_shift: 4, mask }]
            }
        })
    }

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
