//! The Tokio runtime that commands run on.

/// This is more than there are connections, each of which may have a thread stuck on a stalled volume.
const MAX_BLOCKING_THREADS: usize = 1 << 14;

/// Runs `work` on a runtime where a stalled data folder holds up only the requests that read it.
/// Tasks that are still running afterwards, such as a download, are not waited for.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .on_thread_start(bulkhead_engine::allow_block_in_place)
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
