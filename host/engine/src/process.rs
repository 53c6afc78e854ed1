//! What concerns the whole process: its start, its runtime, its allocator and the machine under it.

use std::sync::atomic::{AtomicBool, Ordering};

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Call this first in `main`, before any thread is started or any argument is read.
///
/// Plugins are compiled in a child process, which is this same executable; in that child, this
/// function does the work and exits. It also makes the allocator return large blocks to the system.
pub fn init() {
    bulkhead_sandbox::run_helper_if_asked();
    bulkhead_models::map_large_allocations();
}

/// More than there are connections, each of which may have a thread stuck on a stalled volume.
const MAX_BLOCKING_THREADS: usize = 1 << 14;

/// Not every runtime lets a task block, and an embedder's may be any.
static OWNS_RUNTIME: AtomicBool = AtomicBool::new(false);

/// A runtime on which a stalled data folder holds up only the requests that read it. It must be the only one.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    OWNS_RUNTIME.store(true, Ordering::Relaxed);
    tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
}

/// For a read of the data folder, which is quick unless it is on a network.
pub(crate) fn may_stall<T>(read: impl FnOnce() -> T) -> T {
    if OWNS_RUNTIME.load(Ordering::Relaxed) { tokio::task::block_in_place(read) } else { read() }
}

/// The memory of the machine, or of this process's cgroup if that is less.
pub(crate) fn machine_memory_bytes() -> u64 {
    let mut system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid)?.cgroup_limits()
    });
    let limits = own.into_iter().chain(system.cgroup_limits()).map(|limits| limits.total_memory);
    limits.fold(system.total_memory(), u64::min)
}
