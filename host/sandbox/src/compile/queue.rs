//! Decides which job the compiler works on. This module has no threads, and is told the time.
//!
//! A job's cost is unknown until it ends, so the job that has had the least time goes first. A job that
//! has had much more time than a waiting job is preempted: its process is killed, and it starts again
//! later. Suspending the process instead would keep its memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::cache::Artifact;
use crate::digest::CacheKey;
use crate::error::Fault;

/// The bound applies to each priority, and to built-ins and uploads separately.
const MAX_JOBS: usize = 64;
/// Long enough to compile and snapshot most plugins.
const TIME_SLICE: Duration = Duration::from_secs(3);
/// After this many restarts a job runs to its end, so that a stream of small jobs cannot starve it.
const MAX_RESTARTS: u32 = 4;
const MAX_FAILURES: usize = 256;
const FAILURE_TTL: Duration = Duration::from_secs(60);

pub(super) type JobResult = Result<Arc<Artifact>, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A request is waiting for the result.
    Awaited,
    /// The result may be needed later.
    Background,
}

impl Priority {
    /// What the child process adds to the server's nice value.
    pub(super) fn niceness(self) -> i32 {
        match self {
            Priority::Awaited => 0,
            Priority::Background => 10,
        }
    }
}

pub(super) struct JobQueue<J> {
    /// In order of arrival, with the running job among them.
    entries: Vec<Entry<J>>,
    failures: VecDeque<(CacheKey, Instant, Fault)>,
    is_closed: bool,
}

struct Entry<J> {
    key: CacheKey,
    job: J,
    priority: Priority,
    /// A built-in is known to finish soon, so it is not preempted for taking long.
    is_builtin: bool,
    /// The time of the attempts that were preempted.
    spent: Duration,
    restarts: u32,
    result: watch::Sender<Option<JobResult>>,
}

/// One run of a job, in one child process.
pub(super) struct Attempt<J> {
    pub(super) key: CacheKey,
    pub(super) job: J,
    /// The job's priority when the attempt began.
    pub(super) priority: Priority,
}

impl<J: Clone> JobQueue<J> {
    pub(super) fn new() -> Self {
        JobQueue { entries: Vec::new(), failures: VecDeque::new(), is_closed: false }
    }

