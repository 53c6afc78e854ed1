//! Packs weights into the order in which [`crate::tile`] reads them.
//!
//! Sixteen rows make a panel, stored column by column. In bf16 two neighbouring columns share each
//! 32-bit word, as `vdpbf16ps` wants them. Quantized columns come in [blocks](crate::quant_block).
//! The layout is the same on every instruction set.

use std::ops::Range;

use bytemuck::cast_slice;

use crate::quant_block::Block;
use crate::simd::LANES;
use crate::{DType, GROUP_COLUMNS, Group, Quant, SuperBlock};

/// The rows in a panel.
pub const PANEL_ROWS: usize = LANES;

/// Rows are padded with zeros to a multiple of the widest tile, so that no tile is cut short.
const PADDED_ROWS: usize = 2 * PANEL_ROWS;

/// A packed matrix with a row for each output and a column for each input.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) encoding: Encoding,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) packed: &'a [u8],
    pub(crate) first_output: usize,
    pub(crate) column_order: Option<&'a [u32]>,
}

/// How a matrix holds its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// A row is an even number of floats.
    Float(DType),
    /// A row is a whole number of [`Group`]s or [`SuperBlock`]s.
    Quantized(Quant),
}

impl<'a> Matrix<'a> {
    /// Views what [`Matrix::pack`] wrote. `packed` is aligned to 4 bytes at least.
    pub fn new(encoding: Encoding, rows: usize, columns: usize, packed: &'a [u8]) -> Self {
        let multiple = if let Encoding::Quantized(quant) = encoding { quant.block_columns() } else { 2 };
        assert!(rows > 0 && columns > 0 && columns.is_multiple_of(multiple));
        let packed = &packed[..Self::size_bytes(encoding, rows, columns)];
        Self { encoding, rows, columns, packed, first_output: 0, column_order: None }
    }

    /// Treats the matrix as some rows of a taller matrix, so that its results are written from column
    /// `first_output` of the output onwards.
    pub fn starting_at(self, first_output: usize) -> Self {
        Self { first_output, ..self }
    }

    /// The rows whose results are written to `outputs`, with the others that share their tiles, if there are any.
    pub fn covering(self, outputs: Range<usize>) -> Option<Self> {
        let [start, end] =
            [outputs.start, outputs.end].map(|at| at.saturating_sub(self.first_output).min(self.rows));
        let first = start / PADDED_ROWS * PADDED_ROWS;
        (start < end).then(|| Self {
            rows: end - first,
            packed: &self.packed[Self::size_bytes(self.encoding, first, self.columns)..],
            first_output: self.first_output + first,
            ..self
        })
    }

    /// Makes column `i` of a quantized matrix multiply the input `order[i]`, for GPTQ's activation order.
    pub fn with_column_order(self, order: Option<&'a [u32]>) -> Self {
        assert!(order.is_none() || matches!(self.encoding, Encoding::Quantized(_)));
        Self { column_order: order, ..self }
    }

    /// The size of a packed matrix, which is a multiple of a cache line.
    pub fn size_bytes(encoding: Encoding, rows: usize, columns: usize) -> usize {
        rows.next_multiple_of(PADDED_ROWS) * encoding.packed_row_bytes(columns)
    }

    /// Packs the row-major `source` into zeroed memory. A matrix may be packed in pieces, each of
    /// which starts at a panel.
    pub fn pack(encoding: Encoding, columns: usize, source: &[u8], packed: &mut [u8]) {
        let (row_bytes, panel_bytes) = (encoding.row_bytes(columns), encoding.panel_bytes(columns));
        assert!(packed.len() >= source.len().div_ceil(PANEL_ROWS * row_bytes) * panel_bytes);
        for (rows, panel) in source.chunks(PANEL_ROWS * row_bytes).zip(packed.chunks_mut(panel_bytes)) {
            match encoding {
                Encoding::Float(DType::F16) => transpose::<2>(rows, row_bytes, panel),
                Encoding::Float(DType::Bf16 | DType::F32) => transpose::<4>(rows, row_bytes, panel),
                Encoding::Quantized(quant) => {
                    for (lane, row) in rows.chunks(row_bytes).enumerate() {
                        quant.pack_row(row, lane, panel);
                    }
                }
            }
        }
    }

