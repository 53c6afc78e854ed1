//! An adapter's weights, packed for Bulkhead's own kernels.

use bulkhead_kernels::{LowRank, LowRankShape, Mapping};
use bulkhead_model::Error;
use bulkhead_model::adapter::{AdapterReader, Factors, Update};

/// Allows for the records of an update, here and in the adapter's checkpoint.
const UPDATE_RECORDS_BYTES: usize = 2 << 10;

pub(crate) struct PackedAdapter {
    /// Every update in order, which is nearly the order in which a pass reads them.
    weights: Mapping,
    updates: Vec<PackedUpdate>,
}

struct PackedUpdate {
    shape: LowRankShape,
    offset_bytes: usize,
    first_output: usize,
}

impl PackedAdapter {
    pub(crate) fn size_bytes(updates: &[Update]) -> usize {
        Mapping::resident_bytes(packed_bytes(updates)) + updates.len() * UPDATE_RECORDS_BYTES
    }

    pub(crate) fn load(reader: &AdapterReader<'_>) -> Result<Self, Error> {
        let mut weights = Mapping::huge(packed_bytes(reader.updates)).map_err(Error::no_memory)?;
        let (mut updates, mut offset_bytes) = (Vec::with_capacity(reader.updates.len()), 0);
        for (index, update) in reader.updates.iter().enumerate() {
            let (Factors { a, b }, shape) = (reader.read(index)?, shape(update));
            shape.pack(&a, &b, update.scale, &mut weights.get_mut()[offset_bytes..]);
            updates.push(PackedUpdate { shape, offset_bytes, first_output: update.outputs.start });
            offset_bytes += shape.size_bytes();
        }
        Ok(Self { weights, updates })
    }

    /// The update with this index.
    pub(crate) fn update(&self, index: usize) -> LowRank<'_> {
        let PackedUpdate { shape, offset_bytes, first_output } = self.updates[index];
        LowRank { shape, packed: &self.weights.get()[offset_bytes..], first_output }
    }
}

fn shape(update: &Update) -> LowRankShape {
    LowRankShape { rank: update.rank, inputs: update.inputs, outputs: update.outputs.len() }
}

fn packed_bytes(updates: &[Update]) -> usize {
    updates.iter().map(|update| shape(update).size_bytes()).sum()
}
