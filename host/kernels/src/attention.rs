//! Causal attention over pages, with a running softmax, in a few KiB of stack at any length.
//!
//! Keys are taken in blocks that start at fixed positions, and a key that a query may not see gets
//! a weight of exactly zero. So a query's result is the same alone and in the middle of a chunk.

use std::array::from_fn;
use std::ops::Range;

use crate::isa::with_simd;
use crate::page::Slot;
use crate::pool::Shared;
use crate::simd::{LANES, Simd};
use crate::softmax::{exp_and_sum, max};
use crate::tile::{Ahead, F16, accumulate, row_tiles, with_height};
use crate::{Block, Heads, Kernels, PAGE_TOKENS};

/// The keys between two updates of the running softmax.
const BLOCK_TOKENS: usize = 8 * PAGE_TOKENS;

/// The queries that share a block of keys while it is in the cache.
const TASK_QUERIES: usize = 48;

/// Consecutive rows of a batch that continue one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The position of the first row in its sequence.
    pub position: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The sequence's pages, as indices into those of the pass.
    pub table: Vec<usize>,
}

impl Kernels {
    /// Writes each row's key and value to its page, then attends to all its sequence has up to it.
    pub fn attend(
        &self,
        heads: Heads,
        layer: usize,
        spans: &[Span],
        pages: &mut [Block],
        qkv: &[f32],
        out: &mut [f32],
    ) {
        let rows: usize = spans.iter().map(|span| span.rows).sum();
        assert!(qkv.len() == rows * heads.qkv_width() && out.len() == rows * heads.queries * heads.dim);
        with_simd!(self.isa, s => write_pages(s, heads, layer, spans, pages, qkv));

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

        let (pages, out) = (&*pages, Shared::new(out));
        self.pool.run(heads.kv * tasks.len(), &|task| {
            let (kv_head, (span, first_row, offsets)) = (task / tasks.len(), &tasks[task % tasks.len()]);
            let mut queries = Vec::with_capacity(offsets.len() * group);
            for offset in offsets.clone() {
                let row = first_row + offset;
                for head in kv_head * group..(kv_head + 1) * group {
                    // SAFETY: each pair of a row and a head belongs to one task.
                    let out = unsafe { out.slice((row * heads.queries + head) * heads.dim, heads.dim) };
                    out.fill(0.0);
                    let q = &qkv[row * heads.qkv_width() + head * heads.dim..][..heads.dim];
                    queries.push(Query {
                        q,
                        out,
                        sees_tokens: span.position + offset + 1,
                        max: f32::MIN,
                        sum: 0.0,
                    });
                }
            }
            let history =
                History { pages, table: &span.table, slot: Slot::new(heads, layer, kv_head), dim: heads.dim };
            with_simd!(self.isa, s => history.attend(s, &mut queries));
        });
    }
}

#[inline(always)]
fn write_pages<S: Simd>(s: S, heads: Heads, layer: usize, spans: &[Span], pages: &mut [Block], qkv: &[f32]) {
    let mut rows = qkv.chunks_exact(heads.qkv_width());
    for span in spans {
        for (position, row) in (span.position..span.position + span.rows).zip(&mut rows) {
            let page = &mut pages[span.table[position / PAGE_TOKENS]];
            let (keys, values) = row[heads.queries * heads.dim..].split_at(heads.kv * heads.dim);
            for (head, (key, value)) in keys.chunks(heads.dim).zip(values.chunks(heads.dim)).enumerate() {
                Slot::new(heads, layer, head).write(s, page, position % PAGE_TOKENS, key, value);
            }
        }
    }
}

/// One head of one row, part of the way through its keys.
struct Query<'a> {
    q: &'a [f32],
    /// The weighted sum of values so far. It and `sum` are scaled by `e^-max`.
    out: &'a mut [f32],
    sees_tokens: usize,
    max: f32,
    sum: f32,
}

/// One KV head of one sequence.
struct History<'a> {
    pages: &'a [Block],
    table: &'a [usize],
    slot: Slot,
    dim: usize,
}

