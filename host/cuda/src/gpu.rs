//! One GPU, with its kernels, its memory and its streams.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::attention::AttentionKernels;
use crate::check::{self, Kernel, KernelCheck};
use crate::driver::{Buffer, Context, MemoryPool, Priority};
use crate::error::Error;
use crate::experts::ExpertKernels;
use crate::low_rank::LowRankKernels;
use crate::product::{self, MatrixFunctions, MatrixKernels};
use crate::recurrent::RecurrentKernels;
use crate::rows::RowKernels;
use crate::sampling::SamplingKernel;
use crate::staged::{StagedStream, StreamGuard};

/// The most logits in a row. A draw may edit every one of them, and its edits must fit in a stream's buffer.
pub const MAX_LOGITS: usize = 1 << 19;

/// The most bytes of a checkpoint that cross the bus in one copy.
pub const LOAD_STAGING_BYTES: usize = 4 << 20;

const STEP_STAGING_BYTES: usize = 8 << 20;

/// A device's memory as its driver counts it, with what other processes hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceMemory {
    /// What no process holds.
    pub free_bytes: u64,
    /// What has been allocated since the GPU was opened, and is still in use.
    pub held_bytes: u64,
    /// The size of the GPU's memory.
    pub total_bytes: u64,
}

/// A GPU that has passed its start-up check.
///
/// Passes take turns on one stream. Loads and the draws of late sequences have streams of their own, so they
/// run beside a pass. What one stream has written, another may read once the first has been waited for.
pub struct Gpu {
    /// The kernels that touch a matrix.
    pub matrices: MatrixKernels,
    /// The kernels of attention.
    pub attention: AttentionKernels,
    /// The kernels between a layer's products.
    pub rows: RowKernels,
    /// The kernels that route rows to experts.
    pub experts: ExpertKernels,
    /// The kernels of recurrent layers.
    pub recurrent: RecurrentKernels,
    /// The kernels of adapters.
    pub low_rank: LowRankKernels,
    /// The sampling kernel. If it has failed its check this is `None`, and the host samples.
    pub sampler: Option<SamplingKernel>,
    checks: Vec<KernelCheck>,
    pass_stream: Mutex<StagedStream>,
    urgent_stream: Mutex<StagedStream>,
    /// Working memory for one draw on the urgent stream. Only the holder of that stream may use it.
    pub urgent_scratch: Buffer,
    load_streams: Vec<Mutex<StagedStream>>,
    load_turns: AtomicUsize,
    /// What the streams take from the pool.
    own_bytes: u64,
    pool: Arc<MemoryPool>,
}

