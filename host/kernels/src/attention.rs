//! Paged attention with an online softmax, as in FlashAttention, so any length needs only a few KiB of stack.
//!
//! Keys are taken in blocks that start at fixed positions, and a key that a query may not see gets
//! a weight of exactly zero. So a query's result is the same alone and in the middle of a chunk.

use std::ops::Range;

use crate::bias_table::BiasTable;
use crate::isa::with_simd;
use crate::page::HeadLayout;
use crate::pool::SharedOutput;
use crate::simd::{LANES, Simd};
use crate::softmax::{exp_and_sum, max, soft_cap};
use crate::tile::{
    F16, F32, PrefetchPlan, accumulate, array_of, max_tile_rows, max_two_panel_tile_rows, row_tiles,
    with_tile_rows,
};
use crate::window::row_width;
use crate::{Attention, Heads, Kernels, Mapping, PAGE_TOKENS, Span};

/// The keys between two updates of the online softmax.
const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;
const BLOCK_PAGES: usize = 8;

/// The most queries in one task. They all use a block of keys while that block is in the CPU's cache.
const TASK_QUERIES: usize = 48;

impl Kernels {
    /// Computes attention for the queries at the start of each row of `x`. The keys and values must be in
    /// `pages` already.
    pub fn attend(
        &self,
        heads: Heads,
        params: Attention<'_>,
        spans: &[Span],
        pages: &[Mapping],
        x: &[f32],
        out: &mut [f32],
    ) {
        let width = row_width(spans, x);
        assert!(out.len() == x.len() / width * heads.queries * heads.dim);

        let group = heads.queries / heads.kv;
        let task_rows = (TASK_QUERIES / group).max(1);
        let mut tasks = Vec::new();
        let mut first_row = 0;
        for span in spans {
            for start in (0..span.rows).step_by(task_rows) {
                tasks.push((span, first_row, start..span.rows.min(start + task_rows)));
            }
            first_row += span.rows;
        }

        let longest = spans.iter().map(|span| span.encoder_tokens.max(span.position + span.rows)).max();
        let table = params.bias.map(|bias| BiasTable::new(bias, heads.queries, longest.unwrap_or(0)));
        let (out, bias) = (SharedOutput::new(out), table.as_ref());
        let kv_view = |task: usize| {
            let (span, _, offsets) = &tasks[task % tasks.len()];
            let [first, last] =
                [offsets.start, offsets.end - 1].map(|at| params.window.keys(span, span.position + at));
            KvView {
                block_table: &span.table(params.layer.kind)[..last.end.div_ceil(PAGE_TOKENS)],
                first_page: first.start / PAGE_TOKENS,
                layout: HeadLayout::new(heads, params.layer.index, task / tasks.len()),
            }
        };
        self.pool.run(heads.kv * tasks.len(), &|task| {
            let (kv_head, (span, first_row, offsets)) = (task / tasks.len(), &tasks[task % tasks.len()]);
            let mut queries = Vec::with_capacity(offsets.len() * group);
            for offset in offsets.clone() {
                let row = first_row + offset;
                for head in kv_head * group..(kv_head + 1) * group {
                    // SAFETY: each pair of a row and a head belongs to one task.
                    let out = unsafe { out.slice((row * heads.queries + head) * heads.dim, heads.dim) };
                    out.fill(0.0);
                    let q = &x[row * width + head * heads.dim..][..heads.dim];
                    let position = span.position + offset;
                    let visible_keys = params.window.keys(span, position);
                    let scale = params.scoring.scale_at(position);
                    // A sink is a key that the softmax has seen already, and that has added nothing to `out`.
                    let (max, sum) = params.sinks.map_or((f32::MIN, 0.0), |sinks| (sinks[head] / scale, 1.0));
                    queries.push(Query { q, out, head, position, visible_keys, scale, max, sum });
                }
            }
            let (kv_view, next) = (kv_view(task), kv_view((task + 1).min(heads.kv * tasks.len() - 1)));
            with_simd!(self.isa, s => Task { pages, heads, params, bias, kv_view, next }.attend(s, &mut queries));
        });
    }
}