    /// Copies one row out, as an embedding lookup does. The column order is not applied.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let panel = &self.packed[row / PANEL_ROWS * self.encoding.panel_bytes(self.columns)..];
        match self.encoding {
            Encoding::Float(dtype) => {
                let (size_bytes, word_bytes) = (dtype.size_bytes(), if dtype == DType::F16 { 2 } else { 4 });
                let words = panel[row % PANEL_ROWS * word_bytes..].chunks(PANEL_ROWS * word_bytes);
                for (numbers, word) in out.chunks_mut(word_bytes / size_bytes).zip(words) {
                    for (i, number) in numbers.iter_mut().enumerate() {
                        *number = dtype.read(&word[i * size_bytes..]);
                    }
                }
            }
            Encoding::Quantized(quant) => {
                for (numbers, block) in
                    out.chunks_mut(quant.block_columns()).zip(panel.chunks(quant.block_bytes()))
                {
                    Block::new(quant, cast_slice(block)).dequantize(row % PANEL_ROWS, numbers);
                }
            }
        }
    }
}

impl Encoding {
    /// The size of a row before it is packed.
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Float(dtype) => columns * dtype.size_bytes(),
            Self::Quantized(quant) if quant.has_super_blocks() => {
                columns / quant.block_columns() * size_of::<SuperBlock>()
            }
            Self::Quantized(_) => columns / GROUP_COLUMNS * size_of::<Group>(),
        }
    }

    /// A row's share of a packed panel.
    pub fn packed_row_bytes(self, columns: usize) -> usize {
        self.panel_bytes(columns) / PANEL_ROWS
    }

    /// Whether rows that are not packed yet hold only finite weights.
    pub fn are_finite(self, rows: &[u8]) -> bool {
        match self {
            Self::Float(dtype) => dtype.are_finite(rows),
            Self::Quantized(quant) if quant.has_super_blocks() => {
                cast_slice(rows).iter().all(SuperBlock::is_finite)
            }
            Self::Quantized(_) => cast_slice(rows).iter().all(Group::is_finite),
        }
    }

    /// Converts rows that are not packed yet to `f32`.
    pub fn dequantize(self, rows: &[u8], out: &mut [f32]) {
        match self {
            Self::Float(dtype) => dtype.convert(rows, DType::F32, bytemuck::cast_slice_mut(out)),
            Self::Quantized(quant) if quant.has_super_blocks() => {
                for (numbers, block) in
                    out.chunks_mut(quant.block_columns()).zip(cast_slice::<_, SuperBlock>(rows))
                {
                    numbers.copy_from_slice(block.dequantize(quant).as_flattened());
                }
            }
            Self::Quantized(quant) => {
                for (numbers, group) in out.as_chunks_mut().0.iter_mut().zip(cast_slice::<_, Group>(rows)) {
                    *numbers = group.dequantize(quant);
                }
            }
        }
    }

    pub(crate) fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Float(dtype) => PANEL_ROWS * columns * dtype.size_bytes(),
            Self::Quantized(quant) => columns / quant.block_columns() * quant.block_bytes(),
        }
    }
}

fn transpose<const WORD_BYTES: usize>(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    /// Few enough columns that their cache lines stay in L1 while each row fills its lane.
    const STRIP_WORDS: usize = 128;
    let (steps, _) = panel.as_chunks_mut::<WORD_BYTES>().0.as_chunks_mut::<PANEL_ROWS>();
    for (strip, steps) in steps.chunks_mut(STRIP_WORDS).enumerate() {
        for (lane, row) in (0..PANEL_ROWS).zip(rows.chunks_exact(row_bytes)) {
            for (step, word) in steps.iter_mut().zip(&row.as_chunks().0[strip * STRIP_WORDS..]) {
                step[lane] = *word;
            }
        }
    }
}
