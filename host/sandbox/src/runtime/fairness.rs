//! Decides which call runs next. It has no threads, and takes the time as an argument.
//!
//! The call that has used the least CPU goes first. One that passes [`QUICK`] is slow. Slow calls
//! leave a thread free for the others, and while the model wants the CPU they run up a shared debt
//! and pause until it is paid. A call that ends slow or fails waits for that too before it answers.
//! Otherwise its caller could come straight back, and have the CPU a few milliseconds at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use tokio::sync::oneshot;

use super::{Meter, thread_cpu_time};

pub(super) const EPOCH: Duration = Duration::from_millis(1);
/// Enough for all but the rarest steps of a grammar.
const QUICK: Duration = Duration::from_millis(3);
/// Under contention, slow calls run for one part in this many of the time.
const SLOW_DIVISOR: u32 = 6;
/// How much quiet time slow calls may save up. It lets a rare one run without a pause.
const SLOW_CREDIT: Duration = Duration::from_millis(150);

pub(super) struct Queue {
    /// In order of arrival. A request has one call here at most for each of its plugins.
    ready: Vec<Call>,
    workers: usize,
    running: usize,
    running_slow: usize,
    /// When slow calls will have paid for the CPU that they have used.
    slow_resume: Instant,
}

impl Queue {
    pub(super) fn new(workers: usize, now: Instant) -> Queue {
        Queue { ready: Vec::new(), workers, running: 0, running_slow: 0, slow_resume: now }
    }

    pub(super) fn push(&mut self, call: Call) {
        self.ready.push(call);
    }

    pub(super) fn is_running(&self) -> bool {
        self.running > 0
    }

    /// The call to run now, or else how long to wait if nothing happens sooner.
    pub(super) fn take_next(&mut self, contended: bool, now: Instant) -> Result<Call, Option<Duration>> {
        let urgency = |(_, call): &(_, &Call)| (!call.is_abandoned(), call.is_slow(), call.used);
        let (index, call) = self.ready.iter().enumerate().min_by_key(urgency).ok_or(None)?;
        if call.is_slow() && !call.is_abandoned() {
            if self.running_slow >= if contended { 1 } else { self.workers - 1 } {
                return Err(None);
            }
            if contended && now < self.slow_resume {
                // The contention may end first.
                return Err(Some((self.slow_resume - now).min(EPOCH * SLOW_DIVISOR)));
            }
        }
        self.running += 1;
        self.running_slow += usize::from(call.is_slow());
        Ok(self.ready.remove(index))
    }

    pub(super) fn settle(&mut self, slice: Slice, now: Instant) {
        self.running -= 1;
        self.running_slow -= usize::from(slice.was_slow);
        let oldest_credit = now.checked_sub(SLOW_CREDIT).unwrap_or(now);
        self.slow_resume = self.slow_resume.max(oldest_credit) + slice.debt * SLOW_DIVISOR;
        self.ready.extend(slice.rest);
    }
}

pub(super) struct Call {
    progress: Progress,
    used: Duration,
    limit: Duration,
    meter: Arc<Meter>,
    done: oneshot::Sender<End>,
}

enum Progress {
    Running(BoxFuture<'static, End>),
    /// It has ended, but may not answer yet.
    Held(End),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Returned,
    Failed,
    OutOfTime,
    Panicked,
}

/// What came of a call's turn.
pub(super) struct Slice {
    rest: Option<Call>,
    was_slow: bool,
    debt: Duration,
}

impl Call {
    pub(super) fn new(
        work: BoxFuture<'static, End>,
        limit: Duration,
        meter: Arc<Meter>,
        done: oneshot::Sender<End>,
    ) -> Call {
        Call { progress: Progress::Running(work), used: Duration::ZERO, limit, meter, done }
    }

    /// Runs to the next epoch.
    pub(super) fn run_slice(mut self, contended: bool) -> Slice {
        let (started, is_abandoned) = (thread_cpu_time(), self.is_abandoned());
        let end = match &mut self.progress {
            Progress::Running(_) if is_abandoned => Some(End::Failed),
            Progress::Running(work) => {
                match catch_unwind(AssertUnwindSafe(|| {
                    work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                })) {
                    Ok(Poll::Pending) => None,
                    Ok(Poll::Ready(end)) => Some(end),
                    Err(_) => Some(End::Panicked),
                }
            }
            &mut Progress::Held(end) => return self.answer(end, true),
        };
        self.book(thread_cpu_time().saturating_sub(started), end, contended)
    }

