//! The tensors that a model is made of, by the names that its checkpoint gives them.

use super::{Linear, Norm};

/// Everything to load. Back ends keep the vectors in `f32`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    pub matrices: Vec<Stack>,
    pub vectors: Vec<Vector>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct VectorId(pub usize);

/// Tensors that multiply the same input, stacked into one matrix so that they take one job.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub parts: Vec<Part>,
    pub columns: usize,
    /// Whether it is spared when the model is quantized.
    pub stays_float: bool,
}

/// The numbers of a stack, row after row, times `scale`.
#[derive(Clone, Debug)]
pub(crate) struct Vector {
    pub stack: Stack,
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub name: String,
    pub rows: usize,
    pub layout: Layout,
}

/// How a file's tensor differs from the rows that the decoder wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Plain,
    /// It has a row for each input.
    Transposed,
    /// It has the query, key and value of one head of this size, and then those of the next.
    HeadByHead(usize),
    /// In each head of this size, the dimensions that rope turns against each other are neighbours.
    Paired(usize),
}

impl Weights {
    /// The parts name modules, each of which has a `weight` and perhaps a `bias`.
    pub(crate) fn linear(&mut self, modules: &[Part], columns: usize, has_bias: bool) -> Linear {
        self.matrices.push(Stack::of(modules, "weight", columns));
        let matrix = MatrixId(self.matrices.len() - 1);
        Linear { matrix, bias: has_bias.then(|| self.vector(modules, "bias", 1)) }
    }

    pub(crate) fn table(&mut self, module: String, rows: usize, columns: usize) -> MatrixId {
        self.linear(&[Part::new(module, rows)], columns, false).matrix
    }

    pub(crate) fn norm(&mut self, module: String, width: usize, has_bias: bool) -> Norm {
        let modules = [Part::new(module, width)];
        Norm {
            weight: self.vector(&modules, "weight", 1),
            bias: has_bias.then(|| self.vector(&modules, "bias", 1)),
        }
    }

    pub(crate) fn vector(&mut self, modules: &[Part], tensor: &str, columns: usize) -> VectorId {
        let mut stack = Stack::of(modules, tensor, columns);
        for part in stack.parts.iter_mut().filter(|part| part.layout == Layout::Transposed) {
            part.layout = Layout::Plain;
        }
        self.vectors.push(Vector { stack, scale: 1.0 });
        VectorId(self.vectors.len() - 1)
    }

    pub(crate) fn vectors_bytes(&self) -> usize {
        self.vectors.iter().map(|vector| vector.stack.len() * size_of::<f32>()).sum()
    }
}

impl Stack {
    fn of(modules: &[Part], tensor: &str, columns: usize) -> Self {
        let parts =
            modules.iter().map(|module| Part { name: format!("{}.{tensor}", module.name), ..*module });
        Self { parts: parts.collect(), columns, stays_float: false }
    }

    pub(crate) fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    pub(crate) fn len(&self) -> usize {
        self.rows() * self.columns
    }

    /// Each part as a stack of its own.
    pub(crate) fn apart(&self) -> impl Iterator<Item = Stack> {
        self.parts.iter().map(|part| Stack { parts: vec![part.clone()], ..*self })
    }
}

impl Part {
    pub(crate) fn new(name: String, rows: usize) -> Self {
        Self { name, rows, layout: Layout::Plain }
    }

    /// Where the file has one of the rows.
    pub(crate) fn stored_row(&self, row: usize) -> usize {
        match self.layout {
            Layout::Plain | Layout::Transposed => row,
            Layout::HeadByHead(dim) => {
                let (third, within) = (row / (self.rows / 3), row % (self.rows / 3));
                (within / dim * 3 + third) * dim + within % dim
            }
            Layout::Paired(dim) => row / dim * dim + row % (dim / 2) * 2 + row % dim / (dim / 2),
        }
    }
}
