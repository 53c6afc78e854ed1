//! How much memory the back end takes. Its operations allocate as they go, so these are bounds.

use bulkhead_kernels::Heads;
use bulkhead_model::architecture::Architecture;
use bulkhead_model::backend::PageKind;
use bulkhead_model::{Footprint, PAGE_TOKENS, StateSlotSize};

use crate::candle::operations::CandleOps;
use crate::candle::pages::{BLOCK_PAGES, COMPUTE_DTYPE, kv_dtype};
use crate::unfused::workspace::workspace_bytes;

/// How many results of an operation's size can be resident at once: its input and output, the
/// intermediates between them, and what the allocator keeps of the ones before.
const LIVE_COPIES: usize = 6;

/// Allows for the panels that a thread's matrix product packs, and for its share of the allocator.
const THREAD_BYTES: usize = 8 << 20;

/// Allows for a tensor's header and its rounding to pages.
const TENSOR_OVERHEAD_BYTES: usize = 8 << 10;

impl CandleOps {
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        Footprint {
            weights_bytes: f32_bytes(model) as u64,
            workspace_bytes: (LIVE_COPIES * results_bytes(model, step_tokens) + threads * THREAD_BYTES)
                as u64,
            page_bytes: page_bytes(model, PageKind::Kv),
            state_slot: model
                .encoder
                .is_some()
                .then(|| StateSlotSize::Encoder { page_bytes: page_bytes(model, PageKind::Encoder) }),
            host_bytes: 0,
        }
    }
}

/// The size of the weights in `f32`.
fn f32_bytes(model: &Architecture) -> usize {
    let matrices = model.weights.matrices.iter().map(|fused| fused.element_count() * size_of::<f32>());
    matrices.map(|bytes| bytes + TENSOR_OVERHEAD_BYTES).sum::<usize>() + model.weights.vectors_bytes()
}

fn page_bytes(model: &Architecture, kind: PageKind) -> u64 {
    let heads @ Heads { kv, dim, .. } = model.shape.heads;
    let kv_bytes = model.layers.len() * 2 * kv * dim * kv_dtype(heads).size_in_bytes();
    (PAGE_TOKENS * kv_bytes + kind.hidden_state_bytes(model.shape) + TENSOR_OVERHEAD_BYTES) as u64
}

/// The size of one result of each operation in the largest step, and of one block of attention.
fn results_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let Heads { queries, kv, dim, .. } = model.shape.heads;
    let block_bytes =
        BLOCK_PAGES * PAGE_TOKENS * (queries * step_tokens + 2 * kv * dim) * COMPUTE_DTYPE.size_in_bytes();
    workspace_bytes(model.shape, step_tokens) + block_bytes
}
