//! Adds the low-rank products of LoRA adapters: `out += scale * B (A x)`.
//!
//! In a decode step each row may have an adapter of its own, so the time goes into reading the adapters from memory.
//! Their weights are therefore held as integers of 12 bits, with one scale for each row of `A` and its column of `B`.
//! On normally distributed weights that has a third of the error of bf16, in three quarters of the bytes.
//!
//! One task streams through `A` and then `B`, and keeps `A x` on its stack. So all the adapters of a product take one
//! job of the pool, and no scratch memory.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Kernels;
use crate::isa::with_simd;
use crate::linear::PREFETCH_BYTES;
use crate::pool::SharedOutput;
use crate::simd::{CACHE_LINE_BYTES, LANES, Simd, prefetch, unrolled};
use crate::tile::{array_of, row_tiles};

/// The highest rank of a [`LowRank`].
pub const MAX_RANK: usize = 512;

/// The integer that the largest weight of a row of `A` or a column of `B` becomes.
const MAX_CODE: f32 = 2047.0;

/// A code is unpacked into the top of a word, where its sign bit is the word's. That multiplies it by this.
const UNPACKED_UNIT: f32 = (1 << 20) as f32;

const BLOCK_COLUMNS: usize = 8;

/// Eight columns of a panel of sixteen rows. Each of a row's three words has a code at either end, and their middle
/// bytes together hold the last two codes.
type Block = [[u32; LANES]; 3];

/// The most rows in a task. Each takes two registers for its sums.
const fn max_task_rows<S: Simd>(_: S) -> usize {
    if S::REGISTERS >= 32 { 4 } else { 2 }
}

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
    /// The size of the scales, `A` and `B`, which lie in that order. It is a multiple of a cache line.
    pub fn size_bytes(self) -> usize {
        let b_blocks = self.outputs.div_ceil(LANES) * self.rank.div_ceil(BLOCK_COLUMNS);
        self.scales_bytes() + (self.a_blocks() + b_blocks) * size_of::<Block>()
    }

    /// Packs the finite, row-major `a` and `b` into zeroed memory. `scale` multiplies their product.
    pub fn pack(self, a: &[f32], b: &[f32], scale: f32, packed: &mut [u8]) {
        assert!(
            self.rank <= MAX_RANK
                && a.len() == self.rank * self.inputs
                && b.len() == self.outputs * self.rank
        );
        let a_steps = Vec::from_iter(a.chunks(self.inputs).map(|row| code_step(row.iter())));
        let b_steps =
            Vec::from_iter((0..self.rank).map(|column| code_step(b[column..].iter().step_by(self.rank))));

        let (scales, blocks) = packed[..self.size_bytes()].split_at_mut(self.scales_bytes());
        for (both, (a_step, b_step)) in
            cast_slice_mut::<_, f32>(scales).iter_mut().zip(a_steps.iter().zip(&b_steps))
        {
            *both = a_step * b_step * scale / (UNPACKED_UNIT * UNPACKED_UNIT);
        }
        let (a_blocks, b_blocks) = cast_slice_mut(blocks).split_at_mut(self.a_blocks());
        pack_panels(a, self.inputs, |row, _| a_steps[row], a_blocks);
        pack_panels(b, self.rank, |_, column| b_steps[column], b_blocks);
    }

    fn scales_bytes(self) -> usize {
        self.rank.next_multiple_of(LANES) * size_of::<f32>()
    }

    fn a_blocks(self) -> usize {
        self.rank.div_ceil(LANES) * self.inputs.div_ceil(BLOCK_COLUMNS)
    }
}

/// The weight that the code 1 stands for among these. It is never 0.
fn code_step<'a>(weights: impl Iterator<Item = &'a f32>) -> f32 {
    (weights.fold(0.0f32, |largest, weight| largest.max(weight.abs())) / MAX_CODE).max(f32::MIN_POSITIVE)
}

/// `step` gives the [`code_step`] for a row and a column.
fn pack_panels(matrix: &[f32], columns: usize, step: impl Fn(usize, usize) -> f32, blocks: &mut [Block]) {
    let panel_blocks = columns.div_ceil(BLOCK_COLUMNS);
    for (row, weights) in matrix.chunks(columns).enumerate() {
        let panel = &mut blocks[row / LANES * panel_blocks..][..panel_blocks];
        for (index, (block, weights)) in panel.iter_mut().zip(weights.chunks(BLOCK_COLUMNS)).enumerate() {
            let mut codes = [0; BLOCK_COLUMNS];
            for (i, (code, weight)) in codes.iter_mut().zip(weights).enumerate() {
                let steps = weight / step(row, index * BLOCK_COLUMNS + i);
                *code = ((steps + 0.5f32.copysign(steps)) as i32).cast_unsigned() & 0xfff;
            }
            let middles = [codes[6] >> 4, codes[7] >> 4, codes[6] & 0xf | (codes[7] & 0xf) << 4];
            for (word, words) in block.iter_mut().enumerate() {
                words[row % LANES] = codes[2 * word] << 20 | middles[word] << 12 | codes[2 * word + 1];
            }
        }
    }
}

