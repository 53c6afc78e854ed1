//! The types and sizes of everything that a model has on a GPU. They are known before it is loaded.

use bulkhead_checkpoint::Submatrix;
use bulkhead_kernels::Encoding;
use bulkhead_model::architecture::{Architecture, FeedForward};
use bulkhead_model::backend::PageKind;
use bulkhead_model::{DType, LoadOptions};

use crate::batch::{PageLayout, Partials};
use crate::matrix::{MatrixShape, input_dtype};
use crate::operand::Operand;
use crate::sampling::SamplingKernel;

/// Bounds the workspace, in which a row of logits and its scratch memory take 12 bytes for each token of the
/// vocabulary. A step with more rows is so long that a second round of logits and the lack of a graph add little.
const MAX_LOGITS_ROWS: usize = 256;

/// Decode steps are padded to a power of two up to this, and then to multiples of it.
const GRAPH_STEP_ROWS: usize = 32;

/// T5's activations overflow f16. A power of two brings them into range and loses nothing.
const T5_ACTIVATION_SCALE: f32 = 1.0 / 256.0;

pub(super) struct MemoryPlan {
    /// The type of every product's input.
    pub dtype: DType,
    /// Multiplies the activations of a feed-forward block, and divides its output.
    pub activation_scale: f32,
    pub layout: PageLayout,
    pub logits_rows: usize,
    /// The shapes of each matrix's submatrices.
    pub shapes: Vec<Vec<MatrixShape>>,
    step_tokens: usize,
    projected_width: usize,
    act_order_width: usize,
}

/// Everything that a pass writes, apart from pages.
pub(super) struct Workspace<Memory> {
    pub hidden: Memory,
    pub normed: Memory,
    /// Queries, keys and values. It also takes the output of an `up` matrix that has several submatrices.
    pub projected: Memory,
    pub attended: Memory,
    pub activated: Memory,
    /// The input of an act-order GPTQ matrix.
    pub reordered: Memory,
    pub partials: Memory,
    pub logits: Memory,
    pub sampling: Memory,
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
        let mut projected_width = model.widths().projected;
        for layer in model.all_layers() {
            let FeedForward::Dense(mlp) = layer.feed_forward else { continue };
            match &mut shapes[mlp.up.matrix.0][..] {
                [only] => only.is_gated = only.rows > mlp.width,
                submatrices => {
                    projected_width =
                        projected_width.max(submatrices.iter().map(|submatrix| submatrix.rows).sum())
                }
            }
        }

        let (layout, is_t5) = (PageLayout::new(model.cache.full.heads), model.encoder.is_some());
        let act_order = submatrices.iter().flatten().filter(|submatrix| submatrix.is_act_order);
        Self {
            dtype,
            activation_scale: if is_t5 && dtype == DType::F16 { T5_ACTIVATION_SCALE } else { 1.0 },
            layout,
            logits_rows: options.step_sequences.min(options.step_tokens).clamp(1, MAX_LOGITS_ROWS),
            shapes,
            step_tokens: options.step_tokens,
            projected_width,
            act_order_width: act_order.map(|submatrix| submatrix.fused.columns).max().unwrap_or(0),
        }
    }

    pub(super) fn page_bytes(&self, model: &Architecture, kind: PageKind) -> usize {
        self.layout.page_bytes(kind.kv(model).layers) + kind.floats_len(model) * size_of::<f32>()
    }

    /// Calls `allocate` with the length in bytes of each buffer. Sizing and loading share this, so the two agree.
    pub(super) fn workspace<Memory, E>(
        &self,
        model: &Architecture,
        mut allocate: impl FnMut(usize) -> Result<Memory, E>,
    ) -> Result<Workspace<Memory>, E> {
        let (shape, tokens) = (model.shape, self.step_tokens);
        let operand_bytes = |width| Operand::len_bytes(self.dtype, tokens, width);
        Ok(Workspace {
            hidden: allocate(tokens * shape.hidden_width * size_of::<f32>())?,
            normed: allocate(operand_bytes(shape.hidden_width))?,
            projected: allocate(tokens * self.projected_width * size_of::<f32>())?,
            attended: allocate(operand_bytes(model.widths().mixed))?,
            activated: allocate(operand_bytes(model.widths().activated))?,
            reordered: allocate(operand_bytes(self.act_order_width))?,
            partials: allocate(Partials::len_bytes(self.layout, self.logits_rows, shape.context_tokens))?,
            logits: allocate(self.logits_rows * shape.logits_len * size_of::<f32>())?,
            sampling: allocate(self.logits_rows * SamplingKernel::scratch_bytes(shape.logits_len))?,
        })
    }

    /// The padded size of a decode step with this many sequences.
    pub(super) fn graph_rows(&self, sequences: usize) -> usize {
        sequences.next_power_of_two().min(sequences.next_multiple_of(GRAPH_STEP_ROWS)).min(self.logits_rows)
    }

    pub(super) fn graph_count(&self) -> usize {
        (1..=self.logits_rows).filter(|&sequences| self.graph_rows(sequences) == sequences).count()
    }
}
