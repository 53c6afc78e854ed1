//! One GPU, with its kernels, its memory and its lanes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use bytemuck::Pod;

use crate::attention::Attention;
use crate::check::{self, Kernel, KernelCheck};
use crate::driver::{self, Buffer, Context, Pool, Priority};
use crate::error::Error;
use crate::lane::{Lane, LaneGuard};
use crate::matrix::{Matrix, MatrixShape};
use crate::product::{self, Functions, Matrices};
use crate::rows::Rows;
use crate::sampling::{Outcome, Request, Sampler};

/// The most logits in a row. A draw may edit every one of them, and its edits must fit in a lane.
pub const MAX_LOGITS: usize = 1 << 19;

/// The most bytes of a checkpoint that cross the bus in one copy.
pub const LOAD_BYTES: usize = 4 << 20;

const STEP_LANE_BYTES: usize = 8 << 20;

/// A device's memory as its driver counts it, with what other processes hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceMemory {
    /// What no process holds.
    pub free_bytes: u64,
    /// What has been allocated since the GPU was opened, and is still in use.
    pub held_bytes: u64,
    /// All there is.
    pub total_bytes: u64,
}

/// A GPU that has passed its start-up check.
///
/// Passes take turns on one lane. Loads and the draws of late sequences have lanes of their own, so they
/// run beside a pass. What one lane has written, another may read once the first has been waited for.
pub struct Gpu {
    /// The kernels that touch a matrix.
    pub matrices: Matrices,
    /// The kernels of attention.
    pub attention: Attention,
    /// The kernels between a layer's products.
    pub rows: Rows,
    sampler: Sampler,
    checks: Vec<KernelCheck>,
    pass_lane: Mutex<Lane>,
    urgent_lane: Mutex<Lane>,
    urgent_scratch: Buffer,
    load_lanes: Vec<Mutex<Lane>>,
    load_turns: AtomicUsize,
    /// What the lanes take from the pool.
    own_bytes: u64,
    pool: Arc<Pool>,
}

impl Gpu {
    /// How many GPUs the driver shows to this process. It fails if the driver is missing or too old.
    pub fn count() -> Result<usize, Error> {
        driver::device_count()
    }

    /// Compiles and checks the kernels, and makes lanes for `load_threads` threads to load weights on.
    pub fn open(ordinal: usize, load_threads: usize) -> Result<Self, Error> {
        let context = Arc::new(Context::open(ordinal)?);
        let pool = Pool::new(&context)?;
        let lane = |priority, len_bytes| Lane::new(&pool, priority, len_bytes).map(Mutex::new);

        // Until the driver has cached them, compiling takes seconds for each module.
        let (mut matrices, mut attention, rows, sampler) = thread::scope(|scope| {
            let context = &context;
            let matrices = product::MODULES.map(|(encoding, ptx)| {
                (encoding, scope.spawn(move || Functions::load(context, encoding, ptx)))
            });
            let (attention, sampler) =
                (scope.spawn(|| Attention::load(context)), scope.spawn(|| Sampler::load(context)));
            let rows = Rows::load(context)?;
            let matrices = matrices.into_iter().map(|(encoding, loading)| Ok((encoding, join(loading)?)));
            let matrices = Matrices::new(context, matrices.collect::<Result<HashMap<_, _>, Error>>()?);
            Ok::<_, Error>((matrices, join(attention)?, rows, join(sampler)?))
        })?;

        let pass_lane = lane(Priority::Normal, STEP_LANE_BYTES)?;
        let checks = check::run(
            &pool,
            &mut LaneGuard::lock(&pass_lane),
            (&mut matrices, &mut attention, &rows, &sampler),
        )?;
        let load_lanes = (0..load_threads.max(1)).map(|_| lane(Priority::Background, LOAD_BYTES));
        let gpu = Self {
            matrices,
            attention,
            rows,
            sampler,
            checks,
            pass_lane,
            urgent_lane: lane(Priority::Urgent, STEP_LANE_BYTES)?,
            urgent_scratch: pool.zeros(Sampler::scratch_bytes(MAX_LOGITS))?,
            load_lanes: load_lanes.collect::<Result<_, _>>()?,
            load_turns: AtomicUsize::new(0),
            own_bytes: pool.used_bytes()?,
            pool,
        };
        gpu.trim().map(|()| gpu)
    }

    /// Its make, such as `NVIDIA H100 80GB HBM3`.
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
        let mut lane = self.load_lane();
        lane.upload(array, buffer.address())?;
        lane.wait().map(|()| buffer)
    }

    /// Allocates a matrix of zeros.
    pub fn matrix(&self, shape: MatrixShape) -> Result<Matrix, Error> {
        Ok(Matrix { shape, buffer: self.zeros(shape.len_bytes())? })
    }

    /// The lane of forward passes.
    pub fn pass_lane(&self) -> LaneGuard<'_> {
        LaneGuard::lock(&self.pass_lane)
    }

    /// The lane for small jobs that should not wait for a pass.
    pub fn urgent_lane(&self) -> LaneGuard<'_> {
        LaneGuard::lock(&self.urgent_lane)
    }

    /// A lane for loading, which yields to the others. It is an idle one if there is any.
    pub fn load_lane(&self) -> LaneGuard<'_> {
        let idle = self.load_lanes.iter().find_map(|lane| lane.try_lock().ok()).map(LaneGuard);
        idle.unwrap_or_else(|| {
            LaneGuard::lock(
                &self.load_lanes[self.load_turns.fetch_add(1, Ordering::Relaxed) % self.load_lanes.len()],
            )
        })
    }

    /// The sampling kernel, unless it has failed its check. Then the host must sample.
    pub fn sampler(&self) -> Option<&Sampler> {
        let works = |check: &KernelCheck| check.kernel == Kernel::Sampling && check.fault.is_none();
        self.checks.iter().any(works).then_some(&self.sampler)
    }

    /// Answers one request on the urgent lane.
    pub fn sample_urgently(&self, sampler: &Sampler, request: Request<'_>) -> Result<Outcome, Error> {
        Ok(sampler.sample(&mut self.urgent_lane(), &self.urgent_scratch, &[request])?.remove(0))
    }
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
