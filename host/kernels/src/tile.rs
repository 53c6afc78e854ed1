//! The microkernel of every product of floats: a tile of a few rows times a few panels, summed in registers.
//!
//! A panel is sixteen outputs side by side, so each lane owns one sum from start to finish and adds
//! its terms in order. No sum is split or reduced across lanes, which is why the shape of a tile
//! cannot change a result.

use std::array::from_fn;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Pod;

use crate::simd::{CACHE_LINE_BYTES, LANES, Simd, prefetch};

/// The most rows in a tile: their sums leave just enough registers for the operands.
pub(crate) const fn max_tile_rows<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 12 } else { 6 }
}

/// The most rows in a tile of two panels.
pub(crate) const fn max_two_panel_tile_rows<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 12 } else { 2 }
}

/// The sums of `R` rows and `P` panels.
pub(crate) type Sums<S, const R: usize, const P: usize> = [[<S as Simd>::V; P]; R];

/// Adds the product of rows `x` and panels `w` to `sums`.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, F: Format, const R: usize, const P: usize>(
    s: S,
    sums: &mut Sums<S, R, P>,
    x: [&[F::Input]; R],
    w: [&[F::PanelSlice]; P],
    plan: PrefetchPlan,
) {
    let steps = w[0].len();
    assert!(x.iter().all(|row| row.len() >= steps) && w.iter().all(|panel| panel.len() == steps));
    let mut prefetch_address = w[0].as_ptr().cast::<u8>().wrapping_add(plan.offset_bytes);
    for i in 0..steps {
        for line in 0..size_of::<[F::PanelSlice; P]>().div_ceil(CACHE_LINE_BYTES) {
            prefetch(prefetch_address.wrapping_add(line * CACHE_LINE_BYTES));
        }
        prefetch_address = prefetch_address.wrapping_add(plan.stride_bytes);
        // SAFETY: `i < steps`, and the assertion above gives every slice at least `steps` elements.
        let (x, w) = unsafe { (from_fn(|r| x[r].get_unchecked(i)), from_fn(|p| w[p].get_unchecked(i))) };
        F::multiply_add(s, sums, x, w);
    }
}

/// Like [`from_fn`], which the compiler does not always inline into a kernel's loop.
#[inline(always)]
pub(crate) fn array_of<T: Copy, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut array = [element(0); N];
    for (i, place) in array.iter_mut().enumerate().skip(1) {
        *place = element(i);
    }
    array
}

/// What to prefetch while panels are read: step `i` asks for the first panel's address plus
/// `offset_bytes + i * stride_bytes`, wrapping. This makes one sequential stream, which gets more bandwidth
/// than several streams do.
#[derive(Clone, Copy)]
pub(crate) struct PrefetchPlan {
    pub offset_bytes: usize,
    pub stride_bytes: usize,
}

impl PrefetchPlan {
    /// Prefetches at the rate at which `P` panels are read.
    #[inline(always)]
    pub(crate) fn at_read_rate<F: Format, const P: usize>(offset_bytes: usize) -> Self {
        Self { offset_bytes, stride_bytes: size_of::<[F::PanelSlice; P]>() }
    }
}

/// Splits `rows` into the fewest tiles of at most `max_rows`. Their heights are about equal, since a short
/// tile leaves the multipliers idle.
#[inline(always)]
pub(crate) fn row_tiles(rows: usize, max_rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let tiles = rows.div_ceil(max_rows);
    (0..tiles).map(move |tile| tile * rows / tiles..(tile + 1) * rows / tiles)
}

