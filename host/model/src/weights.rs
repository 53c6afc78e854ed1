//! The tensors that a model is made of, by the names that its checkpoint gives them.

use bulkhead_checkpoint::{FusedTensor, Reader, TensorPart};

use crate::error::Error;

/// Everything to load.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    /// The matrices, which a back end may round or quantize.
    pub matrices: Vec<FusedTensor>,
    /// The norms' weights, the biases and the like, which back ends keep in `f32`.
    pub vectors: Vec<Vector>,
}

/// An index into [`Weights::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MatrixId(pub usize);

/// An index into [`Weights::vectors`].
#[derive(Clone, Copy, Debug)]
pub struct VectorId(pub usize);

/// A small tensor, flattened row after row.
#[derive(Clone, Debug)]
pub struct Vector {
    /// Where its numbers come from.
    pub fused: FusedTensor,
    pub(crate) conversion: Conversion,
}

/// What is done to a vector's numbers as they are read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Conversion {
    /// `x * scale + offset`.
    Affine { scale: f32, offset: f32 },
    /// `-e^x`.
    NegatedExp,
    /// The columns become rows.
    Transpose,
}

/// A linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// A row for each output.
    pub matrix: MatrixId,
    /// Added to the outputs.
    pub bias: Option<VectorId>,
}

/// The learned part of an RMS norm or a layer norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Multiplies the normalized numbers.
    pub weight: VectorId,
    /// Added afterwards.
    pub bias: Option<VectorId>,
}

impl Conversion {
    pub(crate) const NONE: Self = Self::scaled(1.0);

    pub(crate) const fn scaled(scale: f32) -> Self {
        Self::Affine { scale, offset: 0.0 }
    }

    fn apply(self, numbers: Vec<f32>, columns: usize) -> Vec<f32> {
        match self {
            Self::Affine { scale, offset } => numbers.into_iter().map(|x| x * scale + offset).collect(),
            Self::NegatedExp => numbers.into_iter().map(|x| -x.exp()).collect(),
            Self::Transpose => {
                (0..columns).flat_map(|column| numbers[column..].iter().step_by(columns)).copied().collect()
            }
        }
    }
}

impl Weights {
    /// The parts name modules, each of which has a `weight` and perhaps a `bias`.
    pub(crate) fn linear(&mut self, modules: &[TensorPart], columns: usize, has_bias: bool) -> Linear {
        Linear {
            matrix: self.matrix(modules, ".weight", columns),
            bias: has_bias.then(|| self.vector(modules, ".bias", 1, Conversion::NONE)),
        }
    }

    pub(crate) fn table(&mut self, module: String, rows: usize, columns: usize) -> MatrixId {
        self.matrix(&[TensorPart::new(module, rows)], ".weight", columns)
    }

    pub(crate) fn norm(
        &mut self,
        module: String,
        width: usize,
        has_bias: bool,
        conversion: Conversion,
    ) -> Norm {
        let modules = [TensorPart::new(module, width)];
        Norm {
            weight: self.vector(&modules, ".weight", 1, conversion),
            bias: has_bias.then(|| self.vector(&modules, ".bias", 1, Conversion::NONE)),
        }
    }

    /// Stacks the tensors whose names are those of the parts followed by `suffix`.
    pub(crate) fn matrix(&mut self, parts: &[TensorPart], suffix: &str, columns: usize) -> MatrixId {
        self.matrices.push(fuse(parts, suffix, columns));
        MatrixId(self.matrices.len() - 1)
    }

    /// Like [`Weights::matrix`], for a vector.
    pub(crate) fn vector(
        &mut self,
        parts: &[TensorPart],
        suffix: &str,
        columns: usize,
        conversion: Conversion,
    ) -> VectorId {
        self.vectors.push(Vector { fused: fuse(parts, suffix, columns), conversion });
        VectorId(self.vectors.len() - 1)
    }

    /// Keeps a matrix from being quantized as it loads.
    pub(crate) fn keep_float(&mut self, matrix: MatrixId) {
        self.matrices[matrix.0].stays_float = true;
    }

    /// The size of all the vectors in `f32`.
    pub fn vectors_bytes(&self) -> usize {
        self.vectors.iter().map(|vector| vector.fused.element_count() * size_of::<f32>()).sum()
    }

    /// A bound on the heap memory that this list takes, which is considerable if there are thousands of experts.
    /// It counts the model's copy, the copy in the plan of its load, and a back end's record of each tensor.
    pub fn names_bytes(&self) -> usize {
        // These allow for the fields, for spare capacity and for the allocator's rounding.
        const TENSOR_BYTES: usize = 768;
        const PART_BYTES: usize = 256;
        let part_bytes = |part: &TensorPart| PART_BYTES + 2 * part.name.len();
        let tensors = self.matrices.iter().chain(self.vectors.iter().map(|vector| &vector.fused));
        tensors.map(|fused| TENSOR_BYTES + fused.parts.iter().map(part_bytes).sum::<usize>()).sum()
    }

    /// Reads every vector, at the precision that the checkpoint has.
    pub fn read_vectors(&self, reader: &Reader<'_>) -> Result<Vec<Vec<f32>>, Error> {
        self.vectors.iter().map(|vector| vector.read(reader)).collect()
    }
}

impl Vector {
    /// Reads its numbers, at the precision that the checkpoint has.
    pub fn read(&self, reader: &Reader<'_>) -> Result<Vec<f32>, Error> {
        Ok(self.conversion.apply(reader.read_f32(&self.fused)?, self.fused.columns))
    }
}

fn fuse(parts: &[TensorPart], suffix: &str, columns: usize) -> FusedTensor {
    let parts = parts.iter().map(|part| TensorPart { name: format!("{}{suffix}", part.name), ..*part });
    FusedTensor { parts: parts.collect(), columns, stays_float: false }
}
