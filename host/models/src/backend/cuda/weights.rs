//! A model's weights on a GPU, and getting them there.

use std::collections::HashMap;
use std::sync::Mutex;

use bulkhead_cuda::{self as cuda, Address, Buffer, Gpu, LOAD_BYTES, Matrix};

use super::plan::Plan;
use crate::Error;
use crate::checkpoint::{Band, Reader};
use crate::decoder::{Architecture, Positions, RelativeBias, VectorId, lock};

pub(super) struct Weights {
    /// The bands of each matrix, from its first output on.
    pub matrices: Vec<Vec<PackedBand>>,
    vectors: Vec<Buffer>,
    /// The buckets of each relative bias, by the index of its weights.
    buckets: HashMap<usize, Buffer>,
    frequencies: Buffer,
}

pub(super) struct PackedBand {
    pub matrix: Matrix,
    /// The input that each column multiplies, if they are shuffled.
    pub column_order: Option<Buffer>,
}

impl Weights {
    pub(super) fn resident_bytes(model: &Architecture, plan: &Plan, bands: &[Vec<Band>]) -> usize {
        let matrices = plan.shapes.iter().flatten().map(|shape| shape.len_bytes());
        let orders = bands.iter().flatten().filter(|band| band.is_shuffled).map(|band| band.stack.columns);
        let vectors = model.weights.vectors.iter().map(|vector| vector.stack.len());
        let buckets = model.relative_biases().map(|bias| bias.buckets.len());
        let words = orders.chain(vectors).chain(buckets).chain([frequencies(model).len()]);
        matrices.chain(words.map(|len| len * size_of::<u32>())).map(Buffer::resident_bytes).sum()
    }

    pub(super) fn load(
        gpu: &Gpu,
        model: &Architecture,
        plan: &Plan,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let allocate = |(band, &shape)| {
            let column_order = reader.column_order(band)?.map(|order| gpu.array(&order)).transpose()?;
            Ok::<_, Error>(PackedBand { matrix: gpu.matrix(shape)?, column_order })
        };
        let matrices = reader.bands.iter().zip(&plan.shapes);
        let matrices = matrices.map(|(bands, shapes)| bands.iter().zip(shapes).map(allocate).collect());
        let buckets = model.relative_biases().map(|bias| Ok((bias.weights.0, gpu.array(&bias.buckets)?)));
        let weights = Self {
            matrices: matrices.collect::<Result<_, Error>>()?,
            vectors: reader
                .vectors(&model.weights)?
                .iter()
                .map(|numbers| gpu.array(numbers))
                .collect::<Result<_, _>>()?,
            buckets: buckets.collect::<Result<_, Error>>()?,
            frequencies: gpu.array(frequencies(model))?,
        };
        weights.fill_matrices(gpu, reader).map(|()| weights)
    }

    /// It is null for `None`.
    pub(super) fn vector(&self, id: impl Into<Option<VectorId>>) -> Address {
        id.into().map_or(Address::default(), |id| self.vectors[id.0].address())
    }

    pub(super) fn rope(&self, model: &Architecture) -> cuda::Rope {
        let Positions::Rotary(rope) = &model.positions else { return cuda::Rope::default() };
        cuda::Rope {
            frequencies: self.frequencies.address(),
            pairs: rope.frequencies.len(),
            amplitude: rope.amplitude,
        }
    }

    pub(super) fn relative_bias(&self, bias: &RelativeBias) -> cuda::RelativeBias {
        let buckets = self.buckets[&bias.weights.0].address();
        cuda::RelativeBias { buckets, distances: bias.buckets.len(), weights: self.vector(bias.weights) }
    }

    /// Each thread reads rows into pinned memory while the others' rows cross the bus. The GPU then
    /// puts them in the order of the tensor cores, so the host never rearranges a weight.
    fn fill_matrices(&self, gpu: &Gpu, reader: &Reader<'_>) -> Result<(), Error> {
        let bands = reader.bands.iter().flatten().zip(self.matrices.iter().flatten());
        let jobs = Mutex::new(bands.flat_map(|(band, packed)| {
            let (rows, job_rows) =
                (band.stack.rows(), LOAD_BYTES / band.encoding.row_bytes(band.stack.columns));
            (0..rows)
                .step_by(job_rows)
                .map(move |first| (band, &packed.matrix, first..rows.min(first + job_rows)))
        }));
        let next_job = || lock(&jobs).next();
        reader.in_parallel(|| {
            let mut scratch = reader.scratch()?;
            while let Some((band, matrix, rows)) = next_job() {
                let (first_row, mut stream) = (rows.start, gpu.load_stream());
                let read = |pinned: &mut [u8]| reader.rows(band, first_row, &mut scratch, pinned);
                gpu.matrices.pack(&mut stream, matrix, rows, band.encoding, read)?;
                stream.wait()?;
            }
            Ok(())
        })
    }
}

fn frequencies(model: &Architecture) -> &[f32] {
    if let Positions::Rotary(rope) = &model.positions { &rope.frequencies } else { &[] }
}