/// One column of a block, times [`UNPACKED_UNIT`].
#[inline(always)]
fn unpack<S: Simd>(s: S, block: &Block, column: usize) -> S::V {
    let zero = s.splat_word(0);
    s.to_floats(match column {
        0 | 2 | 4 => s.or_bits(zero, s.load_words(&block[column / 2]), 20, 0xfff, 20),
        1 | 3 | 5 => s.or_bits(zero, s.load_words(&block[column / 2]), 0, 0xfff, 20),
        _ => {
            let high = s.or_bits(zero, s.load_words(&block[column - 6]), 12, 0xff, 24);
            s.or_bits(high, s.load_words(&block[2]), if column == 6 { 12 } else { 16 }, 0xf, 20)
        }
    })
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
        let (mut tasks, max_rows) = (Vec::new(), with_simd!(self.isa, s => max_task_rows(s)));
        for group in products.chunk_by(|(rows, _), (next_rows, _)| rows == next_rows) {
            let rows = &group[0].0;
            for tile in row_tiles(rows.len(), max_rows) {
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
                _ => w.add_to_rows::<_, 4>(s, x, first_row, out),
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
        let (scales, blocks) = self.packed[..self.shape.size_bytes()].split_at(self.shape.scales_bytes());
        let (a, b) = cast_slice::<_, Block>(blocks).split_at(self.shape.a_blocks());
        // `add_block` prefetches only what lies further on than this.
        for offset in (0..PREFETCH_BYTES).step_by(CACHE_LINE_BYTES) {
            prefetch(self.packed.as_ptr().wrapping_add(offset));
        }

        let mut reduced = [[0.0; MAX_RANK]; R];
        let panels =
            a.chunks_exact(inputs.div_ceil(BLOCK_COLUMNS)).zip(cast_slice::<_, [f32; LANES]>(scales));
        for (index, (panel, scales)) in panels.enumerate() {
            let mut sums = [s.splat(0.0); R];
            match x {
                LowRankInput::Rows(x) => {
                    sums = multiply(s, array_of(|r| &x[(first_row + r) * inputs..][..inputs]), panel);
                }
                LowRankInput::Tokens(tokens) => {
                    for (sum, &token) in sums.iter_mut().zip(&tokens[first_row..]) {
                        *sum =
                            unpack(s, &panel[token as usize / BLOCK_COLUMNS], token as usize % BLOCK_COLUMNS);
                    }
                }
            }
            for (reduced, sum) in reduced.iter_mut().zip(sums) {
                s.store(s.mul(sum, s.load(scales)), &mut reduced[index * LANES..]);
            }
        }

        let reduced: [&[f32]; R] = array_of(|r| &reduced[r][..rank.next_multiple_of(BLOCK_COLUMNS)]);
        let mut out: [_; R] = std::array::from_fn(|r| out(first_row + r));
        for (index, panel) in b.chunks_exact(rank.div_ceil(BLOCK_COLUMNS)).enumerate() {
            for (out, sum) in out.iter_mut().zip(multiply(s, reduced, panel)) {
                let out = &mut out[index * LANES..];
                s.store(s.add(sum, s.load_or(out, 0.0)), out);
            }
        }
    }
}

/// The products of some rows with one panel. A row's sums have the same order for any `R`.
#[inline(always)]
fn multiply<S: Simd, const R: usize>(s: S, x: [&[f32]; R], panel: &[Block]) -> [S::V; R] {
    // Even and odd columns have separate sums, so that a single row does not wait for each addition in turn.
    let mut sums = [[s.splat(0.0); 2]; R];
    let (whole, rest) = panel.split_at(x[0].len() / BLOCK_COLUMNS);
    let runs: [&[[f32; BLOCK_COLUMNS]]; R] = array_of(|r| &x[r].as_chunks().0[..whole.len()]);
    for (i, block) in whole.iter().enumerate() {
        add_block(s, &mut sums, array_of(|r| &runs[r][i]), block);
    }
    if let [block] = rest {
        let mut padded = [[0.0; BLOCK_COLUMNS]; R];
        for (padded, x) in padded.iter_mut().zip(x) {
            padded[..x.len() % BLOCK_COLUMNS].copy_from_slice(&x[whole.len() * BLOCK_COLUMNS..]);
        }
        add_block(s, &mut sums, padded.each_ref(), block);
    }
    let mut totals = [s.splat(0.0); R];
    for (total, [even, odd]) in totals.iter_mut().zip(sums) {
        *total = s.add(even, odd);
    }
    totals
}

#[inline(always)]
fn add_block<S: Simd, const R: usize>(
    s: S,
    sums: &mut [[S::V; 2]; R],
    x: [&[f32; BLOCK_COLUMNS]; R],
    block: &Block,
) {
    for words in block {
        prefetch(words.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
    }
    unrolled!(column in [0 1 2 3 4 5 6 7] {
        let weights = unpack(s, block, column);
        for (sums, x) in sums.iter_mut().zip(x) {
            sums[column % 2] = s.mul_add(s.splat(x[column]), weights, sums[column % 2]);
        }
    });
}
