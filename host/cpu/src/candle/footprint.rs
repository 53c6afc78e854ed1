//! How much memory the back end takes. Its operations allocate as they go, so these are bounds.

use bulkhead_kernels::Heads;
use bulkhead_model::architecture::{Architecture, KvLayout};
use bulkhead_model::backend::PageKind;
use bulkhead_model::{Footprint, PAGE_TOKENS};

use crate::candle::operations::CandleOps;
use crate::candle::pages::{BLOCK_PAGES, COMPUTE_DTYPE, kv_dtype};
use crate::unfused::workspace::workspace_bytes;

/// How many results of an operation's size can be resident at once: its input and output, the
/// intermediates between them, and what the allocator keeps of the ones before.
const LIVE_COPIES: usize = 6;

/// Allows for the panels that a thread's matrix product packs, and for its share of the allocator.
const THREAD_BYTES: usize = 8 << 20;

/// Allows for a tensor's header and its rounding to pages.
pub(super) const TENSOR_OVERHEAD_BYTES: usize = 8 << 10;

impl CandleOps {
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        let workspace_bytes = LIVE_COPIES * results_bytes(model, step_tokens)
            + threads * THREAD_BYTES
            + model.weights.names_bytes();
        Footprint::paged(model, f32_bytes(model), workspace_bytes, |kind| page_bytes(model, kind))
    }
}

/// The size of the weights in `f32`.
fn f32_bytes(model: &Architecture) -> usize {
    let matrices = model.weights.matrices.iter().map(|fused| fused.element_count() * size_of::<f32>());
    matrices.map(|bytes| bytes + TENSOR_OVERHEAD_BYTES).sum::<usize>() + model.weights.vectors_bytes()
}

fn page_bytes(model: &Architecture, kind: PageKind) -> usize {
    let KvLayout { heads: heads @ Heads { kv, dim, .. }, layers } = kind.kv(model);
    let kv_bytes = layers * 2 * kv * dim * kv_dtype(heads).size_in_bytes();
    PAGE_TOKENS * kv_bytes + kind.floats_len(model) * size_of::<f32>() + TENSOR_OVERHEAD_BYTES
}

/// The size of one result of each operation in the largest step, of one block of attention, and of a recurrent state.
/// An adapter's `A x` needs no more, since it is never alive together with a block of attention, and is narrower.
fn results_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let block_len =
        |Heads { queries, kv, dim, .. }| BLOCK_PAGES * PAGE_TOKENS * (queries * step_tokens + 2 * kv * dim);
    let block_len = block_len(model.cache.full.heads).max(block_len(model.cache.sliding.heads));
    workspace_bytes(model, step_tokens) + (block_len + model.cache.state_len) * COMPUTE_DTYPE.size_in_bytes()
}
