//! Random inputs for a kernel, and the comparison of its results.

use std::sync::Arc;

use bulkhead_kernels::{DType, Normalization};
use bytemuck::Pod;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::driver::{Address, Buffer, MemoryPool};
use crate::error::Error;
use crate::operand::Operand;
use crate::rows::{NormArgs, NormOutput, RowKernels};
use crate::staged::StagedStream;

/// Why a kernel cannot be used.
pub(super) struct CheckFailure(pub String);

pub(super) struct CheckContext<'a> {
    pub stream: &'a mut StagedStream,
    pub random: StdRng,
    pool: &'a Arc<MemoryPool>,
    /// A check may fail with work still queued, so its buffers live until [`CheckContext::end`].
    buffers: Vec<Arc<Buffer>>,
}

impl From<Error> for CheckFailure {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

impl<'a> CheckContext<'a> {
    pub fn new(pool: &'a Arc<MemoryPool>, stream: &'a mut StagedStream) -> Self {
        Self { stream, random: StdRng::seed_from_u64(0), pool, buffers: Vec::new() }
    }

    pub fn numbers(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.random.random_range(-1.0..1.0)).collect()
    }

    pub fn zeros(&mut self, len_bytes: usize) -> Result<Arc<Buffer>, Error> {
        let buffer = Arc::new(self.pool.zeros(len_bytes)?);
        self.buffers.push(buffer.clone());
        Ok(buffer)
    }

    pub fn array<T: Pod>(&mut self, array: &[T]) -> Result<Arc<Buffer>, Error> {
        let buffer = self.zeros(size_of_val(array))?;
        self.stream.upload(array, buffer.address()).map(|()| buffer)
    }

    /// Random rows for a product to multiply.
    pub fn operand(
        &mut self,
        rows: &RowKernels,
        dtype: DType,
        [tokens, columns]: [usize; 2],
    ) -> Result<Operand, Error> {
        let numbers = self.numbers(tokens * columns);
        let hidden = self.array(&numbers)?.address();
        let output =
            Operand::new(self.zeros(Operand::len_bytes(dtype, tokens, columns))?.address(), dtype, columns);
        let (normalization, null) =
            (Normalization { subtracts_mean: false, epsilon: 1e-5 }, Address::default());
        let norm = NormArgs {
            normalization,
            input: hidden,
            width: columns,
            selected: null,
            weight: hidden,
            bias: null,
            scale: 1.0,
            output: NormOutput::Round(output),
        };
        rows.norm(self.stream, tokens, norm).map(|()| output)
    }

    pub fn read<T: Pod>(&mut self, buffer: &Buffer) -> Result<Vec<T>, Error> {
        self.stream.download(buffer.address(), buffer.len_bytes() / size_of::<T>())
    }

    /// Waits for one check's work, and frees its buffers.
    pub fn end(&mut self) -> Result<(), Error> {
        let result = self.stream.wait();
        self.buffers.clear();
        result
    }
}

/// The tolerance is a share of the largest expected number. NaN fails, and so do expected numbers that are all zero.
pub(super) fn compare(
    what: &str,
    ours: &[f32],
    expected: &[f32],
    tolerance: f32,
) -> Result<(), CheckFailure> {
    let limit = tolerance * expected.iter().fold(0.0, |largest: f32, number| largest.max(number.abs()));
    let agrees = |(ours, expected): &(&f32, &f32)| (*ours - *expected).abs() < limit;
    match ours.iter().zip(expected).find(|pair| !agrees(pair)) {
        Some((ours, expected)) => Err(CheckFailure(format!("{what} gives {ours} where {expected} is right"))),
        None => Ok(()),
    }
}
