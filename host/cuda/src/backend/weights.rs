//! A model's weights on a GPU, and getting them there.

use std::collections::{HashMap, HashSet};
use std::iter;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_model::Error;
use bulkhead_model::architecture::{Architecture, HeadSteps, RelativeBias};
use bulkhead_model::weights::{Linear, VectorId};
use bytemuck::Pod;
use parking_lot::Mutex;

use crate::attention::DeviceBias;
use crate::backend::plan::MemoryPlan;
use crate::driver::{Address, Buffer};
use crate::gpu::{Gpu, LOAD_STAGING_BYTES};
use crate::matrix::Matrix;
use crate::rows::DeviceHeadSteps;

pub(super) struct DeviceWeights {
    /// The submatrices of each matrix, from its first output on.
    pub matrices: Vec<Vec<PackedSubmatrix>>,
    vectors: Vec<Address>,
    /// The buckets of each relative bias, by the index of its weights.
    buckets: HashMap<usize, Address>,
    /// Each rope, without a norm.
    ropes: Vec<DeviceHeadSteps>,
    /// What all the addresses point into.
    buffers: Vec<Buffer>,
}

#[derive(Clone, Copy)]
pub(super) struct PackedSubmatrix {
    pub matrix: Matrix,
    /// The input that each column multiplies, for an act-order GPTQ matrix.
    pub column_order: Option<Address>,
}

impl DeviceWeights {
    pub(super) fn resident_bytes(
        model: &Architecture,
        plan: &MemoryPlan,
        submatrices: &[Vec<Submatrix>],
    ) -> usize {
        let matrices = matrix_stacks(model).into_iter();
        let matrices = matrices
            .flat_map(|stack| plan.shapes[stack[0]].iter().map(move |shape| stack.len() * shape.len_bytes()));
        let orders = submatrices
            .iter()
            .flatten()
            .filter(|submatrix| submatrix.is_act_order)
            .map(|submatrix| submatrix.fused.columns);
        let vectors = vector_stacks(model).into_iter().map(|stack| stacked_floats(model, &stack));
        let buckets = model.relative_biases().map(|bias| bias.buckets.len());
        let ropes = model.positions.ropes().iter();
        let frequencies = ropes.flat_map(|rope| {
            iter::once(&rope.frequencies).chain(rope.long.as_ref().map(|long| &long.frequencies))
        });
        let words = orders.chain(vectors).chain(buckets).chain(frequencies.map(Vec::len));
        matrices.chain(words.map(|len| len * size_of::<u32>())).map(Buffer::resident_bytes).sum()
    }

    /// The host memory that loading the vectors takes: the largest stack, and the vector that is being added to it.
    pub(super) fn vector_scratch_bytes(model: &Architecture) -> usize {
        let largest = vector_stacks(model).iter().map(|stack| stacked_floats(model, stack)).max();
        2 * largest.unwrap_or(0) * size_of::<f32>()
    }

