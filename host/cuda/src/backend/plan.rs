//! The types and sizes of everything that a model has on a GPU. They are known before it is loaded.

use bulkhead_checkpoint::Submatrix;
use bulkhead_kernels::Encoding;
use bulkhead_model::architecture::Architecture;
use bulkhead_model::backend::PageKind;
use bulkhead_model::{DType, LoadOptions};

use crate::batch::PageLayout;
use crate::matrix::{MatrixShape, input_dtype};

/// Bounds the workspace, in which a row of logits and its scratch memory take 12 bytes for each token of the
/// vocabulary. A step with more rows is so long that a second round of logits and the lack of a graph add little.
const MAX_LOGITS_ROWS: usize = 256;

/// Decode steps are padded to a power of two up to this, and then to multiples of it.
const GRAPH_STEP_ROWS: usize = 32;

/// The activations of T5 and of Gemma overflow f16, and so does Gemma's hidden state. A power of two brings them into
/// range, and loses precision only in numbers below 1/64.
const F16_RANGE_SCALE: f32 = 1.0 / 256.0;

pub(super) struct MemoryPlan {
    /// The type of every product's input.
    pub dtype: DType,
    /// Multiplies the inputs of a product that no norm has bounded, and divides that product's results.
    pub range_scale: f32,
    pub logits_rows: usize,
    /// The shapes of each matrix's submatrices.
    pub shapes: Vec<Vec<MatrixShape>>,
    pub step_tokens: usize,
    pub act_order_width: usize,
}

impl MemoryPlan {
    pub(super) fn new(model: &Architecture, submatrices: &[Vec<Submatrix>], options: LoadOptions) -> Self {
        // One norm feeds all the submatrices of a matrix, so a model has one type of input. Quantized weights need
        // f16 inputs, so a quantized model holds its few float matrices in f16 too.
        let mut dtypes = submatrices.iter().flatten().map(|submatrix| input_dtype(submatrix.encoding));
        let first = dtypes.next().unwrap_or(DType::F16);
        let dtype = if dtypes.all(|dtype| dtype == first) { first } else { DType::F16 };

        let shape = |submatrix: &Submatrix| MatrixShape {
            encoding: if let Encoding::Float(_) = submatrix.encoding {
                Encoding::Float(dtype)
            } else {
                submatrix.encoding
            },
            rows: submatrix.fused.rows(),
            columns: submatrix.fused.columns,
            is_gated: false,
        };
        let mut shapes: Vec<Vec<_>> =
            submatrices.iter().map(|submatrices| submatrices.iter().map(shape).collect()).collect();
        for mlp in model.all_layers().flat_map(|layer| layer.feed_forward.mlps()) {
            if let [only] = &mut shapes[mlp.up.matrix.0][..] {
                only.is_gated = only.rows > mlp.width;
            }
        }

        // Where a norm follows a block, nothing in training has kept the block's numbers small.
        let has_post_norms = model.layers.iter().any(|layer| layer.feed_forward_post_norm.is_some());
        let overflows = dtype == DType::F16 && (model.encoder.is_some() || has_post_norms);
        let act_order = submatrices.iter().flatten().filter(|submatrix| submatrix.is_act_order);
        Self {
            dtype,
            range_scale: if overflows { F16_RANGE_SCALE } else { 1.0 },
            logits_rows: options.step_sequences.min(options.step_tokens).clamp(1, MAX_LOGITS_ROWS),
            shapes,
            step_tokens: options.step_tokens,
            act_order_width: act_order.map(|submatrix| submatrix.fused.columns).max().unwrap_or(0),
        }
    }

    /// The padded size of a decode step with this many sequences.
    pub(super) fn graph_rows(&self, sequences: usize) -> usize {
        sequences.next_power_of_two().min(sequences.next_multiple_of(GRAPH_STEP_ROWS)).min(self.logits_rows)
    }

    pub(super) fn graph_count(&self) -> usize {
        (1..=self.logits_rows).filter(|&sequences| self.graph_rows(sequences) == sequences).count()
    }
}

pub(super) fn page_bytes(model: &Architecture, kind: PageKind) -> usize {
    let kv = kind.kv(model);
    PageLayout::new(kv.heads).page_bytes(kv.layers) + kind.floats_len(model) * size_of::<f32>()
}
