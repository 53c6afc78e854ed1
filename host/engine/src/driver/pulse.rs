//! Signs of life that can be read without the driver's lock.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bulkhead_scheduler::{DeviceId, Time};

use super::{Driver, stopped};
use crate::Error;

#[derive(Default)]
pub(super) struct Pulse {
    pub stopped: AtomicBool,
    pub devices: BTreeMap<DeviceId, DevicePulse>,
    pub lock: Stopwatch,
    pub queue: Stopwatch,
}

#[derive(Default)]
pub(super) struct DevicePulse {
    pub step: Stopwatch,
    /// Set for good when a GPU stops working.
    pub loss: OnceLock<Error>,
}

impl Pulse {
    pub fn new(devices: impl Iterator<Item = DeviceId>) -> Self {
        Self { devices: devices.map(|device| (device, DevicePulse::default())).collect(), ..Self::default() }
    }
}

/// When something that should soon end began, in microseconds, or zero.
#[derive(Default)]
pub(super) struct Stopwatch(AtomicU64);

impl Stopwatch {
    /// Starts it unless it is running.
    pub fn start(&self, now: Time) {
        _ = self.0.compare_exchange(0, (now.as_micros() as u64).max(1), Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn stop(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    fn elapsed(&self, now: Time) -> Duration {
        match self.0.load(Ordering::Relaxed) {
            0 => Duration::ZERO,
            micros => now.saturating_sub(Duration::from_micros(micros)),
        }
    }
}

impl Driver {
    pub fn health(&self, limit: Duration) -> Result<(), Error> {
        let Pulse { stopped: has_stopped, devices, lock, queue } = &self.pulse;
        if has_stopped.load(Ordering::Relaxed) {
            return Err(stopped());
        }
        if let Some(error) = devices.values().find_map(|device| device.loss.get()) {
            return Err(error.clone());
        }
        let steps = devices.values().map(|device| (&device.step, "one forward pass has run"));
        let others =
            [(lock, "the scheduler has been busy"), (queue, "requests have waited with nothing running")];
        match steps.chain(others).find(|(stopwatch, _)| stopwatch.elapsed(self.now()) > limit) {
            Some((_, what)) => Err(Error::internal(format!(
                "the engine is making no progress: {what} for over {}, which is the `progress` limit",
                humantime::format_duration(limit)
            ))),
            None => Ok(()),
        }
    }
}
