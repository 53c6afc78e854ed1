//! The threads that all the models on the CPU compute on, and the choice of a back end for each model.

use std::any::Any;
use std::sync::Arc;

use bulkhead_checkpoint::Reader;
use bulkhead_kernels::{Isa, Kernels, ThreadPool};
use bulkhead_model::adapter::{AdapterReader, Update};
use bulkhead_model::{AdapterFootprint, Decoder, Error, Footprint, LoadPlan, Model, Peak, Runtime};

use crate::candle::adapter::CandleAdapter;
use crate::candle::operations::CandleOps;
use crate::candle::threads::CandleThreads;
use crate::kernel_ops::KernelOps;
use crate::packed_adapter::PackedAdapter;
use crate::unbatched::UnbatchedModel;
use crate::unfused::Unfused;

/// The most threads that a [`CpuRuntime`] takes.
pub const MAX_THREADS: usize = 1024;

/// More threads than this do not get more out of a disk or the page cache.
const MAX_LOAD_THREADS: usize = 8;

/// Which implementation of the forward pass to use on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BackendKind {
    /// Bulkhead's own kernels.
    Cpu,
    /// Plain tensor operations.
    Candle,
}

/// A back end on the CPU, with its threads.
pub struct CpuRuntime(Threads);

enum Threads {
    Simd(Arc<Kernels>),
    Candle(Arc<CandleThreads>),
}

impl CpuRuntime {
    /// Starts the threads. The `cpu` back end counts the caller of a forward pass as one of them.
    pub fn new(backend: BackendKind, threads: usize) -> Result<Self, Error> {
        let isa = Isa::chosen().map_err(|cause| Error::Input(cause.to_owned()))?;
        match backend {
            BackendKind::Cpu => Self::with_isa(isa, threads),
            BackendKind::Candle => {
                Ok(Self(Threads::Candle(Arc::new(CandleThreads::new(checked(threads)?)?))))
            }
        }
    }

    /// The `cpu` back end on an instruction set of the caller's choice.
    pub fn with_isa(isa: Isa, threads: usize) -> Result<Self, Error> {
        let pool = ThreadPool::new(checked(threads)?)
            .map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self(Threads::Simd(Arc::new(Kernels { isa, pool }))))
    }

    fn threads(&self) -> usize {
        match &self.0 {
            Threads::Simd(kernels) => kernels.pool.threads(),
            Threads::Candle(candle) => candle.threads(),
        }
    }
}

impl Runtime for CpuRuntime {
    fn describe(&self) -> String {
        let (backend, unit) = match &self.0 {
            Threads::Simd(kernels) => ("cpu", kernels.isa.name()),
            Threads::Candle(_) => ("candle", "cpu"),
        };
        let threads = self.threads();
        format!("{backend} ({unit}, {threads} thread{})", if threads == 1 { "" } else { "s" })
    }

    fn supports(&self, _: &LoadPlan<'_>) -> bool {
        true
    }

    fn is_batch_invariant(&self) -> bool {
        matches!(self.0, Threads::Simd(_))
    }

    fn load_threads(&self) -> usize {
        self.threads().min(MAX_LOAD_THREADS)
    }

    fn keeps_super_blocks(&self) -> bool {
        true
    }

    fn footprint(&self, plan: &LoadPlan<'_>) -> Footprint {
        let (model, step_tokens) = (plan.architecture, plan.options.step_tokens);
        let footprint = match (plan.unbatched, &self.0) {
            (Some(_), _) => UnbatchedModel::footprint(model, step_tokens, self.threads()),
            (None, Threads::Simd(_)) => KernelOps::footprint(model, &plan.submatrices, step_tokens),
            (None, Threads::Candle(_)) => CandleOps::footprint(model, step_tokens, self.threads()),
        };
        // The reader's buffers are freed before the workspace is first touched, so only the larger counts.
        let reader_bytes = Reader::scratch_bytes(&plan.submatrices, self.load_threads());
        Footprint { workspace_bytes: footprint.workspace_bytes.max(reader_bytes), ..footprint }
    }

    fn load(&self, plan: &LoadPlan<'_>, reader: &Reader<'_>) -> Result<Model, Error> {
        let (model, step_tokens) = (plan.architecture, plan.options.step_tokens);
        Ok(match (plan.unbatched, &self.0) {
            (Some(family), threads) => {
                let candle = match threads {
                    Threads::Candle(candle) => candle.clone(),
                    Threads::Simd(_) => Arc::new(CandleThreads::new(self.threads())?),
                };
                Model::new(UnbatchedModel::load(candle, family, model, step_tokens, reader)?)
            }
            (None, Threads::Simd(kernels)) => {
                let operations = KernelOps::load(kernels.clone(), model, step_tokens, reader)?;
                Model::new(Decoder::new(Unfused::new(operations, model, step_tokens)?, model, step_tokens))
            }
            (None, Threads::Candle(candle)) => {
                let operations = CandleOps::load(candle.clone(), model, reader)?;
                Model::new(Decoder::new(Unfused::new(operations, model, step_tokens)?, model, step_tokens))
            }
        })
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn adapter_footprint(&self, updates: &[Update]) -> Result<AdapterFootprint, Error> {
        let size_bytes = match self.0 {
            Threads::Simd(_) => PackedAdapter::size_bytes(updates),
            Threads::Candle(_) => CandleAdapter::size_bytes(updates),
        };
        Ok(AdapterFootprint { device_bytes: size_bytes as u64, host_bytes: 0 })
    }

    fn load_adapter(&self, reader: &AdapterReader<'_>) -> Result<Arc<dyn Any + Send + Sync>, Error> {
        Ok(match &self.0 {
            Threads::Simd(_) => Arc::new(PackedAdapter::load(reader)?),
            Threads::Candle(candle) => Arc::new(CandleAdapter::load(candle, reader)?),
        })
    }

    fn measure_peak(&self, peak: Peak) -> Result<f64, Error> {
        let Threads::Simd(kernels) = &self.0 else { return Err(Peak::not_measured()) };
        match peak {
            Peak::Bandwidth => kernels.peak_bytes_per_second().map_err(Error::no_memory),
            Peak::Arithmetic(encoding) => Ok(kernels.peak_operations_per_second(encoding)),
        }
    }
}

fn checked(threads: usize) -> Result<usize, Error> {
    match threads {
        1..=MAX_THREADS => Ok(threads),
        _ => Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, and is {threads}"))),
    }
}
