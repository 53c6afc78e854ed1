//! Lets open-ended sequences reserve more memory as they grow.
//!
//! Most replies are far shorter than the context, and reserving all of it would push out models that
//! fit well. So a sequence with no limit of its own reserves `headroom_tokens` at a time. When more
//! does not fit beside what is admitted, the sequence is suspended and queues for the larger
//! reservation at its old place, where it can have other models drained like any job.

use super::Scheduler;
use crate::action::{Action, UnloadReason};
use crate::config::Time;
use crate::job::{JobId, JobStatus};
use crate::ledger::Account;

impl Scheduler {
    pub(super) fn grow_reservations(&mut self, now: Time) {
        let growing = self.admitted.iter().copied().filter(|id| self.jobs[id].needs_to_grow());
        for id in growing.collect::<Vec<_>>() {
            let job = &self.jobs[&id];
            // The sequence sits out meanwhile, and no more short jobs start until it has grown.
            if self.should_wait_for_short_jobs(job, job.growth_bytes()) {
                continue;
            }
            let usage = self.usage_without(&[], &self.wanted_residents()).with_admitted(job);
            let fits = usage.bytes_to_progress().fits(self.config.budget());
            if fits && self.free_up(job.growth_bytes(), UnloadReason::Memory(None)) {
                self.charge_growth(id);
            } else {
                self.preempt(id);
                self.requeue(id, now);
            }
        }
    }

    pub(super) fn charge_growth(&mut self, id: JobId) {
        let Some(sequence) = self.jobs.get_mut(&id).and_then(|job| job.sequence.as_mut()) else { return };
        self.ledger.charge(Account::Other, sequence.growth_bytes());
        sequence.reserved_tokens = sequence.wanted_tokens();
    }

    /// Suspended jobs keep their plugins, logits and output, so each of them might fit alone and none
    /// beside the others. That takes replies that each outgrow nearly the whole budget, or a budget
    /// that has shrunk. One of them must then end.
    pub(super) fn break_deadlock(&mut self) {
        let queued = self.waiting.iter().map(|&(_, id)| id);
        let suspended: Vec<_> = queued.filter(|id| self.jobs[id].status == JobStatus::Suspended).collect();
        // A suspended job that is not in the queue has failed or is stalled, and may yet free its memory.
        if suspended.is_empty() || suspended.len() < self.suspended_jobs().count() {
            return;
        }
        if self.can_resume_a_suspended_job() {
            return;
        }
        let usage = self.minimum_usage();
        // Ending a reply early loses less than failing one.
        for &id in suspended.iter().rev() {
            let was_truncated = std::mem::replace(&mut self.sequence_mut(id).is_truncated, true);
            if usage.can_admit(&self.jobs[&id], &self.config) {
                self.actions.push(Action::Truncate(id));
                return self.reschedule();
            }
            self.sequence_mut(id).is_truncated = was_truncated;
        }
        let newest = suspended[suspended.len() - 1];
        let job = &self.jobs[&newest];
        if let Err(refusal) = usage.with_admitted(job).available_beside(std::iter::empty(), &self.config) {
            self.waiting.remove(&(job.queued_at, newest));
            self.actions.push(Action::Refuse(newest, refusal));
        }
    }
}
