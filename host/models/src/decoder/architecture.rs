//! A decoder as data. A family of models is a function from its `config.json` to this.

use bulkhead_kernels::Heads;

/// What the forward pass does, and with which tensors.
#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub hidden_width: usize,
    pub mlp_width: usize,
    pub logits_len: usize,
    pub heads: Heads,
    pub norm_epsilon: f32,
    /// Radians a position, for each pair of a head's dimensions.
    pub rope_frequencies: Vec<f32>,
    pub embedding: MatrixId,
    pub layers: Vec<Layer>,
    pub final_norm: VectorId,
    /// The same as `embedding` when they are tied.
    pub output: MatrixId,
    pub weights: Weights,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub attention_norm: VectorId,
    pub qkv: MatrixId,
    pub attention_output: MatrixId,
    pub mlp_norm: VectorId,
    pub gate_up: MatrixId,
    pub down: MatrixId,
}

/// Everything to load. The ids above are indices into it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    pub matrices: Vec<Stack>,
    /// The name and the length of each.
    pub vectors: Vec<(String, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct VectorId(pub usize);

/// Tensors that multiply the same input, stacked into one matrix so that they take one job.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    /// The name and the rows of each.
    pub parts: Vec<(String, usize)>,
    pub columns: usize,
}

impl Stack {
    pub(crate) fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows).sum()
    }
}

impl Weights {
    pub(crate) fn matrix(&mut self, parts: impl Into<Vec<(String, usize)>>, columns: usize) -> MatrixId {
        self.matrices.push(Stack { parts: parts.into(), columns });
        MatrixId(self.matrices.len() - 1)
    }

    pub(crate) fn vector(&mut self, name: String, len: usize) -> VectorId {
        self.vectors.push((name, len));
        VectorId(self.vectors.len() - 1)
    }

    /// The name and the shape of every tensor that the checkpoint must have.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        let matrices = self.matrices.iter().flat_map(|stack| {
            stack.parts.iter().map(|(name, rows)| (name.as_str(), vec![*rows, stack.columns]))
        });
        matrices.chain(self.vectors.iter().map(|(name, len)| (name.as_str(), vec![*len])))
    }

    /// The size of all the vectors, which back ends keep in `f32`.
    pub(crate) fn vectors_bytes(&self) -> usize {
        self.vectors.iter().map(|(_, len)| len * size_of::<f32>()).sum()
    }
}
