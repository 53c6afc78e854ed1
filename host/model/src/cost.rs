//! The least that a pass must read and multiply, whatever runs it.

use bulkhead_kernels::{DType, Encoding, PAGE_TOKENS};

use crate::architecture::{FeedForward, Mixer};
use crate::runtime::LoadPlan;

/// The size of a pass.
#[derive(Clone, Copy)]
pub(crate) struct StepSize {
    pub sequences: usize,
    /// The tokens of each sequence. Only the last has logits.
    pub tokens: usize,
    /// The position of the first of those tokens.
    pub position: usize,
}

/// The bytes that a step reads, and its multiplications and additions in each encoding.
pub(crate) fn step_cost(plan: &LoadPlan<'_>, step: StepSize) -> (usize, Vec<(Encoding, usize)>) {
    let model = plan.architecture;
    let (heads, rows) = (model.shape.heads, step.sequences * step.tokens);
    let (mut read_bytes, mut operations) = (0, Vec::new());
    let mut products = vec![(model.output, step.sequences)];
    for layer in &model.layers {
        match layer.mixer {
            Mixer::Attention(attention) => {
                let keys_seen = |position: usize| (position + 1).min(attention.window_tokens());
                let pairs: usize = (step.position..step.position + step.tokens).map(keys_seen).sum();
                read_bytes += step.sequences * keys_seen(step.position) * heads.page_bytes(1) / PAGE_TOKENS;
                operations.push((
                    Encoding::Float(DType::Bf16),
                    4 * step.sequences * pairs * heads.queries * heads.dim,
                ));
                products.extend([(attention.qkv, rows), (attention.output, rows)]);
            }
        }
        match layer.feed_forward {
            FeedForward::Dense(mlp) => products.extend([(mlp.up, rows), (mlp.down, rows)]),
        }
    }
    for (linear, rows) in products {
        for submatrix in &plan.submatrices[linear.matrix.0] {
            read_bytes +=
                submatrix.fused.rows() * submatrix.encoding.packed_row_bytes(submatrix.fused.columns);
            operations.push((submatrix.encoding, 2 * rows * submatrix.fused.element_count()));
        }
    }
    (read_bytes, operations)
}
