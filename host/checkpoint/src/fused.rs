//! How a model asks for tensors: their names, their shapes, and how their rows are stacked.

/// Tensors of equal width, stacked into one matrix. Fusing `q_proj`, `k_proj` and `v_proj`, for example,
/// turns three matrix products into one.
#[derive(Clone, Debug)]
pub struct FusedTensor {
    /// The tensors, from the first rows to the last.
    pub parts: Vec<TensorPart>,
    /// The width of every part. It is 1 for a vector.
    pub columns: usize,
    /// Whether the tensor stays in floats when the model is quantized.
    pub stays_float: bool,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct TensorPart {
    /// The tensor's name in the checkpoint.
    pub name: String,
    /// How many rows the tensor must have.
    pub rows: usize,
    /// How the file stores those rows.
    pub layout: Layout,
}

/// How a file's tensor differs from the rows that the caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The file has the rows as they are wanted.
    Plain,
    /// The file has a row for each input, as in GPT-2's `Conv1D`.
    Transposed,
    /// The file has the query, key and value rows of one head, and then those of the next, as in GPT-NeoX.
    /// The number is the head size.
    InterleavedQkv(usize),
    /// The two dimensions that rope rotates together are adjacent, as llama.cpp permutes them, instead of half
    /// a head apart. The number is the head size.
    InterleavedRope(usize),
}

impl FusedTensor {
    /// The rows of all the parts together.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// The number of elements in all the parts together.
    pub fn element_count(&self) -> usize {
        self.rows() * self.columns
    }

    /// Each part as a tensor of its own.
    pub fn split(&self) -> impl Iterator<Item = FusedTensor> {
        self.parts.iter().map(|part| FusedTensor { parts: vec![part.clone()], ..*self })
    }
}

impl TensorPart {
    /// A tensor with [`Layout::Plain`].
    pub fn new(name: String, rows: usize) -> Self {
        Self { name, rows, layout: Layout::Plain }
    }

    /// The index in the file of the row that the caller knows as `row`.
    pub(crate) fn stored_row(&self, row: usize) -> usize {
        match self.layout {
            Layout::Plain | Layout::Transposed => row,
            Layout::InterleavedQkv(dim) => {
                let (projection, within) = (row / (self.rows / 3), row % (self.rows / 3));
                (within / dim * 3 + projection) * dim + within % dim
            }
            Layout::InterleavedRope(dim) => row / dim * dim + row % (dim / 2) * 2 + row % dim / (dim / 2),
        }
    }
}
