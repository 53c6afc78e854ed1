//! Unloads the busy models whose memory the head of the queue needs.
//!
//! Such a model stops admitting after `swap_wait`, and is unloaded when its jobs have ended.
//! Sequences that still run after `drain_limit` are suspended, and are recomputed later.

use super::Scheduler;
use super::admission::Head;
use crate::action::UnloadReason;
use crate::config::Time;
use crate::job::{JobId, JobStatus};
use crate::resident::{Resident, ResidentId};

impl Scheduler {
    pub(super) fn drain_for(&mut self, head: Option<Head>, now: Time) {
        let is_victim = |id| head.as_ref().is_some_and(|head| head.victims.contains(id));
        for (_, resident) in self.residents.iter_mut().filter(|(id, _)| !is_victim(*id)) {
            resident.draining_since = None;
        }
        let Some(head) = head else { return };
        head.victims.iter().for_each(|&victim| self.drain(victim, head.id, now));
    }

    /// When a victim stops admitting jobs. That is not known while it loads.
    pub(super) fn drain_start(&self, victim: &Resident, head: JobId) -> Option<Time> {
        let start = victim.loaded_at?.max(self.jobs[&head].queued_at).saturating_add(self.config.swap_wait);
        Some(victim.draining_since.unwrap_or(start))
    }

    fn drain(&mut self, id: ResidentId, head: JobId, now: Time) {
        // A job that overtook the head may have evicted the victim already.
        let Some(victim) = self.residents.get(&id) else { return };
        let Some(start) = self.drain_start(victim, head) else { return };
        if victim.is_evictable() {
            let reason = match self.jobs[&head].model() {
                Some(model) if self.would_exceed_model_limit(model) => UnloadReason::ModelLimit(model),
                model => UnloadReason::Memory(model.filter(|model| !self.residents.contains_key(model))),
            };
            self.evict(id, reason);
        } else if now < start {
            self.reschedule_by(start);
        } else {
            // Recomputing a long sequence may take longer than the limit, and then it would never end.
            // So the limit doubles each time that a sequence outlasts it.
            let doublings =
                self.sequences_on(id).map(|job| self.jobs[&job].outlasted_drains).max().unwrap_or(0);
            let limit = self.config.drain_limit.saturating_mul(2u32.saturating_pow(doublings));
            match self.resident_mut(id).draining_since.get_or_insert(now).saturating_add(limit) {
                end if now < end => self.reschedule_by(end),
                _ => self.suspend_sequences(id, head, now),
            }
        }
    }

    /// Sends a victim's sequences to the back of the queue, if that lets the head in.
    fn suspend_sequences(&mut self, victim: ResidentId, head: JobId, now: Time) {
        let ids: Vec<_> = self.sequences_on(victim).collect();
        let mut usage = self.minimum_usage();
        ids.iter().for_each(|id| usage.add_job(&self.jobs[id], JobStatus::Suspended));
        if ids.iter().any(|id| self.jobs[id].is_in_step) || !usage.can_admit(&self.jobs[&head], &self.config)
        {
            return;
        }
        for id in ids {
            self.suspend(id, now);
            let job = self.job_mut(id);
            job.queued_at = now;
            job.outlasted_drains += 1;
            self.enqueue(id);
            self.counters.preemptions += 1;
        }
    }

    fn sequences_on(&self, model: ResidentId) -> impl Iterator<Item = JobId> {
        let runs_there = move |id: &JobId| self.jobs[id].sequence.is_some() && self.jobs[id].needs(model);
        self.admitted.iter().copied().filter(runs_there)
    }
}
