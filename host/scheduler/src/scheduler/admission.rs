//! Decides which jobs leave the queue.
//!
//! Jobs are admitted in the order of `queue_order`, which within a team is oldest first. A job that does not
//! fit may displace other teams' sequences. The first that cannot is the *head* of the queue, and memory
//! is kept for it: a later job overtakes the head only if both would fit. There are three exceptions.
//!
//! - A busy model that must be unloaded for the head is a *victim*. It goes on admitting its own
//!   jobs for `swap_wait`, so that each swap serves a run of requests and not just one.
//! - For as long as a victim admits, jobs with no model overtake too, since they may be rendering or
//!   tokenizing its next request.
//! - One short job at a time overtakes everything. Otherwise a chat could not even be rendered until
//!   someone else's long reply had ended.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::Scheduler;
use super::displacement::Displacement;
use super::queue_order::QueueOrder;
use crate::action::{Action, Refusal};
use crate::config::Time;
use crate::device::DeviceBytes;
use crate::job::{Job, JobId, JobSpec, JobStatus};
use crate::projection::ProjectedUsage;
use crate::resident::{Resident, ResidentId};

/// The first job that does not fit yet.
#[derive(Clone)]
pub(super) struct Head {
    pub id: JobId,
    pub victims: Vec<ResidentId>,
    /// The usage once the victims have been unloaded and the head has been admitted.
    pub usage_after: ProjectedUsage,
}

