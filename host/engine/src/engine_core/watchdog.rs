//! Signs of life that a health check can read without the scheduler's lock.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bulkhead_scheduler::{DeviceId, Time};

use crate::error::Error;

#[derive(Default)]
pub(super) struct Watchdog {
    has_stopped: AtomicBool,
    pub devices: BTreeMap<DeviceId, DeviceHealth>,
    pub lock_held: Stopwatch,
    /// Runs while jobs wait although nothing runs or loads.
    pub queue_stuck: Stopwatch,
}

#[derive(Default)]
pub(super) struct DeviceHealth {
    pub step: Stopwatch,
    /// Set for good when a GPU stops working.
    pub lost: OnceLock<Error>,
}

impl Watchdog {
    pub fn new(devices: impl Iterator<Item = DeviceId>) -> Self {
        Self { devices: devices.map(|device| (device, DeviceHealth::default())).collect(), ..Self::default() }
    }

    pub fn stop(&self) {
        self.has_stopped.store(true, Ordering::Relaxed);
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::Relaxed)
    }

    /// Fails if the device is a GPU that has been lost.
    pub fn check_device(&self, device: DeviceId) -> Result<(), Error> {
        self.devices[&device].lost.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check(&self, now: Time, limit: Duration) -> Result<(), Error> {
        if self.has_stopped() {
            return Err(stopped());
        }
        self.devices.keys().try_for_each(|&device| self.check_device(device))?;
        let steps = self.devices.values().map(|device| (&device.step, "one forward pass has run"));
        let others = [
            (&self.lock_held, "the scheduler has been busy"),
            (&self.queue_stuck, "requests have waited with nothing running"),
        ];
        match steps.chain(others).find(|(stopwatch, _)| stopwatch.elapsed(now) > limit) {
            Some((_, what)) => Err(Error::internal(format!(
                "the engine is making no progress: {what} for over {}, which is the `progress` limit",
                humantime::format_duration(limit)
            ))),
            None => Ok(()),
        }
    }
}

/// Times something that should end soon. It holds the start in microseconds, or zero when it is stopped.
#[derive(Default)]
pub(super) struct Stopwatch(AtomicU64);

impl Stopwatch {
    /// Does nothing if the stopwatch is running already.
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

pub(super) fn stopped() -> Error {
    Error::internal("the engine has stopped")
}
