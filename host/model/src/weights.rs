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
#[derive(Clone, Copy, Debug)]
pub struct MatrixId(pub usize);

/// An index into [`Weights::vectors`].
#[derive(Clone, Copy, Debug)]
pub struct VectorId(pub usize);

/// A small tensor, flattened row after row.
#[derive(Clone, Debug)]
pub struct Vector {
    /// Where its numbers come from.
    pub fused: FusedTensor,
    /// Multiplies them as they are read.
    pub scale: f32,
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

impl Weights {
    /// The parts name modules, each of which has a `weight` and perhaps a `bias`.
    pub(crate) fn linear(&mut self, modules: &[TensorPart], columns: usize, has_bias: bool) -> Linear {
        self.matrices.push(fuse(modules, "weight", columns));
        let matrix = MatrixId(self.matrices.len() - 1);
        Linear { matrix, bias: has_bias.then(|| self.vector(modules, "bias", 1)) }
    }

    pub(crate) fn table(&mut self, module: String, rows: usize, columns: usize) -> MatrixId {
        self.linear(&[TensorPart::new(module, rows)], columns, false).matrix
    }

    pub(crate) fn norm(&mut self, module: String, width: usize, has_bias: bool) -> Norm {
        let modules = [TensorPart::new(module, width)];
        Norm {
            weight: self.vector(&modules, "weight", 1),
            bias: has_bias.then(|| self.vector(&modules, "bias", 1)),
        }
    }

    pub(crate) fn vector(&mut self, modules: &[TensorPart], tensor: &str, columns: usize) -> VectorId {
        self.vectors.push(Vector { fused: fuse(modules, tensor, columns), scale: 1.0 });
        VectorId(self.vectors.len() - 1)
    }

    /// The size of all the vectors in `f32`.
    pub fn vectors_bytes(&self) -> usize {
        self.vectors.iter().map(|vector| vector.fused.element_count() * size_of::<f32>()).sum()
    }

    /// Reads every vector, at the precision that the checkpoint has.
    pub fn read_vectors(&self, reader: &Reader<'_>) -> Result<Vec<Vec<f32>>, Error> {
        let read = |Vector { fused, scale }: &Vector| {
            Ok(reader.read_f32(fused)?.into_iter().map(|number| number * scale).collect())
        };
        self.vectors.iter().map(read).collect()
    }
}

/// Stacks the tensors that have the name `tensor` in each of the modules.
fn fuse(modules: &[TensorPart], tensor: &str, columns: usize) -> FusedTensor {
    let parts =
        modules.iter().map(|module| TensorPart { name: format!("{}.{tensor}", module.name), ..*module });
    FusedTensor { parts: parts.collect(), columns, stays_float: false }
}