/// The online softmax state of one query head of one row.
struct Query<'a> {
    q: &'a [f32],
    /// The weighted sum of values so far. Both `out` and `sum` are scaled by `e^-max`.
    out: &'a mut [f32],
    head: usize,
    position: usize,
    visible_keys: Range<usize>,
    scale: f32,
    /// The largest score so far, before it is scaled.
    max: f32,
    sum: f32,
}

/// The cached keys and values that a task reads: those of one KV head of one sequence.
#[derive(Clone, Copy)]
struct KvView<'a> {
    block_table: &'a [usize],
    first_page: usize,
    layout: HeadLayout,
}

/// The inputs that the queries of one task share.
struct Task<'a> {
    pages: &'a [Mapping],
    heads: Heads,
    params: Attention<'a>,
    bias: Option<&'a BiasTable>,
    kv_view: KvView<'a>,
    /// The keys and values of the task that this thread is likely to take next, for prefetching.
    next: KvView<'a>,
}

impl Task<'_> {
    /// `queries` are in order of position.
    #[inline(always)]
    fn attend<S: Simd>(&self, s: S, queries: &mut [Query<'_>]) {
        let longest = queries.last().map_or(0, |query| query.visible_keys.end);
        for start in (0..longest).step_by(BLOCK_TOKENS) {
            for tile in row_tiles(queries.len(), max_tile_rows::<S>()) {
                let first = queries[tile.start].visible_keys.start / PAGE_TOKENS * PAGE_TOKENS;
                let tokens =
                    first.max(start)..queries[tile.end - 1].visible_keys.end.min(start + BLOCK_TOKENS);
                if tokens.is_empty() {
                    continue;
                }
                with_tile_rows!(tile.len(), max_tile_rows::<S>(), R => if const { R <= max_two_panel_tile_rows::<S>() } {
                    self.attend_block::<S, R, 2>(s, &mut queries[tile], tokens)
                } else {
                    self.attend_block::<S, R, 1>(s, &mut queries[tile], tokens)
                });
            }
        }
        for query in queries {
            let scale = query.sum.recip();
            query.out.iter_mut().for_each(|x| *x *= scale);
        }
    }

    fn attend_block<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        queries: &mut [Query<'_>],
        tokens: Range<usize>,
    ) {
        let pages = tokens.start / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS);
        let mut weights = [[0.0; BLOCK_TOKENS]; R];
        let mut corrections = [0.0; R];
        s.enter(
            #[inline(always)]
            || {
                self.score::<S, R, P>(s, array_of(|r| queries[r].q), pages.clone(), &mut weights);
                for (r, query) in queries.iter_mut().enumerate() {
                    let weights = &mut weights[r][..pages.len() * PAGE_TOKENS];
                    let scale = query.scale;
                    if let Some(cap) = self.params.scoring.soft_cap {
                        soft_cap(s, cap / scale, weights);
                    }
                    self.bias_and_mask(query, tokens.clone(), weights);
                    let max = max(s, weights).max(query.max);
                    corrections[r] = s.to_array(s.exp(s.splat((query.max - max) * scale)))[0];
                    query.sum = query.sum * corrections[r] + exp_and_sum(s, weights, max, scale);
                    query.max = max;
                }
                self.add_values::<S, R, P>(s, queries, pages, &weights, corrections);
            },
        );
    }

    /// Adds the position bias and masks the keys that the query may not see. `scores` starts at the first of
    /// `tokens`, and may go on past the last.
    #[inline(always)]
    fn bias_and_mask(&self, query: &Query<'_>, tokens: Range<usize>, scores: &mut [f32]) {
        if let Some(table) = self.bias {
            table.add(query.head, query.position, tokens.start, scores);
        }
        let index = |position: usize| position.clamp(tokens.start, tokens.end) - tokens.start;
        scores[..index(query.visible_keys.start)].fill(f32::NEG_INFINITY);
        scores[index(query.visible_keys.end)..].fill(f32::NEG_INFINITY);
    }

    /// Computes `scores = q kᵀ`.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        q: [&[f32]; R],
        pages: Range<usize>,
        scores: &mut [[f32; BLOCK_TOKENS]; R],
    ) {
        for (i, index) in pages.enumerate() {
            let (page, prefetch_offset) = self.page(index);
            for panel in (0..PAGE_TOKENS / LANES).step_by(P) {
                let mut sums = [[s.splat(0.0); P]; R];
                if self.heads.f32_keys {
                    let keys = array_of(
                        #[inline(always)]
                        |p| self.kv_view.layout.f32_keys(page, panel + p),
                    );
                    accumulate::<S, F32, R, P>(
                        s,
                        &mut sums,
                        q,
                        keys,
                        PrefetchPlan::at_read_rate::<F32, P>(prefetch_offset),
                    );
                } else {
                    accumulate::<S, F16, R, P>(
                        s,
                        &mut sums,
                        q,
                        array_of(
                            #[inline(always)]
                            |p| self.kv_view.layout.keys(page, panel + p),
                        ),
                        PrefetchPlan::at_read_rate::<F16, P>(prefetch_offset),
                    );
                }
                for r in 0..R {
                    for (p, &sum) in sums[r].iter().enumerate() {
                        s.store(sum, &mut scores[r][i * PAGE_TOKENS + (panel + p) * LANES..][..LANES]);
                    }
                }
            }
        }
    }

    /// Computes `out = out * correction + weights v`.
    #[inline(always)]
    fn add_values<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        queries: &mut [Query<'_>],
        pages: Range<usize>,
        weights: &[[f32; BLOCK_TOKENS]; R],
        corrections: [f32; R],
    ) {
        for panel in (0..self.heads.dim.div_ceil(LANES)).step_by(P) {
            let mut sums = [[s.splat(0.0); P]; R];
            for (i, index) in pages.clone().enumerate() {
                let (page, prefetch_offset) = self.page(index);
                let weights = array_of(|r| &weights[r][i * PAGE_TOKENS..][..PAGE_TOKENS]);
                if self.heads.f32_values {
                    let values = array_of(
                        #[inline(always)]
                        |p| self.kv_view.layout.f32_values(page, panel + p),
                    );
                    accumulate::<S, F32, R, P>(
                        s,
                        &mut sums,
                        weights,
                        values,
                        PrefetchPlan::at_read_rate::<F32, P>(prefetch_offset),
                    );
                } else {
                    let values = array_of(
                        #[inline(always)]
                        |p| self.kv_view.layout.values(page, panel + p),
                    );
                    accumulate::<S, F16, R, P>(
                        s,
                        &mut sums,
                        weights,
                        values,
                        PrefetchPlan::at_read_rate::<F16, P>(prefetch_offset),
                    );
                }
            }
            for (r, sums) in sums.into_iter().enumerate() {
                for (out, sum) in queries[r].out[panel * LANES..].chunks_mut(LANES).zip(sums) {
                    s.store(s.mul_add(s.load_or(out, 0.0), s.splat(corrections[r]), sum), out);
                }
            }
        }
    }

    /// Returns a page, and the distance from there to the page that will be read one block later. Pages are
    /// scattered in memory, so no hardware prefetcher can guess that address.
    #[inline(always)]
    fn page(&self, index: usize) -> (&Mapping, usize) {
        let Self { kv_view, next, .. } = self;
        let (later, later_index) = if index + BLOCK_PAGES < kv_view.block_table.len() {
            (kv_view, index + BLOCK_PAGES)
        } else {
            (next, next.first_page + (index - kv_view.first_page) % BLOCK_PAGES)
        };
        let page = &self.pages[kv_view.block_table[index]];
        let offset_bytes = later.block_table.get(later_index).map_or(0, |&wanted| {
            later.layout.address(&self.pages[wanted]).wrapping_sub(kv_view.layout.address(page))
        });
        (page, offset_bytes)
    }
}
