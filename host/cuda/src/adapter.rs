//! How an adapter lies in its one buffer. `adapters.cu` reads it.
//!
//! The buffer starts with a table, which has an entry for each target. After that come the list of updates, every A,
//! and every B. All three are in the order of the targets, so the A of a target's updates form one taller matrix.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::driver::Address;
use crate::error::Error;
use crate::staged::StagedStream;

/// Ranks are padded with zeros to a multiple of this.
const PANEL_RANKS: usize = 8;

/// The rows of A are padded with zeros to a multiple of this.
const STEP_COLUMNS: usize = 16;

/// The sizes of what an adapter adds to one of the modules that are fused in a matrix.
#[derive(Clone)]
pub struct UpdateShape {
    /// The index of the matrix's entry in the table.
    pub target: usize,
    /// The width of its input.
    pub columns: usize,
    /// The module's rows of the matrix.
    pub outputs: Range<usize>,
    /// The rows of A, and the columns of B.
    pub rank: usize,
}

/// Where everything is in the buffer.
pub struct AdapterLayout {
    updates: Vec<PlacedUpdate>,
    targets: usize,
    len_bytes: usize,
}

struct PlacedUpdate {
    shape: UpdateShape,
    a_at_bytes: usize,
    b_at_bytes: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TargetUpdates {
    a: Address,
    list: Address,
    len: u32,
    rank: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Update {
    b: Address,
    first_output: u32,
    outputs: u32,
    first_rank: u32,
    rank: u32,
}

impl UpdateShape {
    fn padded_rank(&self) -> usize {
        self.rank.next_multiple_of(PANEL_RANKS)
    }

    fn padded_columns(&self) -> usize {
        self.columns.next_multiple_of(STEP_COLUMNS)
    }
}

impl AdapterLayout {
    /// The shapes must be sorted by target.
    pub fn new(shapes: impl IntoIterator<Item = UpdateShape>) -> Self {
        let place = |shape| PlacedUpdate { shape, a_at_bytes: 0, b_at_bytes: 0 };
        let mut updates = Vec::from_iter(shapes.into_iter().map(place));
        assert!(updates.is_sorted_by_key(|update| update.shape.target));
        let targets = updates.last().map_or(0, |last| last.shape.target + 1);

        let tables_bytes = targets * size_of::<TargetUpdates>() + updates.len() * size_of::<Update>();
        let mut len_bytes = tables_bytes.next_multiple_of(STEP_COLUMNS * size_of::<f32>());
        for PlacedUpdate { shape, a_at_bytes, .. } in &mut updates {
            *a_at_bytes = len_bytes;
            len_bytes += shape.padded_rank() * shape.padded_columns() * size_of::<f32>();
        }
        for PlacedUpdate { shape, b_at_bytes, .. } in &mut updates {
            *b_at_bytes = len_bytes;
            len_bytes += shape.outputs.len() * shape.padded_rank() * size_of::<f32>();
        }
        Self { updates, targets, len_bytes }
    }

    /// The length of the buffer.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The most host memory that [`AdapterLayout::upload_update`] takes.
    pub fn padding_scratch_bytes(&self) -> usize {
        let shapes = self.updates.iter().map(|update| &update.shape);
        let lens = shapes.map(|shape| shape.padded_rank() * shape.padded_columns().max(shape.outputs.len()));
        lens.max().unwrap_or(0) * size_of::<f32>()
    }

    /// For each entry of the table, the sum of the padded ranks of its updates.
    pub fn ranks(&self) -> Vec<usize> {
        let mut ranks = vec![0; self.targets];
        self.updates.iter().for_each(|PlacedUpdate { shape, .. }| ranks[shape.target] += shape.padded_rank());
        ranks
    }

    /// Queues the copy of all but the weights to the buffer at `start`.
    pub fn upload_tables(&self, stream: &mut StagedStream, start: Address) -> Result<(), Error> {
        let list_start = start.at::<TargetUpdates>(self.targets);
        let (mut entries, mut list) = (vec![TargetUpdates::zeroed(); self.targets], Vec::new());
        for PlacedUpdate { shape, a_at_bytes, b_at_bytes } in &self.updates {
            let (entry, rank) = (&mut entries[shape.target], shape.padded_rank() as u32);
            if entry.len == 0 {
                (entry.a, entry.list) = (start.at::<u8>(*a_at_bytes), list_start.at::<Update>(list.len()));
            }
            list.push(Update {
                b: start.at::<u8>(*b_at_bytes),
                first_output: shape.outputs.start as u32,
                outputs: shape.outputs.len() as u32,
                first_rank: entry.rank,
                rank,
            });
            entry.len += 1;
            entry.rank += rank;
        }
        stream.upload(&entries, start)?;
        stream.upload(&list, list_start)
    }

    /// Queues the copy of one update's A and B, each row after row, to a buffer that started as zeros.
    pub fn upload_update(
        &self,
        stream: &mut StagedStream,
        start: Address,
        index: usize,
        [a, b]: [&[f32]; 2],
    ) -> Result<(), Error> {
        let PlacedUpdate { ref shape, a_at_bytes, b_at_bytes } = self.updates[index];
        assert_eq!([a.len(), b.len()], [shape.columns, shape.outputs.len()].map(|len| len * shape.rank));
        stream.upload(&pad_rows(a, shape.columns, shape.padded_columns()), start.at::<u8>(a_at_bytes))?;
        stream.upload(&pad_rows(b, shape.rank, shape.padded_rank()), start.at::<u8>(b_at_bytes))
    }
}

fn pad_rows(rows: &[f32], width: usize, padded_width: usize) -> Cow<'_, [f32]> {
    if width == padded_width {
        return rows.into();
    }
    let mut padded = vec![0.0; rows.len() / width * padded_width];
    for (target, row) in padded.chunks_mut(padded_width).zip(rows.chunks(width)) {
        target[..width].copy_from_slice(row);
    }
    padded.into()
}
