//! Set-up of the process and its threads, and the size of the machine.

use std::cell::Cell;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Call this first in `main`, before any thread is started or any argument is read.
///
/// Plugins are compiled in a child process, which is this same executable; in that child, this
/// function does the work and exits. It also makes the allocator return large blocks to the system.
pub fn init() {
    bulkhead_sandbox::run_compiler_if_asked();
    bulkhead_cpu::map_large_allocations();
    bulkhead_sandbox::run_compiler_if_asked();
}

thread_local! {
    /// `block_in_place` panics on some runtimes, and the engine cannot tell which kind it runs on.
    static MAY_BLOCK_IN_PLACE: Cell<bool> = const { Cell::new(false) };
}

/// Lets the engine call [`tokio::task::block_in_place`] on this thread while it reads the data folder.
///
/// This matters only if the folder is on a network volume that may stall. A stalled read then holds up
/// just the request that made it, instead of a worker of the runtime. Call this only on the threads of a
/// multi-threaded runtime, and not on a thread that runs a `LocalSet`.
///
/// ```
/// let runtime = tokio::runtime::Builder::new_multi_thread()
///     .on_thread_start(bulkhead_engine::allow_block_in_place)
///     .enable_all()
///     .build();
/// ```
pub fn allow_block_in_place() {
    MAY_BLOCK_IN_PLACE.set(true);
}

/// Runs a read of the data folder, which is quick unless the folder is on a network volume.
pub(crate) fn may_stall<T>(read: impl FnOnce() -> T) -> T {
    if MAY_BLOCK_IN_PLACE.get() { tokio::task::block_in_place(read) } else { read() }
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn a_stalled_read_leaves_the_only_worker_free() {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).on_thread_start(allow_block_in_place).build().unwrap();
        let reader = runtime.spawn(async {
            let (volume, stalled) = mpsc::channel();
            tokio::spawn(async move { volume.send("data") });
            // The timeout only turns a deadlock into a failure.
            may_stall(|| stalled.recv_timeout(std::time::Duration::from_secs(60)))
        });
        assert_eq!(runtime.block_on(reader).unwrap(), Ok("data"));
        // `block_in_place` would panic on this runtime, whose thread has not allowed it.
        assert_eq!(Builder::new_current_thread().build().unwrap().block_on(async { may_stall(|| 7) }), 7);
    }
}
