//! GGML's tensor types, and how a quantized block is converted to the kernels' groups and super-blocks.
//!
//! The codes are kept exactly, except in Q2_K. IQ4_XS has an integer scale for each group and an f16 scale for the
//! block, and the product of the two is rounded to f16. So are those of the K types if they are read as groups.

use std::array::from_fn;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Group, Quant, SuperBlock};
use bytemuck::cast_slice_mut;
use half::f16;

use crate::minifloat::{e8m0, fp4_group};

const HALF_GROUP: usize = GROUP_COLUMNS / 2;

/// The integer that each code of IQ4_NL and IQ4_XS stands for.
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A quantized GGML type, which stores a row as blocks of `columns` weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockType {
    pub name: &'static str,
    pub quant: Quant,
    pub columns: usize,
    pub size_bytes: usize,
    decoder: Decoder,
}

#[derive(Clone, Copy, Debug)]
enum Decoder {
    /// Converts the group with this index in a block.
    ByGroup(fn(&[u8], usize) -> Group),
    /// Converts a whole block.
    BySuperBlock(fn(&[u8]) -> SuperBlock),
}
use Decoder::{ByGroup, BySuperBlock};

/// Each of these tables starts with the number that `ggml_type` gives the type.
pub(crate) const FLOAT_TYPES: [(u32, &str, DType); 3] =
    [(0, "F32", DType::F32), (1, "F16", DType::F16), (30, "BF16", DType::Bf16)];

/// `llama-quantize` falls back to IQ4_NL, Q4_0, Q5_0, Q5_1 and Q8_0 for rows that are not whole K blocks.
#[rustfmt::skip]
pub(crate) const BLOCK_TYPES: [(u32, BlockType); 13] = [
    (8, BlockType { name: "Q8_0", quant: Quant::Q8, columns: 32, size_bytes: 34, decoder: ByGroup(q8_0) }),
    (2, BlockType { name: "Q4_0", quant: Quant::Q4, columns: 32, size_bytes: 18, decoder: ByGroup(q4_or_q5::<2, false>) }),
    (3, BlockType { name: "Q4_1", quant: Quant::Q4Offset, columns: 32, size_bytes: 20, decoder: ByGroup(q4_or_q5::<4, false>) }),
    (6, BlockType { name: "Q5_0", quant: Quant::Q5, columns: 32, size_bytes: 22, decoder: ByGroup(q4_or_q5::<2, true>) }),
    (7, BlockType { name: "Q5_1", quant: Quant::Q5Offset, columns: 32, size_bytes: 24, decoder: ByGroup(q4_or_q5::<4, true>) }),
    (12, BlockType { name: "Q4_K", quant: Quant::Q4K, columns: 256, size_bytes: 144, decoder: BySuperBlock(q4_k_or_q5_k::<false>) }),
    (13, BlockType { name: "Q5_K", quant: Quant::Q5K, columns: 256, size_bytes: 176, decoder: BySuperBlock(q4_k_or_q5_k::<true>) }),
    (14, BlockType { name: "Q6_K", quant: Quant::Q6K, columns: 256, size_bytes: 210, decoder: BySuperBlock(q6_k) }),
    (10, BlockType { name: "Q2_K", quant: Quant::Q4Offset, columns: 256, size_bytes: 84, decoder: ByGroup(q2_k) }),
    (11, BlockType { name: "Q3_K", quant: Quant::Q6K, columns: 256, size_bytes: 110, decoder: BySuperBlock(q3_k) }),
    (20, BlockType { name: "IQ4_NL", quant: Quant::Q8, columns: 32, size_bytes: 18, decoder: ByGroup(iq4_nl) }),
    (23, BlockType { name: "IQ4_XS", quant: Quant::Q8, columns: 256, size_bytes: 136, decoder: ByGroup(iq4_xs) }),
    (39, BlockType { name: "MXFP4", quant: Quant::Q5, columns: 32, size_bytes: 17, decoder: ByGroup(mxfp4) }),
];

