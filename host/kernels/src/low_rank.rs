//! Adds the low-rank products of LoRA adapters: `out += scale * B (A x)`.
//!
//! In a decode step each row may have an adapter of its own, so the time goes into reading the adapters from memory.
//! They are therefore held in f16, with `B` right after `A`. One task streams through both and keeps `A x` on its
//! stack, so all the adapters of a product take one job of the pool and no scratch memory.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Kernels;
use crate::isa::with_simd;
use crate::linear::PREFETCH_BYTES;
use crate::pool::SharedOutput;
use crate::simd::{CACHE_LINE_BYTES, LANES, Simd, prefetch};
use crate::tile::{array_of, row_tiles};

/// The highest rank of a [`LowRank`].
pub const MAX_RANK: usize = 512;

/// The most rows in a task.
const TILE_ROWS: usize = 4;

/// Each matrix is scaled by a power of two that gives its largest number this exponent. f16 then holds every number
/// of an f16 or bf16 matrix exactly, down to 2^-28 of the largest.
const LARGEST_EXPONENT: i32 = 14;

/// Two steps of a panel, which fill a cache line. They go to separate sums, so that a single row does not wait for
/// each addition before it starts the next.
type Line = [[u16; LANES]; 2];

/// The sizes of `A` and `B`.
#[derive(Clone, Copy, Debug)]
pub struct LowRankShape {
    /// The rows of `A` and the columns of `B`.
    pub rank: usize,
    /// The columns of `A`.
    pub inputs: usize,
    /// The rows of `B`.
    pub outputs: usize,
}

/// A packed pair of matrices, and where their product goes.
#[derive(Clone, Copy)]
pub struct LowRank<'a> {
    /// The sizes.
    pub shape: LowRankShape,
    /// What [`LowRankShape::pack`] wrote.
    pub packed: &'a [u8],
    /// Multiplies the product. It includes the factor that [`LowRankShape::pack`] gave.
    pub scale: f32,
    /// The column of the output that the first row of `B` adds to.
    pub first_output: usize,
}

