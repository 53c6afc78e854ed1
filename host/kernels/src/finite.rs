//! Finds NaN and infinity among weights.
//!
//! The kernels clamp keys, values and logits, so a damaged weight would not always show as NaN in the
//! output. It could as well give plausible nonsense. Loading therefore looks at every weight, while the
//! weight is in the CPU's cache anyway.

use crate::dtype::DType;
use crate::isa::{Isa, with_simd};
use crate::simd::Simd;

impl DType {
    /// Whether all the little-endian numbers in `bytes` are finite.
    pub fn are_finite(self, bytes: &[u8]) -> bool {
        let isa = Isa::chosen().unwrap_or(Isa::PORTABLE);
        // A number is NaN or infinite if all the bits of its exponent are set. The loops have no early
        // exit, so that they vectorize.
        with_simd!(isa, _s => match self {
            Self::Bf16 | Self::F16 => {
                let (exponent, mut highest) = (if self == Self::F16 { 0x7c00 } else { 0x7f80 }, 0);
                for &number in bytes.as_chunks().0 {
                    highest = u16::max(highest, u16::from_le_bytes(number) & exponent);
                }
                highest != exponent
            }
            Self::F32 => {
                let (exponent, mut highest) = (0x7f80_0000, 0);
                for &number in bytes.as_chunks().0 {
                    highest = u32::max(highest, u32::from_le_bytes(number) & exponent);
                }
                highest != exponent
            }
        })
    }
}
