//! What a file's header says about one tensor.

use std::fmt;

use bulkhead_kernels::DType;
use safetensors::Dtype;

use crate::ggml_blocks::BlockType;
use crate::strides::Strides;

/// A model of 60 layers with 512 experts each has about 370,000 tensors in GPTQ.
pub(crate) const MAX_TENSORS: usize = 1 << 19;

/// No model uses longer names or more dimensions, and keeping them could take any amount of memory.
pub(crate) const MAX_NAME_BYTES: usize = 256;
pub(crate) const MAX_RANK: usize = 8;

/// A tensor whose bytes are known to lie within its file.
#[derive(PartialEq)]
pub(crate) struct TensorInfo {
    pub location: Location,
    pub shape: Vec<usize>,
    pub kind: TensorType,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Location {
    /// An index into the list of weight files.
    pub file: usize,
    pub offset_bytes: u64,
    /// Set if the tensor is not contiguous. Offsets within the tensor then count as if it were.
    pub strides: Option<Strides>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TensorType {
    Float(DType),
    /// A quantized GGML type.
    Blocks(BlockType),
    /// GPTQ, AWQ and compressed-tensors pack their codes into this type.
    I32,
    Other(Dtype),
}

impl From<Dtype> for TensorType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::BF16 => Self::Float(DType::Bf16),
            Dtype::F16 => Self::Float(DType::F16),
            Dtype::F32 => Self::Float(DType::F32),
            Dtype::I32 => Self::I32,
            other => Self::Other(other),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => f.write_str(&dtype.to_string().to_uppercase()),
            Self::Blocks(blocks) => f.write_str(blocks.name),
            Self::I32 => f.write_str("I32"),
            Self::Other(dtype) => write!(f, "{dtype:?}"),
        }
    }
}
