//! How a page holds keys and values: as panels of f16, ready for [`crate::tile`].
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
    /// Whether keys are kept in f32, for models whose scores are small differences of large products.
    pub wide_keys: bool,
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
        PAGE_TOKENS / LANES * self.dim * if self.wide_keys { 2 } else { 1 }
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
    is_wide: bool,
}

impl Slot {
    pub(crate) fn new(heads: Heads, layer: usize, head: usize) -> Self {
        let keys = (layer * heads.kv + head) * heads.head_steps();
        Self { keys, values: keys + heads.key_steps(), dim: heads.dim, is_wide: heads.wide_keys }
    }

    /// The keys of sixteen tokens, a step for each dimension.
    #[inline(always)]
    pub(crate) fn keys(self, page: &Block, panel: usize) -> &[Step] {
        &page.get()[self.key_panel(panel)]
    }

    /// Like [`Slot::keys`], where they are wide.
    #[inline(always)]
    pub(crate) fn wide_keys(self, page: &Block, panel: usize) -> &[[f32; LANES]] {
        &page.get()[self.key_panel(panel)]
    }

    /// Sixteen dimensions of the values, a step for each token.
    #[inline(always)]
    pub(crate) fn values(self, page: &Block, panel: usize) -> &[Step] {
        &page.get()[self.values + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    #[inline(always)]
    pub(crate) fn write<S: Simd>(self, s: S, page: &mut Block, token: usize, key: &[f32], value: &[f32]) {
        let panel = self.key_panel(token / LANES);
        if self.is_wide {
            let steps: &mut [[f32; LANES]] = &mut page.get_mut()[panel];
            steps.iter_mut().zip(key).for_each(|(step, &number)| step[token % LANES] = number);
        } else {
            for (key, steps) in key.chunks(LANES).zip(page.get_mut::<Step>()[panel].chunks_mut(LANES)) {
                for (step, number) in steps.iter_mut().zip(narrow(s, key)) {
                    step[token % LANES] = number;
                }
            }
        }
        let steps: &mut [Step] = page.get_mut();
        for (panel, value) in value.chunks(LANES).enumerate() {
            steps[self.values + panel * PAGE_TOKENS + token] = narrow(s, value);
        }
    }

    /// In steps of the keys' own type.
    #[inline(always)]
    fn key_panel(self, panel: usize) -> Range<usize> {
        let first = if self.is_wide { self.keys / 2 } else { self.keys };
        first + panel * self.dim..first + (panel + 1) * self.dim
    }
}

/// Saturates, NaN included. A page then holds only finite values, so a masked token adds exactly zero.
#[inline(always)]
fn narrow<S: Simd>(s: S, x: &[f32]) -> Step {
    let largest = half::f16::MAX.to_f32_const();
    s.to_f16(s.min(s.max(s.load_or(x, 0.0), s.splat(-largest)), s.splat(largest)))
}
