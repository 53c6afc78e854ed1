//! Multiplies rows by a packed matrix. This takes nearly all of a forward pass's time.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::isa::with_simd;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{
    Bf16, Bf16Dot, F16, F32, Format, PrefetchPlan, accumulate, max_tile_rows, max_two_panel_tile_rows,
    row_tiles, with_tile_rows,
};
use crate::{DType, Encoding, Kernels, Matrix};

/// How far ahead weights are prefetched: about what a thread reads during the slowest access to memory.
pub(crate) const PREFETCH_BYTES: usize = 4 << 10;

impl Kernels {
    /// Computes `out = x wᵀ`. `scratch` needs at least one word for every two numbers of `x`.
    pub fn linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        Matmul::new(self, x, w, out, false).run(x, scratch);
    }

    /// Computes `out += x wᵀ`, for a residual connection.
    pub fn add_linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        Matmul::new(self, x, w, out, true).run(x, scratch);
    }
}

/// One product. This file multiplies float weights, and [`crate::quant_product`] multiplies quantized ones.
pub(crate) struct Matmul<'a> {
    pub kernels: &'a Kernels,
    pub input_rows: usize,
    pub w: Matrix<'a>,
    out: SharedOutput<'a, f32>,
    out_width: usize,
    accumulates: bool,
}

impl<'a> Matmul<'a> {
    fn new(kernels: &'a Kernels, x: &[f32], w: Matrix<'a>, out: &'a mut [f32], accumulates: bool) -> Self {
        let rows = x.len() / w.columns;
        let out_width = out.len() / rows;
        assert!(x.len() == rows * w.columns && out.len() == rows * out_width);
        assert!(w.first_output <= out_width && w.rows <= out_width - w.first_output);
        Self { kernels, input_rows: rows, w, out: SharedOutput::new(out), out_width, accumulates }
    }

    fn run(&self, x: &[f32], scratch: &mut [u32]) {
        with_simd!(self.kernels.isa, s => self.run_on(s, x, scratch));
    }

    fn run_on<S: Simd>(&self, s: S, x: &[f32], scratch: &mut [u32]) {
        match self.w.encoding {
            Encoding::Float(DType::F32) => self.multiply::<S, F32>(s, x),
            Encoding::Float(DType::F16) => self.multiply::<S, F16>(s, x),
            Encoding::Float(DType::Bf16) => {
                if const { S::HAS_BF16_DOT } {
                    self.multiply::<S, Bf16Dot>(s, self.round_to_bf16(s, x, scratch));
                } else {
                    self.multiply::<S, Bf16>(s, x.as_chunks().0);
                }
            }
            Encoding::Quantized(quant) => self.multiply_quantized(s, quant, x, scratch),
        }
    }

