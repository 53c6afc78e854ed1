//! Rows times a packed matrix: nearly all of a forward pass's time.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::integer::{Q4, Q4Offset, Q5, Q5Offset, Q6, Q8, Rounded};
use crate::isa::with_simd;
use crate::pool::Shared;
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{
    Ahead, Bf16, Bf16Dot, F16, F32, Format, accumulate, pair_rows, row_tiles, tile_rows, with_height,
};
use crate::{DType, Encoding, GROUP_COLUMNS, Kernels, Matrix, Quant};

/// What a stream of weights covers while the slowest requests to memory are under way.
pub(crate) const LATENCY_BYTES: usize = 4 << 10;

impl Kernels {
    /// `out = x wᵀ`. `scratch` has a word for every two numbers of `x`, at least.
    pub fn linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        Product::new(self, x, w, out, false).run(x, scratch);
    }

    /// `out += x wᵀ`, for a residual connection.
    pub fn add_linear(&self, x: &[f32], w: Matrix<'_>, scratch: &mut [u32], out: &mut [f32]) {
        Product::new(self, x, w, out, true).run(x, scratch);
    }
}

struct Product<'a> {
    kernels: &'a Kernels,
    rows: usize,
    w: Matrix<'a>,
    out: Shared<'a, f32>,
    out_width: usize,
    adds: bool,
}

impl<'a> Product<'a> {
    fn new(kernels: &'a Kernels, x: &[f32], w: Matrix<'a>, out: &'a mut [f32], adds: bool) -> Self {
        let rows = x.len() / w.columns;
        let out_width = out.len() / rows;
        assert!(x.len() == rows * w.columns && out.len() == rows * out_width);
        assert!(w.first_output <= out_width && w.rows <= out_width - w.first_output);
        Self { kernels, rows, w, out: Shared::new(out), out_width, adds }
    }

    fn run(&self, x: &[f32], scratch: &mut [u32]) {
        with_simd!(self.kernels.isa, s => self.run_on(s, x, scratch));
    }

    fn run_on<S: Simd>(&self, s: S, x: &[f32], scratch: &mut [u32]) {
        match self.w.encoding {
            Encoding::Float(DType::F32) => self.multiply::<S, F32>(s, x),
            Encoding::Float(DType::F16) => self.multiply::<S, F16>(s, x),
            Encoding::Float(DType::Bf16) => {
                if const { S::WIDE } {
                    self.multiply::<S, Bf16Dot>(s, self.round_to_bf16(s, x, scratch));
                } else {
                    self.multiply::<S, Bf16>(s, x.as_chunks().0);
                }
            }
            Encoding::Quantized(quant) => {
                let x = self.round_to_bytes(s, quant, x, scratch);
                match quant {
                    Quant::Q8 => self.multiply::<S, Q8>(s, x),
                    Quant::Q6 => self.multiply::<S, Q6>(s, x),
                    Quant::Q5 => self.multiply::<S, Q5>(s, x),
                    Quant::Q4 => self.multiply::<S, Q4>(s, x),
                    Quant::Q5Offset => self.multiply::<S, Q5Offset>(s, x),
                    Quant::Q4Offset => self.multiply::<S, Q4Offset>(s, x),
                }
            }
        }
    }

