//! The input of a matrix product. `operand.cuh` describes its layout.

use bulkhead_kernels::DType;
use bytemuck::{Pod, Zeroable};

use crate::driver::Address;

/// A row is stored in slices of this many bytes.
pub(crate) const SLICE_BYTES: usize = 64;

/// Rows are stored in panels of this many.
pub(crate) const PANEL_TOKENS: usize = 8;

/// A row of numbers for each token, in the type and the order in which tensor cores take them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    bytes: Address,
    slices: u32,
    dtype: u32,
}

impl Operand {
    /// The length of a buffer that holds up to `tokens` rows.
    pub fn len_bytes(dtype: DType, tokens: usize, width: usize) -> usize {
        tokens.next_multiple_of(PANEL_TOKENS) * slices(dtype, width) * SLICE_BYTES
    }

    /// The rows at `address`. The columns that pad a row to whole slices must be zero, so a buffer can
    /// change its width only if there are none.
    pub fn new(address: Address, dtype: DType, width: usize) -> Self {
        Self { bytes: address, slices: slices(dtype, width) as u32, dtype: dtype_code(dtype) }
    }
}

pub(crate) fn slices(dtype: DType, width: usize) -> usize {
    (width * dtype.size_bytes()).div_ceil(SLICE_BYTES)
}

/// The kernels' number for a type.
pub(crate) fn dtype_code(dtype: DType) -> u32 {
    match dtype {
        DType::Bf16 => 0,
        DType::F16 => 1,
        DType::F32 => 2,
    }
}
