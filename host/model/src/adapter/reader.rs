//! Reads an adapter's matrices, and orders their rows and columns as the model does.

use bulkhead_checkpoint::{FusedTensor, Layout, Reader, TensorPart};

use crate::adapter::Update;
use crate::adapter::modules::Placement;
use crate::error::Error;

/// How many copies of an update's numbers in `f32` a read has at once, at most.
const LIVE_COPIES: usize = 4;

/// Gives a back end the weights of an adapter, one update at a time.
pub struct AdapterReader<'a> {
    /// What there is to read.
    pub updates: &'a [Update],
    pub(super) sources: &'a [UpdateSource],
    pub(super) reader: Reader<'a>,
}

/// The two matrices of an [`Update`], row after row. Every number is finite, and none is scaled.
pub struct Factors {
    /// `rank` rows of `inputs` numbers.
    pub a: Vec<f32>,
    /// A row of `rank` numbers for each output.
    pub b: Vec<f32>,
}

/// Where an update is in the adapter's file.
#[derive(Debug)]
pub(super) struct UpdateSource {
    pub a: FusedTensor,
    pub b: FusedTensor,
    placement: Placement,
}

impl UpdateSource {
    pub(super) fn new([a, b]: [String; 2], rank: usize, placement: Placement) -> Self {
        let matrix = |name, rows, columns| FusedTensor {
            parts: vec![TensorPart::new(name, rows)],
            columns,
            stays_float: true,
        };
        Self { a: matrix(a, rank, placement.inputs), b: matrix(b, placement.outputs.len(), rank), placement }
    }
}

impl AdapterReader<'_> {
    /// Reads the update with this index.
    pub fn read(&self, index: usize) -> Result<Factors, Error> {
        let UpdateSource { a, b, placement } = &self.sources[index];
        let (mut a, mut b) = (self.reader.read_f32(a)?, self.reader.read_f32(b)?);
        let rank = self.updates[index].rank;
        a.chunks_mut(placement.inputs).for_each(|row| reorder(placement.input_layout, 1, row));
        reorder(placement.output_layout, rank, &mut b[placement.plain_outputs * rank..]);
        Ok(Factors { a, b })
    }

    /// The most memory that [`AdapterReader::read`] takes, with its result.
    pub(super) fn scratch_bytes(updates: &[Update]) -> u64 {
        let largest = updates.iter().map(Update::element_count).max().unwrap_or(0);
        (LIVE_COPIES * largest * size_of::<f32>()) as u64
    }
}

/// Puts rows of `width` numbers, which are in the order of `layout`, into the model's order.
fn reorder(layout: Layout, width: usize, numbers: &mut [f32]) {
    if layout == Layout::Plain {
        return;
    }
    let (stored, rows) = (numbers.to_vec(), numbers.len() / width);
    for (row, out) in numbers.chunks_mut(width).enumerate() {
        out.copy_from_slice(&stored[layout.stored_row(rows, row) * width..][..width]);
    }
}
