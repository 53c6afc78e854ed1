//! Shares a few threads among plugin calls, so that no call can hold up another or the model.
//!
//! A call is a future that yields at each epoch and is always ready to go on. The [`Queue`] says
//! which runs next.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::oneshot;
use wasmtime::Engine;

use super::Meter;
use super::fairness::{Call, EPOCH, End, Queue};
use crate::error::Fault;
use crate::{Cause, lock};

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
    queue: Queue,
    is_ticking: bool,
    is_closed: bool,
}

impl Executor {
    pub(super) fn new(engine: Engine) -> io::Result<Executor> {
        let workers = thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
        let executor = Executor(Arc::new(Shared {
            state: Mutex::new(State {
                queue: Queue::new(workers, Instant::now()),
                is_ticking: false,
                is_closed: false,
            }),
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
        let work = Box::pin(async move {
            let outcome = work.await;
            let end = if outcome.is_ok() { End::Returned } else { End::Failed };
            _ = give.send(outcome);
            end
        });
        lock(&self.0.state).queue.push(Call::new(work, limit, meter.clone(), done));
        self.0.work.notify_one();

        let mut waiter = Waiter { ended, shared: &self.0 };
        match ((&mut waiter.ended).await, returned.try_recv()) {
            (Ok(End::Returned | End::Failed), Ok(outcome)) => outcome,
            (Ok(End::OutOfTime), _) => {
                meter.note_cause(Cause::Time);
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
            let call = match state.queue.take_next(contended, Instant::now()) {
                Ok(call) => call,
                Err(pause) => {
                    state = wait(&self.work, state, pause);
                    continue;
                }
            };
            let must_start_clock = !std::mem::replace(&mut state.is_ticking, true);
            drop(state);
            if must_start_clock {
                self.activity.notify_one();
            }
            let slice = call.run_slice(contended);
            state = lock(&self.state);
            state.queue.settle(slice, Instant::now());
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
                state.is_ticking = state.queue.is_running();
            } else {
                state = wait(&self.activity, state, None);
            }
        }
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
