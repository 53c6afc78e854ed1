//! What a file's header says about one tensor.

use std::fmt;

use bulkhead_kernels::DType;
use safetensors::Dtype;

use crate::gguf::blocks::Blocks;

pub(crate) const MAX_TENSORS: usize = 1 << 14;

/// A tensor that lies wholly within its file.
pub(crate) struct Entry {
    pub location: Location,
    pub shape: Vec<usize>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub file: usize,
    pub offset_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Float(DType),
    Blocks(Blocks),
    I32,
    Other(Dtype),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => f.write_str(&dtype.to_string().to_uppercase()),
            Self::Blocks(blocks) => f.write_str(blocks.name),
            Self::I32 => f.write_str("I32"),
            Self::Other(dtype) => write!(f, "{dtype:?}"),
        }
    }
}
