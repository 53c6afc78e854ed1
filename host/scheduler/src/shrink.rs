//! Changes a GPU's budget while jobs run, because another process may take that memory at any time.
//!
//! Shrinking frees things in the usual order, and then parks the newest jobs until the rest are sure
//! to finish. Only a job that no longer fits even alone is refused.

use crate::job::{Job, Stage};
use crate::tally::Tally;
use crate::{Action, Bytes, DeviceId, JobId, Key, Reason, Refusal, Scheduler, Step, Time};

impl Scheduler {
    /// Takes hold between steps. What cannot be freed, such as a pinned model, stays in the budget.
    pub fn shrink_budget(&mut self, device: DeviceId, budget_bytes: u64) {
        let current_bytes = self.memory(device).budget;
        let next_bytes = &mut self.device_mut(device).next_budget_bytes;
        if budget_bytes < next_bytes.unwrap_or(current_bytes) {
            *next_bytes = Some(budget_bytes);
            self.review_soon();
        }
    }

    /// Takes hold at once.
    pub fn grow_budget(&mut self, device: DeviceId, budget_bytes: u64) {
        self.set_budget(device, budget_bytes.max(self.memory(device).budget));
        self.review_soon();
    }

    /// In place of [`complete`](Self::complete), for a step that found its GPU full. Its work is
    /// planned again within a budget that is smaller, and at most `available_bytes`.
    pub fn retry_step(&mut self, step: &Step, available_bytes: u64, now: Time) {
        self.back_off(step.model, available_bytes);
        self.leave_step(step, now);
    }

    /// Likewise in place of [`handle_load_failed`](Self::handle_load_failed). Its jobs wait again.
    pub fn retry_load(&mut self, key: Key, available_bytes: u64, now: Time) {
        self.back_off(key, available_bytes);
        let holders = self.admitted.iter().copied().filter(|id| self.jobs[id].needs(key));
        holders.collect::<Vec<_>>().into_iter().for_each(|id| self.requeue(id, now));
        self.forget(key);
    }

    /// Always asks for less than what failed, whatever the driver claims, so that retries end.
    fn back_off(&mut self, model: Key, available_bytes: u64) {
        let device = self.residents[&model].need.device();
        let memory = self.memory(device);
        let less = memory.used().saturating_sub(1 + (memory.kv + memory.prefix_cache) / 8);
        self.shrink_budget(device, less.min(available_bytes));
    }

    /// Carries out the shrinkings that are due. False if one must wait for its device's running step.
    pub(crate) fn shrink_budgets(&mut self, now: Time) -> bool {
        let due = self.devices.iter().filter_map(|(&id, device)| Some((id, device.next_budget_bytes?)));
        let mut is_done = true;
        for (device, budget_bytes) in due.collect::<Vec<_>>() {
            let mut jobs = self.admitted.clone();
            jobs.retain(|id| self.jobs[id].device() == Some(device));
            if jobs.iter().any(|id| self.jobs[id].in_step) {
                is_done = false;
            } else {
                self.shrink_now(device, budget_bytes, jobs, now);
            }
        }
        is_done
    }

    /// `jobs` are those admitted on the device, oldest first.
    fn shrink_now(&mut self, device: DeviceId, budget_bytes: u64, mut jobs: Vec<JobId>, now: Time) {
        self.device_mut(device).next_budget_bytes = None;
        let current_bytes = self.memory(device).budget;
        let cut_bytes = current_bytes - budget_bytes;
        while self.bytes_to_finish()[device] > budget_bytes
            && let Some(newest) = jobs.pop()
        {
            self.preempt(newest);
            self.requeue(newest, now);
        }
        while self.reclaimable()[device] < cut_bytes
            && let Some(newest) = jobs.pop()
        {
            self.preempt(newest);
        }
        let cut_bytes = cut_bytes.min(self.reclaimable()[device]);
        self.make_room(device.bytes(cut_bytes), Reason::BudgetShrank);
        self.set_budget(device, current_bytes - cut_bytes);
        self.refuse_what_cannot_resume(device);
    }

    fn set_budget(&mut self, device: DeviceId, budget_bytes: u64) {
        self.config.devices.entry(device).and_modify(|device| device.budget_bytes = budget_bytes);
        self.ledger.resize(device, budget_bytes);
    }

    /// What each device needs for every admitted job to be sure of finishing.
    fn bytes_to_finish(&self) -> Bytes {
        let mut tally = Tally::new(&self.config);
        self.models().filter(|model| !model.is_evictable()).for_each(|model| tally.add_resident(&model.need));
        self.jobs.values().for_each(|job| tally.add_job(job, Stage::Waiting, job.stage));
        tally.bytes_to_finish()
    }

    /// Parked jobs keep their logits on the GPU, so each might fit alone and none beside the others.
    fn refuse_what_cannot_resume(&mut self, device: DeviceId) {
        let is_parked_here = |job: &Job| job.stage == Stage::Parked && job.device() == Some(device);
        let mut parked: Vec<_> =
            self.waiting.iter().copied().filter(|(_, id)| is_parked_here(&self.jobs[id])).collect();
        loop {
            let mut held = Tally::new(&self.config);
            self.pinned().for_each(|need| held.add_resident(&need));
            parked.iter().for_each(|(_, id)| held.add_job(&self.jobs[id], Stage::Waiting, Stage::Parked));
            let needs = |id: &JobId| held.with(&self.jobs[id]).bytes_to_finish()[device];
            let Some(index) = (0..parked.len()).max_by_key(|&index| needs(&parked[index].1)) else { return };
            let needed_bytes = needs(&parked[index].1);
            if needed_bytes <= self.memory(device).budget {
                return;
            }
            let (since, id) = parked.remove(index);
            self.waiting.remove(&(since, id));
            self.actions.push(Action::Refuse(id, Refusal::Memory { device, needed_bytes, pinned_bytes: 0 }));
        }
    }

    /// Sends an admitted job back to its old place in the queue.
    fn requeue(&mut self, id: JobId, now: Time) {
        self.suspend(id, now);
        self.waiting.insert((self.jobs[&id].since, id));
    }
}
