//! Shares a few threads among plugin calls, so that a slow call delays other calls and the model only a little.
//!
//! A call is a future that yields at each wasmtime epoch. It never waits for I/O, so it can always be
//! polled again and needs no waker. The [`RunQueue`] decides which call runs next.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;
use wasmtime::Engine;

use super::fairness::{Call, Completion, EPOCH, Idle, RunQueue};
use super::meter::Meter;
use crate::error::Fault;
use crate::usage::FailureCause;

pub(crate) struct Executor(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    wake_worker: Condvar,
    wake_ticker: Condvar,
    /// Whether a forward pass is running on the CPU.
    contended: AtomicBool,
}

struct State {
    queue: RunQueue,
    /// Whether the ticker thread is incrementing the epoch, rather than sleeping until a call runs.
    is_ticking: bool,
    is_closed: bool,
}

impl Executor {
    pub(super) fn new(engine: Engine, cores: usize) -> io::Result<Executor> {
        let queue = RunQueue::new(cores, Instant::now());
        let workers = queue.workers();
        let executor = Executor(Arc::new(Shared {
            state: Mutex::new(State { queue, is_ticking: false, is_closed: false }),
            wake_worker: Condvar::new(),
            wake_ticker: Condvar::new(),
            contended: AtomicBool::new(false),
        }));
        for _ in 0..workers {
            let shared = executor.0.clone();
            thread::Builder::new().name("plugin".into()).spawn(move || shared.run_worker())?;
        }
        let shared = executor.0.clone();
        thread::Builder::new().name("plugin-epoch".into()).spawn(move || shared.run_ticker(&engine))?;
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
        let (send_outcome, mut returned) = oneshot::channel();
        let (done, ended) = oneshot::channel();
        let work = Box::pin(async move {
            let outcome = work.await;
            let completion = if outcome.is_ok() { Completion::Returned } else { Completion::Failed };
            _ = send_outcome.send(outcome);
            completion
        });
        self.0.state.lock().queue.push(Call::new(work, limit, meter.clone(), done));
        self.0.wake_worker.notify_one();

        let mut waiter = CancelOnDrop { ended, shared: &self.0 };
        match ((&mut waiter.ended).await, returned.try_recv()) {
            (Ok(Completion::Returned | Completion::Failed), Ok(outcome)) => outcome,
            (Ok(Completion::OutOfTime), _) => {
                meter.set_failure_cause(FailureCause::Time);
                Err(Fault::Failed(format!("`{name}` passed its CPU time limit of {limit:?}")))
            }
            _ => Err(Fault::Internal(format!("the host panicked during `{name}`"))),
        }
    }

    pub(crate) fn set_contended(&self, contended: bool) {
        // A worker that is holding back a throttled call checks again within a few epochs, so no
        // worker needs to be woken.
        if self.0.contended.swap(contended, Ordering::Relaxed) != contended {
            tracing::debug!(contended, "the throttle on slow plugin calls changed");
        }
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.0.contended.load(Ordering::Relaxed)
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.wake_worker.notify_all();
        self.0.wake_ticker.notify_all();
    }
}

/// Wakes a worker when a call's future is dropped, so that a throttled call frees its memory at once.
struct CancelOnDrop<'a> {
    ended: oneshot::Receiver<Completion>,
    shared: &'a Shared,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if !self.ended.is_terminated() {
            self.ended.close();
            // With the lock held, no worker is between looking at the queue and going to sleep.
            let _state = self.shared.state.lock();
            self.shared.wake_worker.notify_one();
        }
    }
}

impl Shared {
    fn run_worker(&self) {
        let mut state = self.state.lock();
        while !state.is_closed {
            let (contended, now) = (self.contended.load(Ordering::Relaxed), Instant::now());
            match state.queue.take_next(contended, now) {
                Ok(call) => {
                    // When throttling lifts, several slow calls may become runnable at once, and
                    // nothing else would wake the workers that went to sleep meanwhile.
                    let has_more = state.queue.has_runnable(contended, now);
                    let was_ticking = std::mem::replace(&mut state.is_ticking, true);
                    let slice = MutexGuard::unlocked(&mut state, || {
                        if has_more {
                            self.wake_worker.notify_one();
                        }
                        if !was_ticking {
                            self.wake_ticker.notify_one();
                        }
                        call.run_slice(contended)
                    });
                    state.queue.end_slice(slice, Instant::now());
                }
                Err(Idle::For(pause)) => _ = self.wake_worker.wait_for(&mut state, pause),
                Err(Idle::UntilWoken) => self.wake_worker.wait(&mut state),
            }
        }
    }

    /// Increments the epoch while any call is running. Otherwise it sleeps, so that it does not keep
    /// interrupting forward passes.
    fn run_ticker(&self, engine: &Engine) {
        let mut state = self.state.lock();
        while !state.is_closed {
            if state.is_ticking {
                MutexGuard::unlocked(&mut state, || {
                    thread::sleep(EPOCH);
                    engine.increment_epoch();
                });
                state.is_ticking = state.queue.is_running();
            } else {
                self.wake_ticker.wait(&mut state);
            }
        }
    }
}
