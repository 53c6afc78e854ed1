//! Reading weights, in parallel and a few rows at a time.
//!
//! Files are read and never mapped, because touching a mapped file that was cut short kills the process.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::thread;

use bulkhead_kernels::{Block, PANEL_ROWS};

use super::tensors::Tensors;
use crate::decoder::{Stack, Weights, lock};
use crate::{DType, Error, files};

/// More threads than this do not get more out of a disk or the page cache.
const MAX_THREADS: usize = 8;

/// One read. It is still in the nearest caches when it is repacked.
const READ_BYTES: usize = 128 << 10;

/// What a thread claims at once: several huge pages, so that two threads seldom fault on the same one.
const JOB_BYTES: usize = 16 << 20;

/// Allows for a thread's stack and for the lists of jobs and tensors.
const THREAD_OVERHEAD_BYTES: usize = 1 << 20;

pub(crate) struct Reader<'a> {
    tensors: &'a Tensors,
    files: Vec<File>,
    /// What matrices are rounded to.
    pub dtype: DType,
    threads: usize,
}

/// Rows of a matrix from `first_row` on, and where they go.
struct Job<'a> {
    stack: &'a Stack,
    first_row: usize,
    target: &'a mut [u8],
}

impl<'a> Reader<'a> {
    pub(super) fn open(tensors: &'a Tensors, dtype: DType, threads: usize) -> Result<Self, Error> {
        let files = tensors.shards.iter().map(|shard| Ok(files::open_within(&shard.path, u64::MAX)?.0));
        Ok(Self {
            tensors,
            files: files.collect::<Result<_, Error>>()?,
            dtype,
            threads: threads.min(MAX_THREADS),
        })
    }

    /// The most memory that a reader uses beside its targets.
    pub(super) fn scratch_bytes(weights: &Weights, threads: usize) -> u64 {
        let buffer_bytes = Block::resident_bytes(buffer_bytes(weights.matrices.iter()));
        (threads.min(MAX_THREADS) * (2 * buffer_bytes + THREAD_OVERHEAD_BYTES)) as u64
    }

    /// Reads each matrix into its target, which has numbers of `target_dtype`. `place` gets runs of
    /// rows in `self.dtype`, whole panels but for the last, with the matching part of the target.
    pub(crate) fn fill(
        &self,
        targets: Vec<(&Stack, &mut [u8])>,
        target_dtype: DType,
        place: impl Fn(&Stack, &[u8], &mut [u8]) + Sync,
    ) -> Result<(), Error> {
        let buffer_bytes = buffer_bytes(targets.iter().map(|(stack, _)| *stack));
        let jobs = Mutex::new(targets.into_iter().flat_map(|(stack, target)| {
            let row_bytes = stack.columns * target_dtype.size_bytes();
            let rows = whole_panels(JOB_BYTES, row_bytes);
            target.chunks_mut(rows * row_bytes).enumerate().map(move |(i, target)| Job {
                stack,
                first_row: i * rows,
                target,
            })
        }));
        let next_job = || lock(&jobs).next();

        let work = || {
            let buffer = || Block::new(buffer_bytes).map_err(Error::no_memory);
            let (mut rounded, mut stored) = (buffer()?, buffer()?);
            while let Some(Job { stack, first_row, target }) = next_job() {
                let run_rows = whole_panels(READ_BYTES, stack.columns * self.dtype.size_bytes());
                let target_row_bytes = stack.columns * target_dtype.size_bytes();
                let runs = target.chunks_mut(run_rows * target_row_bytes);
                for (start, target) in (first_row..stack.rows()).step_by(run_rows).zip(runs) {
                    let rows = start..stack.rows().min(start + target.len() / target_row_bytes);
                    let rounded =
                        &mut rounded.get_mut()[..rows.len() * stack.columns * self.dtype.size_bytes()];
                    self.read_rows(stack, rows, stored.get_mut(), rounded)?;
                    place(stack, rounded, target);
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let spawn = |_| thread::Builder::new().name("load".to_owned()).spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..self.threads).filter_map(spawn).collect();
            helpers.into_iter().fold(work(), |result, helper| {
                result.and(
                    helper
                        .join()
                        .unwrap_or_else(|_| Err(Error::Internal("a loading thread panicked".to_owned()))),
                )
            })
        })
    }

    /// Every vector, at the precision that the checkpoint has.
    pub(crate) fn vectors(&self, weights: &Weights) -> Result<Vec<Vec<f32>>, Error> {
        let read = |(name, len): &(String, usize)| {
            let (mut numbers, mut stored) = (vec![0.0; *len], vec![0; len * size_of::<f32>()]);
            self.read(name, 0, DType::F32, &mut stored, bytemuck::cast_slice_mut(&mut numbers))?;
            Ok(numbers)
        };
        weights.vectors.iter().map(read).collect()
    }

    fn read_rows(
        &self,
        stack: &Stack,
        rows: Range<usize>,
        stored: &mut [u8],
        out: &mut [u8],
    ) -> Result<(), Error> {
        let row_bytes = stack.columns * self.dtype.size_bytes();
        let mut part_start = 0;
        for (name, part_rows) in &stack.parts {
            let shared = rows.start.max(part_start)..rows.end.min(part_start + part_rows);
            if !shared.is_empty() {
                let out = &mut out[(shared.start - rows.start) * row_bytes..][..shared.len() * row_bytes];
                self.read(name, (shared.start - part_start) * stack.columns, self.dtype, stored, out)?;
            }
            part_start += part_rows;
        }
        Ok(())
    }

    /// Fills `out` with a tensor's numbers from `first` on, by way of `stored` if they need converting.
    fn read(
        &self,
        name: &str,
        first: usize,
        dtype: DType,
        stored: &mut [u8],
        out: &mut [u8],
    ) -> Result<(), Error> {
        let place = self.tensors.places[name];
        let read = |bytes: &mut [u8]| {
            let offset_bytes = place.offset_bytes + (first * place.dtype.size_bytes()) as u64;
            self.files[place.shard].read_exact_at(bytes, offset_bytes).map_err(|cause| {
                Error::in_file(
                    &self.tensors.shards[place.shard].path,
                    format!("cannot read the tensor {name}: {cause}"),
                )
            })
        };
        if place.dtype == dtype {
            return read(out);
        }
        let stored = &mut stored[..out.len() / dtype.size_bytes() * place.dtype.size_bytes()];
        read(stored)?;
        place.dtype.convert(stored, dtype, out);
        Ok(())
    }
}

/// The rows in as many panels as fit in `limit_bytes`, or in one.
fn whole_panels(limit_bytes: usize, row_bytes: usize) -> usize {
    (limit_bytes / (PANEL_ROWS * row_bytes)).max(1) * PANEL_ROWS
}

/// Room for any run of rows in any dtype.
fn buffer_bytes<'a>(stacks: impl Iterator<Item = &'a Stack>) -> usize {
    stacks.map(|stack| PANEL_ROWS * stack.columns * size_of::<f32>()).fold(2 * READ_BYTES, usize::max)
}
