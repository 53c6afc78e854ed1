//! The device and the threads that all models compute on.

use std::sync::Arc;

use bulkhead_cuda::Gpu;
use bulkhead_kernels::{Kernels, Pool};

use crate::backend::candle::Device;
use crate::model::TrimOnDrop;
use crate::{DeviceMemory, Error, Isa, KernelCheck};

/// The most that a [`Runtime`] takes.
pub const MAX_THREADS: usize = 1024;

/// More threads than this do not get more out of a disk or the page cache.
const LOAD_THREADS: usize = 8;

/// A load to a GPU has no memory to fault in, and the bus takes more than eight threads can read.
const GPU_LOAD_THREADS: usize = 16;

/// Which implementation of the forward pass to use on the CPU.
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
    Cuda { gpu: Arc<Gpu>, threads: usize },
}

impl Runtime {
    /// Starts the threads. The `cpu` back end counts the caller of a forward pass as one of them.
    pub fn new(backend: BackendKind, threads: usize) -> Result<Runtime, Error> {
        let isa = Isa::chosen().map_err(|cause| Error::Input(cause.to_owned()))?;
        // Left to the GPUs, a misspelt name would only look like a reason to use the CPU.
        bulkhead_cuda::skipped_kernels()?;
        match backend {
            BackendKind::Cpu => Self::with_isa(isa, threads),
            BackendKind::Candle => Ok(Self(Compute::Candle(Arc::new(Device::new(checked(threads)?)?)))),
        }
    }

    /// The `cpu` back end on an instruction set of the caller's choice.
    pub fn with_isa(isa: Isa, threads: usize) -> Result<Runtime, Error> {
        let pool = Pool::new(checked(threads)?)
            .map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self(Compute::Cpu(Arc::new(Kernels { isa, pool }))))
    }

    /// The `cuda` back end on a GPU. The threads read weights. Each fast kernel is checked first, and its
    /// plain twin takes the place of one that fails.
    pub fn cuda(ordinal: usize, threads: usize) -> Result<Runtime, Error> {
        let threads = checked(threads)?.min(GPU_LOAD_THREADS);
        let gpu = Gpu::open(ordinal, threads)?;
        for KernelCheck { kernel, fault } in gpu.checks() {
            if let Some(fault) = fault {
                tracing::warn!(
                    "the {kernel} kernel is not used on {}, which will be slower: {fault}",
                    gpu.name()
                );
            }
        }
        Ok(Self(Compute::Cuda { gpu: Arc::new(gpu), threads }))
    }

    /// How many GPUs there are. It fails if the driver is missing or too old.
    pub fn cuda_devices() -> Result<usize, Error> {
        Ok(Gpu::count()?)
    }

    /// How each CUDA kernel did at start-up. It is empty where there are none.
    pub fn kernel_checks(&self) -> &[KernelCheck] {
        self.gpu().map_or(&[], |gpu| gpu.checks())
    }

    /// Fails after a fault such as a bad address, from which CUDA recovers only in a new process.
    pub fn check_device(&self) -> Result<(), Error> {
        Ok(self.gpu().map_or(Ok(()), |gpu| gpu.check_alive())?)
    }

    /// The driver's figures, or `None` if models are in host memory. What was freed counts as free
    /// only after [`Runtime::trim`]. A device that has stopped answering has no memory.
    pub fn device_memory(&self) -> Option<DeviceMemory> {
        let memory =
            self.gpu()?.memory().inspect_err(|cause| tracing::error!("the GPU does not answer: {cause}"));
        Some(memory.unwrap_or_default())
    }

    /// Hands freed device memory back to the driver, as dropping a model does.
    pub fn trim(&self) {
        drop(self.trim_on_drop());
    }

    /// `cpu`, or the make of the GPU.
    pub fn device_name(&self) -> &str {
        self.gpu().map_or("cpu", |gpu| gpu.name())
    }

    /// Such as `cpu (avx2, 2 threads)`.
    pub fn describe(&self) -> String {
        let (backend, unit) = match &self.0 {
            Compute::Cpu(kernels) => ("cpu", kernels.isa.name()),
            Compute::Candle(_) => ("candle", "cpu"),
            Compute::Cuda { gpu, .. } => return format!("cuda ({})", gpu.name()),
        };
        let threads = self.threads();
        format!("{backend} ({unit}, {threads} thread{})", if threads == 1 { "" } else { "s" })
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        if let Compute::Cuda { gpu, .. } = &self.0 { Some(gpu) } else { None }
    }

    pub(crate) fn trim_on_drop(&self) -> Option<TrimOnDrop> {
        self.gpu().cloned().map(TrimOnDrop)
    }

    pub(crate) fn threads(&self) -> usize {
        match &self.0 {
            Compute::Cpu(kernels) => kernels.pool.threads(),
            Compute::Candle(device) => device.threads(),
            Compute::Cuda { threads, .. } => *threads,
        }
    }

    pub(crate) fn load_threads(&self) -> usize {
        if self.gpu().is_some() { self.threads() } else { self.threads().min(LOAD_THREADS) }
    }
}

fn checked(threads: usize) -> Result<usize, Error> {
    match threads {
        1..=MAX_THREADS => Ok(threads),
        _ => Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, and is {threads}"))),
    }
}
