//! The thread pool that runs the kernels.
//!
//! A forward pass is a few hundred jobs of some microseconds each, too short for waking a thread
//! every time. So workers spin between the jobs of a pass, briefly, and park when it ends.
//!
//! Each thread starts on a range of neighbouring tasks, which keeps its reads sequential, and then
//! steals from the far end of the other threads' ranges. A job waits only for tasks that were claimed, never
//! for a thread, so a worker that loses its core holds up one task at most.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

/// Longer than the gaps within a pass, and far shorter than a time slice.
const WORKER_SPIN: Duration = Duration::from_micros(300);

/// Longer than most tasks. A worker that takes longer may have lost its core.
const CALLER_SPIN: Duration = Duration::from_micros(100);

/// How often a caller that has stopped spinning checks whether its job has ended.
const CALLER_SLEEP: Duration = Duration::from_micros(50);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Threads that run the tasks of one job at a time. The thread that submits a job works on it too.
pub struct ThreadPool {
    state: Arc<State>,
    workers: Vec<JoinHandle<()>>,
    job_lock: Mutex<()>,
}

struct State {
    ranges: Box<[TaskRange]>,
    /// Points to a [`Job`] on the caller's stack, while `unfinished` is not zero.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    awake_guards: AtomicUsize,
    closing: AtomicBool,
}

impl ThreadPool {
    /// A pool of `threads`, counting the caller of [`ThreadPool::run`].
    pub fn new(threads: usize) -> io::Result<Self> {
        let state = Arc::new(State {
            ranges: (0..threads.max(1)).map(|_| TaskRange::default()).collect(),
            job: AtomicPtr::default(),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            awake_guards: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self { state, workers: Vec::new(), job_lock: Mutex::new(()) };
        for thread_index in 1..threads {
            let state = Arc::clone(&pool.state);
            pool.workers.push(
                thread::Builder::new()
                    .name(format!("compute-{thread_index}"))
                    .spawn(move || state.work(thread_index))?,
            );
        }
        Ok(pool)
    }

    /// How many threads work on a job.
    pub fn threads(&self) -> usize {
        self.state.ranges.len()
    }

    /// Keeps the workers awake between jobs until the result is dropped.
    pub fn keep_awake(&self) -> AwakeGuard {
        self.state.awake_guards.fetch_add(1, Relaxed);
        AwakeGuard(Arc::clone(&self.state))
    }

    /// Calls `job` once with each of `0..tasks`, and returns when all calls have returned.
    /// A task must not use the pool.
    pub fn run(&self, tasks: usize, job: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(job);
        }
        assert!(u32::try_from(tasks).is_ok());
        let _job_guard = self.job_lock.lock().unwrap_or_else(PoisonError::into_inner);
        let state = &*self.state;
        state.job.store((&raw const job).cast_mut().cast(), Relaxed);
        state.unfinished.store(tasks, Relaxed);
        for (i, range) in state.ranges.iter().enumerate() {
            range.fill(i * tasks / self.threads(), (i + 1) * tasks / self.threads());
        }
        // This is a system call only for a worker that is really parked.
        self.workers.iter().for_each(|worker| worker.thread().unpark());

        state.run_tasks(0);
        let finished = || state.unfinished.load(Acquire) == 0;
        if !spin_until(CALLER_SPIN, hint::spin_loop, finished) {
            // Leave the core, so that the worker we are waiting for can have it.
            while !finished() {
                thread::sleep(CALLER_SLEEP);
            }
        }
        assert!(!state.panicked.swap(false, Relaxed), "a compute task panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("workers catch their tasks' panics");
        }
    }
}

/// Keeps the workers of a pool spinning between jobs, as they should during a forward pass.
#[must_use]
pub struct AwakeGuard(Arc<State>);

impl Drop for AwakeGuard {
    fn drop(&mut self) {
        self.0.awake_guards.fetch_sub(1, Relaxed);
    }
}

impl State {
    fn work(&self, thread_index: usize) {
        while !self.closing.load(Acquire) {
            self.run_tasks(thread_index);
            // Watching this worker's own range is enough: if other threads empty it first, they need no help.
            let has_work = || !self.ranges[thread_index].is_empty();
            // Beside a busy process the worker may share a core with the caller, so it yields as it spins.
            spin_until(WORKER_SPIN, thread::yield_now, || has_work() || self.awake_guards.load(Relaxed) == 0);
            if !has_work() {
                thread::park();
            }
        }
    }

    fn run_tasks(&self, thread_index: usize) {
        let mut done = 0;
        for i in 0..self.ranges.len() {
            while let Some(task) = self.ranges[(thread_index + i) % self.ranges.len()].claim(i == 0) {
                // SAFETY: `run` stored the job before it filled the range that this task came from, and
                // does not return until the task has been taken off `unfinished`, below.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
                if catch_unwind(AssertUnwindSafe(|| job(task))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
    }
}

/// Returns false if `condition` did not come true within `limit`.
fn spin_until(limit: Duration, pause: impl Fn(), condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        pause();
    }
    true
}

/// A range of unclaimed tasks, on a cache line of its own. The end is in the high 32 bits and the start in
/// the low 32 bits, so that one atomic operation can claim from either end.
#[derive(Default)]
#[repr(align(128))]
struct TaskRange(AtomicU64);

impl TaskRange {
    fn fill(&self, start: usize, end: usize) {
        self.0.store((end as u64) << 32 | start as u64, Release);
    }

    fn is_empty(&self) -> bool {
        let (start, end) = Self::bounds(self.0.load(Relaxed));
        start == end
    }

    fn claim(&self, from_start: bool) -> Option<usize> {
        let shorten = |range| {
            let (start, end) = Self::bounds(range);
            (start < end).then(|| if from_start { range + 1 } else { range - (1 << 32) })
        };
        let (start, end) = Self::bounds(self.0.fetch_update(Acquire, Relaxed, shorten).ok()?);
        Some(if from_start { start } else { end - 1 })
    }

    fn bounds(range: u64) -> (usize, usize) {
        (range as u32 as usize, (range >> 32) as usize)
    }
}

/// An output that the tasks of a job write to at once, each to its own parts.
pub(crate) struct SharedOutput<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: this type hands out only disjoint `&mut [T]`, which may go to any thread when `T` may.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    pub(crate) fn new(output: &'a mut [T]) -> Self {
        Self { start: output.as_mut_ptr(), len: output.len(), borrow: PhantomData }
    }

    /// The address of an element, for a prefetch. `offset` may be out of bounds.
    #[inline(always)]
    pub(crate) fn address(&self, offset: usize) -> *const u8 {
        self.start.wrapping_add(offset).cast()
    }

    /// # Safety
    /// No two slices that are alive at once may overlap.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies within the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
