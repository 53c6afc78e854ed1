//! Memory that goes back to the system when it is dropped.

use std::io;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

/// A zeroed anonymous mapping, which becomes resident as it is touched.
pub struct Mapping(MmapMut);

impl Mapping {
    /// Maps at least `size_bytes`.
    pub fn new(size_bytes: usize) -> io::Result<Self> {
        MmapMut::map_anon(Self::resident_bytes(size_bytes)).map(Self)
    }

    /// Like [`Mapping::new`], but resident at once, which is cheaper than a fault for every page.
    pub fn populated(size_bytes: usize) -> io::Result<Self> {
        MmapOptions::new().len(Self::resident_bytes(size_bytes)).populate().map_anon().map(Self)
    }

    /// Like [`Mapping::new`], but in huge pages where the system gives them. Huge pages fault in several times
    /// faster, and a pass over the weights misses the TLB far less.
    pub fn huge(size_bytes: usize) -> io::Result<Self> {
        let mapping = Self::new(size_bytes)?;
        #[cfg(target_os = "linux")]
        if let Err(error) = mapping.0.advise(memmap2::Advice::HugePage) {
            tracing::debug!(%error, "no huge pages");
        }
        Ok(mapping)
    }

    /// The most that a mapping of `size_bytes` keeps resident.
    pub fn resident_bytes(size_bytes: usize) -> usize {
        // SAFETY: `sysconf` has no preconditions.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        size_bytes.max(1).next_multiple_of(usize::try_from(page_bytes).unwrap_or(1 << 16))
    }

    /// The whole mapping as numbers, or as arrays of them whose size is a power of two.
    #[inline(always)]
    pub fn get<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// Like [`Mapping::get`], for writing.
    #[inline(always)]
    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Gives each large allocation of the process a mapping of its own from now on. Otherwise glibc
/// raises that threshold as such allocations are freed, and each thread then keeps up to 64 MiB.
pub fn map_large_allocations() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's own lock, and these settings only choose where memory comes from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // Each arena hoards free memory of its own, and there would be eight for each core.
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Returns the allocator's free pages to the system, for memory that cannot be a [`Mapping`].
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