impl Gpu {
    /// Compiles and checks the kernels, and makes streams for `load_threads` threads to load weights on.
    pub fn open(ordinal: usize, load_threads: usize) -> Result<Self, Error> {
        let context = Arc::new(Context::open(ordinal)?);
        let pool = MemoryPool::new(&context)?;
        let stream = |priority, len_bytes| StagedStream::new(&pool, priority, len_bytes).map(Mutex::new);

        // Until the driver has cached them, compiling takes seconds for each module.
        let (mut matrices, mut attention, small, sampler) = thread::scope(|scope| {
            let context = &context;
            let matrices = product::MODULES.map(|(encoding, ptx)| {
                (encoding, scope.spawn(move || MatrixFunctions::load(context, encoding, ptx)))
            });
            let (attention, sampler) = (
                scope.spawn(|| AttentionKernels::load(context)),
                scope.spawn(|| SamplingKernel::load(context)),
            );
            let small = (
                RowKernels::load(context)?,
                ExpertKernels::load(context)?,
                RecurrentKernels::load(context)?,
                LowRankKernels::load(context)?,
            );
            let matrices = matrices.into_iter().map(|(encoding, loading)| Ok((encoding, join(loading)?)));
            let matrices = MatrixKernels::new(context, matrices.collect::<Result<HashMap<_, _>, Error>>()?);
            Ok::<_, Error>((matrices, join(attention)?, small, join(sampler)?))
        })?;
        let (rows, experts, recurrent, mut low_rank) = small;

        let pass_stream = stream(Priority::Normal, STEP_STAGING_BYTES)?;
        let checks = check::run(
            &pool,
            &mut StreamGuard(pass_stream.lock()),
            (&mut matrices, &mut attention, &mut low_rank, &rows, &sampler),
        )?;
        let can_sample = checks.iter().any(|check| check.kernel == Kernel::Sampling && check.fault.is_none());
        let load_streams = (0..load_threads.max(1)).map(|_| stream(Priority::Background, LOAD_STAGING_BYTES));
        let gpu = Self {
            matrices,
            attention,
            rows,
            experts,
            recurrent,
            low_rank,
            sampler: can_sample.then_some(sampler),
            checks,
            pass_stream,
            urgent_stream: stream(Priority::Urgent, STEP_STAGING_BYTES)?,
            urgent_scratch: pool.zeros(SamplingKernel::scratch_bytes(MAX_LOGITS))?,
            load_streams: load_streams.collect::<Result<_, _>>()?,
            load_turns: AtomicUsize::new(0),
            own_bytes: pool.used_bytes()?,
            pool,
        };
        gpu.trim().map(|()| gpu)
    }

    /// The GPU's make, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.pool.context().name
    }

    /// How each kernel did at start-up.
    pub fn checks(&self) -> &[KernelCheck] {
        &self.checks
    }

    /// The driver's figures. What was freed counts as free only after [`Gpu::trim`].
    pub fn memory(&self) -> Result<DeviceMemory, Error> {
        let held_bytes = self.pool.used_bytes()?.saturating_sub(self.own_bytes);
        let (free_bytes, total_bytes) = self.pool.context().memory()?;
        Ok(DeviceMemory { free_bytes, held_bytes, total_bytes })
    }

    /// Hands freed memory back to the driver.
    pub fn trim(&self) -> Result<(), Error> {
        self.pool.trim()
    }

    /// Fails after a fault, from which CUDA recovers only in a new process. It does not wait for a pass.
    pub fn check_alive(&self) -> Result<(), Error> {
        self.pool.synchronize()
    }

    /// Allocates zeros.
    pub fn zeros(&self, len_bytes: usize) -> Result<Buffer, Error> {
        self.pool.zeros(len_bytes)
    }

    /// Allocates a copy of an array.
    pub fn array<T: Pod>(&self, array: &[T]) -> Result<Buffer, Error> {
        let buffer = self.zeros(size_of_val(array))?;
        let mut stream = self.load_stream();
        stream.upload(array, buffer.address())?;
        stream.wait().map(|()| buffer)
    }

    /// The stream of forward passes.
    pub fn pass_stream(&self) -> StreamGuard<'_> {
        StreamGuard(self.pass_stream.lock())
    }

    /// The stream for small jobs that should not wait for a pass.
    pub fn urgent_stream(&self) -> StreamGuard<'_> {
        StreamGuard(self.urgent_stream.lock())
    }

    /// A stream for loading, which yields to the other streams. An idle stream is preferred.
    pub fn load_stream(&self) -> StreamGuard<'_> {
        let idle = self.load_streams.iter().find_map(|stream| stream.try_lock()).map(StreamGuard);
        idle.unwrap_or_else(|| {
            StreamGuard(
                self.load_streams[self.load_turns.fetch_add(1, Ordering::Relaxed) % self.load_streams.len()]
                    .lock(),
            )
        })
    }
}

/// Hands the memory that a model has freed back to its GPU's driver.
pub struct TrimOnDrop(pub Arc<Gpu>);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        if let Err(cause) = self.0.trim() {
            tracing::warn!("cannot hand memory back to the GPU's driver: {cause}");
        }
    }
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
