//! What a file's header says about one tensor.

use std::fmt;

use bulkhead_kernels::DType;
use safetensors::Dtype;

use crate::ggml_blocks::BlockType;

pub(crate) const MAX_TENSORS: usize = 1 << 14;

/// A tensor whose bytes are known to lie within its file.
pub(crate) struct TensorInfo {
    pub location: Location,
    pub shape: Vec<usize>,
    pub kind: TensorType,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    /// An index into the list of weight files.
    pub file: usize,
    pub offset_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TensorType {
    Float(DType),
    /// A quantized GGML type.
    Blocks(BlockType),
    /// GPTQ packs its codes into this type.
    I32,
    Other(Dtype),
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
