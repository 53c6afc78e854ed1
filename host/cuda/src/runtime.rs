//! A GPU as the engine sees it: something to load models on, and to ask about its memory and health.

use std::any::Any;
use std::sync::Arc;

use bulkhead_checkpoint::Reader;
use bulkhead_model::adapter::{AdapterReader, Update};
use bulkhead_model::{AdapterFootprint, Decoder, Error, Footprint, LoadPlan, Model, Runtime};

use crate::backend::{CudaBackend, DeviceAdapter};
use crate::check::KernelCheck;
use crate::gpu::{DeviceMemory, Gpu, TrimOnDrop};

/// A load to a GPU has no memory to fault in, and the bus takes more than eight threads can read.
const MAX_LOAD_THREADS: usize = 16;

/// The `cuda` back end on one GPU.
pub struct CudaRuntime {
    gpu: Arc<Gpu>,
    load_threads: usize,
}

impl CudaRuntime {
    /// How many GPUs there are. It fails if the driver is missing or too old.
    pub fn device_count() -> Result<usize, Error> {
        Ok(crate::driver::device_count()?)
    }

    /// Opens a GPU, with up to `threads` threads to read weights. Each fast kernel is checked first, and its
    /// plain twin replaces it if it fails.
    pub fn open(ordinal: usize, threads: usize) -> Result<Self, Error> {
        let load_threads = threads.clamp(1, MAX_LOAD_THREADS);
        let gpu = Gpu::open(ordinal, load_threads)?;
        for KernelCheck { kernel, fault } in gpu.checks() {
            if let Some(fault) = fault {
                tracing::warn!(
                    "the {kernel} kernel is not used on {}, which will be slower: {fault}",
                    gpu.name()
                );
            }
        }
        Ok(Self { gpu: Arc::new(gpu), load_threads })
    }

    /// The make of the GPU.
    pub fn device_name(&self) -> &str {
        self.gpu.name()
    }

    /// How each kernel did at start-up.
    pub fn kernel_checks(&self) -> &[KernelCheck] {
        self.gpu.checks()
    }

    /// Fails after a fault such as a bad address, from which CUDA recovers only in a new process.
    pub fn check_device(&self) -> Result<(), Error> {
        Ok(self.gpu.check_alive()?)
    }

    /// The driver's figures. Freed memory counts as free only after [`CudaRuntime::trim`]. A GPU that has
    /// stopped answering has no memory.
    pub fn memory(&self) -> DeviceMemory {
        let memory =
            self.gpu.memory().inspect_err(|cause| tracing::error!("the GPU does not answer: {cause}"));
        memory.unwrap_or_default()
    }

    /// Hands freed memory back to the driver, as dropping a model does.
    pub fn trim(&self) {
        drop(TrimOnDrop(self.gpu.clone()));
    }
}

impl Runtime for CudaRuntime {
    fn describe(&self) -> String {
        format!("cuda ({})", self.gpu.name())
    }

    fn supports(&self, plan: &LoadPlan<'_>) -> bool {
        plan.unbatched.is_none() && CudaBackend::can_run(plan.architecture, &plan.submatrices)
    }

    fn is_batch_invariant(&self) -> bool {
        true
    }

    fn load_threads(&self) -> usize {
        self.load_threads
    }

    fn keeps_super_blocks(&self) -> bool {
        false
    }

    fn footprint(&self, plan: &LoadPlan<'_>) -> Footprint {
        let mut footprint = CudaBackend::footprint(plan.architecture, &plan.submatrices, plan.options);
        footprint.host_bytes += Reader::scratch_bytes(&plan.submatrices, self.load_threads);
        footprint
    }

    fn load(&self, plan: &LoadPlan<'_>, reader: &Reader<'_>) -> Result<Model, Error> {
        let backend = CudaBackend::load(self.gpu.clone(), plan.architecture, plan.options, reader)?;
        Ok(Model::new(Decoder::new(backend, plan.architecture, plan.options.step_tokens)))
    }

    fn adapter_footprint(&self, updates: &[Update]) -> Result<AdapterFootprint, Error> {
        DeviceAdapter::footprint(updates)
    }

    fn load_adapter(&self, reader: &AdapterReader<'_>) -> Result<Arc<dyn Any + Send + Sync>, Error> {
        Ok(Arc::new(DeviceAdapter::load(self.gpu.clone(), reader)?))
    }
}
