//! What is asked of CUDA beyond candle's tensors. It is kept thin, since only a GPU can run it.

use std::ops::Range;

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};

use super::{DeviceMemory, Launch, Launcher};

/// A place in a device's memory.
pub(super) type Address = u64;

pub(super) trait Driver: Send + Sync {
    fn name(&self) -> &str;
    /// Makes this the device of the calling thread.
    fn bind(&self) -> Result<()>;
    fn launcher(&self) -> Option<&dyn Launcher>;
    fn stream(&self, is_urgent: bool) -> Result<Box<dyn Stream>>;

    fn usage(&self) -> Result<Usage>;
    fn reset_peak(&self) -> Result<()>;
    fn trim(&self) -> Result<()>;

    // Only a simulated device needs to be told.
    fn charge(&self, _bytes: u64) -> Result<()> {
        Ok(())
    }
    fn release(&self, _bytes: u64) {}
    fn set_taken(&self, _bytes: u64) {}
}

/// A queue of work, and a buffer in host memory that the device can reach by itself.
pub(super) trait Stream: Send {
    /// Waits for the queue, and then gives the buffer.
    fn staging(&mut self) -> Result<&mut [u8]>;

    /// Queues a copy from the buffer.
    ///
    /// # Safety
    /// The target has room, and lives until the next call of [`Stream::staging`] returns.
    unsafe fn send(&mut self, source: Range<usize>, target: Address) -> Result<()>;

    /// Queues a copy to the start of the buffer.
    ///
    /// # Safety
    /// The source is that long, and lives until the next call of [`Stream::staging`] returns.
    unsafe fn fetch(&mut self, source: Address, len_bytes: usize) -> Result<()>;

    /// # Safety
    /// As for [`Launcher::launch`], until the next call of [`Stream::staging`] returns.
    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()>;
}

pub(super) struct Usage {
    pub memory: DeviceMemory,
    /// The most that `held_bytes` has been since [`Driver::reset_peak`].
    pub peak_bytes: u64,
}

/// Where a contiguous tensor starts.
pub(super) fn address(tensor: &Tensor) -> Result<Address> {
    let (storage, layout) = tensor.storage_and_layout();
    let base = match &*storage {
        _ if !layout.is_contiguous() => bail!("a kernel was given a tensor that is not contiguous"),
        Storage::Cpu(CpuStorage::U8(numbers)) => numbers.as_ptr() as Address,
        Storage::Cpu(CpuStorage::U32(numbers)) => numbers.as_ptr() as Address,
        Storage::Cpu(CpuStorage::BF16(numbers)) => numbers.as_ptr() as Address,
        Storage::Cpu(CpuStorage::F16(numbers)) => numbers.as_ptr() as Address,
        Storage::Cpu(CpuStorage::F32(numbers)) => numbers.as_ptr() as Address,
        #[cfg(feature = "cuda")]
        Storage::Cuda(_) => super::nvidia::base_address(&storage)?,
        _ => bail!("no kernel takes {:?} on {:?}", tensor.dtype(), tensor.device()),
    };
    Ok(base + (layout.start_offset() * tensor.dtype().size_in_bytes()) as Address)
}

pub(super) fn size_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}
