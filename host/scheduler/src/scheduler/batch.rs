//! Schedules one step at a time for each device: KV for the sequences that lack it, then one model's batch.

use std::time::Duration;

use super::Scheduler;
use crate::config::Time;
use crate::device::DeviceId;
use crate::job::{Job, JobId};
use crate::resident::ResidentId;
use crate::sequence::Token;
use crate::step::{Chunk, Ready, Step};

impl Scheduler {
    /// Appends tokens to a granted job's sequence, and asks for the logits of every position from
    /// `logits_from` to its end. Those positions must not have been asked for before, other than
    /// for a draft. The tokens that the last step has computed as a draft are not computed again.
    pub fn append_tokens(&mut self, id: JobId, tokens: &[Token], logits_from: usize) {
        let without_logits = logits_from.saturating_sub(self.sequence(id).tokens.len()).min(tokens.len());
        let tokens = &tokens[self.accept_draft(id, &tokens[..without_logits])..];
        if self.sequence(id).would_change_rope(tokens.len()) {
            self.release_kv(id);
        }
        let sequence = self.sequence_mut(id);
        sequence.append(tokens, logits_from);
        sequence.proposed_draft.clear();
        if sequence.needs_to_grow() {
            self.reschedule();
        }
    }

    /// A device's next step, for the model that has had the least compute time. Carry out what
    /// [`poll`](Self::poll) returns before running the step, and [`complete`](Self::complete) the step
    /// before scheduling another for the same device.
    pub fn schedule(&mut self, device: DeviceId) -> Option<Step> {
        let ready = self.ready_sequences(device);
        let models = ready.iter().map(|(_, model)| &self.residents[model]);
        let model = models.min_by_key(|model| model.compute_time)?;

        let ids = ready.iter().filter(|(_, other)| *other == model.spec.id).map(|&(id, _)| id);
        let sequences: Vec<_> =
            ids.map(|job| Ready { job, share: self.share(job), sequence: self.sequence(job) }).collect();
        let (mut step, turns) = Step::new(model, &sequences);
        let (is_recurrent, cost) = (model.spec.kv().recurrent_state_bytes.is_some(), model.spec.step_cost());
        let min_compute_time = self.devices[&device].min_compute_time.max(model.compute_time);
        self.device_mut(device).min_compute_time = min_compute_time;
        self.device_mut(device).step_time_factor = self.step_time_factor(step.model, &ready);
        self.resident_mut(step.model).prefill_turns.record(&turns);
        for chunk in &mut step.chunks {
            self.job_mut(chunk.job).is_in_step = true;
            if is_recurrent {
                chunk.save_state_to = self.allocate_state_copy(chunk.job, chunk.end());
            }
        }
        let max_rows = self.config.max_batch_size + self.config.devices[&device].prefill_tokens.end();
        let spare_rows = max_rows.saturating_sub(step.rows());
        self.add_drafts(&mut step, cost, spare_rows);
        Some(step)
    }

    /// Records a step that took `elapsed`. `None` means that the step failed: what it wrote is not to
    /// be trusted, and its jobs do not run again.
    pub fn complete(&mut self, step: &Step, elapsed: Option<Duration>, now: Time) {
        let model = self.residents.get_mut(&step.model).expect("a model stays while it runs");
        let device = &self.devices[&model.spec.device()];
        model.compute_time =
            device.min_compute_time + elapsed.unwrap_or_default().mul_f64(device.step_time_factor);
        if let Some(elapsed) = elapsed {
            model.token_budget.observe(step.rows(), elapsed, self.config.target_step_time);
        }
        // A drain that has run out of time can suspend sequences only between steps.
        if model.draining_since.is_some_and(|since| since.saturating_add(self.config.drain_limit) <= now) {
            self.reschedule();
        }
        for chunk in &step.chunks {
            match elapsed {
                Some(_) => self.record_chunk(chunk),
                None => self.sequence_mut(chunk.job).logits_from = None,
            }
        }
        self.end_step(step, now);
    }

    fn record_chunk(&mut self, chunk: &Chunk) {
        let (id, end) = (chunk.job, chunk.end() - chunk.draft_tokens);
        let sequence = self.sequence_mut(id);
        sequence.has_prefilled |= chunk.is_last;
        sequence.logits_from = sequence.logits_from.max(Some(end)).filter(|_| !chunk.is_last);
        let (may_roll_back, has_sliding_pages) =
            (sequence.state_before_draft.is_some(), sequence.kv.sliding.is_some());
        self.counters.prefilled_tokens +=
            end.min(sequence.prompt_tokens).saturating_sub(chunk.position) as u64;

        if !may_roll_back {
            self.advance_to(id, end);
        }
        if let Some(copy) = chunk.save_state_to {
            self.publish_state_copy(id, copy);
        }
        // A sequence needs fewer sliding pages to decode than for its prompt.
        if has_sliding_pages && chunk.is_last && chunk.tokens.len() > 1 {
            self.reschedule_if_any_wait();
        }
    }

