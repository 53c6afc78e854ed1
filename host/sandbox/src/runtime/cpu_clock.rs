//! The clock that plugins' time limits are measured on.

use std::time::Duration;

/// The CPU time of the calling thread. Unlike the wall clock, it does not count a busy machine
/// against a plugin.
#[expect(unsafe_code, reason = "the standard library has no CPU clock")]
pub(crate) fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live `timespec`, and the call writes to nothing else.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
