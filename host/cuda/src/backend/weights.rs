//! A model's weights on a GPU, and getting them there.

use std::collections::HashMap;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_model::Error;
use bulkhead_model::architecture::{Architecture, RelativeBias};
use bulkhead_model::weights::VectorId;
use parking_lot::Mutex;

use crate::attention::DeviceBias;
use crate::backend::plan::MemoryPlan;
use crate::driver::{Address, Buffer};
use crate::gpu::{Gpu, LOAD_STAGING_BYTES};
use crate::matrix::Matrix;
use crate::rows::DeviceRope;

pub(super) struct DeviceWeights {
    /// The submatrices of each matrix, from its first output on.
    pub matrices: Vec<Vec<PackedSubmatrix>>,
    vectors: Vec<Buffer>,
    /// The buckets of each relative bias, by the index of its weights.
    buckets: HashMap<usize, Buffer>,
    frequencies: Buffer,
}

pub(super) struct PackedSubmatrix {
    pub matrix: Matrix,
    /// The input that each column multiplies, for an act-order GPTQ matrix.
    pub column_order: Option<Buffer>,
}

impl DeviceWeights {
    pub(super) fn resident_bytes(
        model: &Architecture,
        plan: &MemoryPlan,
        submatrices: &[Vec<Submatrix>],
    ) -> usize {
        let matrices = plan.shapes.iter().flatten().map(|shape| shape.len_bytes());
        let orders = submatrices
            .iter()
            .flatten()
            .filter(|submatrix| submatrix.is_act_order)
            .map(|submatrix| submatrix.fused.columns);
        let vectors = model.weights.vectors.iter().map(|vector| vector.fused.element_count());
        let buckets = model.relative_biases().map(|bias| bias.buckets.len());
        let words = orders.chain(vectors).chain(buckets).chain([frequencies(model).len()]);
        matrices.chain(words.map(|len| len * size_of::<u32>())).map(Buffer::resident_bytes).sum()
    }

    pub(super) fn load(
        gpu: &Gpu,
        model: &Architecture,
        plan: &MemoryPlan,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let allocate = |(submatrix, &shape)| {
            let column_order = reader.column_order(submatrix)?.map(|order| gpu.array(&order)).transpose()?;
            Ok::<_, Error>(PackedSubmatrix { matrix: gpu.matrix(shape)?, column_order })
        };
        let matrices = reader.submatrices.iter().zip(&plan.shapes);
        let matrices =
            matrices.map(|(submatrices, shapes)| submatrices.iter().zip(shapes).map(allocate).collect());
        let buckets = model.relative_biases().map(|bias| Ok((bias.weights.0, gpu.array(&bias.buckets)?)));
        let weights = Self {
            matrices: matrices.collect::<Result<_, Error>>()?,
            vectors: model
                .weights
                .read_vectors(reader)?
                .iter()
                .map(|numbers| gpu.array(numbers))
                .collect::<Result<_, _>>()?,
            buckets: buckets.collect::<Result<_, Error>>()?,
            frequencies: gpu.array(frequencies(model))?,
        };
        weights.fill_matrices(gpu, reader).map(|()| weights)
    }

    /// The address of a vector, or null for `None`.
    pub(super) fn vector(&self, id: impl Into<Option<VectorId>>) -> Address {
        id.into().map_or(Address::default(), |id| self.vectors[id.0].address())
    }

    pub(super) fn rope(&self, model: &Architecture) -> DeviceRope {
        let Some(rope) = model.positions.ropes().first() else { return DeviceRope::default() };
        DeviceRope {
            frequencies: self.frequencies.address(),
            pairs: rope.frequencies.len(),
            amplitude: rope.amplitude,
        }
    }

    pub(super) fn relative_bias(&self, bias: &RelativeBias) -> DeviceBias {
        let buckets = self.buckets[&bias.weights.0].address();
        DeviceBias { buckets, distances: bias.buckets.len(), weights: self.vector(bias.weights) }
    }

    /// Each thread reads rows into pinned memory while the others' rows cross the bus. The GPU then
    /// puts them in the order of the tensor cores, so the host never rearranges a weight.
    fn fill_matrices(&self, gpu: &Gpu, reader: &Reader<'_>) -> Result<(), Error> {
        let submatrices = reader.submatrices.iter().flatten().zip(self.matrices.iter().flatten());
        let jobs = Mutex::new(submatrices.flat_map(|(submatrix, packed)| {
            let (rows, job_rows) = (
                submatrix.fused.rows(),
                LOAD_STAGING_BYTES / submatrix.encoding.row_bytes(submatrix.fused.columns),
            );
            (0..rows)
                .step_by(job_rows)
                .map(move |first| (submatrix, &packed.matrix, first..rows.min(first + job_rows)))
        }));
        let next_job = || jobs.lock().next();
        reader.in_parallel(|| {
            let mut scratch = reader.scratch()?;
            while let Some((submatrix, matrix, rows)) = next_job() {
                let (first_row, mut stream) = (rows.start, gpu.load_stream());
                let read = |pinned: &mut [u8]| {
                    reader.read_rows(submatrix, first_row, &mut scratch, pinned).map_err(Error::from)
                };
                gpu.matrices.pack(&mut stream, matrix, rows, submatrix.encoding, read)?;
                stream.wait()?;
            }
            Ok(())
        })
    }
}

fn frequencies(model: &Architecture) -> &[f32] {
    model.positions.ropes().first().map_or(&[], |rope| &rope.frequencies)
}
