//! A device that is host memory and a meter.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Result, bail};

use super::driver::{Address, Driver, Stream, Usage};
use super::{DeviceMemory, Launch, Launcher, STAGING_BYTES};
use crate::{Block, trim_heap};

/// CUDA's name for it, so that both devices' errors take the same path.
pub(super) const OUT_OF_MEMORY: &str = "CUDA_ERROR_OUT_OF_MEMORY";

pub(super) struct Simulated {
    capacity_bytes: u64,
    meter: Mutex<Meter>,
    launcher: Option<Arc<dyn Launcher>>,
}

#[derive(Default)]
struct Meter {
    used_bytes: u64,
    peak_bytes: u64,
    /// By another process.
    taken_bytes: u64,
}

/// Does at once what a stream would queue.
struct Immediate {
    staging: Block,
    launcher: Option<Arc<dyn Launcher>>,
}

impl Simulated {
    pub(super) fn new(capacity_bytes: u64, launcher: Option<Arc<dyn Launcher>>) -> Self {
        Self { capacity_bytes, meter: Mutex::default(), launcher }
    }

    fn meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn free_bytes(&self, meter: &Meter) -> u64 {
        self.capacity_bytes.saturating_sub(meter.used_bytes).saturating_sub(meter.taken_bytes)
    }
}

impl Driver for Simulated {
    fn name(&self) -> &str {
        "simulated"
    }

    fn bind(&self) -> Result<()> {
        Ok(())
    }

    fn launcher(&self) -> Option<&dyn Launcher> {
        self.launcher.as_deref()
    }

    fn stream(&self, _: bool) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Immediate { staging: Block::new(STAGING_BYTES)?, launcher: self.launcher.clone() }))
    }

    fn usage(&self) -> Result<Usage> {
        let meter = self.meter();
        let (free_bytes, held_bytes) = (self.free_bytes(&meter), meter.used_bytes);
        Ok(Usage {
            memory: DeviceMemory { free_bytes, held_bytes, total_bytes: self.capacity_bytes },
            peak_bytes: meter.peak_bytes,
        })
    }

    fn reset_peak(&self) -> Result<()> {
        self.meter().peak_bytes = 0;
        Ok(())
    }

    fn trim(&self) -> Result<()> {
        trim_heap();
        Ok(())
    }

    fn charge(&self, bytes: u64) -> Result<()> {
        let mut meter = self.meter();
        if bytes > self.free_bytes(&meter) {
            bail!("{OUT_OF_MEMORY}");
        }
        meter.used_bytes += bytes;
        meter.peak_bytes = meter.peak_bytes.max(meter.used_bytes);
        Ok(())
    }

    fn release(&self, bytes: u64) {
        self.meter().used_bytes -= bytes;
    }

    fn set_taken(&self, bytes: u64) {
        self.meter().taken_bytes = bytes;
    }
}

impl Stream for Immediate {
    fn staging(&mut self) -> Result<&mut [u8]> {
        Ok(self.staging.get_mut())
    }

    unsafe fn send(&mut self, source: Range<usize>, target: Address) -> Result<()> {
        let source = &self.staging.get::<u8>()[source];
        // SAFETY: the caller vouches for the target, and this device's addresses are pointers.
        unsafe { source.as_ptr().copy_to_nonoverlapping(target as *mut u8, source.len()) };
        Ok(())
    }

    unsafe fn fetch(&mut self, source: Address, len_bytes: usize) -> Result<()> {
        let target = &mut self.staging.get_mut::<u8>()[..len_bytes];
        // SAFETY: the caller vouches for the source, and this device's addresses are pointers.
        unsafe { target.as_mut_ptr().copy_from_nonoverlapping(source as *const u8, len_bytes) };
        Ok(())
    }

    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        let Some(launcher) = &self.launcher else { bail!("this device runs no kernels") };
        // SAFETY: the caller's.
        unsafe { launcher.launch(launch) }
    }
}