    /// Notes that a sequence's tokens have been computed up to `end`, for good.
    pub(super) fn advance_to(&mut self, id: JobId, end: usize) {
        let sequence = self.sequence_mut(id);
        let first_page = sequence.computed_pages();
        sequence.computed_tokens = end;
        let (boundary, hashed_pages) = (sequence.computed_pages(), sequence.page_hashes.len());
        // It keeps the window of its last page boundary, since that is where the prefix cache can resume it.
        let window_start = sequence.kv.sliding.map(|_| sequence.window_start(boundary));
        (first_page..boundary.min(hashed_pages)).for_each(|index| self.publish_page(id, index));
        if let Some(window_start) = window_start {
            self.release_sliding_pages(id, window_start);
        }
    }

    pub(super) fn reschedule_if_any_wait(&mut self) {
        if !self.waiting.is_empty() {
            self.reschedule();
        }
    }

    /// Carries out what had to wait for a step to end.
    pub(super) fn end_step(&mut self, step: &Step, now: Time) {
        for chunk in &step.chunks {
            if chunk.restore_state_from.or(chunk.save_state_to).is_some() {
                self.release_state_copies(chunk.job);
                self.reschedule_if_any_wait();
            }
            let job = self.job_mut(chunk.job);
            job.is_in_step = false;
            if job.is_finished {
                self.finish(chunk.job, now);
            } else if job.is_stalled {
                self.reschedule();
            }
        }
        let is_shrinking = self.devices.values().any(|device| device.next_budget_bytes.is_some());
        if std::mem::take(&mut self.reschedules_after_step) || is_shrinking {
            self.reschedule();
        }
    }

    /// Allocates KV for the sequences on a device that want logits, in the order of their right to it. Returns
    /// those that have all they need, each with its model.
    fn ready_sequences(&mut self, device: DeviceId) -> Vec<(JobId, ResidentId)> {
        let waited_for_short_jobs = std::mem::take(&mut self.device_mut(device).waits_for_short_jobs);
        let mut ready = Vec::new();
        let mut older_lacks_memory = false;
        let order = self.kv_order(device);
        for (rank, &id) in order.iter().enumerate() {
            let (sequence, adapter) = (self.sequence(id), self.jobs[&id].adapter());
            let model = sequence.model;
            let wants_to_run = sequence.logits_from.is_some() && !sequence.needs_to_grow();
            if !wants_to_run || !self.is_loaded(model) || adapter.is_some_and(|id| !self.is_loaded(id)) {
                continue;
            }
            // Memory that comes free goes to the older sequence that lacks it, and not to a new one.
            let is_starting = !sequence.holds_kv();
            if is_starting && older_lacks_memory {
                continue;
            }
            self.share_cached_prefix(id, &ready);
            if self.allocate_kv_or_preempt(id, &order[rank + 1..], device) {
                ready.push((id, model));
            } else {
                older_lacks_memory = true;
                if is_starting {
                    self.release_kv(id);
                }
            }
        }
        if waited_for_short_jobs && !self.devices[&device].waits_for_short_jobs {
            self.reschedule();
        }
        ready
    }

    /// A sequence may preempt the `later` ones, which have less right to KV, and any that is paused because
    /// nobody reads its reply.
    fn allocate_kv_or_preempt(&mut self, id: JobId, later: &[JobId], device: DeviceId) -> bool {
        let Some(bytes) = self.missing_kv_bytes(id) else { return true };
        if self.should_wait_for_short_jobs(&self.jobs[&id], bytes) && bytes.fits(self.reclaimable_bytes()) {
            self.device_mut(device).waits_for_short_jobs = true;
            return false;
        }
        while !self.allocate_kv(id) {
            let is_preemptible = |job: &Job| job.holds_kv() && job.device() == Some(device);
            let is_paused =
                |job: &Job| job.sequence.as_ref().is_some_and(|sequence| sequence.logits_from.is_none());
            let is_unread = |job: &Job| job.is_stalled && is_paused(job) && is_preemptible(job);
            let unread = self.admitted.iter().find(|id| is_unread(&self.jobs[id]));
            let last = || later.iter().rfind(|id| is_preemptible(&self.jobs[id]));
            let Some(&victim) = unread.or_else(last) else { return false };
            self.preempt(victim);
        }
        true
    }
}
