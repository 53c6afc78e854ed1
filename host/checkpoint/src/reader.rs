//! Reading weights, in parallel and a few rows at a time.
//!
//! Files are read and never mapped, because touching a mapped file that was cut short kills the process.

use std::fs::File;
use std::ops::Range;
use std::thread;

use bulkhead_kernels::{DType, Encoding, Mapping, PANEL_ROWS};
use bytemuck::cast_slice_mut;
use parking_lot::Mutex;

use crate::error::Error;
use crate::files;
use crate::fused::{FusedTensor, TensorPart};
use crate::tensors::{Submatrix, Tensors};

/// Few enough that the weights are still in the CPU's caches when they are repacked.
const WEIGHTS_PER_READ: usize = 64 << 10;

/// Bounds the list of rows, however narrow a matrix is.
const MAX_ROWS_PER_READ: usize = 4 << 10;

/// A column-major tensor takes one system call for each column, so each call covers this many rows.
const COLUMN_MAJOR_ROWS_PER_READ: usize = 128;

/// A column-major stack of experts is most of a very large model, so its reads are worth larger buffers. Each covers
/// a quarter of an expert, up to this many weights.
const MAX_STACKED_WEIGHTS_PER_READ: usize = 2 << 20;

/// How much of a target a thread takes at once. A job spans several huge pages, so that two threads seldom
/// fault on the same page.
const JOB_BYTES: usize = 16 << 20;

/// Allows for a thread's stack, for the lists of jobs and rows, and for a window onto a file.
const THREAD_OVERHEAD_BYTES: usize = 1 << 20;

/// Copies the weights of checked tensors out of their files.
pub struct Reader<'a> {
    tensors: &'a Tensors,
    files: Vec<File>,
    /// The submatrices of each matrix.
    pub submatrices: &'a [Vec<Submatrix>],
    threads: usize,
}

/// Rows of a submatrix from `first_row` on, and where they go.
struct Job<'a> {
    submatrix: &'a Submatrix,
    first_row: usize,
    target: &'a mut [u8],
}

impl<'a> Reader<'a> {
    /// Opens the files. `submatrices` has an entry for each matrix that will be read.
    pub fn open(
        tensors: &'a Tensors,
        submatrices: &'a [Vec<Submatrix>],
        threads: usize,
    ) -> Result<Self, Error> {
        let files = tensors.files.iter().map(|file| Ok(files::open_within(&file.path, u64::MAX)?.0));
        Ok(Self { tensors, files: files.collect::<Result<_, Error>>()?, submatrices, threads })
    }

    /// The most memory that a reader uses beside its targets.
    pub fn scratch_bytes(submatrices: &[Vec<Submatrix>], threads: usize) -> u64 {
        let buffer_bytes = Mapping::resident_bytes(buffer_bytes(submatrices.iter().flatten()));
        // Each thread has two buffers, and a read's scales, zero points and column order take less than half of a third.
        (threads * (2 * buffer_bytes + buffer_bytes / 2 + THREAD_OVERHEAD_BYTES)) as u64
    }

    /// Reads each submatrix into its target, in which a row takes `row_bytes`. `repack` is called with a few
    /// rows in the submatrix's encoding, and with the part of the target where they belong. Every call but the
    /// last for a submatrix gets whole panels.
    pub fn read_into(
        &self,
        targets: Vec<(&Submatrix, &mut [u8])>,
        row_bytes: impl Fn(&Submatrix) -> usize + Sync,
        repack: impl Fn(&Submatrix, &[u8], &mut [u8]) + Sync,
    ) -> Result<(), Error> {
        let buffer_bytes = buffer_bytes(targets.iter().map(|(submatrix, _)| *submatrix));
        let jobs = Mutex::new(targets.into_iter().flat_map(|(submatrix, target)| {
            let rows = round_to_panels(JOB_BYTES / row_bytes(submatrix));
            let jobs = target.chunks_mut(rows * row_bytes(submatrix)).enumerate();
            jobs.map(move |(i, target)| Job { submatrix, first_row: i * rows, target })
        }));
        let next_job = || jobs.lock().next();

        let work = || {
            let buffer = || Mapping::new(buffer_bytes).map_err(Error::no_memory);
            let (mut encoded, mut stored) = (buffer()?, buffer()?);
            while let Some(Job {
                submatrix: submatrix @ Submatrix { fused, encoding, .. },
                first_row,
                target,
            }) = next_job()
            {
                let runs = target.chunks_mut(rows_per_read(submatrix) * row_bytes(submatrix));
                for (start, target) in (first_row..fused.rows()).step_by(rows_per_read(submatrix)).zip(runs) {
                    let rows = start..fused.rows().min(start + target.len() / row_bytes(submatrix));
                    let encoded = &mut encoded.get_mut()[..rows.len() * encoding.row_bytes(fused.columns)];
                    self.read_parts(fused, *encoding, rows, stored.get_mut(), encoded)?;
                    repack(submatrix, encoded, target);
                }
            }
            Ok(())
        };
        self.in_parallel(work)
    }

    /// Allocates the scratch buffer that [`Reader::read_rows`] needs.
    pub fn scratch(&self) -> Result<Mapping, Error> {
        Mapping::new(buffer_bytes(self.submatrices.iter().flatten())).map_err(Error::no_memory)
    }

    /// Fills `out` with rows of a submatrix, in its encoding.
    pub fn read_rows(
        &self,
        submatrix: &Submatrix,
        first_row: usize,
        scratch: &mut Mapping,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let row_bytes = submatrix.encoding.row_bytes(submatrix.fused.columns);
        let runs = (first_row..)
            .step_by(rows_per_read(submatrix))
            .zip(out.chunks_mut(rows_per_read(submatrix) * row_bytes));
        for (start, out) in runs {
            self.read_parts(
                &submatrix.fused,
                submatrix.encoding,
                start..start + out.len() / row_bytes,
                scratch.get_mut(),
                out,
            )?;
        }
        Ok(())
    }