    /// Adds a job. If a job with the same key is queued already, the caller shares its result instead,
    /// and may raise its priority.
    pub(super) fn join(
        &mut self,
        key: CacheKey,
        is_builtin: bool,
        job: J,
        priority: Priority,
        now: Instant,
    ) -> Result<watch::Receiver<Option<JobResult>>, Fault> {
        self.failures.retain(|&(_, failed_at, _)| now < failed_at + FAILURE_TTL);
        if let Some((_, _, fault)) = self.failures.iter().find(|(failed, ..)| *failed == key) {
            return Err(fault.clone());
        }
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == key) {
            entry.priority = entry.priority.min(priority);
            return Ok(entry.result.subscribe());
        }
        // Uploads are counted separately, so a flood of them cannot lock the built-ins out.
        let peers =
            self.entries.iter().filter(|entry| (entry.priority, entry.is_builtin) == (priority, is_builtin));
        if peers.count() >= MAX_JOBS {
            return Err(Fault::Busy(format!(
                "{MAX_JOBS} plugins are waiting to be compiled; try again soon"
            )));
        }
        let (result, receiver) = watch::channel(None);
        self.entries.push(Entry {
            key,
            job,
            priority,
            is_builtin,
            spent: Duration::ZERO,
            restarts: 0,
            result,
        });
        Ok(receiver)
    }

    pub(super) fn next(&self) -> Option<Attempt<J>> {
        let entry = self.entries.iter().min_by_key(|entry| (entry.priority, entry.spent))?;
        Some(Attempt { key: entry.key, job: entry.job.clone(), priority: entry.priority })
    }

    /// Whether the running job should be killed and queued again.
    pub(super) fn should_preempt(&self, attempt: &Attempt<J>, elapsed: Duration) -> bool {
        let Some(running) = self.entries.iter().find(|entry| entry.key == attempt.key) else { return true };
        let mut awaited = self
            .entries
            .iter()
            .filter(|entry| entry.key != attempt.key && entry.priority == Priority::Awaited);
        match running.priority {
            Priority::Background => awaited.next().is_some(),
            // A request has begun to wait for a background job. A niced process crawls whenever anything
            // else on the machine is busy, and without privileges its priority cannot be raised again.
            Priority::Awaited if attempt.priority == Priority::Background => true,
            Priority::Awaited if running.is_builtin || running.restarts >= MAX_RESTARTS => false,
            Priority::Awaited => awaited.any(|other| running.spent + elapsed > other.spent * 2 + TIME_SLICE),
        }
    }

    /// Only the time that a job had at normal priority counts against it.
    pub(super) fn requeue(&mut self, attempt: &Attempt<J>, elapsed: Duration) {
        let entry = self.entries.iter_mut().find(|entry| entry.key == attempt.key);
        if let Some(entry) = entry.filter(|_| attempt.priority == Priority::Awaited) {
            entry.spent += elapsed;
            entry.restarts += 1;
        }
    }

    pub(super) fn finish(&mut self, attempt: &Attempt<J>, result: JobResult, now: Instant) {
        // A background job's failure is not remembered, since its low priority may be why it ran out of time.
        if let (Err(fault @ (Fault::Invalid(_) | Fault::Failed(_))), Priority::Awaited) =
            (&result, attempt.priority)
        {
            if self.failures.len() == MAX_FAILURES {
                self.failures.pop_front();
            }
            self.failures.push_back((attempt.key, now, fault.clone()));
        }
        if let Some(index) = self.entries.iter().position(|entry| entry.key == attempt.key) {
            self.entries.remove(index).result.send_replace(Some(result));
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

    fn join(queue: &mut JobQueue<u8>, job: u8, priority: Priority) {
        queue.join([job; 32], false, job, priority, Instant::now()).unwrap();
    }

    #[test]
    fn background_work_gives_way_to_an_awaited_job() {
        let mut queue = JobQueue::new();
        join(&mut queue, 1, Background);
        let attempt = queue.next().unwrap();
        join(&mut queue, 2, Background);
        assert!(!queue.should_preempt(&attempt, TIME_SLICE * 2));
        join(&mut queue, 3, Awaited);
        assert!(queue.should_preempt(&attempt, Duration::ZERO));
    }

    #[test]
    fn a_background_job_that_becomes_awaited_restarts_once_at_normal_priority() {
        let mut queue = JobQueue::new();
        join(&mut queue, 1, Background);
        let niced = queue.next().unwrap();
        join(&mut queue, 1, Awaited);
        join(&mut queue, 2, Awaited);
        assert!(queue.should_preempt(&niced, Duration::ZERO));

        queue.requeue(&niced, TIME_SLICE * 2);
        join(&mut queue, 1, Background);
        let again = queue.next().unwrap();
        assert_eq!((again.job, again.priority), (1, Awaited));
        assert!(!queue.should_preempt(&again, Duration::ZERO));
    }

    #[test]
    fn a_long_job_gives_way_to_new_ones_but_not_for_ever() {
        let (mut queue, mut restarts) = (JobQueue::new(), 0);
        join(&mut queue, 0, Awaited);
        for quick in 1..10 {
            let long = queue.next().unwrap();
            join(&mut queue, quick, Awaited);
            if !queue.should_preempt(&long, TIME_SLICE * 2) {
                break;
            }
            restarts += 1;
            queue.requeue(&long, TIME_SLICE * 2);
            let attempt = queue.next().unwrap();
            assert_eq!(attempt.job, quick);
            queue.finish(&attempt, Err(Fault::internal("done")), Instant::now());
        }
        assert_eq!(restarts, MAX_RESTARTS);
    }

    #[test]
    fn a_failure_is_remembered_for_a_while() {
        let (mut queue, now) = (JobQueue::new(), Instant::now());
        join(&mut queue, 1, Awaited);
        queue.finish(&queue.next().unwrap(), Err(Fault::Failed("looped".into())), now);
        assert!(matches!(queue.join([1; 32], false, 1, Awaited, now), Err(Fault::Failed(_))));
        assert!(queue.join([1; 32], false, 1, Awaited, now + FAILURE_TTL).is_ok());
    }

    #[test]
    fn uploads_cannot_fill_the_queue_for_built_ins() {
        let mut queue = JobQueue::new();
        (0..MAX_JOBS as u8).for_each(|job| join(&mut queue, job, Awaited));
        assert!(matches!(queue.join([99; 32], false, 99, Awaited, Instant::now()), Err(Fault::Busy(_))));
        assert!(queue.join([99; 32], true, 99, Awaited, Instant::now()).is_ok());
    }
}
