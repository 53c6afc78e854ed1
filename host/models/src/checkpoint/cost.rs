//! The least that a pass must read and multiply, whatever runs it.

use bulkhead_kernels::Encoding;

use super::{Checkpoint, LoadOptions};
use crate::{DType, PAGE_TOKENS};

/// The size of a pass.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub sequences: usize,
    /// Of each sequence. Only the last has logits.
    pub tokens: usize,
    /// The position of the first of them.
    pub position: usize,
}

impl Checkpoint {
    /// The longest sequence that the model was made for.
    pub fn context_tokens(&self) -> usize {
        self.design.architecture.shape.context_tokens
    }

    /// The bytes that a step reads, and its multiplications and additions in each encoding.
    pub(crate) fn cost(&self, options: LoadOptions, step: Step) -> (usize, Vec<(Encoding, usize)>) {
        let (model, bands) = (&self.design.architecture, self.bands(options));
        let (heads, rows) = (model.shape.heads, step.sequences * step.tokens);
        let linears =
            model.layers.iter().flat_map(|layer| [layer.qkv, layer.attention_output, layer.up, layer.down]);

        let (mut read_bytes, mut operations) = (0, Vec::new());
        for (linear, rows) in linears.map(|linear| (linear, rows)).chain([(model.output, step.sequences)]) {
            for band in &bands[linear.matrix.0] {
                read_bytes += band.stack.rows() * band.encoding.packed_row_bytes(band.stack.columns);
                operations.push((band.encoding, 2 * rows * band.stack.len()));
            }
        }
        for layer in &model.layers {
            let seen = |position: usize| (position + 1).min(layer.window_tokens);
            let pairs: usize = (step.position..step.position + step.tokens).map(seen).sum();
            read_bytes += step.sequences * seen(step.position) * heads.page_bytes(1) / PAGE_TOKENS;
            operations
                .push((Encoding::Float(DType::Bf16), 4 * step.sequences * pairs * heads.queries * heads.dim));
        }
        (read_bytes, operations)
    }
}