#[rustfmt::skip]
pub(crate) const UNSUPPORTED_TYPES: [(u32, &str); 9] = [
    (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"), (22, "IQ2_S"), (29, "IQ1_M"),
    (34, "TQ1_0"), (35, "TQ2_0"),
];

impl BlockType {
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        columns / self.columns * self.size_bytes
    }

    /// Converts blocks to this type's `quant`, or to the [flat](Quant::flat) one if that is the `encoding`.
    pub(crate) fn decode(self, blocks: &[u8], encoding: Encoding, out: &mut [u8]) {
        let blocks = blocks.chunks(self.size_bytes);
        match self.decoder {
            ByGroup(decode) => {
                for (block, groups) in
                    blocks.zip(cast_slice_mut(out).chunks_mut(self.columns / GROUP_COLUMNS))
                {
                    groups.iter_mut().enumerate().for_each(|(index, group)| *group = decode(block, index));
                }
            }
            BySuperBlock(decode) if encoding == Encoding::Quantized(self.quant) => {
                blocks.zip(cast_slice_mut(out)).for_each(|(block, out)| *out = decode(block));
            }
            BySuperBlock(decode) => {
                blocks.zip(cast_slice_mut(out)).for_each(|(block, out)| *out = decode(block).flatten());
            }
        }
    }
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

fn leading_f16(bytes: &[u8]) -> f16 {
    f16::from_le_bytes([bytes[0], bytes[1]])
}

fn read_f16(bytes: &[u8]) -> f32 {
    leading_f16(bytes).to_f32()
}

/// The codes in 16 bytes. The low nibbles are the first half of the group, and the high nibbles are the second half.
fn split_nibbles(bytes: &[u8]) -> [u8; GROUP_COLUMNS] {
    from_fn(|i| bytes[i % HALF_GROUP] >> (i / HALF_GROUP * 4) & 0xf)
}

/// A group's codes among 64 bytes of two-bit codes, of which each 32 hold four groups.
fn two_bit_codes(bytes: &[u8], group: usize) -> [u8; GROUP_COLUMNS] {
    from_fn(|i| bytes[group / 4 * GROUP_COLUMNS + i] >> (group % 4 * 2) & 3)
}

fn q8_0(block: &[u8], _: usize) -> Group {
    Group::new(from_fn(|i| block[2 + i]), [read_f16(block), 0.0])
}

/// A block has an f16 scale, an f16 offset in the `_1` types, 32 fifth bits in the Q5 types, and 16 bytes of
/// nibbles.
fn q4_or_q5<const SCALES_BYTES: usize, const FIFTH_BITS: bool>(block: &[u8], _: usize) -> Group {
    let nibbles = split_nibbles(&block[block.len() - HALF_GROUP..]);
    let fifth = |i: usize| if FIFTH_BITS { block[SCALES_BYTES + i / 8] >> (i % 8) & 1 } else { 0 };
    let codes = from_fn(|i| nibbles[i] | fifth(i) << 4);
    Group::new(codes, [read_f16(block), read_f16(&block[SCALES_BYTES - 2..])])
}

/// A block has `d` and `dmin` in f16, 12 bytes of 6-bit scales and minimums, 32 bytes of fifth bits in Q5_K,
/// and 128 bytes of nibbles. Each 32 of those bytes hold two groups.
fn q4_k_or_q5_k<const FIFTH_BITS: bool>(block: &[u8]) -> SuperBlock {
    let (packed, fifths, nibbles) = (&block[4..16], &block[16..48], &block[block.len() - 128..]);
    SuperBlock::new([leading_f16(block), -leading_f16(&block[2..])], |group| {
        let scale_and_minimum = [0, 4].map(|at| match group.checked_sub(4) {
            None => packed[at + group] & 0x3f,
            Some(later) => packed[8 + later] >> at & 0xf | packed[at + later] >> 6 << 4,
        });
        let nibbles = &nibbles[group / 2 * GROUP_COLUMNS..][..GROUP_COLUMNS];
        let codes = from_fn(|i| {
            nibbles[i] >> (group % 2 * 4) & 0xf | if FIFTH_BITS { (fifths[i] >> group & 1) << 4 } else { 0 }
        });
        (codes, scale_and_minimum.map(u8::cast_signed))
    })
}

/// A block has the low four bits of each code, the high two bits, an i8 scale for each half group, and `d` in f16.
fn q6_k(block: &[u8]) -> SuperBlock {
    SuperBlock::new([leading_f16(&block[208..]); 2], |group| {
        let (half, quarter) = (group / 4, group % 4);
        let nibbles = &block[(2 * half + quarter % 2) * GROUP_COLUMNS..][..GROUP_COLUMNS];
        let uppers = &block[128 + half * GROUP_COLUMNS..][..GROUP_COLUMNS];
        let codes =
            from_fn(|i| nibbles[i] >> (quarter / 2 * 4) & 0xf | (uppers[i] >> (2 * quarter) & 3) << 4);
        (codes, from_fn(|i| block[192 + 2 * group + i].cast_signed()))
    })
}

/// A block has a byte for each half group, with a scale and a minimum of four bits each, then the codes, and `d` and
/// `dmin` in f16. No [`Quant`] has an offset for each half group, so the weights are rounded again. Four bits add
/// little to the error that two have already made, and with more the model would be larger than its Q4_K version.
fn q2_k(block: &[u8], group: usize) -> Group {
    let (codes, d, dmin) =
        (two_bit_codes(&block[16..], group), read_f16(&block[80..]), read_f16(&block[82..]));
    let weights: [f32; GROUP_COLUMNS] = from_fn(|i| {
        let packed = block[2 * group + i / HALF_GROUP];
        d * f32::from((packed & 0xf) * codes[i]) - dmin * f32::from(packed >> 4)
    });
    nearest_q4_offset(weights)
}

/// Spreads the sixteen codes of [`Quant::Q4Offset`] evenly from the lowest weight to the highest.
fn nearest_q4_offset(weights: [f32; GROUP_COLUMNS]) -> Group {
    const TOP_CODE: u8 = 15;
    let lowest = weights.into_iter().fold(f32::INFINITY, f32::min);
    let highest = weights.into_iter().fold(f32::NEG_INFINITY, f32::max);
    let [scale, offset] =
        [(highest - lowest) / f32::from(TOP_CODE), lowest].map(|factor| f16::from_f32(factor).to_f32());
    let codes = weights.map(|weight| (((weight - offset) / scale + 0.5) as u8).min(TOP_CODE));
    Group::new(codes, [scale, offset])
}

/// A block has the third bit of each code, the low two bits, a 6-bit scale for each half group, and `d` in f16. Codes
/// count from -4 and scales from -32. The scales' low four bits take 8 bytes, and their high two bits the next 4.
fn q3_k(block: &[u8]) -> SuperBlock {
    SuperBlock::new([leading_f16(&block[108..]); 2], |group| {
        let low_bits = two_bit_codes(&block[32..], group);
        let codes = from_fn(|i| (low_bits[i] | (block[i] >> group & 1) << 2) + (32 - 4));
        let scales = [2 * group, 2 * group + 1].map(|half| {
            let scale = block[96 + half % 8] >> (half / 8 * 4) & 0xf
                | (block[104 + half % 4] >> (half / 4 * 2) & 3) << 4;
            scale.cast_signed() - 32
        });
        (codes, scales)
    })
}

/// A block has an f16 scale and 16 bytes of nibbles.
fn iq4_nl(block: &[u8], _: usize) -> Group {
    iq4_group(&block[2..], read_f16(block))
}

/// A block has `d` in f16, the high two bits and then the low four bits of each group's scale, which counts from
/// -32, and 16 bytes of nibbles for each group.
fn iq4_xs(block: &[u8], group: usize) -> Group {
    let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
    let scale = block[4 + group / 2] >> (group % 2 * 4) & 0xf | high << 4;
    iq4_group(&block[8 + group * HALF_GROUP..], read_f16(block) * (f32::from(scale) - 32.0))
}

fn iq4_group(nibbles: &[u8], scale: f32) -> Group {
    Group::new(split_nibbles(nibbles).map(|code| IQ4_LEVELS[usize::from(code)].cast_unsigned()), [scale, 0.0])
}

/// A block has an E8M0 scale and 16 bytes of FP4 codes.
fn mxfp4(block: &[u8], _: usize) -> Group {
    fp4_group(split_nibbles(&block[1..]), e8m0(block[0]))
}
