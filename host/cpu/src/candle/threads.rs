//! candle's CPU device, and the threads that go with it.

use bulkhead_checkpoint::{Reader, Submatrix, restore_column_order};
use bulkhead_kernels::{map_large_allocations, trim_heap};
use bulkhead_model::Error;
use candle_core::Tensor;

/// The threads that candle's operations run on.
pub(crate) struct CandleThreads {
    pool: rayon::ThreadPool,
}

impl CandleThreads {
    pub(crate) fn new(threads: usize) -> Result<Self, Error> {
        map_large_allocations();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|i| format!("compute-{i}"))
            .build();
        let pool =
            pool.map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self { pool })
    }

    pub(crate) fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Reads a matrix into `f32`, whatever its submatrices are encoded in.
    pub(crate) fn read_matrix(
        &self,
        submatrices: &[Submatrix],
        reader: &Reader<'_>,
    ) -> Result<Tensor, Error> {
        let (mut numbers, len) =
            (Vec::new(), submatrices.iter().map(|submatrix| submatrix.fused.element_count()).sum());
        numbers.try_reserve_exact(len).map_err(|cause| Error::no_memory(cause.into()))?;
        for submatrix in submatrices {
            let (start, columns) = (numbers.len(), submatrix.fused.columns);
            numbers.resize(start + submatrix.fused.element_count(), 0.0f32);
            reader.read_into(
                vec![(submatrix, bytemuck::cast_slice_mut(&mut numbers[start..]))],
                |_| columns * size_of::<f32>(),
                |_, rows, out| submatrix.encoding.dequantize(rows, bytemuck::cast_slice_mut(out)),
            )?;
            if let Some(order) = reader.column_order(submatrix)? {
                restore_column_order(&order, &mut numbers[start..]);
            }
        }
        self.run(|device| Tensor::from_vec(numbers, ((), submatrices[0].fused.columns), device))
    }

    pub(crate) fn vector(&self, numbers: Vec<f32>) -> Result<Tensor, Error> {
        self.run(|device| Tensor::new(numbers, device))
    }

    pub(crate) fn run<T: Send>(
        &self,
        f: impl FnOnce(&candle_core::Device) -> candle_core::Result<T> + Send,
    ) -> Result<T, Error> {
        let result = self.pool.install(|| f(&candle_core::Device::Cpu));
        result.map_err(|cause| Error::Internal(format!("candle failed: {cause}")))
    }
}

/// Trims the heap when it is dropped. Tensors live on the heap, which otherwise keeps what is freed. As the last
/// field of a struct, it returns the memory of the fields before it.
pub(crate) struct TrimHeapOnDrop;

impl Drop for TrimHeapOnDrop {
    fn drop(&mut self) {
        trim_heap();
    }
}
