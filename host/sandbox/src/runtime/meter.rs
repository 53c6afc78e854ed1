//! What an instance has used. It is kept outside the instance, so it outlives a failure.

use std::sync::Mutex;
use std::time::Duration;

use crate::error::clip;
use crate::totals::Account;
use crate::{Cause, lock};

/// What a line costs besides its text, so that empty lines fill the log too.
const LINE_OVERHEAD_BYTES: usize = size_of::<String>();

pub(crate) struct Meter {
    readings: Mutex<Readings>,
    /// Added to at once, so that it also counts a call that is abandoned.
    account: Account,
}

#[derive(Default)]
struct Readings {
    cpu: Duration,
    memory_bytes: u64,
    log: Vec<String>,
    log_room_bytes: usize,
    /// Kept apart, so that a full log does not hide why a plugin trapped.
    panic: Option<String>,
    cause: Option<Cause>,
}

impl Meter {
    pub(crate) fn new(log_bytes: u64, account: Account) -> Meter {
        lock(&account).instances += 1;
        Meter {
            readings: Mutex::new(Readings { log_room_bytes: log_bytes as usize, ..Readings::default() }),
            account,
        }
    }

    pub(crate) fn cpu(&self) -> Duration {
        lock(&self.readings).cpu
    }

    /// Wasm memory never shrinks, so this is the peak too.
    pub(crate) fn memory_bytes(&self) -> u64 {
        lock(&self.readings).memory_bytes
    }

    pub(crate) fn log(&self) -> Vec<String> {
        lock(&self.readings).log.clone()
    }

    pub(super) fn panic(&self) -> Option<String> {
        lock(&self.readings).panic.clone()
    }

    pub(super) fn add_cpu(&self, cpu: Duration) {
        lock(&self.readings).cpu += cpu;
        lock(&self.account).cpu += cpu;
    }

    pub(super) fn set_memory_bytes(&self, bytes: u64) {
        lock(&self.readings).memory_bytes = bytes;
        let mut totals = lock(&self.account);
        totals.peak_bytes = totals.peak_bytes.max(bytes);
    }

    /// The first cause stands, since passing the memory limit ends in a trap too.
    pub(super) fn note_cause(&self, cause: Cause) {
        lock(&self.readings).cause.get_or_insert(cause);
    }

    /// A call that failed with no cause noted did return, so its value was at fault.
    pub(crate) fn count_failure(&self) {
        let cause = lock(&self.readings).cause.unwrap_or(Cause::Output);
        lock(&self.account).count_failure(cause);
    }

    pub(super) fn write_log(&self, line: String) {
        let mut readings = lock(&self.readings);
        if let Some(room_bytes) = readings.log_room_bytes.checked_sub(LINE_OVERHEAD_BYTES) {
            let kept = &line[..line.floor_char_boundary(room_bytes)];
            tracing::debug!(line = ?kept, "plugin log");
            readings.log_room_bytes = room_bytes.saturating_sub(line.len());
            readings.log.push(kept.to_owned());
        }
        if line.starts_with("panicked") {
            readings.panic = Some(clip(line));
        }
    }
}