    fn round_to_bf16<'x, S: Simd>(&self, s: S, x: &[f32], scratch: &'x mut [u32]) -> &'x [u32] {
        let (width, pairs) = (self.w.columns, &mut scratch[..x.len() / 2]);
        self.kernels.each_row(cast_slice_mut::<_, u16>(pairs), width, |row, rounded| {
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

    fn round_to_bytes<'x, S: Simd>(
        &self,
        s: S,
        quant: Quant,
        x: &[f32],
        scratch: &'x mut [u32],
    ) -> &'x [Rounded] {
        let (width, groups) = (self.w.columns, self.w.columns / GROUP_COLUMNS);
        let rounded =
            cast_slice_mut(&mut scratch[..self.rows * groups * size_of::<Rounded>() / size_of::<u32>()]);
        self.kernels.each_row(rounded, groups, |row, rounded| {
            let x = &x[row * width..][..width];
            s.enter(
                #[inline(always)]
                || {
                    for (group, rounded) in rounded.iter_mut().enumerate() {
                        let numbers = match self.w.column_order {
                            Some(order) => &from_fn(|i| x[order[group * GROUP_COLUMNS + i] as usize]),
                            None => &x.as_chunks().0[group],
                        };
                        *rounded = Rounded::new::<S>(quant, numbers);
                    }
                },
            );
        });
        rounded
    }

    fn multiply<S: Simd, F: Format>(&self, s: S, x: &[F::Input]) {
        // With a single tile memory is the limit, and it is fastest when read from start to end.
        let is_one_stream = F::KEEPS_UP && self.rows <= tile_rows::<S, F>();
        if is_one_stream || self.rows.min(tile_rows::<S, F>()) > pair_rows::<S, F>() {
            self.run_tasks::<S, F, 1>(s, x);
        } else {
            self.run_tasks::<S, F, 2>(s, x);
        }
    }

    /// A task takes its `P` panels through every row, so each weight leaves memory once.
    fn run_tasks<S: Simd, F: Format, const P: usize>(&self, s: S, x: &[F::Input]) {
        self.kernels.pool.run(self.w.rows.div_ceil(P * LANES), &|task| {
            let tiles = row_tiles(self.rows, tile_rows::<S, F>());
            let count = tiles.len();
            for (tile, rows) in tiles.enumerate() {
                let ahead = self.ahead::<F, P>(tile, count);
                with_height!(rows.len(), if P == 1 { tile_rows::<S, F>() } else { pair_rows::<S, F>() }, R => {
                    self.tile::<S, F, R, P>(s, x, rows, task * P..(task + 1) * P, ahead);
                });
            }
        });
    }

    /// A lone panel that is read once needs only the latency hidden. Otherwise each tile fetches
    /// its share of the next task's panels, so that memory and arithmetic overlap.
    fn ahead<F: Format, const P: usize>(&self, tile: usize, tiles: usize) -> Ahead {
        if P == 1 && tiles == 1 {
            return Ahead::in_step::<F, P>(LATENCY_BYTES);
        }
        let task_bytes = P * self.w.encoding.panel_bytes(self.w.columns);
        Ahead {
            offset_bytes: task_bytes + tile * task_bytes / tiles,
            stride_bytes: size_of::<[F::Step; P]>().div_ceil(tiles),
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
        // Another core had these lines last.
        for row in rows.clone() {
            panels.clone().for_each(|panel| prefetch(self.out.address(self.output(row, panel))));
        }
        let sums = s.enter(
            #[inline(always)]
            || {
                let mut sums = [[s.splat(0.0); P]; R];
                accumulate::<S, F, R, P>(s, &mut sums, x, w, ahead);
                sums
            },
        );
        // SAFETY: no other task has these panels.
        unsafe { self.write(s, rows, panels, sums.as_flattened()) };
    }

    /// Where a panel's first sum for a row goes.
    #[inline(always)]
    fn output(&self, row: usize, panel: usize) -> usize {
        row * self.out_width + self.w.first_output + panel * LANES
    }

    /// Writes a tile's sums, which are in order of rows.
    ///
    /// # Safety
    ///
    /// No other thread may write these panels meanwhile.
    unsafe fn write<S: Simd>(&self, s: S, rows: Range<usize>, panels: Range<usize>, sums: &[S::V]) {
        let outputs = panels.start * LANES..(panels.end * LANES).min(self.w.rows);
        s.enter(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.chunks(panels.len())) {
                    // SAFETY: the caller has these panels, and `new` checked that no panel's outputs reach into the next row.
                    let out = unsafe { self.out.slice(self.output(row, panels.start), outputs.len()) };
                    for (out, &sum) in out.chunks_mut(LANES).zip(sums) {
                        s.store(if self.adds { s.add(sum, s.load_or(out, 0.0)) } else { sum }, out);
                    }
                }
            },
        );
    }
}
