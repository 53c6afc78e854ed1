//! Decides which job the one child works on. A plain value: the time is an argument.
//!
//! A job's cost is unknown until it ends, so the job that has had the least time goes first, and
//! one that has had much more than a waiting one is killed and started again later. Suspending it
//! instead would keep its memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Artifact;
use crate::digest::Key;
use crate::error::Fault;

/// For each priority.
const MAX_JOBS: usize = 64;
/// Long enough to compile and snapshot most plugins.
const FIRST_TURN: Duration = Duration::from_secs(3);
/// After this many, a job runs to its end, so that a stream of small jobs cannot starve it.
const MAX_RESTARTS: u32 = 4;
const MAX_FAILURES: usize = 256;
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

pub(super) type Outcome = Result<Arc<Artifact>, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    Awaited,
    Background,
}

pub(super) struct Queue<J> {
    /// In order of arrival, with the running job among them.
    entries: Vec<Entry<J>>,
    failures: VecDeque<(Key, Instant, Fault)>,
    is_closed: bool,
}

struct Entry<J> {
    key: Key,
    job: J,
    priority: Priority,
    /// It is known to end soon, so restarting it would only waste work.
    is_trusted: bool,
    spent: Duration,
    restarts: u32,
    outcome: watch::Sender<Option<Outcome>>,
}

/// One attempt at a job.
pub(super) struct Turn<J> {
    pub(super) key: Key,
    pub(super) job: J,
    pub(super) priority: Priority,
}

impl<J: Clone> Queue<J> {
    pub(super) fn new() -> Self {
        Queue { entries: Vec::new(), failures: VecDeque::new(), is_closed: false }
    }

    /// Adds a job, or joins the one with the same key.
    pub(super) fn join(
        &mut self,
        key: Key,
        is_trusted: bool,
        job: J,
        priority: Priority,
        now: Instant,
    ) -> Result<watch::Receiver<Option<Outcome>>, Fault> {
        self.failures.retain(|&(_, failed_at, _)| now < failed_at + FAILURE_MEMORY);
        if let Some((_, _, fault)) = self.failures.iter().find(|(failed, ..)| *failed == key) {
            return Err(fault.clone());
        }
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == key) {
            entry.priority = entry.priority.min(priority);
            return Ok(entry.outcome.subscribe());
        }
        // Uploads have places of their own, so a flood of them cannot lock the built-ins out.
        let peers =
            self.entries.iter().filter(|entry| (entry.priority, entry.is_trusted) == (priority, is_trusted));
        if peers.count() >= MAX_JOBS {
            return Err(Fault::Busy(format!(
                "{MAX_JOBS} plugins are waiting to be compiled; try again soon"
            )));
        }
        let (outcome, receiver) = watch::channel(None);
        self.entries.push(Entry {
            key,
            job,
            priority,
            is_trusted,
            spent: Duration::ZERO,
            restarts: 0,
            outcome,
        });
        Ok(receiver)
    }

    pub(super) fn next(&self) -> Option<Turn<J>> {
        let entry = self.entries.iter().min_by_key(|entry| (entry.priority, entry.spent))?;
        Some(Turn { key: entry.key, job: entry.job.clone(), priority: entry.priority })
    }

    /// Whether the running job should be killed and queued again.
    pub(super) fn must_yield(&self, turn: &Turn<J>, elapsed: Duration, contended: bool) -> bool {
        let Some(running) = self.entries.iter().find(|entry| entry.key == turn.key) else { return true };
        let mut awaited =
            self.entries.iter().filter(|entry| entry.key != turn.key && entry.priority == Priority::Awaited);
        match running.priority {
            Priority::Background => awaited.next().is_some(),
            // A process cannot take its niceness back, and a niced one crawls on a busy machine.
            Priority::Awaited if turn.priority == Priority::Background && contended => true,
            Priority::Awaited if running.is_trusted || running.restarts >= MAX_RESTARTS => false,
            Priority::Awaited => awaited.any(|other| running.spent + elapsed > other.spent * 2 + FIRST_TURN),
        }
    }

    pub(super) fn requeue(&mut self, turn: &Turn<J>, elapsed: Duration) {
        let entry = self.entries.iter_mut().find(|entry| entry.key == turn.key);
        if let Some(entry) = entry.filter(|_| turn.priority == Priority::Awaited) {
            entry.spent += elapsed;
            entry.restarts += 1;
        }
    }

    pub(super) fn finish(&mut self, turn: &Turn<J>, outcome: Outcome, now: Instant) {
        // A niced job may have run out of time through no fault of its own.
        if let (Err(fault @ (Fault::Invalid(_) | Fault::Failed(_))), Priority::Awaited) =
            (&outcome, turn.priority)
        {
            if self.failures.len() == MAX_FAILURES {
                self.failures.pop_front();
            }
            self.failures.push_back((turn.key, now, fault.clone()));
        }
        if let Some(index) = self.entries.iter().position(|entry| entry.key == turn.key) {
            self.entries.remove(index).outcome.send_replace(Some(outcome));
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.entries.clear();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }
}

#[cfg(test)]
mod tests {
    use super::Priority::{Awaited, Background};
    use super::*;

    fn join(queue: &mut Queue<u8>, job: u8, priority: Priority) {
        queue.join([job; 32], false, job, priority, Instant::now()).unwrap();
    }

    #[test]
    fn background_work_gives_way_unless_it_is_what_is_wanted() {
        let mut queue = Queue::new();
        join(&mut queue, 1, Background);
        let turn = queue.next().unwrap();
        join(&mut queue, 2, Awaited);
        assert!(queue.must_yield(&turn, Duration::ZERO, false));
        join(&mut queue, 1, Awaited);
        assert!(!queue.must_yield(&turn, Duration::ZERO, false));
    }

    #[test]
    fn a_long_job_gives_way_to_new_ones_but_not_for_ever() {
        let (mut queue, mut restarts) = (Queue::new(), 0);
        join(&mut queue, 0, Awaited);
        for quick in 1..10 {
            let long = queue.next().unwrap();
            join(&mut queue, quick, Awaited);
            if !queue.must_yield(&long, FIRST_TURN * 2, false) {
                break;
            }
            restarts += 1;
            queue.requeue(&long, FIRST_TURN * 2);
            let turn = queue.next().unwrap();
            assert_eq!(turn.job, quick);
            queue.finish(&turn, Err(Fault::internal("done")), Instant::now());
        }
        assert_eq!(restarts, MAX_RESTARTS);
    }

    #[test]
    fn a_failure_is_remembered_for_a_while() {
        let (mut queue, now) = (Queue::new(), Instant::now());
        join(&mut queue, 1, Awaited);
        queue.finish(&queue.next().unwrap(), Err(Fault::Failed("looped".into())), now);
        assert!(matches!(queue.join([1; 32], false, 1, Awaited, now), Err(Fault::Failed(_))));
        assert!(queue.join([1; 32], false, 1, Awaited, now + FAILURE_MEMORY).is_ok());
    }

    #[test]
    fn uploads_cannot_fill_the_queue_for_built_ins() {
        let mut queue = Queue::new();
        (0..MAX_JOBS as u8).for_each(|job| join(&mut queue, job, Awaited));
        assert!(matches!(queue.join([99; 32], false, 99, Awaited, Instant::now()), Err(Fault::Busy(_))));
        assert!(queue.join([99; 32], true, 99, Awaited, Instant::now()).is_ok());
    }
}
