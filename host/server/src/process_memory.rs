//! A process's resident memory, as Linux counts it.
//!
//! This reads `/proc` directly because `sysinfo` does not report the peak.

use std::fmt::Display;
use std::io;

pub struct ProcessMemory {
    pub resident_bytes: u64,
    /// The most that has ever been resident. The kernel tracks this, so no spike between two reads is missed.
    pub peak_bytes: u64,
}

impl ProcessMemory {
    /// `process` is a process id, or `self`.
    pub fn read(process: impl Display) -> io::Result<Self> {
        let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
        // A process that has exited but has not been waited for has a status with no memory figures.
        Self::parse(&status).ok_or_else(|| io::Error::other("the process has ended"))
    }

    fn parse(status: &str) -> Option<Self> {
        let bytes = |key| {
            let kib = status.lines().find_map(|line| line.strip_prefix(key))?.trim().strip_suffix(" kB")?;
            Some(kib.parse::<u64>().ok()? << 10)
        };
        Some(Self { resident_bytes: bytes("VmRSS:")?, peak_bytes: bytes("VmHWM:")? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_in_bytes_and_a_zombie_has_none() {
        let memory = ProcessMemory::parse("VmPeak:\t  9 kB\nVmHWM:\t    3 kB\nVmRSS:\t    2 kB\n").unwrap();
        assert_eq!((memory.resident_bytes, memory.peak_bytes), (2048, 3072));
        assert!(ProcessMemory::parse("Name:\tbulkhead\nState:\tZ (zombie)\n").is_none());
    }
}
