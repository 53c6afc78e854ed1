//! The device and the threads that all models compute on.

use std::sync::Arc;

use bulkhead_kernels::cuda::{Charge, Gpu, Launcher};
use bulkhead_kernels::{Kernels, Pool};

use crate::backend::candle::{Device, failed};
use crate::{DeviceMemory, Error, Isa, KernelCheck};

/// The most that a [`Runtime`] takes.
pub const MAX_THREADS: usize = 1024;

/// Which implementation of the forward pass to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BackendKind {
    /// Bulkhead's own kernels.
    Cpu,
    /// Plain tensor operations.
    Candle,
}

/// A back end and its threads. Clones share them.
#[derive(Clone)]
pub struct Runtime(pub(crate) Compute);

#[derive(Clone)]
pub(crate) enum Compute {
    Cpu(Arc<Kernels>),
    Candle(Arc<Device>),
}

impl Runtime {
    /// Starts the threads. The `cpu` back end counts the caller of a forward pass as one of them.
    pub fn new(backend: BackendKind, threads: usize) -> Result<Runtime, Error> {
        let isa = Isa::chosen().map_err(|cause| Error::Input(cause.to_owned()))?;
        match backend {
            BackendKind::Cpu => Self::with_isa(isa, threads),
            BackendKind::Candle => Ok(Self(Compute::Candle(Arc::new(Device::cpu(checked(threads)?)?)))),
        }
    }

    /// The `cpu` back end on an instruction set of the caller's choice.
    pub fn with_isa(isa: Isa, threads: usize) -> Result<Runtime, Error> {
        let pool = Pool::new(checked(threads)?)
            .map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self(Compute::Cpu(Arc::new(Kernels { isa, pool }))))
    }

    /// The `candle` back end on a CUDA device. The threads read weights. Each kernel is checked against
    /// tensor operations first, and they stand in for one that fails.
    pub fn cuda(ordinal: usize, threads: usize) -> Result<Runtime, Error> {
        Self::on(Gpu::open(ordinal).map_err(Error::Input)?, threads)
    }

    /// How many CUDA devices there are. It is 0 without the `cuda` feature or a driver.
    pub fn cuda_devices() -> usize {
        Gpu::count()
    }

    /// The `candle` back end on the CPU, with a meter in the place of a driver. Weights, pages and
    /// kept logits draw on it, and so does a workspace while its pass lasts.
    pub fn simulated(capacity_bytes: u64, threads: usize) -> Result<Runtime, Error> {
        Self::on(Gpu::simulated(capacity_bytes, None).map_err(failed)?, threads)
    }

    /// A simulated device that has the CUDA kernels, which `launcher` runs.
    pub fn simulated_with(
        launcher: Arc<dyn Launcher>,
        capacity_bytes: u64,
        threads: usize,
    ) -> Result<Runtime, Error> {
        Self::on(Gpu::simulated(capacity_bytes, Some(launcher)).map_err(failed)?, threads)
    }

    fn on(gpu: Gpu, threads: usize) -> Result<Runtime, Error> {
        Ok(Self(Compute::Candle(Device::on(gpu, checked(threads)?)?)))
    }

    /// How each CUDA kernel did at start-up. It is empty where there are none.
    pub fn kernel_checks(&self) -> &[KernelCheck] {
        match &self.0 {
            Compute::Cpu(_) => &[],
            Compute::Candle(device) => device.checks(),
        }
    }

    /// Sets how much of a simulated device another process holds. Other runtimes ignore it.
    pub fn take_from_simulated(&self, bytes: u64) {
        self.gpu().inspect(|gpu| gpu.take_from_simulated(bytes));
    }

    /// Holds `bytes` of a simulated device, as a tensor that nobody planned for would.
    pub fn hold_on_simulated(&self, bytes: usize) -> Option<Charge> {
        self.gpu()?.charge(bytes).ok()
    }

    /// Fails after a fault such as a bad address, from which CUDA recovers only in a new process.
    pub fn check_device(&self) -> Result<(), Error> {
        self.gpu().map_or(Ok(()), |gpu| gpu.synchronize().map_err(failed))
    }

    /// The driver's figures, or `None` if models are in host memory. What was freed counts as free
    /// only after [`Runtime::trim`]. A device that has stopped answering has no memory.
    pub fn device_memory(&self) -> Option<DeviceMemory> {
        let memory =
            self.gpu()?.memory().inspect_err(|cause| tracing::error!("the GPU does not answer: {cause}"));
        Some(memory.unwrap_or_default())
    }

    /// Hands freed device memory back to the driver, as dropping a model does. It waits for what a
    /// pass has queued on the device.
    pub fn trim(&self) {
        if let Compute::Candle(device) = &self.0 {
            device.trim();
        }
    }

    /// `cpu`, or the make of the GPU.
    pub fn device_name(&self) -> &str {
        self.gpu().map_or("cpu", Gpu::name)
    }

    /// Such as `cpu (avx2, 2 threads)`.
    pub fn describe(&self) -> String {
        let (backend, unit) = match &self.0 {
            Compute::Cpu(kernels) => ("cpu", kernels.isa.name()),
            Compute::Candle(_) => ("candle", self.device_name()),
        };
        let threads = self.threads();
        format!("{backend} ({unit}, {threads} thread{})", if threads == 1 { "" } else { "s" })
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Compute::Cpu(_) => None,
            Compute::Candle(device) => device.gpu(),
        }
    }

    pub(crate) fn threads(&self) -> usize {
        match &self.0 {
            Compute::Cpu(kernels) => kernels.pool.threads(),
            Compute::Candle(device) => device.threads(),
        }
    }
}

fn checked(threads: usize) -> Result<usize, Error> {
    match threads {
        1..=MAX_THREADS => Ok(threads),
        _ => Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, and is {threads}"))),
    }
}