/// Evaluates `$body` with a tile's height, which is at most `$max_rows`, as the constant `$R`.
macro_rules! with_tile_rows {
    ($rows:expr, $max_rows:expr, $R:ident => $body:expr) => {
        with_tile_rows!($rows, $max_rows, $R => $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($rows:expr, $max_rows:expr, $R:ident => $body:expr, $($height:literal)*) => {
        match $rows {
            $($height => if const { $height <= $max_rows } {
                const $R: usize = $height;
                $body
            } else {
                unreachable!("a tile of {} rows", $height)
            },)*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(crate) use with_tile_rows;

/// How a panel stores its numbers.
pub(crate) trait Format {
    /// What a row gives to one step.
    type Input: Pod + Sync;
    /// What a panel gives to one step.
    type PanelSlice: Pod + Sync;
    /// Whether a tile of one panel can use all of memory's bandwidth, although each step depends on the step
    /// before.
    const SATURATES_MEMORY: bool = false;

    fn multiply_add<S: Simd, const R: usize, const P: usize>(
        s: S,
        sums: &mut Sums<S, R, P>,
        x: [&Self::Input; R],
        w: [&Self::PanelSlice; P],
    );
}

/// Adds the outer product of `$x`, a number for each row, and `$w`, a vector for each panel.
macro_rules! add_outer {
    ($s:ident, $sums:ident, $r:ident => $x:expr, $p:ident => $w:expr) => {{
        let mut vectors = [$s.splat(0.0); P];
        for $p in 0..P {
            vectors[$p] = $w;
        }
        for $r in 0..R {
            let number = $s.splat($x);
            for p in 0..P {
                $sums[$r][p] = $s.mul_add(number, vectors[p], $sums[$r][p]);
            }
        }
    }};
}

pub(crate) struct F32;

impl Format for F32 {
    type Input = f32;
    type PanelSlice = [f32; LANES];

    #[inline(always)]
    fn multiply_add<S: Simd, const R: usize, const P: usize>(
        s: S,
        sums: &mut Sums<S, R, P>,
        x: [&f32; R],
        w: [&Self::PanelSlice; P],
    ) {
        add_outer!(s, sums, r => *x[r], p => s.load(w[p]));
    }
}

pub(crate) struct F16;

impl Format for F16 {
    type Input = f32;
    type PanelSlice = [u16; LANES];

    #[inline(always)]
    fn multiply_add<S: Simd, const R: usize, const P: usize>(
        s: S,
        sums: &mut Sums<S, R, P>,
        x: [&f32; R],
        w: [&Self::PanelSlice; P],
    ) {
        add_outer!(s, sums, r => *x[r], p => s.load_f16(w[p]));
    }
}

/// Two columns of bf16 to a word, widened by a shift and a mask.
pub(crate) struct Bf16;

impl Format for Bf16 {
    type Input = [f32; 2];
    type PanelSlice = [u32; LANES];

    #[inline(always)]
    fn multiply_add<S: Simd, const R: usize, const P: usize>(
        s: S,
        sums: &mut Sums<S, R, P>,
        x: [&[f32; 2]; R],
        w: [&Self::PanelSlice; P],
    ) {
        add_outer!(s, sums, r => x[r][0], p => s.load_low_bf16(w[p]));
        // Left to itself the compiler keeps the loaded words in registers for the second half, and so
        // spills a sum on AVX2.
        compiler_fence(Ordering::SeqCst);
        add_outer!(s, sums, r => x[r][1], p => s.load_high_bf16(w[p]));
    }
}

/// The same panels as [`Bf16`], multiplied as they are by rows that were rounded to bf16.
pub(crate) struct Bf16Dot;

impl Format for Bf16Dot {
    type Input = u32;
    type PanelSlice = [u32; LANES];
    const SATURATES_MEMORY: bool = true;

    #[inline(always)]
    fn multiply_add<S: Simd, const R: usize, const P: usize>(
        s: S,
        sums: &mut Sums<S, R, P>,
        x: [&u32; R],
        w: [&Self::PanelSlice; P],
    ) {
        for r in 0..R {
            for p in 0..P {
                sums[r][p] = s.dot_bf16(sums[r][p], w[p], *x[r]);
            }
        }
    }
}
