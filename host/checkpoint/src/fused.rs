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

/// One tensor of a checkpoint, or one matrix of a stack.
///
/// Dimensions of 1 do not count in its shape, so a convolution's `[C, 1, K]` is `C` rows of `K` columns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorPart {
    /// The tensor's name in the checkpoint.
    pub name: String,
    /// How many rows the tensor must have.
    pub rows: usize,
    /// The order in which the file has those rows.
    pub layout: Layout,
    /// Whether the file has a row for each input, as in GPT-2's `Conv1D`. It makes no difference to a vector.
    pub is_transposed: bool,
    /// Which of the tensor's matrices or vectors is meant, if it has several.
    pub stack: Option<Stack>,
}

/// The tensor has one more dimension in front, as when a file keeps all of a layer's experts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    /// The position in that dimension.
    pub index: usize,
    /// The length of that dimension.
    pub len: usize,
}

/// How the order of a file's rows differs from the order that the caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// The file has the rows as they are wanted.
    Plain,
    /// The file has some rows of each of several projections in turn, and the caller gets each projection whole.
    /// GPT-NeoX, for example, has the query, key and value rows of one head, and then those of the next.
    Interleaved {
        /// The number of projections.
        parts: usize,
        /// How many rows of one projection are adjacent.
        run_rows: usize,
    },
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
    /// A tensor that the file has just as it is wanted.
    pub fn new(name: String, rows: usize) -> Self {
        Self { name, rows, layout: Layout::Plain, is_transposed: false, stack: None }
    }

    /// Whether the layout and the stack lead only to rows that the tensor has.
    pub(crate) fn is_consistent(&self) -> bool {
        let period_rows = match self.layout {
            Layout::Plain => 1,
            Layout::Interleaved { parts, run_rows } => parts.saturating_mul(run_rows),
            Layout::InterleavedRope(dim) if dim.is_multiple_of(2) => dim,
            Layout::InterleavedRope(_) => return false,
        };
        self.rows.is_multiple_of(period_rows) && self.stack.is_none_or(|stack| stack.index < stack.len)
    }

    /// Puts the stack's dimension, if there is one, in front of a shape.
    pub(crate) fn stacked_shape(&self, shape: &[usize]) -> Vec<usize> {
        self.stack.iter().map(|stack| stack.len).chain(shape.iter().copied()).collect()
    }

    pub(crate) fn stack_index(&self) -> usize {
        self.stack.map_or(0, |stack| stack.index)
    }

    /// The rows and columns if the part is quantized. Groups lie along rows, so a vector is then a single row.
    pub(crate) fn quantized_shape(&self, columns: usize) -> [usize; 2] {
        if columns == 1 { [1, self.rows] } else { [self.rows, columns] }
    }

    /// The index in the file of the row that the caller knows as `row`.
    pub(crate) fn stored_row(&self, row: usize) -> usize {
        self.layout.stored_row(self.rows, row)
    }
}

impl Layout {
    /// Where a file that has `rows` in this layout keeps the row that the caller knows as `row`.
    pub fn stored_row(self, rows: usize, row: usize) -> usize {
        match self {
            Self::Plain => row,
            Self::Interleaved { parts, run_rows } => {
                let (projection, within) = (row / (rows / parts), row % (rows / parts));
                (within / run_rows * parts + projection) * run_rows + within % run_rows
            }
            Self::InterleavedRope(dim) => row / dim * dim + row % (dim / 2) * 2 + row % dim / (dim / 2),
        }
    }
}
