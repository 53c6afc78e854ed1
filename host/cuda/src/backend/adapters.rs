//! Adapters on a GPU: loading one, and which rows of a batch have which.

use std::ops::Range;
use std::sync::Arc;

use bulkhead_model::adapter::{AdapterReader, AdapterRows, Factors, MAX_RANK, Target, Update};
use bulkhead_model::{AdapterFootprint, Error};

use crate::adapter::{AdapterLayout, UpdateShape};
use crate::driver::Buffer;
use crate::gpu::Gpu;
use crate::low_rank::AdapterTable;

/// These allow for the host's records of an update, and of each matrix up to the last that has one.
const UPDATE_RECORD_BYTES: usize = 256;
const TARGET_RECORD_BYTES: usize = 64;

/// An adapter's weights. As with a page, dropping it leaves its memory in the pool for the next allocation.
pub(crate) struct DeviceAdapter {
    buffer: Buffer,
    /// For each target, the sum of its updates' ranks.
    ranks: Vec<usize>,
    gpu: Arc<Gpu>,
}

/// The rows of a batch that have an adapter, in order.
#[derive(Default)]
pub(super) struct BatchAdapters(Vec<(Range<usize>, Arc<DeviceAdapter>)>);

impl DeviceAdapter {
    pub(crate) fn footprint(updates: &[Update]) -> Result<AdapterFootprint, Error> {
        let layout = layout(updates);
        let ranks = layout.ranks();
        for last in updates.chunk_by(|a, b| a.target == b.target).filter_map(<[Update]>::last) {
            // One side of every target is the hidden width, so the workspace has room for this much.
            let limit = max_target_rank(last.inputs.min(last.outputs.end));
            let rank = ranks[target_index(last.target)];
            if rank > limit {
                return Err(Error::Input(format!(
                    "the adapter's ranks for one matrix add up to {rank}, and a GPU has room for {limit} in a matrix \
                     this small; set the model's device to cpu"
                )));
            }
        }
        let records_bytes = updates.len() * UPDATE_RECORD_BYTES + ranks.len() * TARGET_RECORD_BYTES;
        Ok(AdapterFootprint {
            device_bytes: Buffer::resident_bytes(layout.len_bytes()) as u64,
            host_bytes: (records_bytes + layout.padding_scratch_bytes()) as u64,
        })
    }

    pub(crate) fn load(gpu: Arc<Gpu>, reader: &AdapterReader<'_>) -> Result<Self, Error> {
        let layout = layout(reader.updates);
        let buffer = gpu.zeros(layout.len_bytes())?;
        for (index, update) in reader.updates.iter().enumerate() {
            let Factors { a, mut b } = reader.read(index)?;
            b.iter_mut().for_each(|weight| *weight *= update.scale);
            // The stream is not held while the file is read, because other loads share it.
            let mut stream = gpu.load_stream();
            layout.upload_update(&mut stream, buffer.address(), index, [&a, &b])?;
            stream.wait()?;
        }
        let mut stream = gpu.load_stream();
        layout.upload_tables(&mut stream, buffer.address())?;
        stream.wait()?;
        drop(stream);
        Ok(Self { buffer, ranks: layout.ranks(), gpu })
    }
}

impl BatchAdapters {
    pub(super) fn new(gpu: &Arc<Gpu>, groups: &[AdapterRows<'_>]) -> Result<Self, Error> {
        let group = |AdapterRows { rows, adapter }: &AdapterRows<'_>| {
            let adapter = adapter.weights::<DeviceAdapter>()?;
            if !Arc::ptr_eq(&adapter.gpu, gpu) {
                return Err(Error::Input("the adapter was loaded on another GPU".to_owned()));
            }
            Ok((rows.clone(), adapter))
        };
        groups.iter().map(group).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any of the adapters has an update for this target.
    pub(super) fn adapts(&self, target: Target) -> bool {
        self.0
            .iter()
            .any(|(_, adapter)| adapter.ranks.get(target_index(target)).is_some_and(|&rank| rank > 0))
    }

    /// The adapter of each of these rows.
    pub(super) fn tables(&self, rows: impl Iterator<Item = usize>) -> Vec<AdapterTable> {
        let table = |row| {
            let group = self.0.get(self.0.partition_point(|(rows, _)| rows.end <= row));
            group.filter(|(rows, _)| rows.contains(&row)).map_or(AdapterTable::default(), |(_, adapter)| {
                AdapterTable::new(adapter.buffer.address(), adapter.ranks.len())
            })
        };
        rows.map(table).collect()
    }
}

/// The most that the ranks of a target's updates may add up to, given its narrower side. A matrix fuses at most four
/// modules, and a rank beyond that width adds nothing that a smaller one could not.
pub(super) fn max_target_rank(width: usize) -> usize {
    4 * width.next_multiple_of(64).min(MAX_RANK)
}

/// Where an adapter's table has the entry for a target.
pub(super) fn target_index(target: Target) -> usize {
    match target {
        Target::Embedding => 0,
        Target::Linear(matrix) => 1 + matrix.0,
    }
}

fn layout(updates: &[Update]) -> AdapterLayout {
    AdapterLayout::new(updates.iter().map(|update| UpdateShape {
        target: target_index(update.target),
        columns: update.inputs,
        outputs: update.outputs.clone(),
        rank: update.rank,
    }))
}
