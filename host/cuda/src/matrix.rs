//! Weights on a device. `weights.cuh` describes their layout.

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS};
use bytemuck::{Pod, Zeroable};

use crate::driver::Address;
use crate::operand::{SLICE_BYTES, slices};

/// Rows are stored in panels of this many.
pub(crate) const PANEL_ROWS: usize = 16;

/// All that decides how a matrix is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    /// How a weight is held.
    pub encoding: Encoding,
    /// The matrix has one row for each output, or two if it is gated.
    pub rows: usize,
    /// The matrix has one column for each input.
    pub columns: usize,
    /// Whether the first half of the rows are gates, and the second half what those multiply.
    /// Such a matrix is only ever multiplied into [`Epilogue::Activate`](crate::product::Epilogue::Activate).
    pub is_gated: bool,
}

/// A matrix in a buffer on a device. It starts as zeros, and is then [packed](crate::product::MatrixKernels::pack).
#[derive(Clone, Copy)]
pub struct Matrix {
    pub(crate) shape: MatrixShape,
    pub(crate) address: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MatrixParameter {
    bytes: Address,
    rows: u32,
    columns: u32,
    is_gated: u32,
    panels: u32,
}

impl MatrixShape {
    /// The memory that it takes.
    pub fn len_bytes(self) -> usize {
        self.panels() * slices(input_dtype(self.encoding), self.columns) * patch_bytes(self.encoding)
    }

    pub(crate) fn panels(self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub(crate) fn outputs(self) -> usize {
        if self.is_gated { self.rows / 2 } else { self.rows }
    }
}

impl Matrix {
    pub(crate) fn parameter(&self) -> MatrixParameter {
        MatrixParameter {
            bytes: self.address,
            rows: self.shape.rows as u32,
            columns: self.shape.columns as u32,
            is_gated: self.shape.is_gated.into(),
            panels: self.shape.panels() as u32,
        }
    }
}

/// The size of a patch: the weights of a panel that meet one slice of the input.
pub(crate) fn patch_bytes(encoding: Encoding) -> usize {
    match encoding {
        Encoding::Float(_) => PANEL_ROWS * SLICE_BYTES,
        // A slice of an input in f16 has as many columns as a group of quantized weights.
        Encoding::Quantized(_) => PANEL_ROWS * encoding.packed_row_bytes(GROUP_COLUMNS),
    }
}

/// The type of the inputs that weights in this encoding multiply. Quantized weights are widened to f16.
pub(crate) fn input_dtype(encoding: Encoding) -> DType {
    match encoding {
        Encoding::Float(dtype) => dtype,
        Encoding::Quantized(_) => DType::F16,
    }
}
