//! What concerns the whole process: its start, its allocator and the machine under it.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Call this first in `main`, before any thread is started or any argument is read.
///
/// Plugins are compiled in a child process, which is this same executable; in that child, this
/// function does the work and exits. It also makes the allocator return large blocks to the system.
pub fn init() {
    bulkhead_sandbox::run_helper_if_asked();
    bulkhead_models::map_large_allocations();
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