    fn round_to_bf16<'x, S: Simd>(&self, s: S, x: &[f32], scratch: &'x mut [u32]) -> &'x [u32] {
        let (width, pairs) = (self.w.columns, &mut scratch[..x.len() / 2]);
        self.kernels.for_each_row(cast_slice_mut::<_, u16>(pairs), width, |row, rounded| {
            s.enter(
                #[inline(always)]
                || {
                    for (x, rounded) in x[row * width..][..width].chunks(LANES).zip(rounded.chunks_mut(LANES))
                    {
                        let lanes = s.to_bf16(s.load_or(x, 0.0));
                        match rounded.first_chunk_mut() {
                            Some(whole) => *whole = lanes,
                            None => rounded.copy_from_slice(&lanes[..x.len()]),
                        }
                    }
                },
            );
        });
        pairs
    }

    fn multiply<S: Simd, F: Format>(&self, s: S, x: &[F::Input]) {
        // With a single tile, memory bandwidth is the limit, and one sequential stream reads fastest.
        let is_one_stream = F::SATURATES_MEMORY && self.input_rows <= max_tile_rows::<S>();
        if is_one_stream || self.input_rows.min(max_tile_rows::<S>()) > max_two_panel_tile_rows::<S>() {
            self.run_tasks::<S, F, 1>(s, x);
        } else {
            self.run_tasks::<S, F, 2>(s, x);
        }
    }

    /// Each task multiplies its `P` panels by every row, so each weight is read from memory only once.
    fn run_tasks<S: Simd, F: Format, const P: usize>(&self, s: S, x: &[F::Input]) {
        self.kernels.pool.run(self.w.rows.div_ceil(P * LANES), &|task| {
            let tiles = row_tiles(self.input_rows, max_tile_rows::<S>());
            let count = tiles.len();
            for (tile, rows) in tiles.enumerate() {
                let plan = self.prefetch_plan::<F, P>(tile, count);
                with_tile_rows!(rows.len(), if P == 1 { max_tile_rows::<S>() } else { max_two_panel_tile_rows::<S>() }, R => {
                    self.tile::<S, F, R, P>(s, x, rows, task * P..(task + 1) * P, plan);
                });
            }
        });
    }

    /// A single panel that is read once only needs memory's latency hidden. Otherwise each tile prefetches
    /// its share of the next task's panels, so that memory and arithmetic overlap.
    fn prefetch_plan<F: Format, const P: usize>(&self, tile: usize, tiles: usize) -> PrefetchPlan {
        if P == 1 && tiles == 1 {
            return PrefetchPlan::at_read_rate::<F, P>(PREFETCH_BYTES);
        }
        let task_bytes = P * self.w.encoding.panel_bytes(self.w.columns);
        PrefetchPlan {
            offset_bytes: task_bytes + tile * task_bytes / tiles,
            stride_bytes: size_of::<[F::PanelSlice; P]>().div_ceil(tiles),
        }
    }

    fn tile<S: Simd, F: Format, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[F::Input],
        rows: Range<usize>,
        panels: Range<usize>,
        plan: PrefetchPlan,
    ) {
        assert!(rows.len() == R && panels.len() == P);
        let steps = x.len() / self.input_rows;
        let packed: &[F::PanelSlice] = cast_slice(self.w.packed);
        let x = from_fn(|r| &x[(rows.start + r) * steps..][..steps]);
        let w = from_fn(|p| &packed[(panels.start + p) * steps..][..steps]);
        self.prefetch_output(rows.clone(), panels.clone());
        let sums = s.enter(
            #[inline(always)]
            || {
                let mut sums = [[s.splat(0.0); P]; R];
                accumulate::<S, F, R, P>(s, &mut sums, x, w, plan);
                sums
            },
        );
        // SAFETY: no other task has these panels.
        unsafe { self.write(s, rows.start, panels.start, &sums) };
    }

    /// Another core probably wrote these cache lines of the output last, so fetching them takes a while.
    #[inline(always)]
    pub(crate) fn prefetch_output(&self, rows: Range<usize>, panels: Range<usize>) {
        for row in rows {
            panels.clone().for_each(|panel| prefetch(self.out.address(self.output_index(row, panel))));
        }
    }

    /// The index in `out` of a panel's first sum for a row.
    #[inline(always)]
    fn output_index(&self, row: usize, panel: usize) -> usize {
        row * self.out_width + self.w.first_output + panel * LANES
    }

    /// Writes the sums of some rows, for the `P` panels from `panel` on.
    ///
    /// # Safety
    ///
    /// No other thread may write these panels meanwhile.
    pub(crate) unsafe fn write<S: Simd, const P: usize>(
        &self,
        s: S,
        first_row: usize,
        panel: usize,
        sums: &[[S::V; P]],
    ) {
        let (outputs, accumulates) = ((P * LANES).min(self.w.rows - panel * LANES), self.accumulates);
        s.enter(
            #[inline(always)]
            move || {
                for (row, sums) in (first_row..).zip(sums) {
                    // SAFETY: the caller has these panels, and `new` checked that no panel's outputs reach into the next row.
                    let out = unsafe { self.out.slice(self.output_index(row, panel), outputs) };
                    // With the width a constant, the compiler drops the handling of a short vector.
                    if outputs == P * LANES {
                        write_row(s, sums, accumulates, &mut out[..P * LANES]);
                    } else {
                        write_row(s, sums, accumulates, out);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn write_row<S: Simd>(s: S, sums: &[S::V], accumulates: bool, out: &mut [f32]) {
    for (out, &sum) in out.chunks_mut(LANES).zip(sums) {
        s.store(if accumulates { s.add(sum, s.load_or(out, 0.0)) } else { sum }, out);
    }
}
