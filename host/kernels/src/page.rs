//! How a page holds keys and values: as f16 panels, ready for [`crate::tile`].
//!
//! For each layer and KV head there are the keys, in panels of sixteen tokens, and then the values,
//! in panels of sixteen dimensions.

use std::ops::Range;

use crate::Block;
use crate::simd::{LANES, Simd};

/// The tokens in a page.
pub const PAGE_TOKENS: usize = 32;

/// Attention takes panels two at a time at most.
const PADDED_DIM: usize = 2 * LANES;

type Step = [u16; LANES];

/// The shape of attention. A row of `qkv` holds the query heads, then the keys, then the values.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Query heads, a multiple of `kv`.
    pub queries: usize,
    /// Key and value heads.
    pub kv: usize,
    /// The numbers in a head, which is even.
    pub dim: usize,
}

impl Heads {
    /// The numbers in a row of `qkv`.
    pub fn qkv_width(self) -> usize {
        (self.queries + 2 * self.kv) * self.dim
    }

    /// The size of a page.
    pub fn page_bytes(self, layers: usize) -> usize {
        layers * self.kv * self.head_steps() * size_of::<Step>()
    }

    fn key_steps(self) -> usize {
        PAGE_TOKENS / LANES * self.dim
    }

    fn head_steps(self) -> usize {
        self.key_steps() + self.dim.next_multiple_of(PADDED_DIM) / LANES * PAGE_TOKENS
    }
}

/// Where one KV head of one layer lies in every page.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    keys: usize,
    values: usize,
    dim: usize,
}

impl Slot {
    pub(crate) fn new(heads: Heads, layer: usize, head: usize) -> Self {
        let keys = (layer * heads.kv + head) * heads.head_steps();
        Self { keys, values: keys + heads.key_steps(), dim: heads.dim }
    }

    /// The keys of sixteen tokens, a step for each dimension.
    #[inline(always)]
    pub(crate) fn keys(self, page: &Block, panel: usize) -> &[Step] {
        &page.get()[self.key_panel(panel)]
    }

    /// Sixteen dimensions of the values, a step for each token.
    #[inline(always)]
    pub(crate) fn values(self, page: &Block, panel: usize) -> &[Step] {
        &page.get()[self.values + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    #[inline(always)]
    pub(crate) fn write<S: Simd>(self, s: S, page: &mut Block, token: usize, key: &[f32], value: &[f32]) {
        let steps: &mut [Step] = page.get_mut();
        for (key, steps) in key.chunks(LANES).zip(steps[self.key_panel(token / LANES)].chunks_mut(LANES)) {
            for (step, number) in steps.iter_mut().zip(narrow(s, key)) {
                step[token % LANES] = number;
            }
        }
        for (panel, value) in value.chunks(LANES).enumerate() {
            steps[self.values + panel * PAGE_TOKENS + token] = narrow(s, value);
        }
    }

    #[inline(always)]
    fn key_panel(self, panel: usize) -> Range<usize> {
        self.keys + panel * self.dim..self.keys + (panel + 1) * self.dim
    }
}

/// Saturates, NaN included. A page then holds only finite numbers, so a masked token adds exactly zero.
#[inline(always)]
fn narrow<S: Simd>(s: S, x: &[f32]) -> Step {
    let largest = half::f16::MAX.to_f32_const();
    s.to_f16(s.min(s.max(s.load_or(x, 0.0), s.splat(-largest)), s.splat(largest)))
}
