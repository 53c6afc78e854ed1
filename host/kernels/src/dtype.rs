//! The number formats that weights come in.

use std::fmt;

use half::{bf16, f16};

/// How a weight is stored. Sums are always in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl DType {
    /// The size of one number.
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Converts little-endian numbers of this type to the type `to`, rounding to nearest.
    pub fn convert(self, source: &[u8], to: DType, target: &mut [u8]) {
        assert_eq!(source.len() / self.size_bytes(), target.len() / to.size_bytes());
        let pairs = source.chunks_exact(self.size_bytes()).zip(target.chunks_exact_mut(to.size_bytes()));
        for (source, target) in pairs {
            let value = self.read(source);
            match to {
                Self::Bf16 => target.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                Self::F16 => target.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                Self::F32 => target.copy_from_slice(&value.to_le_bytes()),
            }
        }
    }

    /// Reads the number at the start of `bytes`.
    #[inline]
    pub(crate) fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}
