//! Rows times a packed matrix: nearly all of a forward pass's time.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::isa::with_simd;
use crate::pool::Shared;
use crate::simd::{LANES, Simd};
use crate::tile::{Ahead, Bf16, Bf16Dot, F16, F32, Format, accumulate, row_tiles, with_height};
use crate::{DType, Encoding, Kernels, Matrix, Pool};

/// About what a stream of weights covers while one request to memory is under way.
pub(crate) const LATENCY_BYTES: usize = 1 << 10;

impl Kernels {
    /// `out = x wᵀ`. `scratch` has a word for every two numbers of `x`, at least.
    pub fn linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        with_simd!(self.isa, s => Product::new(x, w, out, false).run(s, &self.pool, x, scratch));
    }

    /// `out += x wᵀ`, for a residual connection.
    pub fn add_linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        with_simd!(self.isa, s => Product::new(x, w, out, true).run(s, &self.pool, x, scratch));
    }
}

pub(crate) struct Product<'a> {
    pub rows: usize,
    pub w: Matrix<'a>,
    out: Shared<'a, f32>,
    out_width: usize,
    adds: bool,
}

/// How many panels fit in the registers beside `rows` rows.
const fn tile_panels<S: Simd>(rows: usize) -> usize {
    match rows {
        _ if S::WIDE => 4,
        1 => 4,
        2 => 2,
        _ => 1,
    }
}

impl<'a> Product<'a> {
    fn new(x: &[f32], w: Matrix<'a>, out: &'a mut [f32], adds: bool) -> Self {
        let rows = x.len() / w.columns;
        let out_width = out.len() / rows;
        assert!(x.len() == rows * w.columns && out.len() == rows * out_width);
        assert!(w.first_output <= out_width && w.rows <= out_width - w.first_output);
        Self { rows, w, out: Shared::new(out), out_width, adds }
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, pool: &Pool, x: &[f32], scratch: &mut [u32]) {
        match self.w.encoding {
            Encoding::Quantized(quant) => self.run_quantized(s, quant, pool, x, scratch),
            Encoding::Float(DType::F32) => self.multiply::<S, F32>(s, pool, x),
            Encoding::Float(DType::F16) => self.multiply::<S, F16>(s, pool, x),
            Encoding::Float(DType::Bf16) if S::WIDE => {
                let pairs = &mut scratch[..x.len() / 2];
                for (x, rounded) in x.chunks(LANES).zip(cast_slice_mut::<_, u16>(pairs).chunks_mut(LANES)) {
                    let lanes = s.to_bf16(s.load_or(x, 0.0));
                    match rounded.first_chunk_mut() {
                        Some(whole) => *whole = lanes,
                        None => rounded.copy_from_slice(&lanes[..x.len()]),
                    }
                }
                self.multiply::<S, Bf16Dot>(s, pool, pairs);
            }
            Encoding::Float(DType::Bf16) => self.multiply::<S, Bf16>(s, pool, x.as_chunks().0),
        }
    }

    /// A task takes its panels through every row, so each weight leaves memory once.
    fn multiply<S: Simd, F: Format>(&self, s: S, pool: &Pool, x: &[F::Input]) {
        let panels = tile_panels::<S>(self.rows);
        pool.run(self.w.rows.div_ceil(panels * LANES), &|task| {
            for (tile, rows) in row_tiles(self.rows).enumerate() {
                let ahead = self.ahead::<F>(panels, tile);
                let first = task * panels;
                // `row_tiles` gives a tile under three rows only when it is alone, so all have `panels` panels.
                with_height!(rows.len(), R => match const { tile_panels::<S>(R) } {
                    1 => self.tile::<S, F, R, 1>(s, x, rows, first..first + panels, ahead),
                    2 => self.tile::<S, F, R, 2>(s, x, rows, first..first + panels, ahead),
                    _ => self.tile::<S, F, R, 4>(s, x, rows, first..first + panels, ahead),
                });
            }
        });
    }

    /// With few rows, memory is the limit and only its latency needs hiding. With more, each tile
    /// fetches its share of the next task's panels, so that memory and arithmetic overlap.
    fn ahead<F: Format>(&self, panels: usize, tile: usize) -> Ahead {
        let (step_bytes, tiles) = (size_of::<F::Step>(), row_tiles(self.rows).len());
        if self.rows <= 3 {
            return Ahead { offset_bytes: LATENCY_BYTES, stride_bytes: step_bytes };
        }
        let panel_bytes = self.w.encoding.panel_bytes(self.w.columns);
        Ahead {
            offset_bytes: panels * panel_bytes + tile * panel_bytes / tiles,
            stride_bytes: step_bytes.div_ceil(tiles),
        }
    }

    fn tile<S: Simd, F: Format, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[F::Input],
        rows: Range<usize>,
        panels: Range<usize>,
        ahead: Ahead,
    ) {
        assert!(rows.len() == R && panels.len() == P);
        let steps = x.len() / self.rows;
        let packed: &[F::Step] = cast_slice(self.w.packed);
        let x = from_fn(|r| &x[(rows.start + r) * steps..][..steps]);
        let w = from_fn(|p| &packed[(panels.start + p) * steps..][..steps]);
        let sums = s.enter(
            #[inline(always)]
            || {
                let mut sums = [[s.splat(0.0); P]; R];
                accumulate::<S, F, R, P>(s, &mut sums, x, w, ahead);
                sums
            },
        );
        s.enter(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(&sums) {
                    // SAFETY: no other task has these panels.
                    unsafe { self.write(s, row, panels.start, sums) };
                }
            },
        );
    }

    /// Writes one row's sums for the panels from `first_panel` on.
    ///
    /// # Safety
    ///
    /// No other thread may write these panels meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn write<S: Simd>(&self, s: S, row: usize, first_panel: usize, sums: &[S::V]) {
        let outputs = first_panel * LANES..((first_panel + sums.len()) * LANES).min(self.w.rows);
        let first = row * self.out_width + self.w.first_output + outputs.start;
        // SAFETY: the caller has these panels, and `new` checked that no panel's outputs reach into the next row.
        let out = unsafe { self.out.slice(first, outputs.len()) };
        for (out, &sum) in out.chunks_mut(LANES).zip(sums) {
            s.store(if self.adds { s.add(sum, s.load_or(out, 0.0)) } else { sum }, out);
        }
    }
}