    /// Runs `work` on each of the reader's threads.
    pub fn in_parallel<E: From<Error> + Send>(
        &self,
        work: impl Fn() -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let work = &work;
        thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let spawn = |_| thread::Builder::new().name("load".to_owned()).spawn_scoped(scope, work).ok();
            let workers: Vec<_> = (1..self.threads).filter_map(spawn).collect();
            workers.into_iter().fold(work(), |result, worker| {
                result.and(
                    worker.join().unwrap_or_else(|_| {
                        Err(Error::Internal("a loading thread panicked".to_owned()).into())
                    }),
                )
            })
        })
    }

    /// Reads a whole small tensor, such as a norm's weight.
    pub fn read_f32(&self, fused: &FusedTensor) -> Result<Vec<f32>, Error> {
        let mut numbers = vec![0.0; fused.element_count()];
        let mut rest = &mut numbers[..];
        for part in &fused.parts {
            let out;
            (out, rest) = rest.split_at_mut(part.rows * fused.columns);
            self.read_part_f32(part, fused.columns, out).map_err(|cause| self.tensor_error(part, cause))?;
        }
        Ok(numbers)
    }

    /// For an act-order submatrix, the index of the input that each column multiplies.
    pub fn column_order(&self, submatrix: &Submatrix) -> Result<Option<Vec<u32>>, Error> {
        let part = &submatrix.fused.parts[0];
        self.tensors.sources[part].column_order(&self.files).map_err(|cause| self.tensor_error(part, cause))
    }

    /// Fills `out` with rows of a fused tensor.
    fn read_parts(
        &self,
        fused: &FusedTensor,
        encoding: Encoding,
        rows: Range<usize>,
        scratch: &mut [u8],
        mut out: &mut [u8],
    ) -> Result<(), Error> {
        let mut part_start = 0;
        for part in &fused.parts {
            let wanted =
                rows.start.saturating_sub(part_start)..rows.end.saturating_sub(part_start).min(part.rows);
            part_start += part.rows;
            if wanted.is_empty() {
                continue;
            }
            let stored_rows = Vec::from_iter(wanted.map(|row| part.stored_row(row)));
            let run;
            (run, out) = out.split_at_mut(stored_rows.len() * encoding.row_bytes(fused.columns));
            self.tensors.sources[part]
                .read(&self.files, &stored_rows, encoding, scratch, run)
                .map_err(|cause| self.tensor_error(part, cause))?;
        }
        Ok(())
    }

    /// Reads all the rows in the file's order, and then puts them in the caller's.
    fn read_part_f32(&self, part: &TensorPart, columns: usize, out: &mut [f32]) -> Result<(), String> {
        let source = &self.tensors.sources[part];
        let (encoding, [rows, stored_columns]) = match source.quant() {
            Some(quant) => (Encoding::Quantized(quant), part.quantized_shape(columns)),
            None => (Encoding::Float(DType::F32), [part.rows, columns]),
        };
        // These are vectors of `f32` for the sake of their alignment.
        let (mut stored, mut encoded) = (vec![0.0f32; out.len()], vec![0.0f32; out.len()]);
        let encoded = &mut cast_slice_mut(&mut encoded)[..rows * encoding.row_bytes(stored_columns)];
        source.read(&self.files, &Vec::from_iter(0..rows), encoding, cast_slice_mut(&mut stored), encoded)?;
        encoding.dequantize(encoded, &mut stored);
        if let Some(order) = source.column_order(&self.files)? {
            restore_column_order(&order, &mut stored);
        }
        for (row, out) in out.chunks_mut(columns).enumerate() {
            out.copy_from_slice(&stored[part.stored_row(row) * columns..][..columns]);
        }
        Ok(())
    }

    fn tensor_error(&self, part: &TensorPart, cause: String) -> Error {
        let file = &self.tensors.files[self.tensors.sources[part].array().location.file];
        Error::in_file(&file.path, format!("cannot read the tensor {}: {cause}", part.name))
    }
}

/// Undoes a [column order](Reader::column_order) in each of some rows.
pub fn restore_column_order(order: &[u32], rows: &mut [f32]) {
    for row in rows.chunks_mut(order.len()) {
        order.iter().zip(row.to_vec()).for_each(|(&column, number)| row[column as usize] = number);
    }
}

/// Rounds down to a whole number of panels, but to at least one panel.
fn round_to_panels(rows: usize) -> usize {
    (rows / PANEL_ROWS).max(1) * PANEL_ROWS
}

fn rows_per_read(submatrix: &Submatrix) -> usize {
    let fused = &submatrix.fused;
    let rows = match submatrix.is_column_major {
        true if fused.parts[0].stack.is_some() => (fused.rows() / 4)
            .min(MAX_STACKED_WEIGHTS_PER_READ / fused.columns)
            .max(COLUMN_MAJOR_ROWS_PER_READ),
        true => COLUMN_MAJOR_ROWS_PER_READ,
        false => WEIGHTS_PER_READ / fused.columns,
    };
    round_to_panels(rows.min(MAX_ROWS_PER_READ))
}

/// The size of a buffer that holds one read of any of these submatrices, in any encoding.
fn buffer_bytes<'a>(submatrices: impl Iterator<Item = &'a Submatrix>) -> usize {
    submatrices
        .map(|submatrix| rows_per_read(submatrix) * submatrix.fused.columns * size_of::<f32>())
        .max()
        .unwrap_or(0)
}