impl Scheduler {
    /// The most memory that such a job could ever have for its tokens, beside the pinned models for
    /// which `include_pinned` is true. The spec should have no sequence yet.
    pub fn available_bytes(
        &self,
        spec: JobSpec,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> Result<DeviceBytes, Refusal> {
        self.available_beside_pins(&Job::new(spec, &self.config), include_pinned)
    }

    fn available_beside_pins(
        &self,
        job: &Job,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> Result<DeviceBytes, Refusal> {
        let mut usage = ProjectedUsage::new(&self.config);
        usage.add_job(job, JobStatus::Admitted);
        usage.available_beside(self.pinned_models().filter(|model| include_pinned(model.id)), &self.config)
    }

    /// Refuses the waiting jobs that could not fit even alone. The queue can be long, so a job is checked
    /// again only after a budget or the set of pinned models has changed.
    pub(super) fn refuse_what_never_fits(&mut self, now: Time) {
        let limits = (self.config.budget(), self.pinned_models().map(|model| model.id).collect());
        if limits != self.checked_limits {
            self.checked_limits = limits;
            self.unchecked = self.waiting.clone();
        }
        for entry @ (_, id) in std::mem::take(&mut self.unchecked) {
            if self.waiting.contains(&entry)
                && let Err(refusal) = self.available_beside_pins(&self.jobs[&id], |_| true)
            {
                self.suspend(id, now);
                self.actions.push(Action::Refuse(id, refusal));
            }
        }
    }

    /// Returns the head, or breaks off if a job has displaced others, since that changes the queue.
    pub(super) fn admit_waiting_jobs(&mut self, now: Time) -> ControlFlow<(), Option<Head>> {
        let wanted = self.wanted_residents();
        let mut usage = self.usage_without(&[], &wanted);
        let mut head: Option<Head> = None;
        // Set when no eviction would be enough for the first job, because of what suspended jobs hold.
        let mut suspended_go_first = false;
        let mut short_jobs_must_end = self.devices.values().any(|device| device.waits_for_short_jobs)
            || self.admitted.iter().any(|id| self.jobs[id].needs_to_grow());
        // Of a team's jobs that need the same kinds of things, only the oldest may displace others.
        let mut passed_over = BTreeSet::new();
        let mut order = QueueOrder::new(self);
        while let Some(id) = order.next(self) {
            let job = &self.jobs[&id];
            let is_queued = self.waiting.contains(&(job.queued_at, id));
            if !is_queued || (job.is_short() && short_jobs_must_end) {
                continue;
            }
            let is_in_line = !self.waits_for_its_weights(job)
                && (!suspended_go_first || job.status == JobStatus::Suspended);
            let may_enter = match is_in_line {
                true => self.may_enter(job, &usage, head.as_ref(), now),
                false => usage.can_lend_to(job, &self.config),
            };
            if may_enter {
                if self.should_wait_for_short_jobs(job, self.bytes_to_admit(job)) {
                    short_jobs_must_end = true;
                    continue;
                }
                usage = usage.with_admitted(job);
                if let Some(head) = head.as_mut().filter(|head| !head.evicts_model_of(job)) {
                    head.usage_after = head.usage_after.with_admitted(job);
                }
                let pins_its_model = self.would_pin_its_model(job);
                self.admit(id, now);
                if pins_its_model {
                    // The jobs after it may no longer fit at all, and those must not become the head.
                    self.refuse_what_never_fits(now);
                }
                continue;
            }
            if is_in_line
                && self.teams.len() > 1
                && passed_over.insert((job.team, job.model(), job.plugin_bytes > 0))
            {
                match self.displace_for(id, head.as_ref(), &wanted, now) {
                    Displacement::Done => return ControlFlow::Break(()),
                    Displacement::Imminent => short_jobs_must_end = true,
                    Displacement::Impossible => {}
                }
            }
            if is_in_line && head.is_none() {
                let job = &self.jobs[&id];
                head = self.victims_for(job, &wanted).map(|victims| {
                    let usage_after = self.usage_without(&victims, &wanted).with_admitted(job);
                    Head { id, victims, usage_after }
                });
                // If no suspended job can resume, as when they are all stalled, holding others up gains nothing.
                suspended_go_first |= head.is_none() && self.can_resume_a_suspended_job();
            }
        }
        ControlFlow::Continue(head.inspect(|head| self.release_kept_tokenizers(head, &wanted, now)))
    }

    /// Whether a job fits beside `usage`, and leaves what is kept for the `head`.
    pub(super) fn may_enter(
        &self,
        job: &Job,
        usage: &ProjectedUsage,
        head: Option<&Head>,
        now: Time,
    ) -> bool {
        let has_turn = usage.can_admit(job, &self.config)
            && !self.pin_must_wait(job)
            && head.is_none_or(|head| self.may_overtake(job, head, now));
        has_turn || usage.can_lend_to(job, &self.config)
    }

    /// Whether some suspended job in the queue will fit once the running jobs have ended.
    pub(super) fn can_resume_a_suspended_job(&self) -> bool {
        let usage = self.minimum_usage();
        self.suspended_jobs().any(|job| !job.is_stalled && usage.can_admit(job, &self.config))
    }

    /// Whether the job's model is loading, or its model or adapter is being unloaded and must be loaded
    /// again. Such a job holds up no other.
    fn waits_for_its_weights(&self, job: &Job) -> bool {
        job.model().into_iter().chain(job.adapter()).filter_map(|id| self.residents.get(&id)).any(|weights| {
            let came_too_late = |loaded_at: Time| {
                weights.unload_requested_at.is_some_and(|at| job.queued_at > at.max(loaded_at))
            };
            weights.loaded_at.map_or(weights.spec.is_model(), came_too_late)
        })
    }

    /// A pinned model never gives its memory back. So a job that would pin its model waits for the
    /// suspended jobs, which count on that memory to resume.
    fn pin_must_wait(&self, job: &Job) -> bool {
        job.status == JobStatus::Waiting
            && self.would_pin_its_model(job)
            && self.suspended_jobs().next().is_some()
    }

    pub(super) fn would_pin_its_model(&self, job: &Job) -> bool {
        let is_pinned = |id| self.residents.get(&id).is_some_and(|model| model.is_pinned);
        job.model().is_some_and(|id| self.policy(id).pinned && !is_pinned(id))
    }

    fn may_overtake(&self, job: &Job, head: &Head, now: Time) -> bool {
        let still_admits = |victim: &Resident| self.drain_start(victim, head.id).is_none_or(|at| now < at);
        let mut victims = head.victims.iter().filter_map(|id| self.residents.get(id));
        match job.model().map(|id| self.residents.get(&id)) {
            // The victim was loaded for the jobs that waited for it, so those get in even while it drains.
            // Another team does not wait for all of them, but only for those that got in before the drain.
            Some(Some(victim)) if head.evicts_model_of(job) => {
                let may_delay_head = job.team == self.jobs[&head.id].team || victim.draining_since.is_none();
                still_admits(victim) || (may_delay_head && Some(job.queued_at) <= victim.loaded_at)
            }
            // A job with no model may be a victim's next request, being rendered or tokenized.
            None if victims.any(still_admits) => true,
            _ => head.usage_after.can_admit(job, &self.config),
        }
    }

    /// The busy models that must be unloaded before `job` fits, even when every running job has ended.
    /// `None` if unloading them all would not be enough.
    fn victims_for(&self, job: &Job, wanted: &BTreeSet<ResidentId>) -> Option<Vec<ResidentId>> {
        if self.pin_must_wait(job) {
            return None;
        }
        let mut candidates: Vec<_> = self.needed_residents(wanted).collect();
        candidates
            .retain(|model| model.spec.is_model() && !job.needs(model.spec.id) && !model.is_permanent());
        candidates.sort_by_key(|model| {
            (
                model.unload_requested_at.is_none(),
                model.draining_since.is_none(),
                model.leases > 0,
                model.last_used,
            )
        });
        let fits_beside = |staying: &[&Resident]| {
            let mut usage = self.minimum_usage();
            staying.iter().for_each(|model| usage.add_resident(&model.spec));
            usage.can_admit(job, &self.config)
        };
        let count = (0..=candidates.len()).find(|&count| fits_beside(&candidates[count..]))?;
        // A candidate stays after all if the job fits beside it, as when it is on another device.
        let mut staying = candidates.split_off(count);
        let mut victims = Vec::new();
        for model in candidates.into_iter().rev() {
            staying.push(model);
            if !fits_beside(&staying) {
                victims.extend(staying.pop().map(|model| model.spec.id));
            }
        }
        Some(victims)
    }

    /// Jobs behind the head do not run before it, so it would wait for ever for the tokenizers that
    /// they keep. If it cannot fit beside those, the jobs give them up.
    fn release_kept_tokenizers(&mut self, head: &Head, wanted: &BTreeSet<ResidentId>, now: Time) {
        let keepers = self.waiting.iter().map(|&(_, id)| id);
        let keepers: Vec<_> =
            keepers.filter(|id| *id != head.id && self.jobs[id].kept_tokenizer.is_some()).collect();
        let mut usage = self.minimum_usage();
        keepers.iter().for_each(|id| usage.add_job(&self.jobs[id], JobStatus::Waiting));
        let staying =
            self.needed_residents(wanted).filter(|resident| !head.victims.contains(&resident.spec.id));
        staying.filter(|resident| resident.spec.is_model()).for_each(|model| usage.add_resident(&model.spec));
        if !usage.can_admit(&self.jobs[&head.id], &self.config) {
            keepers.into_iter().for_each(|id| self.requeue(id, now));
        }
    }

    /// What is held now, less the `victims` and the jobs that run on them.
    pub(super) fn usage_without(
        &self,
        victims: &[ResidentId],
        wanted: &BTreeSet<ResidentId>,
    ) -> ProjectedUsage {
        self.usage_if_suspended(&BTreeSet::new(), victims, wanted)
    }

    /// The same, if some admitted jobs were `suspended`.
    pub(super) fn usage_if_suspended(
        &self,
        suspended: &BTreeSet<JobId>,
        victims: &[ResidentId],
        wanted: &BTreeSet<ResidentId>,
    ) -> ProjectedUsage {
        let mut usage = ProjectedUsage::new(&self.config);
        let stays = |id: ResidentId| !victims.contains(&id);
        for resident in self.needed_residents(wanted).filter(|resident| stays(resident.spec.id)) {
            // Any other leased resident is added with its jobs, so that it leaves with the victims' jobs.
            if resident.spec.is_model() || resident.leases == 0 {
                usage.add_resident(&resident.spec);
            }
        }
        for (id, job) in &self.jobs {
            if job.status != JobStatus::Admitted || job.model().is_none_or(stays) {
                usage.add_job(
                    job,
                    if suspended.contains(id) { job.status_when_suspended() } else { job.status },
                );
            }
        }
        usage
    }

    /// What would be held with no job running, and with every model unloaded that is not pinned.
    pub(super) fn minimum_usage(&self) -> ProjectedUsage {
        let mut usage = ProjectedUsage::new(&self.config);
        self.pinned_models().for_each(|model| usage.add_resident(&model));
        self.suspended_jobs().for_each(|job| usage.add_job(job, JobStatus::Suspended));
        usage
    }

    /// The residents that admission does not simply evict: those that are in use, loading or pinned,
    /// and the models that waiting jobs want.
    fn needed_residents(&self, wanted: &BTreeSet<ResidentId>) -> impl Iterator<Item = &Resident> {
        let is_wanted_model =
            |resident: &Resident| resident.spec.is_model() && wanted.contains(&resident.spec.id);
        self.residents.values().filter(move |resident| !resident.is_evictable() || is_wanted_model(resident))
    }
}

impl Head {
    pub fn evicts_model_of(&self, job: &Job) -> bool {
        self.victims.iter().any(|&victim| job.needs(victim))
    }
}
