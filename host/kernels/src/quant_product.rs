//! Multiplies rows by quantized weights, in 8-bit integers.
//!
//! One group of a panel or two is unpacked into registers, and every row of the batch then goes past it. So unpacking
//! costs next to nothing in a prompt, and the registers are not needed for float sums, which wait in the L1 cache.
//! A group's sum is exact, and the groups are scaled and added in order, so a row's result depends on that row alone.

use std::array::{from_fn, from_mut, from_ref};
use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::linear::Matmul;
use crate::pool::SharedOutput;
use crate::quant_block::{Block, GROUP_STEPS};
use crate::quant_input::{InputQuantizer, QuantizedInput, sums_by_halves};
use crate::simd::{CACHE_LINE_BYTES, LANES, Simd, prefetch, unrolled};
use crate::tile::array_of;
use crate::{GROUP_COLUMNS, Quant, SUPER_BLOCK_GROUPS};

/// The most rows that go past a group at once. Their sums take at most 8 KiB.
const BATCH_ROWS: usize = 64;

/// Up to this many rows, memory bandwidth is the limit, and a single panel is one sequential stream.
const FEW_ROWS: usize = 8;

/// How far ahead each panel is prefetched. Lines are asked for in bursts, so this is further than for floats.
const PREFETCH_BYTES: usize = 8 << 10;

/// The rows that one task quantizes. Their inputs for a group fill whole cache lines.
const QUANTIZE_TASK_ROWS: usize = 4;

/// A [`Quant`] as a type, so that each gets a loop in which the shifts and masks are constants.
trait Format {
    const QUANT: Quant;
}

/// Evaluates `$body` with `$F` as the [`Format`] of `$quant`.
macro_rules! with_format {
    ($quant:expr, $F:ident => $body:expr) => {
        with_format!($quant, $F => $body, Q8 Q6 Q5 Q4 Q5Offset Q4Offset Q6K Q5K Q4K)
    };
    ($quant:expr, $F:ident => $body:expr, $($name:ident)*) => {
        match $quant {
            $(Quant::$name => {
                struct $F;
                impl Format for $F {
                    const QUANT: Quant = Quant::$name;
                }
                $body
            })*
        }
    };
}

impl Matmul<'_> {
    pub(crate) fn multiply_quantized<S: Simd>(&self, s: S, quant: Quant, x: &[f32], scratch: &mut [u32]) {
        let x = self.quantize_input(s, quant, x, scratch);
        with_format!(quant, F => match self.input_rows {
            1 => self.run_quantized_tasks::<S, F, 1, 1>(s, x),
            ..=FEW_ROWS => self.run_quantized_tasks::<S, F, 1, FEW_ROWS>(s, x),
            _ if const { S::REGISTERS >= 32 } => self.run_quantized_tasks::<S, F, 2, BATCH_ROWS>(s, x),
            _ => self.run_quantized_tasks::<S, F, 1, BATCH_ROWS>(s, x),
        });
    }

    /// The result has the first group of every row, then the second, and so on.
    fn quantize_input<'x, S: Simd>(
        &self,
        s: S,
        quant: Quant,
        x: &[f32],
        scratch: &'x mut [u32],
    ) -> &'x [QuantizedInput] {
        let (rows, width) = (self.input_rows, self.w.columns);
        let words = x.len() / GROUP_COLUMNS * size_of::<QuantizedInput>() / size_of::<u32>();
        let inputs: &mut [QuantizedInput] = cast_slice_mut(&mut scratch[..words]);
        let (out, quantizer) = (SharedOutput::new(inputs), InputQuantizer::new::<S>(quant));
        self.kernels.pool.run(rows.div_ceil(QUANTIZE_TASK_ROWS), &|task| {
            let own = task * QUANTIZE_TASK_ROWS..rows.min((task + 1) * QUANTIZE_TASK_ROWS);
            s.enter(
                #[inline(always)]
                || {
                    for group in 0..width / GROUP_COLUMNS {
                        // SAFETY: each row belongs to one task.
                        let out = unsafe { out.slice(group * rows + own.start, own.len()) };
                        for (out, row) in out.iter_mut().zip(own.clone()) {
                            let x = &x[row * width..][..width];
                            let numbers = match self.w.column_order {
                                Some(order) => &from_fn(|i| x[order[group * GROUP_COLUMNS + i] as usize]),
                                None => &x.as_chunks().0[group],
                            };
                            *out = quantizer.quantize(s, numbers);
                        }
                    }
                },
            );
        });
        inputs
    }

    /// Each task multiplies its `P` panels by every row, so each weight is read from memory only once.
    fn run_quantized_tasks<S: Simd, F: Format, const P: usize, const ROWS: usize>(
        &self,
        s: S,
        x: &[QuantizedInput],
    ) {
        let task_bytes = P * self.w.encoding.panel_bytes(self.w.columns);
        self.kernels.pool.run(self.w.rows.div_ceil(P * LANES), &|task| {
            let (panels, packed) =
                (task * P..(task + 1) * P, cast_slice(&self.w.packed[task * task_bytes..][..task_bytes]));
            for start in (0..self.input_rows).step_by(ROWS) {
                let rows = start..self.input_rows.min(start + ROWS);
                self.prefetch_output(rows.clone(), panels.clone());
                s.enter(
                    #[inline(always)]
                    || {
                        let mut sums = [[s.splat(0.0); P]; ROWS];
                        let sums = &mut sums[..rows.len().clamp(1, ROWS)];
                        accumulate::<S, F, P>(s, sums, &x[start..], self.input_rows, packed);
                        // SAFETY: no other task has these panels.
                        unsafe { self.write(s, start, panels.start, sums) };
                    },
                );
            }
        });
    }
}

