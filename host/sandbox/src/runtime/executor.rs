//! Shares a few threads among plugin calls, so that no call can hold up another or the model.
//!
//! A call is a future that yields at each epoch and is always ready to go on. The call that has
//! used the least CPU runs next. One that passes [`QUICK`] is slow: slow calls leave a thread free
//! for the others, and while the model wants the CPU they get only a share of one thread together.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::oneshot;
use wasmtime::Engine;

use super::Meter;
use crate::error::Fault;
use crate::lock;

const EPOCH: Duration = Duration::from_millis(1);
/// Enough for nearly every step, and for compiling a typical JSON schema.
const QUICK: Duration = Duration::from_millis(3);
/// Under contention, slow calls run for one part in this many of the time.
const SLOW_DIVISOR: u32 = 6;
/// How much quiet time slow calls may save up. It lets a rare one run without a pause.
const SLOW_CREDIT: Duration = Duration::from_millis(150);

pub(crate) struct Executor(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Wakes workers.
    work: Condvar,
    /// Wakes the thread that counts epochs.
    activity: Condvar,
    contended: AtomicBool,
}

struct State {
    /// In order of arrival. Each holds an instance or makes one at once, which bounds their number.
    ready: Vec<Call>,
    workers: usize,
    running: usize,
    running_slow: usize,
    /// When slow calls will have paid for the CPU that they have used.
    slow_resume: Instant,
    is_ticking: bool,
    is_closed: bool,
}

struct Call {
    work: Pin<Box<dyn Future<Output = ()> + Send>>,
    used: Duration,
    limit: Duration,
    meter: Arc<Meter>,
    done: oneshot::Sender<End>,
}

enum End {
    Returned,
    OutOfTime,
    Panicked,
}

impl Executor {
    pub(super) fn new(engine: Engine) -> io::Result<Executor> {
        let workers = thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
        let executor = Executor(Arc::new(Shared {
            state: Mutex::new(State::new(workers, Instant::now())),
            work: Condvar::new(),
            activity: Condvar::new(),
            contended: AtomicBool::new(false),
        }));
        for _ in 0..workers {
            let shared = executor.0.clone();
            thread::Builder::new().name("plugin".into()).spawn(move || shared.serve())?;
        }
        let shared = executor.0.clone();
        thread::Builder::new().name("plugin-epoch".into()).spawn(move || shared.count_epochs(&engine))?;
        Ok(executor)
    }

    /// Runs `work` until it returns or has used `limit` of CPU time. Dropping this future drops
    /// `work` at its next epoch.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        name: &str,
        limit: Duration,
        meter: Arc<Meter>,
        work: impl Future<Output = Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Fault> {
        let (give, mut returned) = oneshot::channel();
        let (done, ended) = oneshot::channel();
        let work = Box::pin(async move { _ = give.send(work.await) });
        lock(&self.0.state).ready.push(Call { work, used: Duration::ZERO, limit, meter, done });
        self.0.work.notify_one();

        let mut waiter = Waiter { ended, shared: &self.0 };
        match ((&mut waiter.ended).await, returned.try_recv()) {
            (Ok(End::Returned), Ok(outcome)) => outcome,
            (Ok(End::OutOfTime), _) => {
                Err(Fault::Failed(format!("`{name}` passed its CPU time limit of {limit:?}")))
            }
            _ => Err(Fault::Internal(format!("the host panicked during `{name}`"))),
        }
    }

    pub(crate) fn set_contended(&self, contended: bool) {
        // A throttled call wakes within a few epochs, so no one needs to be told.
        self.0.contended.store(contended, Ordering::Relaxed);
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.0.contended.load(Ordering::Relaxed)
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        lock(&self.0.state).is_closed = true;
        self.0.work.notify_all();
        self.0.activity.notify_all();
    }
}

