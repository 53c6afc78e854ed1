//! The state that a test shares with the driver, in a file that both of them map.

#![allow(unsafe_code, reason = "the state is read in place from a shared mapping")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};

use memmap2::{MmapMut, MmapRaw};

use crate::device::Device;

/// The environment variable that tells the driver which folder holds the control file.
pub const FOLDER_VARIABLE: &str = "STAND_IN_DRIVER";
pub const MAX_DEVICES: usize = 256;
const MAX_PROCESSES: usize = 16;
const MAX_PREFIX_BYTES: usize = 64;

/// Every field is an atomic for which zero is a valid value, so a new file needs no set-up.
#[repr(C)]
struct State {
    device_count: AtomicU32,
    devices: [DeviceState; MAX_DEVICES],
}

#[repr(C)]
pub struct DeviceState {
    pub memory_bytes: AtomicU64,
    pub compute_capability: [AtomicU32; 2],
    pub shared_bytes: AtomicU32,
    pub multiprocessors: AtomicU32,
    pub memory_pools: AtomicBool,
    pub lost: AtomicBool,
    pub broken_tensor_cores: AtomicBool,
    pub taken_bytes: AtomicU64,
    pub counters: Counters,
    pub breakpoint: Breakpoint,
    usage: [Usage; MAX_PROCESSES],
}

#[repr(C)]
pub struct Counters {
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
    pub kernel_launches: AtomicU64,
    pub graph_launches: AtomicU64,
    pub copies_to_host: AtomicU64,
    pub bytes_to_host: AtomicU64,
    pub copies_to_device: AtomicU64,
    pub bytes_to_device: AtomicU64,
}

/// The memory of one process on one device. Totals leave out processes that have ended.
#[repr(C)]
pub struct Usage {
    pid: AtomicI32,
    pub held_bytes: AtomicU64,
    pub reserved_bytes: AtomicU64,
}

/// Pauses streams before a kernel. Each time that the breakpoint is set it gets a new generation, so
/// that a stream still waking from an earlier pause does not count as having hit the current one.
#[repr(C)]
pub struct Breakpoint {
    generations: AtomicU64,
    /// The generation in force, or zero while the breakpoint is not set.
    current: AtomicU64,
    /// The latest generation that a stream has hit.
    last_hit: AtomicU64,
    prefix: [AtomicU8; MAX_PREFIX_BYTES],
}

impl Breakpoint {
    pub fn set(&self, prefix: &str) {
        assert!(prefix.len() <= MAX_PREFIX_BYTES, "the kernel prefix `{prefix}` is too long");
        self.clear();
        for (slot, byte) in self.prefix.iter().zip(prefix.bytes().chain(std::iter::repeat(0))) {
            slot.store(byte, SeqCst);
        }
        self.current.store(self.generations.fetch_add(1, SeqCst) + 1, SeqCst);
    }

    pub fn clear(&self) {
        self.current.store(0, SeqCst);
    }

    pub fn is_hit(&self) -> bool {
        let current = self.current.load(SeqCst);
        current != 0 && self.last_hit.load(SeqCst) == current
    }

    /// Says whether a stream must wait before `kernel`, and if so records the hit.
    pub fn should_pause(&self, kernel: &str) -> bool {
        let current = self.current.load(SeqCst);
        let mut name = kernel.bytes();
        let mut prefix = self.prefix.iter().map(|byte| byte.load(SeqCst)).take_while(|&byte| byte != 0);
        let should_pause = current != 0 && prefix.all(|byte| name.next() == Some(byte));
        if should_pause {
            self.last_hit.fetch_max(current, SeqCst);
        }
        should_pause
    }
}

impl DeviceState {
    /// Takes over the entry of a process that has ended, or an unused entry, for this process.
    pub fn claim_usage(&self) -> Option<&Usage> {
        let usage = self.usage.iter().find(|usage| {
            let pid = usage.pid.load(SeqCst);
            !is_running(pid)
                && usage.pid.compare_exchange(pid, std::process::id() as i32, SeqCst, SeqCst).is_ok()
        })?;
        usage.held_bytes.store(0, SeqCst);
        usage.reserved_bytes.store(0, SeqCst);
        Some(usage)
    }

    /// Sums one counter over the processes that are still running.
    pub fn total(&self, counter: impl Fn(&Usage) -> &AtomicU64) -> u64 {
        let running = self.usage.iter().filter(|usage| is_running(usage.pid.load(SeqCst)));
        running.map(|usage| counter(usage).load(SeqCst)).sum()
    }

    pub fn free_bytes(&self) -> u64 {
        let used = self.total(|usage| &usage.reserved_bytes).saturating_add(self.taken_bytes.load(SeqCst));
        self.memory_bytes.load(SeqCst).saturating_sub(used)
    }
}

fn is_running(pid: i32) -> bool {
    // SAFETY: Signal 0 sends nothing. It only asks whether the process exists.
    pid != 0 && unsafe { libc::kill(pid, 0) } == 0
}

pub struct Control {
    map: MmapRaw,
    /// The file of violations. Each line is a device's ordinal or nothing, a tab, and a message.
    log: Option<PathBuf>,
}

impl Control {
    /// Keeps the state in anonymous memory, which no other process can see.
    pub fn private() -> io::Result<Self> {
        Ok(Self { map: MmapMut::map_anon(size_of::<State>())?.into(), log: None })
    }

    /// Maps the control file in `folder`, and creates it if it is missing.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(folder.join("control"))?;
        file.set_len(size_of::<State>() as u64)?;
        Ok(Self { map: MmapRaw::map_raw(&file)?, log: Some(folder.join("violations")) })
    }

    pub fn with_devices(self, devices: &[Device]) -> Self {
        assert!(devices.len() <= MAX_DEVICES, "the stand-in has at most {MAX_DEVICES} devices");
        self.state().device_count.store(devices.len() as u32, SeqCst);
        for (state, device) in self.devices().iter().zip(devices) {
            state.memory_bytes.store(device.memory_bytes, SeqCst);
            state.compute_capability[0].store(device.compute_capability.0, SeqCst);
            state.compute_capability[1].store(device.compute_capability.1, SeqCst);
            state.shared_bytes.store(device.shared_bytes, SeqCst);
            state.multiprocessors.store(device.multiprocessors, SeqCst);
            state.memory_pools.store(device.memory_pools, SeqCst);
        }
        self
    }

    fn state(&self) -> &State {
        // SAFETY: The mapping is page-aligned and as long as a `State`, which holds only atomics.
        // It starts as zeros and is written only through those atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    pub fn devices(&self) -> &[DeviceState] {
        let state = self.state();
        &state.devices[..state.device_count.load(SeqCst) as usize]
    }

    pub fn record_violation(&self, device: Option<usize>, message: &str) {
        eprintln!("stand-in driver: {message}");
        let Some(log) = &self.log else { return };
        let line = format!(
            "{}\t{}\n",
            device.map(|d| d.to_string()).unwrap_or_default(),
            message.replace('\n', " ")
        );
        // A single appending write keeps the lines of different threads and processes apart.
        let written = File::options()
            .append(true)
            .create(true)
            .open(log)
            .and_then(|mut f| f.write_all(line.as_bytes()));
        if let Err(error) = written {
            eprintln!("stand-in driver: cannot write to {}: {error}", log.display());
        }
    }

    pub fn violations(&self) -> Vec<(Option<usize>, String)> {
        let text = self.log.as_ref().and_then(|log| fs::read_to_string(log).ok()).unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.split_once('\t'));
        lines.map(|(device, message)| (device.parse().ok(), message.to_owned())).collect()
    }
}
