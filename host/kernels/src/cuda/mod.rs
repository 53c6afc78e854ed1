//! NVIDIA GPUs: their memory, their streams, and kernels that work on candle's tensors.
//!
//! Only `nvidia.rs` needs CUDA. All the rest talks to a [`Driver`], and so also runs on a
//! [simulated](Gpu::simulated) device, where tests execute the kernels' own source.
//!
//! candle's operations and the kernels of a pass share one stream, so they run in the order that they
//! are called. Loading and sampling go through *lanes*, which are streams of their own. What a lane
//! touches must be [complete](Gpu::synchronize) beforehand, and a lane's work is complete on return.

mod driver;
mod lanes;
mod launch;
#[cfg(feature = "cuda")]
mod nvidia;
mod packed;
mod paged;
mod product;
mod sampling;
mod simulated;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use candle_core::{DType, Device, Error, Result, Tensor};
use driver::Driver;
use lanes::Lanes;
pub use lanes::STAGING_BYTES;
pub use launch::{Gemm, Kernel, Launch, Launcher};
pub use packed::Packed;
pub use paged::{Attend, Paging, RelativeBias};
pub use product::{Target, WIDENED_BYTES};
use simulated::Simulated;

#[cfg(not(feature = "cuda"))]
mod nvidia {
    pub(super) fn count() -> usize {
        0
    }

    pub(super) fn open(_: usize) -> Result<super::Gpu, String> {
        Err("this build has no CUDA support; build it with `--features cuda`, or use the device cpu"
            .to_owned())
    }
}

/// A device with memory of its own.
pub struct Gpu {
    device: Device,
    loading: Lanes,
    sampling: Lanes,
    /// That of the sampling lanes.
    scratch: Tensor,
    turn: Mutex<()>,
    /// Whoever is next holds this, so that a busy model cannot take one turn after another.
    queue: Mutex<()>,
    measuring: RwLock<()>,
    driver: Arc<dyn Driver>,
}

/// A device's memory as its driver counts it, with what other processes hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceMemory {
    /// What no process holds.
    pub free_bytes: u64,
    /// What this process's tensors hold.
    pub held_bytes: u64,
    /// All there is.
    pub total_bytes: u64,
}

/// Stands for tensors that are about to be allocated, and is dropped with them.
pub struct Charge {
    driver: Arc<dyn Driver>,
    bytes: u64,
}

impl Gpu {
    /// The CUDA device with this ordinal. The error says what is missing and what to do.
    pub fn open(ordinal: usize) -> std::result::Result<Self, String> {
        nvidia::open(ordinal)
    }

    /// How many devices [`Gpu::open`] can choose from.
    pub fn count() -> usize {
        nvidia::count()
    }

    /// candle's CPU device, with a meter in the place of a driver. Its addresses are pointers.
    pub fn simulated(capacity_bytes: u64, launcher: Option<Arc<dyn Launcher>>) -> Result<Self> {
        Self::new(Device::Cpu, Arc::new(Simulated::new(capacity_bytes, launcher)))
    }

    fn new(device: Device, driver: Arc<dyn Driver>) -> Result<Self> {
        let (loading, sampling) = (Lanes::new(&*driver, false)?, Lanes::new(&*driver, true)?);
        let scratch = sampling::scratch(&device)?;
        device.synchronize()?;
        let (turn, queue, measuring) = Default::default();
        Ok(Self { device, loading, sampling, scratch, turn, queue, measuring, driver })
    }

    /// For a kernel to fill. On the simulated device it is NaN, so that a gap shows.
    pub fn unwritten(&self, shape: (usize, usize), dtype: DType) -> Result<Tensor> {
        if self.device.is_cpu() {
            return Tensor::full(f32::NAN, shape, &self.device)?.to_dtype(dtype)?.contiguous();
        }
        // SAFETY: the host never refers to the device's memory, and any bits are a number.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }

    /// Where its tensors live.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Such as `NVIDIA H100`.
    pub fn name(&self) -> &str {
        self.driver.name()
    }

    /// Makes this the device of the calling thread. Freeing a tensor does not see to that itself.
    pub fn bind(&self) -> Result<()> {
        self.driver.bind()
    }

    /// Waits until no other thread computes, because cuBLAS has one workspace for the stream.
    pub fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        let _next = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.bind().map(|()| turn)
    }

    /// To be held while allocating out of turn, or [`Gpu::measure`] would count that too.
    pub fn unmeasured(&self) -> impl Sized {
        self.measuring.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the operations and kernels that have been called so far.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()
    }

    /// Memory that was freed counts as free only after [`Gpu::trim`].
    pub fn memory(&self) -> Result<DeviceMemory> {
        Ok(self.driver.usage()?.memory)
    }

    /// Hands freed memory back to the driver. Until then it stays in a pool, for the next allocation.
    pub fn trim(&self) -> Result<()> {
        // Frees are queued on the stream like everything else.
        self.synchronize()?;
        let _unmeasured = self.unmeasured();
        self.driver.trim()
    }

    /// The most memory that `work` took at once, by the driver's figures. The caller has the turn.
    pub fn measure(&self, work: impl FnOnce()) -> Result<u64> {
        let _alone = self.measuring.write().unwrap_or_else(PoisonError::into_inner);
        self.synchronize()?;
        self.driver.reset_peak()?;
        let before = self.driver.usage()?;
        work();
        self.synchronize()?;
        // Only the pool's figures are this process's alone. Free memory moves with every neighbour.
        Ok(self.driver.usage()?.peak_bytes.saturating_sub(before.memory.held_bytes))
    }

    /// A simulated device runs out of memory here. A real one does when the tensors are allocated.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        self.driver.charge(bytes as u64)?;
        Ok(Charge { driver: self.driver.clone(), bytes: bytes as u64 })
    }

    /// Sets how much of a simulated device another process holds.
    pub fn take_from_simulated(&self, bytes: u64) {
        self.driver.set_taken(bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.driver.release(self.bytes);
    }
}

/// Whether the device had no room. candle wraps the driver's code in several ways, all of which print it.
pub fn is_out_of_memory(error: &Error) -> bool {
    let text = error.to_string();
    [simulated::OUT_OF_MEMORY, "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| text.contains(code))
}