impl History<'_> {
    /// `queries` are in order of position.
    #[inline(always)]
    fn attend<S: Simd>(&self, s: S, queries: &mut [Query<'_>]) {
        let longest = queries.last().map_or(0, |query| query.sees_tokens);
        for start in (0..longest).step_by(BLOCK_TOKENS) {
            for tile in row_tiles(queries.len()) {
                let tokens = start..queries[tile.end - 1].sees_tokens.min(start + BLOCK_TOKENS);
                if tokens.is_empty() {
                    continue;
                }
                with_height!(tile.len(), R => if const { S::WIDE || R <= 2 } {
                    self.block::<S, R, 2>(s, &mut queries[tile], tokens)
                } else {
                    self.block::<S, R, 1>(s, &mut queries[tile], tokens)
                });
            }
        }
        for query in queries {
            let scale = query.sum.recip();
            query.out.iter_mut().for_each(|x| *x *= scale);
        }
    }

    fn block<S: Simd, const R: usize, const P: usize>(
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
                self.score::<S, R, P>(s, from_fn(|r| queries[r].q), pages.clone(), &mut weights);
                let scale = (self.dim as f32).sqrt().recip();
                for (r, query) in queries.iter_mut().enumerate() {
                    let weights = &mut weights[r][..pages.len() * PAGE_TOKENS];
                    let seen = query.sees_tokens.clamp(tokens.start, tokens.end) - tokens.start;
                    weights[seen..].fill(f32::NEG_INFINITY);
                    let max = max(s, weights).max(query.max);
                    corrections[r] = s.to_array(s.exp(s.splat((query.max - max) * scale)))[0];
                    query.sum = query.sum * corrections[r] + exp_and_sum(s, weights, max, scale);
                    query.max = max;
                }
                self.mix::<S, R, P>(s, queries, pages, &weights, corrections);
            },
        );
    }

    /// `scores = q kᵀ`.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        q: [&[f32]; R],
        pages: Range<usize>,
        scores: &mut [[f32; BLOCK_TOKENS]; R],
    ) {
        for (i, index) in pages.enumerate() {
            let (page, ahead) = self.page(index);
            for panel in (0..PAGE_TOKENS / LANES).step_by(P) {
                let mut sums = [[s.splat(0.0); P]; R];
                accumulate::<S, F16, R, P>(
                    s,
                    &mut sums,
                    q,
                    from_fn(|p| self.slot.keys(page, panel + p)),
                    ahead,
                );
                for r in 0..R {
                    for (p, &sum) in sums[r].iter().enumerate() {
                        s.store(sum, &mut scores[r][i * PAGE_TOKENS + (panel + p) * LANES..][..LANES]);
                    }
                }
            }
        }
    }

    /// `out = out * correction + weights v`.
    #[inline(always)]
    fn mix<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        queries: &mut [Query<'_>],
        pages: Range<usize>,
        weights: &[[f32; BLOCK_TOKENS]; R],
        corrections: [f32; R],
    ) {
        for panel in (0..self.dim.div_ceil(LANES)).step_by(P) {
            let mut sums = [[s.splat(0.0); P]; R];
            for (i, index) in pages.clone().enumerate() {
                let (page, ahead) = self.page(index);
                let weights = from_fn(|r| &weights[r][i * PAGE_TOKENS..][..PAGE_TOKENS]);
                accumulate::<S, F16, R, P>(
                    s,
                    &mut sums,
                    weights,
                    from_fn(|p| self.slot.values(page, panel + p)),
                    ahead,
                );
            }
            for (r, sums) in sums.into_iter().enumerate() {
                for (out, sum) in queries[r].out[panel * LANES..].chunks_mut(LANES).zip(sums) {
                    s.store(s.mul_add(s.load_or(out, 0.0), s.splat(corrections[r]), sum), out);
                }
            }
        }
    }

    /// A page, and the way to the same place in the next one, which no hardware prefetcher can guess.
    #[inline(always)]
    fn page(&self, index: usize) -> (&Block, Ahead) {
        let page = &self.pages[self.table[index]];
        let next = self.table.get(index + 1).map_or(page, |&next| &self.pages[next]);
        let offset_bytes = next.get::<u8>().as_ptr().addr().wrapping_sub(page.get::<u8>().as_ptr().addr());
        (page, Ahead { offset_bytes, stride_bytes: size_of::<[u16; LANES]>() })
    }
}