    pub(super) fn load(
        gpu: &Gpu,
        model: &Architecture,
        plan: &MemoryPlan,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let mut weights = Self {
            matrices: vec![Vec::new(); model.weights.matrices.len()],
            vectors: vec![Address::default(); model.weights.vectors.len()],
            buckets: HashMap::new(),
            ropes: Vec::new(),
            buffers: Vec::new(),
        };
        for stack in matrix_stacks(model) {
            for (index, &shape) in plan.shapes[stack[0]].iter().enumerate() {
                let first = weights.keep(gpu.zeros(stack.len() * shape.len_bytes())?);
                for (place, &id) in stack.iter().enumerate() {
                    let matrix = Matrix { shape, address: first.at::<u8>(place * shape.len_bytes()) };
                    let column_order = reader.column_order(&reader.submatrices[id][index])?;
                    let column_order = column_order.map(|order| weights.upload(gpu, &order)).transpose()?;
                    weights.matrices[id].push(PackedSubmatrix { matrix, column_order });
                }
            }
        }
        // The host holds one stack at a time, because the biases of all of a model's experts can take 160 MB.
        for stack in vector_stacks(model) {
            let mut numbers = Vec::with_capacity(stacked_floats(model, &stack));
            for &id in &stack {
                numbers.extend(model.weights.vectors[id].read(reader)?);
            }
            let first = weights.upload(gpu, &numbers)?;
            for (place, &id) in stack.iter().enumerate() {
                weights.vectors[id] = first.at::<f32>(place * numbers.len() / stack.len());
            }
        }
        for bias in model.relative_biases() {
            let buckets = weights.upload(gpu, &bias.buckets)?;
            weights.buckets.insert(bias.weights.0, buckets);
        }
        for rope in model.positions.ropes() {
            let long_frequencies = rope.long.as_ref().map(|long| weights.upload(gpu, &long.frequencies));
            let steps = DeviceHeadSteps {
                norm: Address::default(),
                frequencies: weights.upload(gpu, &rope.frequencies)?,
                long_frequencies: long_frequencies.transpose()?.unwrap_or_default(),
                rotated_pairs: rope.frequencies.len() as u32,
                amplitude: rope.amplitude,
            };
            weights.ropes.push(steps);
        }
        weights.fill_matrices(gpu, reader).map(|()| weights)
    }

    /// The address of a vector, or null for `None`.
    pub(super) fn vector(&self, id: impl Into<Option<VectorId>>) -> Address {
        id.into().map_or(Address::default(), |id| self.vectors[id.0])
    }

    pub(super) fn head_steps(&self, steps: HeadSteps) -> DeviceHeadSteps {
        let rope = steps.rope.map(|rope| self.ropes[rope.0]).unwrap_or_default();
        DeviceHeadSteps { norm: self.vector(steps.norm), ..rope }
    }

    pub(super) fn relative_bias(&self, bias: &RelativeBias) -> DeviceBias {
        let buckets = self.buckets[&bias.weights.0];
        DeviceBias { buckets, distances: bias.buckets.len(), weights: self.vector(bias.weights) }
    }

    fn keep(&mut self, buffer: Buffer) -> Address {
        let address = buffer.address();
        self.buffers.push(buffer);
        address
    }

    fn upload<T: Pod>(&mut self, gpu: &Gpu, array: &[T]) -> Result<Address, Error> {
        Ok(self.keep(gpu.array(array)?))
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

fn matrix_stacks(model: &Architecture) -> Vec<Vec<usize>> {
    stacks(model, model.weights.matrices.len(), |linear| Some(linear.matrix.0))
}

fn vector_stacks(model: &Architecture) -> Vec<Vec<usize>> {
    stacks(model, model.weights.vectors.len(), |linear| Some(linear.bias?.0))
}

fn stacked_floats(model: &Architecture, stack: &[usize]) -> usize {
    stack.len() * model.weights.vectors[stack[0]].fused.element_count()
}

/// Sorts the ids below `len` into those that share a buffer. The same tensor of all of a layer's experts lies end to
/// end in one, so a kernel finds an expert's by its index, and a load takes few allocations. Any other tensor is alone.
fn stacks(model: &Architecture, len: usize, id_of: impl Fn(Linear) -> Option<usize>) -> Vec<Vec<usize>> {
    let mut stacks: Vec<Vec<usize>> = Vec::new();
    for experts in model.all_layers().filter_map(|layer| layer.feed_forward.experts()) {
        stacks.extend(experts.mlps.iter().map(|mlp| id_of(mlp.up)).collect::<Option<Vec<_>>>());
        stacks.extend(experts.mlps.iter().map(|mlp| id_of(mlp.down)).collect::<Option<Vec<_>>>());
    }
    let stacked: HashSet<_> = stacks.iter().flatten().copied().collect();
    stacks.extend((0..len).filter(|id| !stacked.contains(id)).map(|id| vec![id]));
    stacks
}