/// What the `A` of a [`LowRank`] multiplies.
#[derive(Clone, Copy)]
pub enum LowRankInput<'a> {
    /// Rows of numbers.
    Rows(&'a [f32]),
    /// A token for each row, which picks its column of `A`.
    Tokens(&'a [u32]),
}

impl LowRankShape {
    /// The size of the packed matrices, which is a multiple of a cache line.
    pub fn size_bytes(self) -> usize {
        (self.a_lines() + self.outputs.div_ceil(LANES) * self.rank.div_ceil(2)) * size_of::<Line>()
    }

    /// Packs the finite, row-major `a` and `b` into zeroed memory. It gives the factor that restores their product.
    pub fn pack(self, a: &[f32], b: &[f32], packed: &mut [u8]) -> f32 {
        assert!(a.len() == self.rank * self.inputs && b.len() == self.outputs * self.rank);
        let (a_lines, b_lines) =
            cast_slice_mut(&mut packed[..self.size_bytes()]).split_at_mut(self.a_lines());
        pack_panels(a, self.inputs, a_lines) * pack_panels(b, self.rank, b_lines)
    }

    fn a_lines(self) -> usize {
        self.rank.div_ceil(LANES) * self.inputs.div_ceil(2)
    }
}

/// Gives the factor that undoes the matrix's scaling.
fn pack_panels(matrix: &[f32], columns: usize, lines: &mut [Line]) -> f32 {
    let largest = matrix.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
    // The bound keeps the product of two factors within the range of f32.
    let exponent = (largest.log2().floor().max(-40.0) as i32) - LARGEST_EXPONENT;
    let factor = 2.0f32.powi(-exponent);
    for (rows, panel) in matrix.chunks(LANES * columns).zip(lines.chunks_mut(columns.div_ceil(2))) {
        for (lane, row) in rows.chunks(columns).enumerate() {
            for (step, number) in panel.as_flattened_mut().iter_mut().zip(row) {
                step[lane] = half::f16::from_f32(number * factor).to_bits();
            }
        }
    }
    factor.recip()
}

impl Kernels {
    /// Adds each product to its rows of `out`, which are `width` wide. The products must be sorted by their rows and
    /// then by their outputs, and no two may add to the same number.
    pub fn add_low_rank(
        &self,
        x: LowRankInput<'_>,
        products: &[(Range<usize>, LowRank<'_>)],
        width: usize,
        out: &mut [f32],
    ) {
        let end = |w: &LowRank<'_>| w.first_output.saturating_add(w.shape.outputs);
        assert!(products.iter().all(|(rows, w)| rows.start < rows.end && end(w) <= width));
        assert!(products.is_sorted_by(|(rows, w), (next_rows, next)| {
            rows.end <= next_rows.start || (rows == next_rows && end(w) <= next.first_output)
        }));
        let mut tasks = Vec::new();
        for group in products.chunk_by(|(rows, _), (next_rows, _)| rows == next_rows) {
            let rows = &group[0].0;
            for tile in row_tiles(rows.len(), TILE_ROWS) {
                tasks.extend(group.iter().map(|(_, w)| (rows.start + tile.start, tile.len(), w)));
            }
        }

        let out = SharedOutput::new(out);
        self.pool.run(tasks.len(), &|task| {
            let (first_row, rows, w) = tasks[task];
            // SAFETY: the assertions above leave these outputs of these rows to this task alone.
            let out = |row: usize| unsafe { out.slice(row * width + w.first_output, w.shape.outputs) };
            with_simd!(self.isa, s => match rows {
                1 => w.add_to_rows::<_, 1>(s, x, first_row, out),
                2 => w.add_to_rows::<_, 2>(s, x, first_row, out),
                3 => w.add_to_rows::<_, 3>(s, x, first_row, out),
                _ => w.add_to_rows::<_, TILE_ROWS>(s, x, first_row, out),
            });
        });
    }
}

impl LowRank<'_> {
    #[inline(always)]
    fn add_to_rows<'o, S: Simd, const R: usize>(
        &self,
        s: S,
        x: LowRankInput<'_>,
        first_row: usize,
        out: impl Fn(usize) -> &'o mut [f32],
    ) {
        let LowRankShape { rank, inputs, .. } = self.shape;
        let (a, b) =
            cast_slice::<_, Line>(&self.packed[..self.shape.size_bytes()]).split_at(self.shape.a_lines());
        // `multiply` prefetches only what lies further on than this.
        for offset in (0..PREFETCH_BYTES).step_by(CACHE_LINE_BYTES) {
            prefetch(self.packed.as_ptr().wrapping_add(offset));
        }

        let mut reduced = [[0.0; MAX_RANK]; R];
        for (index, panel) in a.chunks_exact(inputs.div_ceil(2)).enumerate() {
            let mut sums = [s.splat(0.0); R];
            match x {
                LowRankInput::Rows(x) => {
                    sums = multiply(s, array_of(|r| &x[(first_row + r) * inputs..][..inputs]), panel);
                }
                LowRankInput::Tokens(tokens) => {
                    for r in 0..R {
                        sums[r] = s.load_f16(&panel.as_flattened()[tokens[first_row + r] as usize]);
                    }
                }
            }
            for r in 0..R {
                s.store(sums[r], &mut reduced[r][index * LANES..]);
            }
        }

        let reduced: [&[f32]; R] = array_of(|r| &reduced[r][..rank]);
        let out: [_; R] = std::array::from_fn(|r| out(first_row + r));
        for (index, panel) in b.chunks_exact(rank.div_ceil(2)).enumerate() {
            let sums = multiply(s, reduced, panel);
            for r in 0..R {
                let out = &mut out[r][index * LANES..];
                s.store(s.mul_add(sums[r], s.splat(self.scale), s.load_or(out, 0.0)), out);
            }
        }
    }
}

/// The products of some rows with one panel. A row's sums have the same order for any `R`.
#[inline(always)]
fn multiply<S: Simd, const R: usize>(s: S, x: [&[f32]; R], panel: &[Line]) -> [S::V; R] {
    let whole_lines = x[0].len() / 2;
    let pairs: [&[[f32; 2]]; R] = array_of(|r| &x[r].as_chunks().0[..whole_lines]);
    let (mut even, mut odd) = ([s.splat(0.0); R], [s.splat(0.0); R]);
    for (i, line) in panel[..whole_lines].iter().enumerate() {
        prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
        let (first, second) = (s.load_f16(&line[0]), s.load_f16(&line[1]));
        for r in 0..R {
            even[r] = s.mul_add(s.splat(pairs[r][i][0]), first, even[r]);
            odd[r] = s.mul_add(s.splat(pairs[r][i][1]), second, odd[r]);
        }
    }
    for r in 0..R {
        if let Some(&last) = x[r].get(2 * whole_lines) {
            even[r] = s.mul_add(s.splat(last), s.load_f16(&panel[whole_lines][0]), even[r]);
        }
        even[r] = s.add(even[r], odd[r]);
    }
    even
}
