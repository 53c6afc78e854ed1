//! Takes the model and the KV from sequences whose replies nobody reads, when other jobs are waiting.

use super::Scheduler;
use crate::config::Time;
use crate::job::{JobId, JobStatus};

impl Scheduler {
    /// Says whether a granted job's reply cannot be delivered for now. A job that was suspended for
    /// that returns to its old place in the queue when it can deliver again.
    pub fn set_stalled(&mut self, id: JobId, is_stalled: bool) {
        let job = self.job_mut(id);
        job.is_stalled = is_stalled;
        if job.status == JobStatus::Suspended {
            let queued_at = job.queued_at;
            self.waiting.remove(&(queued_at, id));
            self.enqueue(id);
        }
        self.reschedule();
    }

    /// Suspends the stalled jobs that are not in a step. True if there were any.
    pub(super) fn suspend_stalled_jobs(&mut self, now: Time) -> bool {
        let stalled =
            self.admitted.iter().copied().filter(|id| self.jobs[id].is_stalled && !self.jobs[id].is_in_step);
        let stalled: Vec<_> = stalled.collect();
        for &id in &stalled {
            self.preempt(id);
            self.suspend(id, now);
        }
        !stalled.is_empty()
    }
}
