//! A candle device, and the threads that go with it.

use std::sync::{Arc, OnceLock};

use bulkhead_kernels::cuda::{Charge, Gpu, Kernel, is_out_of_memory};
use bulkhead_kernels::{map_large_allocations, trim_heap};
use candle_core::Tensor;

use super::{KernelCheck, check};
use crate::checkpoint::{Band, Reader};
use crate::logits::Place;
use crate::{Error, Row};

/// A candle device, and the threads that its CPU operations run on.
pub(crate) struct Device {
    /// Without one, tensors are in host memory.
    gpu: Option<Gpu>,
    checks: OnceLock<Vec<KernelCheck>>,
    pool: rayon::ThreadPool,
}

impl Device {
    pub(crate) fn cpu(threads: usize) -> Result<Self, Error> {
        map_large_allocations();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|i| format!("compute-{i}"))
            .build();
        let pool =
            pool.map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self { gpu: None, checks: OnceLock::new(), pool })
    }

    pub(crate) fn on(gpu: Gpu, threads: usize) -> Result<Arc<Self>, Error> {
        let device = Arc::new(Self { gpu: Some(gpu), ..Self::cpu(threads)? });
        if let Some(gpu) = device.gpu().filter(|gpu| gpu.has_kernels()) {
            _ = device.checks.set(device.in_turn(|| check::run(&device, gpu))?);
            device.trim();
        }
        Ok(device)
    }

    pub(crate) fn checks(&self) -> &[KernelCheck] {
        self.checks.get().map_or(&[], Vec::as_slice)
    }

    /// The GPU, if this kernel has passed its check there.
    pub(crate) fn with_kernel(&self, kernel: Kernel) -> Option<&Gpu> {
        self.gpu()
            .filter(|_| self.checks().iter().any(|check| check.kernel == kernel && check.fault.is_none()))
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    pub(crate) fn trim(&self) {
        if let Some(Err(cause)) = self.gpu().map(Gpu::trim) {
            tracing::warn!("cannot hand memory back to the GPU's driver: {cause}");
        }
    }

    /// To be held beside tensors of this size.
    pub(crate) fn hold(&self, bytes: usize) -> Result<Hold, Error> {
        self.gpu().map(|gpu| gpu.charge(bytes)).transpose().map(Hold).map_err(failed)
    }

    /// Lends a vector of logits, which stays where it is on a GPU.
    pub(crate) fn with_row(
        self: &Arc<Self>,
        logits: &Tensor,
        f: impl FnOnce(Row<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.gpu {
            Some(_) => f(Row(Place::Device(self, logits))),
            None => f(Row(Place::Host(&logits.to_vec1().map_err(failed)?))),
        }
    }

    /// Runs `f` while no other thread computes on a GPU.
    pub(crate) fn in_turn<T>(&self, f: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let _turn = self.gpu().map(Gpu::take_turn).transpose().map_err(failed)?;
        f()
    }

    pub(crate) fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Runs `f`, which allocates and copies, beside any pass but a warm-up.
    pub(crate) fn allocating<T>(&self, f: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let _unmeasured = self.gpu().map(Gpu::unmeasured);
        f()
    }

    /// A matrix in `f32`, whatever its bands are encoded in.
    pub(crate) fn matrix(&self, bands: &[Band], reader: &Reader<'_>) -> Result<Tensor, Error> {
        let (mut numbers, len) = (Vec::new(), bands.iter().map(|band| band.stack.len()).sum());
        numbers.try_reserve_exact(len).map_err(|cause| Error::no_memory(cause.into()))?;
        for band in bands {
            let (start, columns) = (numbers.len(), band.stack.columns);
            numbers.resize(start + band.stack.len(), 0.0f32);
            reader.fill(
                vec![(band, bytemuck::cast_slice_mut(&mut numbers[start..]))],
                |_| columns * size_of::<f32>(),
                |_, rows, out| band.encoding.widen(rows, bytemuck::cast_slice_mut(out)),
            )?;
            let Some(order) = reader.column_order(band)? else { continue };
            for row in numbers[start..].chunks_mut(columns) {
                order.iter().zip(row.to_vec()).for_each(|(&column, number)| row[column as usize] = number);
            }
        }
        self.allocating(|| self.run(|device| Tensor::from_vec(numbers, ((), bands[0].stack.columns), device)))
    }

    pub(crate) fn vector(&self, numbers: Vec<f32>) -> Result<Tensor, Error> {
        self.allocating(|| self.run(|device| Tensor::new(numbers, device)))
    }

    pub(crate) fn run<T: Send>(
        &self,
        f: impl FnOnce(&candle_core::Device) -> candle_core::Result<T> + Send,
    ) -> Result<T, Error> {
        match self.gpu().map_or(&candle_core::Device::Cpu, Gpu::device) {
            device if device.is_cpu() => self.pool.install(|| f(device)),
            device => f(device),
        }
        .map_err(failed)
    }
}

pub(crate) fn failed(cause: candle_core::Error) -> Error {
    if is_out_of_memory(&cause) {
        Error::OutOfDeviceMemory
    } else {
        Error::Internal(format!("candle failed: {cause}"))
    }
}

/// Gives back the memory of the tensors that are declared before it. On a GPU that is a charge. On the
/// host they live on the heap, which keeps what is freed unless it is told not to.
pub(crate) struct Hold(Option<Charge>);

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.is_none() {
            trim_heap();
        }
    }
}
