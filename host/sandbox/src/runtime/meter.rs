//! What an instance has used. It is kept outside the instance, so it outlives a failure.

use std::sync::Mutex;
use std::time::Duration;

use crate::error::clip;
use crate::lock;

/// What a line costs besides its text, so that empty lines fill the log too.
const LINE_OVERHEAD_BYTES: usize = size_of::<String>();

pub(crate) struct Meter(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    cpu: Duration,
    memory_bytes: u64,
    log: Vec<String>,
    log_room_bytes: usize,
    /// Kept apart, so that a full log does not hide why a plugin trapped.
    panic: Option<String>,
}

impl Meter {
    pub(crate) fn new(log_bytes: u64) -> Meter {
        Meter(Mutex::new(Readings { log_room_bytes: log_bytes as usize, ..Readings::default() }))
    }

    pub(crate) fn cpu(&self) -> Duration {
        lock(&self.0).cpu
    }

    /// Wasm memory never shrinks, so this is the peak too.
    pub(crate) fn memory_bytes(&self) -> u64 {
        lock(&self.0).memory_bytes
    }

    pub(crate) fn log(&self) -> Vec<String> {
        lock(&self.0).log.clone()
    }

    pub(super) fn panic(&self) -> Option<String> {
        lock(&self.0).panic.clone()
    }

    pub(super) fn add_cpu(&self, cpu: Duration) {
        lock(&self.0).cpu += cpu;
    }

    pub(super) fn set_memory_bytes(&self, bytes: u64) {
        lock(&self.0).memory_bytes = bytes;
    }

    pub(super) fn write_log(&self, line: String) {
        let mut readings = lock(&self.0);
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
