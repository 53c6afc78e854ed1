//! Reading weights, in parallel and a few rows at a time.
//!
//! Files are read and never mapped, because touching a mapped file that was cut short kills the process.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Group, Mapping, PANEL_ROWS};
use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;

use crate::error::Error;
use crate::files;
use crate::fused::{FusedTensor, Layout, TensorPart};
use crate::tensor_info::Location;
use crate::tensors::{Submatrix, TensorSource, Tensors};

/// Few enough that the weights are still in the CPU's caches when they are repacked.
const WEIGHTS_PER_READ: usize = 64 << 10;

/// A column-major tensor takes one system call for each column, so each call covers this many rows.
const COLUMN_MAJOR_ROWS_PER_READ: usize = 128;

/// How much of a target a thread takes at once. A job spans several huge pages, so that two threads seldom
/// fault on the same page.
const JOB_BYTES: usize = 16 << 20;

/// Allows for a thread's stack and for the lists of jobs and tensors.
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
        (threads * (2 * buffer_bytes + THREAD_OVERHEAD_BYTES)) as u64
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
        let (mut numbers, mut stored) =
            (vec![0.0; fused.element_count()], vec![0; fused.element_count() * size_of::<f32>()]);
        self.read_parts(
            fused,
            Encoding::Float(DType::F32),
            0..fused.rows(),
            &mut stored,
            cast_slice_mut(&mut numbers),
        )?;
        Ok(numbers)
    }

    /// For an act-order submatrix, the index of the input that each column multiplies.
    pub fn column_order(&self, submatrix: &Submatrix) -> Result<Option<Vec<u32>>, Error> {
        let part = &submatrix.fused.parts[0];
        match &self.tensors.sources[&part.name] {
            TensorSource::Gptq(gptq) if submatrix.is_act_order => {
                let order =
                    gptq.column_order(&|location, offset_bytes, out| self.read(location, offset_bytes, out));
                order.map(Some).map_err(|cause| self.tensor_error(part, cause))
            }
            _ => Ok(None),
        }
    }

    /// Fills `out` with rows of a fused tensor. Rows that are adjacent in the file are read together.
    fn read_parts(
        &self,
        fused: &FusedTensor,
        encoding: Encoding,
        rows: Range<usize>,
        stored: &mut [u8],
        mut out: &mut [u8],
    ) -> Result<(), Error> {
        let mut part_start = 0;
        for part in &fused.parts {
            let (mut row, end) =
                (rows.start.saturating_sub(part_start), rows.end.saturating_sub(part_start).min(part.rows));
            while row < end {
                let first = part.stored_row(row);
                let count =
                    (row..end).zip(first..).take_while(|&(row, next)| part.stored_row(row) == next).count();
                let run;
                (run, out) = out.split_at_mut(count * encoding.row_bytes(fused.columns));
                self.read_contiguous(part, fused.columns, first..first + count, encoding, stored, run)
                    .map_err(|cause| self.tensor_error(part, cause))?;
                row += count;
            }
            part_start += part.rows;
        }
        Ok(())
    }

    /// Fills `out` with rows that are adjacent in the file. Rows that need converting pass through `stored`.
    fn read_contiguous(
        &self,
        part: &TensorPart,
        columns: usize,
        rows: Range<usize>,
        encoding: Encoding,
        stored: &mut [u8],
        out: &mut [u8],
    ) -> Result<(), String> {
        match self.tensors.sources[&part.name] {
            TensorSource::Floats(location, dtype) if encoding == Encoding::Float(dtype) => {
                self.read_floats(location, dtype, part, columns, rows, out)?;
                return check_finite(dtype.are_finite(out));
            }
            TensorSource::Floats(location, dtype) => {
                let stored = &mut stored[..rows.len() * columns * dtype.size_bytes()];
                self.read_floats(location, dtype, part, columns, rows, stored)?;
                check_finite(dtype.are_finite(stored))?;
                if let Encoding::Float(to) = encoding {
                    dtype.convert(stored, to, out);
                    let too_large =
                        || format!("it has a number that is too large for {to}; choose another `dtype`");
                    return to.are_finite(out).then_some(()).ok_or_else(too_large);
                }
                let groups = stored.chunks(GROUP_COLUMNS * dtype.size_bytes()).zip(cast_slice_mut(out));
                groups.for_each(|(numbers, group)| *group = Group::q8(dtype, numbers));
            }
            TensorSource::Blocks(location, blocks) => {
                let stored = &mut stored[..rows.len() * blocks.row_bytes(columns)];
                self.read(location, rows.start * blocks.row_bytes(columns), stored)?;
                blocks.decode(stored, cast_slice_mut(out));
            }
            TensorSource::Gptq(ref gptq) => {
                let read = |location, offset_bytes, out: &mut [u8]| self.read(location, offset_bytes, out);
                gptq.read(&read, rows, cast_slice_mut(stored), cast_slice_mut(out))?;
            }
        }
        check_finite(cast_slice(out).iter().all(Group::is_finite))
    }

    fn read_floats(
        &self,
        location: Location,
        dtype: DType,
        part: &TensorPart,
        columns: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), String> {
        let size_bytes = dtype.size_bytes();
        if part.layout != Layout::Transposed {
            return self.read(location, rows.start * columns * size_bytes, out);
        }
        let mut strip = vec![0; rows.len() * size_bytes];
        for column in 0..columns {
            self.read(location, (column * part.rows + rows.start) * size_bytes, &mut strip)?;
            for (number, row) in strip.chunks(size_bytes).zip(out.chunks_mut(columns * size_bytes)) {
                row[column * size_bytes..][..size_bytes].copy_from_slice(number);
            }
        }
        Ok(())
    }

    fn read(&self, location: Location, offset_bytes: usize, out: &mut [u8]) -> Result<(), String> {
        self.files[location.file]
            .read_exact_at(out, location.offset_bytes + offset_bytes as u64)
            .map_err(|cause| cause.to_string())
    }

    fn tensor_error(&self, part: &TensorPart, cause: String) -> Error {
        let file = match &self.tensors.sources[&part.name] {
            TensorSource::Floats(location, _) | TensorSource::Blocks(location, _) => location.file,
            TensorSource::Gptq(gptq) => gptq.file(),
        };
        Error::in_file(
            &self.tensors.files[file].path,
            format!("cannot read the tensor {}: {cause}", part.name),
        )
    }
}

fn check_finite(is_finite: bool) -> Result<(), String> {
    if is_finite { Ok(()) } else { Err("it holds NaN or infinity, so the checkpoint is damaged".to_owned()) }
}

/// Rounds down to a whole number of panels, but to at least one panel.
fn round_to_panels(rows: usize) -> usize {
    (rows / PANEL_ROWS).max(1) * PANEL_ROWS
}

fn rows_per_read(submatrix: &Submatrix) -> usize {
    if submatrix.is_column_major {
        COLUMN_MAJOR_ROWS_PER_READ
    } else {
        round_to_panels(WEIGHTS_PER_READ / submatrix.fused.columns)
    }
}

/// The size of a buffer that holds one read of any of these submatrices, in any encoding.
fn buffer_bytes<'a>(submatrices: impl Iterator<Item = &'a Submatrix>) -> usize {
    submatrices
        .map(|submatrix| rows_per_read(submatrix) * submatrix.fused.columns * size_of::<f32>())
        .max()
        .unwrap_or(0)
}