/// Tells a worker when a call is abandoned, so that its memory is not held while it is throttled.
struct Waiter<'a> {
    ended: oneshot::Receiver<End>,
    shared: &'a Shared,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if !self.ended.is_terminated() {
            self.ended.close();
            let _state = lock(&self.shared.state);
            self.shared.work.notify_one();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let contended = self.contended.load(Ordering::Relaxed);
            let call = match state.take_next(contended, Instant::now()) {
                Ok(call) => call,
                Err(pause) => {
                    state = wait(&self.work, state, pause);
                    continue;
                }
            };
            let was_slow = call.is_slow();
            let must_start_clock = !std::mem::replace(&mut state.is_ticking, true);
            drop(state);
            if must_start_clock {
                self.activity.notify_one();
            }
            let (unfinished, cpu) = call.run_slice();
            state = lock(&self.state);
            state.settle(was_slow, cpu, contended, Instant::now());
            state.ready.extend(unfinished);
        }
    }

    /// Sleeps while no call runs, so that it does not keep interrupting forward passes.
    fn count_epochs(&self, engine: &Engine) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            if state.is_ticking {
                drop(state);
                thread::sleep(EPOCH);
                engine.increment_epoch();
                state = lock(&self.state);
                state.is_ticking = state.running > 0;
            } else {
                state = wait(&self.activity, state, None);
            }
        }
    }
}

impl State {
    fn new(workers: usize, now: Instant) -> State {
        let ready = Vec::new();
        State {
            ready,
            workers,
            running: 0,
            running_slow: 0,
            slow_resume: now,
            is_ticking: false,
            is_closed: false,
        }
    }

    /// The call to run now, or else how long to wait if nothing happens sooner.
    fn take_next(&mut self, contended: bool, now: Instant) -> Result<Call, Option<Duration>> {
        let urgency = |(_, call): &(_, &Call)| (!call.done.is_closed(), call.used);
        let (index, call) = self.ready.iter().enumerate().min_by_key(urgency).ok_or(None)?;
        if call.is_slow() && !call.done.is_closed() {
            if self.running_slow >= if contended { 1 } else { self.workers - 1 } {
                return Err(None);
            }
            if contended && now < self.slow_resume {
                return Err(Some((self.slow_resume - now).min(EPOCH * SLOW_DIVISOR)));
            }
        }
        self.running += 1;
        self.running_slow += usize::from(call.is_slow());
        Ok(self.ready.remove(index))
    }

    /// Books a slice. A first slice that ran long, in a host call, counts as slow too.
    fn settle(&mut self, was_slow: bool, cpu: Duration, contended: bool, now: Instant) {
        self.running -= 1;
        self.running_slow -= usize::from(was_slow);
        if contended && (was_slow || cpu > QUICK) {
            let oldest_credit = now.checked_sub(SLOW_CREDIT).unwrap_or(now);
            self.slow_resume = self.slow_resume.max(oldest_credit) + cpu * SLOW_DIVISOR;
        }
    }
}

impl Call {
    fn is_slow(&self) -> bool {
        self.used > QUICK
    }

    /// Runs to the next epoch. Gives the call back unless it has ended, and the CPU time taken.
    fn run_slice(mut self) -> (Option<Call>, Duration) {
        if self.done.is_closed() {
            return (None, Duration::ZERO);
        }
        let started = thread_cpu_time();
        let poll = catch_unwind(AssertUnwindSafe(|| {
            self.work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        }));
        let cpu = thread_cpu_time().saturating_sub(started);
        self.used += cpu;
        self.meter.add_cpu(cpu);
        let end = match poll {
            Ok(Poll::Pending) if self.used <= self.limit => return (Some(self), cpu),
            Ok(Poll::Pending) => End::OutOfTime,
            Ok(Poll::Ready(())) => End::Returned,
            Err(_) => End::Panicked,
        };
        // The instance goes first, so its memory is free by the time the caller hears.
        drop(self.work);
        _ = self.done.send(end);
        (None, cpu)
    }
}

fn wait<'a>(
    signal: &Condvar,
    state: MutexGuard<'a, State>,
    timeout: Option<Duration>,
) -> MutexGuard<'a, State> {
    match timeout {
        Some(timeout) => signal.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0,
        None => signal.wait(state).unwrap_or_else(PoisonError::into_inner),
    }
}

/// The CPU time of the calling thread. Unlike the wall clock, it does not count a busy machine
/// against a plugin.
#[expect(unsafe_code, reason = "the standard library has no CPU clock")]
pub(crate) fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live `timespec`, and the call writes to nothing else.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests;
