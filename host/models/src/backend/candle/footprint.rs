//! How much memory the back end takes. Its operations allocate as they go, so these are bounds.

use bulkhead_kernels::Heads;
use bulkhead_kernels::cuda::{Packed, Paging, STAGING_BYTES, WIDENED_BYTES};

use super::matrix::{TILE_COPIES, TILE_WEIGHTS};
use super::{BLOCK_PAGES, COMPUTE, Candle, kv_dtype};
use crate::checkpoint::Band;
use crate::decoder::{self, Architecture};
use crate::{Footprint, PAGE_TOKENS};

/// How many results of an operation's size can be resident at once: its input and output, the
/// intermediates between them, and what the allocator keeps of the ones before.
const LIVE_COPIES: usize = 6;

/// A GPU's pool gives freed memory straight to the next operation.
const GPU_LIVE_COPIES: usize = 4;

/// Allows for the panels that a thread's matrix product packs, and for its share of the allocator.
const THREAD_BYTES: usize = 8 << 20;

/// Allows for a tensor's header and its rounding to pages.
const TENSOR_OVERHEAD_BYTES: usize = 8 << 10;

/// Allows for the rounding of an allocation on a GPU.
const GPU_TENSOR_OVERHEAD_BYTES: usize = 512;

impl Candle {
    /// In host memory, where weights are widened to `f32`.
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        Footprint {
            weights_bytes: f32_bytes(model) as u64,
            workspace_bytes: (LIVE_COPIES * results_bytes(model, step_tokens) + threads * THREAD_BYTES)
                as u64,
            page_bytes: (page_bytes(model) + TENSOR_OVERHEAD_BYTES) as u64,
            host_bytes: 0,
        }
    }

    /// It covers the tensor operations too, which may have to stand in for any kernel.
    pub(crate) fn gpu_footprint(
        model: &Architecture,
        bands: &[Vec<Band>],
        step_tokens: usize,
        threads: usize,
    ) -> Footprint {
        let largest = bands.iter().flatten().map(|band| band.stack.len()).max().unwrap_or(0);
        let tile_bytes = (TILE_COPIES * largest.min(TILE_WEIGHTS) * size_of::<f32>())
            .max(WIDENED_BYTES.min(largest * size_of::<u16>()));
        // The two are never needed at once.
        let scratch_bytes = tile_bytes.max(Paging::scratch_bytes(model.shape.heads, step_tokens));
        Footprint {
            weights_bytes: gpu_weights_bytes(model, bands) as u64,
            workspace_bytes: (GPU_LIVE_COPIES * results_bytes(model, step_tokens) + scratch_bytes) as u64,
            page_bytes: gpu_page_bytes(model) as u64,
            // Each thread of a load has quantized rows before they are packed, and a pass may score a row.
            host_bytes: (threads.min(8) * STAGING_BYTES + 4 * model.shape.logits_len * size_of::<f32>())
                as u64,
        }
    }
}

/// The weights, widened.
pub(crate) fn f32_bytes(model: &Architecture) -> usize {
    let matrices = model.weights.matrices.iter().map(|stack| stack.len() * size_of::<f32>());
    matrices.map(|bytes| bytes + TENSOR_OVERHEAD_BYTES).sum::<usize>() + model.weights.vectors_bytes()
}

pub(super) fn gpu_weights_bytes(model: &Architecture, bands: &[Vec<Band>]) -> usize {
    let band_bytes = |band: &Band| {
        let order_bytes = if band.is_shuffled { band.stack.columns * size_of::<u32>() } else { 0 };
        // Up to three planes, and the order.
        let overhead_bytes = 4 * GPU_TENSOR_OVERHEAD_BYTES;
        band.stack.rows() * Packed::row_bytes(band.encoding, band.stack.columns)
            + order_bytes
            + overhead_bytes
    };
    bands.iter().flatten().map(band_bytes).sum::<usize>()
        + model.weights.vectors_bytes()
        + model.weights.vectors.len() * GPU_TENSOR_OVERHEAD_BYTES
}

pub(super) fn gpu_page_bytes(model: &Architecture) -> usize {
    page_bytes(model) + 2 * GPU_TENSOR_OVERHEAD_BYTES
}

fn page_bytes(model: &Architecture) -> usize {
    let heads @ Heads { kv, dim, .. } = model.shape.heads;
    let kv_bytes = model.layers.len() * 2 * kv * dim * kv_dtype(heads).size_in_bytes();
    PAGE_TOKENS * (kv_bytes + model.saved_width() * COMPUTE.size_in_bytes())
}

/// One result of each operation of the largest step, with a block of attention.
fn results_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let Heads { queries, kv, dim, .. } = model.shape.heads;
    let block_bytes =
        BLOCK_PAGES * PAGE_TOKENS * (queries * step_tokens + 2 * kv * dim) * COMPUTE.size_in_bytes();
    decoder::workspace_bytes(model.shape, step_tokens) + block_bytes
}
