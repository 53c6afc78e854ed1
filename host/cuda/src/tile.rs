//! The part of a product that one block computes, and which size of part suits which product.

use bulkhead_kernels::Encoding;

use crate::matrix::{MatrixShape, PANEL_ROWS, patch_bytes};
use crate::operand::{PANEL_TOKENS, SLICE_BYTES};

/// The template arguments of `Tile` in `product.cuh`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    row_warps: usize,
    token_warps: usize,
    row_panels: usize,
    token_panels: usize,
    slices: usize,
    stages: usize,
}

impl Tile {
    /// A kernel's name lists its arguments, so `matrix.cu` alone says which tiles there are.
    pub fn named(kernel: &str, prefix: &str) -> Option<Self> {
        let numbers = kernel.strip_prefix(prefix)?.split('_').map(|number| number.parse().ok());
        let [row_warps, token_warps, row_panels, token_panels, slices, stages] =
            numbers.collect::<Option<Vec<usize>>>()?.try_into().ok()?;
        Some(Self { row_warps, token_warps, row_panels, token_panels, slices, stages })
    }

    pub fn threads(self) -> usize {
        32 * self.row_warps * self.token_warps
    }

    /// Shared memory holds the ring of stages, and afterwards the sums.
    pub fn shared_bytes(self, encoding: Encoding) -> usize {
        let sums_bytes = self.tokens() * (self.rows() + 4) * size_of::<f32>();
        sums_bytes.max(self.stages * self.slices * self.slice_bytes(encoding))
    }

    pub fn blocks(self, matrix: MatrixShape, tokens: usize) -> usize {
        matrix.rows.div_ceil(self.rows()) * tokens.div_ceil(self.tokens())
    }

    /// An estimate of a product's time, for ranking tiles. Small tiles read their inputs more often, and large
    /// ones leave multiprocessors idle or compute tokens that do not exist.
    pub fn cost(self, matrix: MatrixShape, tokens: usize, multiprocessors: usize) -> f32 {
        // These are cycles of one multiprocessor of an H100.
        const MMA_CYCLES: f32 = 1.6;
        const SHARED_BYTE_CYCLES: f32 = 1.0 / 128.0;
        let warps = self.row_warps * self.token_warps;
        // Widening a quantized panel takes about as long as reading one of floats.
        let read_bytes =
            warps * (self.row_panels * PANEL_ROWS + self.token_panels * PANEL_TOKENS) * SLICE_BYTES;
        let mmas = 2 * warps * self.row_panels * self.token_panels;
        let slice_cycles = mmas as f32 * MMA_CYCLES
            + (read_bytes + self.slice_bytes(matrix.encoding)) as f32 * SHARED_BYTE_CYCLES;
        self.blocks(matrix, tokens).div_ceil(multiprocessors) as f32 * slice_cycles
    }

    pub fn rows(self) -> usize {
        self.row_warps * self.row_panels * PANEL_ROWS
    }

    pub fn tokens(self) -> usize {
        self.token_warps * self.token_panels * PANEL_TOKENS
    }

    /// What a block reads for one slice of its rows and its tokens.
    fn slice_bytes(self, encoding: Encoding) -> usize {
        self.rows() / PANEL_ROWS * patch_bytes(encoding) + self.tokens() * SLICE_BYTES
    }
}
