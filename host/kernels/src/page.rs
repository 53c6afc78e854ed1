//! The layout of a KV cache page. Keys and values are stored as panels, usually in f16, ready for [`crate::tile`].
//!
//! For each layer and KV head there are the keys, in panels of sixteen tokens, and then the values,
//! in panels of sixteen dimensions.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::isa::with_simd;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd};
use crate::window::row_width;
use crate::{Kernels, KvLayer, Mapping, Span};

/// The tokens in a page.
pub const PAGE_TOKENS: usize = 32;

/// A value is padded to a multiple of this, because attention reads up to two panels at a time.
const PADDED_DIM: usize = 2 * LANES;

/// Sixteen f16 numbers: what a panel gives to one iteration of the inner loop.
type PanelSlice = [u16; LANES];

/// The shape of attention. A row of `qkv` holds the query heads, then the keys, then the values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// The number of query heads, which is a multiple of `kv`.
    pub queries: usize,
    /// The number of key and value heads.
    pub kv: usize,
    /// The head dimension, which is even.
    pub dim: usize,
    /// Whether keys are kept in f32, for models whose scores are small differences of large products.
    pub f32_keys: bool,
    /// Whether values are kept in f32 on the CPU, for models that magnify their rounding.
    pub f32_values: bool,
}

impl Heads {
    /// The numbers in a row of `qkv`.
    pub fn qkv_width(self) -> usize {
        (self.queries + 2 * self.kv) * self.dim
    }

    /// The numbers in a row of attention's result.
    pub fn query_width(self) -> usize {
        self.queries * self.dim
    }

    /// The size of a page.
    pub fn page_bytes(self, layers: usize) -> usize {
        layers * self.kv * self.head_steps() * size_of::<PanelSlice>()
    }

    fn key_steps(self) -> usize {
        PAGE_TOKENS / LANES * self.dim * if self.f32_keys { 2 } else { 1 }
    }

    fn head_steps(self) -> usize {
        let value_steps = self.dim.next_multiple_of(PADDED_DIM) / LANES * PAGE_TOKENS;
        self.key_steps() + value_steps * if self.f32_values { 2 } else { 1 }
    }
}

impl Kernels {
    /// Writes each row's keys and values to the KV cache. A row of `x` ends with its keys and then its values.
    pub fn store(&self, heads: Heads, layer: KvLayer, spans: &[Span], x: &[f32], pages: &mut [Mapping]) {
        let (width, kv_width) = (row_width(spans, x), heads.kv * heads.dim);
        let pages: Vec<_> = pages.iter_mut().map(|page| SharedOutput::new(page.get_mut())).collect();
        // A token's key is scattered over cache lines that are seldom in the CPU's cache, so even a single row
        // is worth splitting among the threads.
        self.pool.run(heads.kv, &|head| {
            let (layout, mut rows) = (HeadLayout::new(heads, layer.index, head), x.chunks_exact(width));
            with_simd!(self.isa, s => for span in spans {
                for (position, row) in (span.position..span.position + span.rows).zip(&mut rows) {
                    let key = &row[width - 2 * kv_width + head * heads.dim..][..heads.dim];
                    let value = &row[width - kv_width + head * heads.dim..][..heads.dim];
                    let (page, steps) = (&pages[span.table(layer.kind)[position / PAGE_TOKENS]], layout.steps());
                    // SAFETY: no other task has this head, and no two heads share a step.
                    let steps = unsafe { page.slice(steps.start, steps.len()) };
                    layout.write(s, steps, position % PAGE_TOKENS, key, value);
                }
            });
        });
    }
}

/// Where one KV head of one layer lies in every page.
#[derive(Clone, Copy)]
pub(crate) struct HeadLayout {
    keys: usize,
    values: usize,
    end: usize,
    dim: usize,
    f32_keys: bool,
    f32_values: bool,
}

impl HeadLayout {
    pub(crate) fn new(heads: Heads, layer: usize, head: usize) -> Self {
        let keys = (layer * heads.kv + head) * heads.head_steps();
        let (values, end) = (keys + heads.key_steps(), keys + heads.head_steps());
        Self { keys, values, end, dim: heads.dim, f32_keys: heads.f32_keys, f32_values: heads.f32_values }
    }

    /// The keys of sixteen tokens, a step for each dimension.
    #[inline(always)]
    pub(crate) fn keys(self, page: &Mapping, panel: usize) -> &[PanelSlice] {
        &page.get()[self.key_panel(panel)]
    }

    /// Like [`HeadLayout::keys`], for keys in f32.
    #[inline(always)]
    pub(crate) fn f32_keys(self, page: &Mapping, panel: usize) -> &[[f32; LANES]] {
        &page.get()[self.key_panel(panel)]
    }

    /// Sixteen dimensions of the values, a step for each token.
    #[inline(always)]
    pub(crate) fn values(self, page: &Mapping, panel: usize) -> &[PanelSlice] {
        &page.get()[self.values + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    /// Like [`HeadLayout::values`], for values in f32.
    #[inline(always)]
    pub(crate) fn f32_values(self, page: &Mapping, panel: usize) -> &[[f32; LANES]] {
        &page.get()[self.values / 2 + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    /// The address of this head in `page`, for a prefetch.
    #[inline(always)]
    pub(crate) fn address(self, page: &Mapping) -> usize {
        page.get::<u8>().as_ptr().addr() + self.keys * size_of::<PanelSlice>()
    }

    /// The steps of a page that belong to this head, keys first.
    #[inline(always)]
    fn steps(self) -> Range<usize> {
        self.keys..self.end
    }

    /// Writes a token to a page's [`HeadLayout::steps`].
    #[inline(always)]
    fn write<S: Simd>(self, s: S, steps: &mut [PanelSlice], token: usize, key: &[f32], value: &[f32]) {
        let ((keys, values), first) = (steps.split_at_mut(self.values - self.keys), token / LANES * self.dim);
        if self.f32_keys {
            let steps: &mut [[f32; LANES]] = &mut cast_slice_mut(keys)[first..];
            steps.iter_mut().zip(key).for_each(|(step, &number)| step[token % LANES] = number);
        } else {
            for (key, steps) in key.chunks(LANES).zip(keys[first..][..self.dim].chunks_mut(LANES)) {
                for (step, number) in steps.iter_mut().zip(s.to_f16(clamp(s, key))) {
                    step[token % LANES] = number;
                }
            }
        }
        for (panel, value) in value.chunks(LANES).enumerate() {
            if self.f32_values {
                cast_slice_mut(values)[panel * PAGE_TOKENS + token] = s.to_array(clamp(s, value));
            } else {
                values[panel * PAGE_TOKENS + token] = s.to_f16(clamp(s, value));
            }
        }
    }

    /// The range of a panel of keys, counted in steps of the keys' own type.
    #[inline(always)]
    fn key_panel(self, panel: usize) -> Range<usize> {
        let first = if self.f32_keys { self.keys / 2 } else { self.keys };
        first + panel * self.dim..first + (panel + 1) * self.dim
    }
}

/// Clamps to the finite f16 range, NaN included. A page then holds only finite values, so a masked token
/// adds exactly zero.
#[inline(always)]
fn clamp<S: Simd>(s: S, x: &[f32]) -> S::V {
    let largest = half::f16::MAX.to_f32_const();
    s.min(s.max(s.load_or(x, 0.0), s.splat(-largest)), s.splat(largest))
}
