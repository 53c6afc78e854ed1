//! GGML's tensor types, and how a quantized block is converted to the kernels' groups of 32 weights.
//!
//! The integer codes are kept exactly. The K types have an integer scale for each group and an f16 scale for
//! the block, and the product of the two is rounded to f16.

use std::array::from_fn;

use bulkhead_kernels::{DType, GROUP_COLUMNS, Group, Quant};
use half::f16;

const HALF_GROUP: usize = GROUP_COLUMNS / 2;

/// A quantized GGML type, which stores a row as blocks of `columns` weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockType {
    pub name: &'static str,
    pub quant: Quant,
    pub columns: usize,
    pub size_bytes: usize,
    /// Converts the group with this index in a block.
    decode_group: fn(&[u8], usize) -> Group,
}

/// Each of these tables starts with the number that `ggml_type` gives the type.
pub(crate) const FLOAT_TYPES: [(u32, &str, DType); 3] =
    [(0, "F32", DType::F32), (1, "F16", DType::F16), (30, "BF16", DType::Bf16)];

/// `llama-quantize` falls back to Q5_0, Q5_1 and Q8_0 for rows that are not whole K blocks.
#[rustfmt::skip]
pub(crate) const BLOCK_TYPES: [(u32, BlockType); 8] = [
    (8, BlockType { name: "Q8_0", quant: Quant::Q8, columns: 32, size_bytes: 34, decode_group: q8_0 }),
    (2, BlockType { name: "Q4_0", quant: Quant::Q4, columns: 32, size_bytes: 18, decode_group: q4_or_q5::<2, false> }),
    (3, BlockType { name: "Q4_1", quant: Quant::Q4Offset, columns: 32, size_bytes: 20, decode_group: q4_or_q5::<4, false> }),
    (6, BlockType { name: "Q5_0", quant: Quant::Q5, columns: 32, size_bytes: 22, decode_group: q4_or_q5::<2, true> }),
    (7, BlockType { name: "Q5_1", quant: Quant::Q5Offset, columns: 32, size_bytes: 24, decode_group: q4_or_q5::<4, true> }),
    (12, BlockType { name: "Q4_K", quant: Quant::Q4Offset, columns: 256, size_bytes: 144, decode_group: q4_k_or_q5_k::<false> }),
    (13, BlockType { name: "Q5_K", quant: Quant::Q5Offset, columns: 256, size_bytes: 176, decode_group: q4_k_or_q5_k::<true> }),
    (14, BlockType { name: "Q6_K", quant: Quant::Q6, columns: 256, size_bytes: 210, decode_group: q6_k }),
];

#[rustfmt::skip]
pub(crate) const UNSUPPORTED_TYPES: [(u32, &str); 14] = [
    (10, "Q2_K"), (11, "Q3_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"),
    (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"),
];

impl BlockType {
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        columns / self.columns * self.size_bytes
    }

    pub(crate) fn decode(self, blocks: &[u8], out: &mut [Group]) {
        for (block, groups) in
            blocks.chunks(self.size_bytes).zip(out.chunks_mut(self.columns / GROUP_COLUMNS))
        {
            groups
                .iter_mut()
                .enumerate()
                .for_each(|(index, group)| *group = (self.decode_group)(block, index));
        }
    }
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

fn q8_0(block: &[u8], _: usize) -> Group {
    Group::new(from_fn(|i| block[2 + i]), [read_f16(block), 0.0])
}

/// A block has an f16 scale, an f16 offset in the `_1` types, 32 fifth bits in the Q5 types, and 16 bytes of
/// nibbles. The low nibbles are the first half of the group, and the high nibbles are the second half.
fn q4_or_q5<const SCALES_BYTES: usize, const FIFTH_BITS: bool>(block: &[u8], _: usize) -> Group {
    let nibbles = &block[block.len() - HALF_GROUP..];
    let fifth = |i: usize| if FIFTH_BITS { block[SCALES_BYTES + i / 8] >> (i % 8) & 1 } else { 0 };
    let codes = from_fn(|i| nibbles[i % HALF_GROUP] >> (i / HALF_GROUP * 4) & 0xf | fifth(i) << 4);
    Group::new(codes, [read_f16(block), read_f16(&block[SCALES_BYTES - 2..])])
}

/// A block has `d` and `dmin` in f16, 12 bytes of 6-bit scales and minimums, 32 bytes of fifth bits in Q5_K,
/// and 128 bytes of nibbles. Each 32 of those bytes hold two groups.
fn q4_k_or_q5_k<const FIFTH_BITS: bool>(block: &[u8], group: usize) -> Group {
    let (packed, fifths, nibbles) = (&block[4..16], &block[16..48], &block[block.len() - 128..]);
    let [scale, minimum] = [0, 4].map(|at| match group.checked_sub(4) {
        None => packed[at + group] & 0x3f,
        Some(later) => packed[8 + later] >> at & 0xf | packed[at + later] >> 6 << 4,
    });
    let nibbles = &nibbles[group / 2 * GROUP_COLUMNS..][..GROUP_COLUMNS];
    let codes = from_fn(|i| {
        nibbles[i] >> (group % 2 * 4) & 0xf | if FIFTH_BITS { (fifths[i] >> group & 1) << 4 } else { 0 }
    });
    Group::new(codes, [read_f16(block) * f32::from(scale), -read_f16(&block[2..]) * f32::from(minimum)])
}

/// A block has the low four bits of each code, the high two bits, an i8 scale for each half group, and `d` in f16.
fn q6_k(block: &[u8], group: usize) -> Group {
    let (half, quarter) = (group / 4, group % 4);
    let nibbles = &block[(2 * half + quarter % 2) * GROUP_COLUMNS..][..GROUP_COLUMNS];
    let uppers = &block[128 + half * GROUP_COLUMNS..][..GROUP_COLUMNS];
    let codes = from_fn(|i| nibbles[i] >> (quarter / 2 * 4) & 0xf | (uppers[i] >> (2 * quarter) & 3) << 4);
    Group::new(
        codes,
        [0, 1].map(|i| read_f16(&block[208..]) * f32::from(block[192 + 2 * group + i].cast_signed())),
    )
}
