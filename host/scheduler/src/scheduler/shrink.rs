//! Changes a GPU's budget while jobs run, because another process may take that memory at any time.
//!
//! Shrinking suspends the newest jobs until the rest are sure to make progress, and frees memory in
//! the usual order. Admission then refuses any job that no longer fits at all.

use super::Scheduler;
use crate::action::UnloadReason;
use crate::config::Time;
use crate::device::{DeviceBytes, DeviceId};
use crate::job::JobId;
use crate::projection::ProjectedUsage;
use crate::resident::ResidentId;
use crate::step::Step;

impl Scheduler {
    /// Takes effect at once.
    pub fn grow_budget(&mut self, device: DeviceId, budget_bytes: u64) {
        self.set_budget(device, budget_bytes.max(self.memory(device).budget));
        self.reschedule();
    }

    /// In place of [`complete`](Self::complete), for a step that found its GPU full. Its work is
    /// scheduled again within a budget that is smaller, and at most `available_bytes`.
    ///
    /// Keys and values can be written twice, but the step may have moved recurrent state on. So sequences
    /// that have such state are preempted, and start again from their latest copy of it.
    pub fn retry_step(&mut self, step: &Step, available_bytes: u64, now: Time) {
        self.request_shrink(step.model, available_bytes);
        if self.residents[&step.model].spec.kv().recurrent_state_bytes.is_some() {
            step.chunks.iter().for_each(|chunk| self.preempt(chunk.job));
        }
        for chunk in &step.chunks {
            self.accept_draft(chunk.job, &[]);
        }
        self.end_step(step, now);
    }

    /// In place of [`handle_load_failed`](Self::handle_load_failed), for a load that found its GPU
    /// full. The budget shrinks as in [`retry_step`](Self::retry_step), and the jobs that need the model or
    /// adapter queue again.
    pub fn retry_load(&mut self, resident: ResidentId, available_bytes: u64, now: Time) {
        self.request_shrink(resident, available_bytes);
        let jobs = self.admitted.iter().copied().filter(|id| self.jobs[id].needs(resident));
        jobs.collect::<Vec<_>>().into_iter().for_each(|id| self.requeue(id, now));
        self.remove_resident(resident);
    }

    /// The new budget is always below the usage that failed, whatever the driver claims to have, so
    /// that the retries come to an end.
    fn request_shrink(&mut self, resident: ResidentId, available_bytes: u64) {
        let device = self.residents[&resident].spec.device();
        let memory = self.memory(device);
        let below_failed_bytes = memory.used().saturating_sub(1 + (memory.kv + memory.prefix_cache) / 8);
        let next_bytes = &mut self.device_mut(device).next_budget_bytes;
        *next_bytes = Some(below_failed_bytes.min(available_bytes).min(next_bytes.unwrap_or(memory.budget)));
        self.reschedule();
    }

    /// Shrinks the budgets that are due to. False if one must wait for its device's running step.
    pub(super) fn shrink_budgets(&mut self, now: Time) -> bool {
        let due = self.devices.iter().filter_map(|(&id, device)| Some((id, device.next_budget_bytes?)));
        let mut is_done = true;
        for (device, budget_bytes) in due.collect::<Vec<_>>() {
            let mut jobs = self.admitted.clone();
            jobs.retain(|id| self.jobs[id].device() == Some(device));
            if jobs.iter().any(|id| self.jobs[id].is_in_step) {
                is_done = false;
            } else {
                self.shrink_budget(device, budget_bytes, jobs, now);
            }
        }
        is_done
    }

    /// `jobs` are those admitted on the device, oldest first. What cannot be freed, such as a pinned
    /// model, stays in the budget.
    fn shrink_budget(&mut self, device: DeviceId, budget_bytes: u64, mut jobs: Vec<JobId>, now: Time) {
        self.device_mut(device).next_budget_bytes = None;
        self.discard_drafts();
        let current_bytes = self.memory(device).budget;
        let cut_bytes = current_bytes - budget_bytes;
        while self.bytes_to_progress()[device] > budget_bytes
            && let Some(newest) = jobs.pop()
        {
            self.preempt(newest);
            self.requeue(newest, now);
        }
        while self.reclaimable_bytes()[device] < cut_bytes
            && let Some(newest) = jobs.pop()
        {
            self.preempt(newest);
        }
        let cut_bytes = cut_bytes.min(self.reclaimable_bytes()[device]);
        self.free_up(device.bytes(cut_bytes), UnloadReason::BudgetShrank);
        self.set_budget(device, current_bytes - cut_bytes);
    }

    fn set_budget(&mut self, device: DeviceId, budget_bytes: u64) {
        self.config.devices.entry(device).and_modify(|device| device.budget_bytes = budget_bytes);
        self.ledger.resize(device, budget_bytes);
    }

    /// What each device needs for every admitted job to be sure of making progress.
    fn bytes_to_progress(&self) -> DeviceBytes {
        let mut usage = ProjectedUsage::new(&self.config);
        self.models().filter(|model| !model.is_evictable()).for_each(|model| usage.add_resident(&model.spec));
        self.jobs.values().for_each(|job| usage.add_job(job, job.status));
        usage.bytes_to_progress()
    }
}
