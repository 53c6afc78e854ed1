//! Weights in the order that [`crate::tile`] reads them.
//!
//! Sixteen rows make a panel, stored column by column. In bf16 two neighbouring columns share each
//! 32-bit word, as `vdpbf16ps` wants them. The layout is the same on every instruction set.

use crate::DType;
use crate::simd::LANES;

/// The rows in a panel.
pub const PANEL_ROWS: usize = LANES;

/// Rows are padded with zeros to a multiple of the widest tile, so that no tile is cut short.
const PADDED_ROWS: usize = 4 * PANEL_ROWS;

/// A packed matrix with a row for each output and a column for each input.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) packed: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// Views what [`Matrix::pack`] wrote. `columns` is even, and `packed` is aligned to 4 bytes at least.
    pub fn new(dtype: DType, rows: usize, columns: usize, packed: &'a [u8]) -> Self {
        assert!(rows > 0 && columns > 0 && columns.is_multiple_of(2));
        Self { dtype, rows, columns, packed: &packed[..Self::size_bytes(dtype, rows, columns)] }
    }

    /// The size of a packed matrix, which is a multiple of a cache line.
    pub fn size_bytes(dtype: DType, rows: usize, columns: usize) -> usize {
        rows.next_multiple_of(PADDED_ROWS) * columns * dtype.size_bytes()
    }

    /// Packs the row-major `source` into zeroed memory. A matrix may be packed in pieces, each of
    /// which starts at a panel and, packed, at the same offset as it has unpacked.
    pub fn pack(dtype: DType, columns: usize, source: &[u8], packed: &mut [u8]) {
        let row_bytes = columns * dtype.size_bytes();
        assert!(packed.len() >= source.len().next_multiple_of(PANEL_ROWS * row_bytes));
        for (rows, panel) in
            source.chunks(PANEL_ROWS * row_bytes).zip(packed.chunks_mut(PANEL_ROWS * row_bytes))
        {
            match dtype {
                DType::F16 => transpose::<2>(rows, row_bytes, panel),
                DType::Bf16 | DType::F32 => transpose::<4>(rows, row_bytes, panel),
            }
        }
    }

    /// Copies one row out, as an embedding lookup does.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let size_bytes = self.dtype.size_bytes();
        let word_bytes = if self.dtype == DType::F16 { 2 } else { 4 };
        let panel = &self.packed[row / PANEL_ROWS * PANEL_ROWS * self.columns * size_bytes..];
        let words = panel[row % PANEL_ROWS * word_bytes..].chunks(PANEL_ROWS * word_bytes);
        for (numbers, word) in out.chunks_mut(word_bytes / size_bytes).zip(words) {
            for (i, number) in numbers.iter_mut().enumerate() {
                *number = self.dtype.read(&word[i * size_bytes..]);
            }
        }
    }
}

fn transpose<const WORD_BYTES: usize>(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    /// Few enough columns that their lines stay in the nearest cache while each row fills its lane.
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