/// Adds the product of some rows and the `P` panels in `packed` to `sums`. A row's groups are `stride` apart in `x`.
#[inline(always)]
fn accumulate<S: Simd, F: Format, const P: usize>(
    s: S,
    sums: &mut [[S::V; P]],
    x: &[QuantizedInput],
    stride: usize,
    packed: &[u32],
) {
    let (quant, panel_words, block_words) =
        (F::QUANT, packed.len() / P, F::QUANT.block_bytes() / size_of::<u32>());
    let (mut x, mut factors) = (x.chunks(stride), [[[s.splat(0.0); 2]; SUPER_BLOCK_GROUPS]; P]);
    for start in (0..panel_words).step_by(block_words) {
        let blocks: [_; P] = array_of(
            #[inline(always)]
            |p| Block::new(F::QUANT, &packed[p * panel_words + start..]),
        );
        unrolled!(p in [0 1] { if p < P {
            blocks[p].factors(s, &mut factors[p]);
        }});
        for (group, x) in (0..quant.block_groups()).zip(&mut x) {
            let group_words = block_words / quant.block_groups();
            prefetch_ahead::<P>(packed, start + group * group_words, group_words);
            let weights = UnpackedGroup::<S, F, P>::new(s, blocks, &factors, group);
            // This many rows have enough independent sums to keep the multipliers busy, and more would spill codes.
            if const { P == 1 && S::REGISTERS >= 32 } {
                weights.multiply_rows::<4>(&x[..sums.len()], sums);
            } else {
                weights.multiply_rows::<2>(&x[..sums.len()], sums);
            }
        }
    }
}

/// Asks for `words` of each panel, some way past `position`. Beyond its end, a panel goes on in the next task's.
#[inline(always)]
fn prefetch_ahead<const P: usize>(packed: &[u32], position: usize, words: usize) {
    let (panel_words, ahead) = (packed.len() / P, position + PREFETCH_BYTES / size_of::<u32>());
    let first = if ahead < panel_words { ahead } else { ahead + (P - 1) * panel_words };
    for p in 0..P {
        let address = packed.as_ptr().wrapping_add(first + p * panel_words).cast::<u8>();
        for line in 0..(words * size_of::<u32>()).div_ceil(CACHE_LINE_BYTES) {
            prefetch(address.wrapping_add(line * CACHE_LINE_BYTES));
        }
    }
}

/// One group of each row of `P` panels.
struct UnpackedGroup<S: Simd, F, const P: usize> {
    s: S,
    format: PhantomData<F>,
    codes: [[S::W; P]; GROUP_STEPS],
    factors: [[S::V; 2]; P],
}

impl<S: Simd, F: Format, const P: usize> UnpackedGroup<S, F, P> {
    #[inline(always)]
    fn new(
        s: S,
        blocks: [Block<'_>; P],
        block_factors: &[[[S::V; 2]; SUPER_BLOCK_GROUPS]; P],
        group: usize,
    ) -> Self {
        let (mut codes, mut factors) = ([[s.splat_word(0); P]; GROUP_STEPS], [[s.splat(0.0); 2]; P]);
        unrolled!(p in [0 1] { if p < P {
            unrolled!(step in [0 1 2 3 4 5 6 7] {
                codes[step][p] = blocks[p].codes(s, group, step);
            });
            factors[p] = block_factors[p][group];
        }});
        Self { s, format: PhantomData, codes, factors }
    }

    #[inline(always)]
    fn multiply_rows<const R: usize>(&self, x: &[QuantizedInput], sums: &mut [[S::V; P]]) {
        let ((x_tiles, x_rest), (sum_tiles, sum_rest)) = (x.as_chunks::<R>(), sums.as_chunks_mut());
        for (x, sums) in x_tiles.iter().zip(sum_tiles) {
            self.multiply_tile(x, sums);
        }
        for (x, sums) in x_rest.iter().zip(sum_rest) {
            self.multiply_tile(from_ref(x), from_mut(sums));
        }
    }

    #[inline(always)]
    fn multiply_tile<const R: usize>(&self, x: &[QuantizedInput; R], sums: &mut [[S::V; P]; R]) {
        let (s, quant) = (self.s, F::QUANT);
        let mut integers = [[[s.splat_word(0); P]; R]; 2];
        unrolled!(half in [0 1] {
            let sum_index = if sums_by_halves::<S>(quant) { half } else { 0 };
            if sum_index == half && quant.zero_point() != S::BYTE_EXCESS {
                for r in 0..R {
                    integers[half][r] = [s.splat_word(x[r].initial_sums[half]); P];
                }
            }
            unrolled!(step_in_half in [0 1 2 3] {
                let step = 4 * half + step_in_half;
                for (integers, x) in integers[sum_index].iter_mut().zip(x) {
                    for (sum, &codes) in integers.iter_mut().zip(&self.codes[step]) {
                        *sum = s.dot_bytes(*sum, codes, x.codes[step]);
                    }
                }
            });
        });

        for r in 0..R {
            for p in 0..P {
                let (first, second) = (s.widen_sums(integers[0][r][p]), s.widen_sums(integers[1][r][p]));
                let [a, b] = self.factors[p];
                let product = if quant.has_half_scales() {
                    s.mul_add(s.to_floats(second), b, s.mul(s.to_floats(first), a))
                } else if sums_by_halves::<S>(quant) {
                    s.mul(s.to_floats(s.add_words(first, second)), a)
                } else {
                    s.mul(s.to_floats(first), a)
                };
                sums[r][p] = s.mul_add(product, s.splat(x[r].scale), sums[r][p]);
                if quant.has_offset() {
                    sums[r][p] = s.mul_add(b, s.splat(x[r].sum), sums[r][p]);
                }
            }
        }
    }
}
