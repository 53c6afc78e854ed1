//! How a caller names the tensors that it wants, and the rows that it wants them as.

/// Tensors of equal width, stacked into one matrix. Those that multiply the same input then take one product.
#[derive(Clone, Debug)]
pub struct FusedTensor {
    /// The tensors, from the first rows to the last.
    pub parts: Vec<TensorPart>,
    /// The width of every part. It is 1 for a vector.
    pub columns: usize,
    /// Whether it stays in floats when the model is quantized.
    pub stays_float: bool,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct TensorPart {
    /// Its name in the checkpoint.
    pub name: String,
    /// How many rows it must have.
    pub rows: usize,
    /// How the file stores those rows.
    pub layout: Layout,
}

/// How a file's tensor differs from the rows that the caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The file has the rows as they are wanted.
    Plain,
    /// The file has a row for each input.
    Transposed,
    /// The file has the query, key and value of one head of this size, and then those of the next.
    InterleavedQkv(usize),
    /// In each head of this size, the dimensions that rope turns against each other are neighbours.
    InterleavedRope(usize),
}

impl FusedTensor {
    /// The rows of all the parts together.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// How many numbers it has.
    pub fn element_count(&self) -> usize {
        self.rows() * self.columns
    }

    /// Each part as a tensor of its own.
    pub fn split(&self) -> impl Iterator<Item = FusedTensor> {
        self.parts.iter().map(|part| FusedTensor { parts: vec![part.clone()], ..*self })
    }
}

impl TensorPart {
    /// A tensor that the file stores plainly.
    pub fn new(name: String, rows: usize) -> Self {
        Self { name, rows, layout: Layout::Plain }
    }

    /// Where the file has one of the rows.
    pub(crate) fn stored_row(&self, row: usize) -> usize {
        match self.layout {
            Layout::Plain | Layout::Transposed => row,
            Layout::InterleavedQkv(dim) => {
                let (third, within) = (row / (self.rows / 3), row % (self.rows / 3));
                (within / dim * 3 + third) * dim + within % dim
            }
            Layout::InterleavedRope(dim) => row / dim * dim + row % (dim / 2) * 2 + row % dim / (dim / 2),
        }
    }
}