    fn book(mut self, cpu: Duration, end: Option<End>, contended: bool) -> Slice {
        let was_slow = self.is_slow();
        self.used += cpu;
        self.meter.add_cpu(cpu);
        let end = end.or((self.used > self.limit).then_some(End::OutOfTime));
        let debt = match end {
            _ if !contended => Duration::ZERO,
            _ if self.is_slow() => cpu,
            None | Some(End::Returned) => Duration::ZERO,
            // At least an epoch, which stands for the work of the request around it.
            Some(_) => self.used.max(EPOCH),
        };
        if let Some(end) = end {
            // This drops the instance, so its memory is free by the time the caller hears.
            self.progress = Progress::Held(end);
            if debt.is_zero() {
                return self.answer(end, was_slow);
            }
        }
        Slice { rest: Some(self), was_slow, debt }
    }

    fn answer(self, end: End, was_slow: bool) -> Slice {
        _ = self.done.send(end);
        Slice { rest: None, was_slow, debt: Duration::ZERO }
    }

    fn is_slow(&self) -> bool {
        self.used > QUICK || matches!(self.progress, Progress::Held(_))
    }

    fn is_abandoned(&self) -> bool {
        self.done.is_closed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enqueue(queue: &mut Queue, used: Duration) -> oneshot::Receiver<End> {
        let (done, ended) = oneshot::channel();
        let call = Call::new(
            Box::pin(std::future::pending()),
            Duration::MAX,
            Arc::new(Meter::new(0, Arc::default())),
            done,
        );
        queue.push(Call { used, ..call });
        ended
    }

    /// The percentage of one thread that goes to four callers who never pause, if each slice of
    /// their calls takes `cpu` and comes to `end`.
    fn share_percent(cpu: Duration, end: Option<End>, contended: bool) -> u128 {
        let start = Instant::now();
        let (mut queue, mut now, mut total) = (Queue::new(2, start), start, Duration::ZERO);
        let mut callers: Vec<_> = (0..4).map(|_| enqueue(&mut queue, Duration::ZERO)).collect();
        while now < start + Duration::from_secs(100) {
            match queue.take_next(contended, now) {
                Ok(call @ Call { progress: Progress::Held(_), .. }) => {
                    queue.settle(call.run_slice(contended), now)
                }
                Ok(call) => {
                    (now, total) = (now + cpu, total + cpu);
                    queue.settle(call.book(cpu, end, contended), now);
                }
                Err(pause) => now += pause.expect("a throttled call has a time to resume"),
            }
            for caller in &mut callers {
                if caller.try_recv().is_ok() {
                    *caller = enqueue(&mut queue, Duration::ZERO);
                }
            }
        }
        total.as_micros() * 100 / (now - start).as_micros()
    }

    #[test]
    fn endless_slow_and_failing_calls_share_a_sixth_of_a_thread_under_contention() {
        for (cpu, end) in [(EPOCH, None), (QUICK * 5, Some(End::Returned)), (QUICK, Some(End::Failed))] {
            assert_eq!(share_percent(cpu, end, true), 16, "{cpu:?} {end:?}");
            assert_eq!(share_percent(cpu, end, false), 100, "{cpu:?} {end:?}");
        }
        assert_eq!(share_percent(QUICK, Some(End::Returned), true), 100);
    }

    #[test]
    fn a_new_call_passes_slow_ones_which_leave_it_a_thread() {
        let now = Instant::now();
        let mut queue = Queue::new(2, now);
        let _slow = [enqueue(&mut queue, QUICK * 3), enqueue(&mut queue, QUICK * 2)];
        assert_eq!(queue.take_next(false, now).unwrap().used, QUICK * 2);
        assert!(queue.take_next(false, now).is_err());
        let _quick = enqueue(&mut queue, Duration::ZERO);
        assert_eq!(queue.take_next(true, now).unwrap().used, Duration::ZERO);
    }

    #[test]
    fn an_abandoned_call_is_collected_while_throttled() {
        let now = Instant::now();
        let mut queue = Queue { slow_resume: now + Duration::from_secs(1), ..Queue::new(2, now) };
        let caller = enqueue(&mut queue, QUICK * 2);
        assert!(queue.take_next(true, now).is_err());
        drop(caller);
        assert!(queue.take_next(true, now).is_ok());
    }
}
