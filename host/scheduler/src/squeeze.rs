//! Changes the GPU's budget while jobs run, because another process may take that memory at any time.
//!
//! Shrinking frees things in the usual order, and then parks the newest jobs until the rest are sure
//! to finish. Only a job that no longer fits even alone is refused.

use crate::job::{Job, Stage};
use crate::tally::Tally;
use crate::{Action, JobId, Key, Place, Reason, Refusal, Scheduler, Step, Time};

impl Scheduler {
    /// Takes hold between steps. What cannot be freed, such as a pinned model, stays in the budget.
    pub fn shrink_gpu(&mut self, budget_bytes: u64) {
        if budget_bytes < self.next_gpu_budget_bytes.unwrap_or(self.config.budget.gpu) {
            self.next_gpu_budget_bytes = Some(budget_bytes);
            self.review_soon();
        }
    }

    /// Takes hold at once.
    pub fn grow_gpu(&mut self, budget_bytes: u64) {
        self.set_gpu_budget(budget_bytes.max(self.config.budget.gpu));
        self.review_soon();
    }

    /// In place of [`complete`](Self::complete), for a step that found the GPU full. Its work is
    /// planned again within a budget that is smaller, and at most `available_bytes`.
    pub fn retry_step(&mut self, step: &Step, available_bytes: u64, now: Time) {
        self.back_off(available_bytes);
        self.leave_step(step, now);
    }

    /// Likewise in place of [`handle_load_failed`](Self::handle_load_failed). Its jobs wait again.
    pub fn retry_load(&mut self, key: Key, available_bytes: u64, now: Time) {
        self.back_off(available_bytes);
        let holders = self.admitted.iter().copied().filter(|id| self.jobs[id].needs(key));
        holders.collect::<Vec<_>>().into_iter().for_each(|id| self.requeue(id, now));
        self.forget(key);
    }

    /// Always asks for less than what failed, whatever the driver claims, so that retries end.
    fn back_off(&mut self, available_bytes: u64) {
        let memory = self.memory(Place::Gpu);
        let less = memory.used().saturating_sub(1 + (memory.kv + memory.prefix_cache) / 8);
        self.shrink_gpu(less.min(available_bytes));
    }

    /// Carries out a shrinking, if one is due. False if it must wait for the running step.
    pub(crate) fn squeeze(&mut self, now: Time) -> bool {
        let Some(budget_bytes) = self.next_gpu_budget_bytes else { return true };
        if self.admitted.iter().any(|id| self.jobs[id].in_step) {
            return false;
        }
        self.next_gpu_budget_bytes = None;
        let cut_bytes = self.config.budget.gpu - budget_bytes;
        let mut on_gpu = self.admitted.clone();
        on_gpu.retain(|id| self.jobs[id].place() == Some(Place::Gpu));
        while self.bytes_to_finish() > budget_bytes
            && let Some(newest) = on_gpu.pop()
        {
            self.preempt(newest);
            self.requeue(newest, now);
        }
        while self.reclaimable().gpu < cut_bytes
            && let Some(newest) = on_gpu.pop()
        {
            self.preempt(newest);
        }
        let cut_bytes = cut_bytes.min(self.reclaimable().gpu);
        self.make_room(Place::Gpu.bytes(cut_bytes), Reason::Squeezed);
        self.set_gpu_budget(self.config.budget.gpu - cut_bytes);
        self.refuse_what_cannot_resume();
        true
    }

    fn set_gpu_budget(&mut self, budget_bytes: u64) {
        self.config.budget.gpu = budget_bytes;
        self.ledger.resize(Place::Gpu, budget_bytes);
    }

    /// What the GPU needs for every admitted job to be sure of finishing.
    fn bytes_to_finish(&self) -> u64 {
        let mut tally = Tally::new(&self.config);
        self.models().filter(|model| !model.is_evictable()).for_each(|model| tally.add_resident(&model.need));
        self.jobs.values().for_each(|job| tally.add_job(job, Stage::Waiting, job.stage));
        tally.bytes_to_finish().gpu
    }

    /// Parked jobs keep their logits on the GPU, so each might fit alone and none beside the others.
    fn refuse_what_cannot_resume(&mut self) {
        let is_parked_on_gpu = |job: &Job| job.stage == Stage::Parked && job.place() == Some(Place::Gpu);
        let mut parked: Vec<_> =
            self.waiting.iter().copied().filter(|(_, id)| is_parked_on_gpu(&self.jobs[id])).collect();
        loop {
            let mut held = Tally::new(&self.config);
            self.pinned().for_each(|need| held.add_resident(&need));
            parked.iter().for_each(|(_, id)| held.add_job(&self.jobs[id], Stage::Waiting, Stage::Parked));
            let needs = |id: &JobId| held.with(&self.jobs[id]).bytes_to_finish().gpu;
            let Some(index) = (0..parked.len()).max_by_key(|&index| needs(&parked[index].1)) else { return };
            let needed_bytes = needs(&parked[index].1);
            if needed_bytes <= self.config.budget.gpu {
                return;
            }
            let (since, id) = parked.remove(index);
            self.waiting.remove(&(since, id));
            let refusal = Refusal::Memory { place: Place::Gpu, needed_bytes, pinned_bytes: 0 };
            self.actions.push(Action::Refuse(id, refusal));
        }
    }

    /// Sends an admitted job back to its old place in the queue.
    fn requeue(&mut self, id: JobId, now: Time) {
        self.suspend(id, now);
        self.waiting.insert((self.jobs[&id].since, id));
    }
}
