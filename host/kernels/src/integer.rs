//! Rows times a quantized matrix, in 8-bit integers.
//!
//! The rows are rounded to bytes, a group at a time. A group's sum is exact, and the groups are
//! scaled and added in order, so here too a row's result depends on that row alone.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use crate::linear::{LATENCY_BYTES, Product};
use crate::quant::{GROUP_STEPS, round_to_bytes};
use crate::simd::{LANES, Simd, prefetch};
use crate::{GROUP_COLUMNS, Pool, Quant};

/// The rows that share the work of unpacking a block.
const TILE_ROWS: usize = 16;

const TASK_PANELS: usize = 2;
const LINE_BYTES: usize = 64;

/// A group of a row of the input.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rounded {
    steps: [u32; GROUP_STEPS],
    scale: f32,
    /// Of the codes in each half, for weights whose zero is not the code 0.
    sums: [f32; 2],
}

impl Product<'_> {
    #[inline(always)]
    pub(crate) fn run_quantized<S: Simd>(
        &self,
        s: S,
        quant: Quant,
        pool: &Pool,
        x: &[f32],
        scratch: &mut [u32],
    ) {
        let groups = self.w.columns / GROUP_COLUMNS;
        let rounded: &mut [Rounded] =
            cast_slice_mut(&mut scratch[..self.rows * groups * size_of::<Rounded>() / size_of::<u32>()]);
        for (x, rounded) in x.chunks(self.w.columns).zip(rounded.chunks_mut(groups)) {
            for (group, rounded) in rounded.iter_mut().enumerate() {
                let first = group * GROUP_COLUMNS;
                *rounded = match self.w.column_order {
                    Some(order) => Rounded::new(&from_fn(|i| x[order[first + i] as usize])),
                    None => Rounded::new(&x.as_chunks().0[group]),
                };
            }
        }

        let (rounded, panels) = (&*rounded, self.w.rows.div_ceil(LANES));
        pool.run(panels.div_ceil(TASK_PANELS), &|task| {
            for panel in task * TASK_PANELS..panels.min((task + 1) * TASK_PANELS) {
                // Each arm compiles to a loop of its own, with the shifts and masks as constants.
                macro_rules! specialise {
                    ($($quant:ident)*) => {
                        match quant {
                            $(Quant::$quant => s.enter(#[inline(always)] || self.panel(s, Quant::$quant, rounded, panel)),)*
                        }
                    };
                }
                specialise!(Q8 Q6 Q5 Q4 Q5Offset Q4Offset);
            }
        });
    }

    #[inline(always)]
    fn panel<S: Simd>(&self, s: S, quant: Quant, x: &[Rounded], panel: usize) {
        let groups = self.w.columns / GROUP_COLUMNS;
        let blocks = &self.w.packed[panel * groups * quant.block_bytes()..][..groups * quant.block_bytes()];
        for first_row in (0..self.rows).step_by(TILE_ROWS) {
            let mut sums = [s.splat(0.0); TILE_ROWS];
            let sums = &mut sums[..TILE_ROWS.min(self.rows - first_row)];
            for (group, block) in blocks.chunks_exact(quant.block_bytes()).enumerate() {
                for line in 0..quant.block_bytes().div_ceil(LINE_BYTES) {
                    prefetch(block.as_ptr().wrapping_add(2 * LATENCY_BYTES + line * LINE_BYTES));
                }
                let block = Unpacked::new(s, quant, block);
                for (row, sum) in (first_row..).zip(&mut *sums) {
                    let x = &x[row * groups + group];
                    *sum = s.mul_add(block.dot(s, quant, x), s.splat(x.scale), *sum);
                }
            }
            for (row, sum) in (first_row..).zip(sums) {
                // SAFETY: no other task has this panel.
                unsafe { self.write(s, row, panel, &[*sum]) };
            }
        }
    }
}

impl Rounded {
    #[inline(always)]
    fn new(numbers: &[f32; GROUP_COLUMNS]) -> Self {
        let (codes, scale) = round_to_bytes(numbers);
        let sum = |half: &[u8]| half.iter().map(|code| i32::from(code.cast_signed())).sum::<i32>() as f32;
        let (first, second) = codes.split_at(GROUP_COLUMNS / 2);
        Self { steps: cast(codes), scale, sums: [sum(first), sum(second)] }
    }
}

/// A block with a byte for each code.
struct Unpacked<S: Simd> {
    steps: [S::W; GROUP_STEPS],
    factors: [S::V; 2],
}

impl<S: Simd> Unpacked<S> {
    #[inline(always)]
    fn new(s: S, quant: Quant, block: &[u8]) -> Self {
        let (factors, words) = quant.split(block);
        let mut steps = [s.load_words(&[0; LANES]); GROUP_STEPS];
        for (step, codes) in steps.iter_mut().enumerate() {
            for field in quant.fields(step) {
                let word = s.load_words(&words[field.word]);
                *codes = s.or_bits(*codes, word, field.word_shift, field.mask, field.code_shift);
            }
        }
        Self { steps, factors: [s.load_f16(&factors[0]), s.load_f16(&factors[factors.len() - 1])] }
    }

    /// The weights times the codes of `x`.
    #[inline(always)]
    fn dot(&self, s: S, quant: Quant, x: &Rounded) -> S::V {
        const HALF: usize = GROUP_STEPS / 2;
        let ([a, b], x_sum) = (self.factors, x.sums[0] + x.sums[1]);
        let centre = |x_sum: f32| s.splat(quant.zero() * x_sum);
        match quant {
            Quant::Q8 => s.mul(a, self.sum::<GROUP_STEPS>(s, quant, x, 0)),
            Quant::Q6 => {
                let first = s.sub(self.sum::<HALF>(s, quant, x, 0), centre(x.sums[0]));
                let second = s.sub(self.sum::<HALF>(s, quant, x, HALF), centre(x.sums[1]));
                s.mul_add(a, first, s.mul(b, second))
            }
            Quant::Q5 | Quant::Q4 => s.mul(a, s.sub(self.sum::<GROUP_STEPS>(s, quant, x, 0), centre(x_sum))),
            Quant::Q5Offset | Quant::Q4Offset => {
                s.mul_add(a, self.sum::<GROUP_STEPS>(s, quant, x, 0), s.mul(b, s.splat(x_sum)))
            }
        }
    }

    #[inline(always)]
    fn sum<const STEPS: usize>(&self, s: S, quant: Quant, x: &Rounded, first: usize) -> S::V {
        let mut sum = s.load_words(&[0; LANES]);
        for step in first..first + STEPS {
            sum = match quant {
                Quant::Q8 => s.dot_i8(sum, self.steps[step], x.steps[step]),
                _ => s.dot_u7(sum, self.steps[step], x.steps[step]),
            };
        }
        s.to_floats(sum)
    }
}
