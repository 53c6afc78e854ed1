//! The floats of 4 and 8 bits in the Open Compute Project's specifications.

use std::array::from_fn;
use std::sync::LazyLock;

use bulkhead_kernels::{GROUP_COLUMNS, Group};
use half::f16;

/// Twice the value of each FP4 (E2M1) code. Doubled, they are all integers.
pub(crate) const FP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The value of each FP8 (E4M3) code. Its bits line up with those of an f16, whose exponent's bias is 8 more.
pub(crate) static FP8: LazyLock<[f32; 256]> = LazyLock::new(|| {
    from_fn(|code| match (code as u16 & 0x80, code as u16 & 0x7f) {
        (_, 0x7f) => f32::NAN,
        (sign, magnitude) => f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0,
    })
});

/// The power of two that an E8M0 scale stands for. The lowest gives zero, and the code for NaN gives infinity.
pub(crate) fn e8m0(code: u8) -> f32 {
    f32::from_bits(u32::from(code) << 23)
}

/// FP4 codes with one scale, as a group in [`Quant::Q5`](bulkhead_kernels::Quant).
pub(crate) fn fp4_group(codes: [u8; GROUP_COLUMNS], scale: f32) -> Group {
    Group::new(codes.map(|code| (FP4_DOUBLED[usize::from(code)] + 16) as u8), [scale / 2.0, 0.0])
}
