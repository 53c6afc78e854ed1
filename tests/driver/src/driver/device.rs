//! What a device says about itself.

use std::sync::atomic::Ordering::SeqCst;

use super::state::Driver;
use crate::error::{Result, violation};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// The shared memory that a block may use without opting in to more.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
/// The shared memory that CUDA keeps for itself in each block.
const RESERVED_SHARED_BYTES: u32 = 1024;

impl Driver {
    pub fn device(&self, ordinal: i32) -> Result<i32> {
        self.context(ordinal).map(|_| ordinal)
    }

    pub fn device_name(&self, device: i32) -> Result<&'static str> {
        self.context(device).map(|_| "Stand-in GPU")
    }

    /// `attribute` is a `CUdevice_attribute`.
    pub fn device_attribute(&self, device: i32, attribute: u32) -> Result<u32> {
        let state = self.context(device)?.state;
        Ok(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED_BYTES,
            10 => 32, // WARP_SIZE
            16 => state.multiprocessors.load(SeqCst),
            18 => 0,                // INTEGRATED
            19 | 31 | 41 | 78 => 1, // CAN_MAP_HOST_MEMORY, CONCURRENT_KERNELS, UNIFIED_ADDRESSING, STREAM_PRIORITIES
            39 => 2048,             // MAX_THREADS_PER_MULTIPROCESSOR
            75 | 76 => state.compute_capability[attribute as usize - 75].load(SeqCst),
            81 => state.shared_bytes.load(SeqCst) + RESERVED_SHARED_BYTES, // for a whole multiprocessor
            97 => state.shared_bytes.load(SeqCst),
            111 => RESERVED_SHARED_BYTES,
            115 => state.memory_pools.load(SeqCst).into(),
            _ => {
                return Err(violation!(InvalidValue, "the stand-in does not know the attribute {attribute}"));
            }
        })
    }

    /// The least and the greatest priority. Priorities change nothing, since each stream has a thread.
    pub fn priority_range(&self) -> Result<[i32; 2]> {
        self.current().map(|_| [0, -5])
    }

    /// The free and the total bytes.
    pub fn memory_info(&self) -> Result<[u64; 2]> {
        let state = self.current()?.state;
        Ok([state.free_bytes(), state.memory_bytes.load(SeqCst)])
    }
}
