//! The description of a device, which a test chooses and the driver reports.

/// What a device says about itself. The default is a small A100.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's memory. Only what is allocated takes up memory on the host.
    pub memory_bytes: u64,
    /// The major and minor version. A module for a newer target does not load.
    pub compute_capability: (u32, u32),
    /// The most shared memory that a block may opt in to.
    pub shared_bytes: u32,
    /// The number of multiprocessors, from which a program may size its grids.
    pub multiprocessors: u32,
    /// Whether the device has the stream-ordered allocator.
    pub memory_pools: bool,
}

impl Default for Device {
    fn default() -> Self {
        Self::with_memory(4 << 30)
    }
}

impl Device {
    /// The default device with another amount of memory.
    pub const fn with_memory(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            compute_capability: (8, 0),
            shared_bytes: 166_912,
            multiprocessors: 2,
            memory_pools: true,
        }
    }
}
