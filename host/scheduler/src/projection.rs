//! Adds up what a set of jobs and residents would use, to ask whether one more job fits.

use std::collections::BTreeMap;

use crate::action::Refusal;
use crate::config::Config;
use crate::device::{DeviceBytes, DeviceId};
use crate::job::{Job, JobStatus};
use crate::resident::{ResidentId, ResidentKind, ResidentSpec};

/// Leaves out whatever can be freed at once, which is cached pages and idle residents.
#[derive(Clone, Default)]
pub(crate) struct ProjectedUsage {
    /// With the number of sequences that run on each.
    residents: BTreeMap<ResidentId, usize>,
    models: usize,
    /// What preempting sequences cannot free.
    fixed_bytes: DeviceBytes,
    /// The KV of the tokens that sequences have now, as if they shared no pages.
    kv_bytes: DeviceBytes,
    /// The KV of the largest reservation. While that fits, the oldest sequence can always use up its
    /// reservation by preempting the others, so sequences cannot deadlock over pages.
    largest_kv_bytes: DeviceBytes,
    plugin_bytes: u64,
    jobs_with_plugins: usize,
    short_jobs: usize,
}

impl ProjectedUsage {
    pub fn new(config: &Config) -> Self {
        Self { fixed_bytes: DeviceId::HOST.bytes(config.intake_bytes), ..Self::default() }
    }

    pub fn add_resident(&mut self, spec: &ResidentSpec) {
        self.residents.entry(spec.id).or_insert_with(|| {
            self.models += usize::from(spec.is_model());
            self.fixed_bytes += spec.total_bytes();
            0
        });
    }

    /// Adds all that a job holds with a status.
    pub fn add_job(&mut self, job: &Job, status: JobStatus) {
        self.advance(job, JobStatus::Waiting, status);
    }

    /// The usage once a job is admitted with the reservation that it wants. What the job holds
    /// already must have been added.
    pub fn with_admitted(&self, job: &Job) -> Self {
        let mut after = self.clone();
        if job.status != JobStatus::Admitted {
            after.advance(job, job.status, JobStatus::Admitted);
        }
        if let Some(sequence) = &job.sequence {
            after.fixed_bytes += sequence.growth_bytes();
            after.largest_kv_bytes = after.largest_kv_bytes.max(sequence.kv_bytes(sequence.wanted_tokens()));
        }
        after
    }

    /// The usage with an admitted job that has been added as if it were suspended.
    pub fn with_resumed(&self, job: &Job) -> Self {
        let mut after = self.clone();
        after.advance(job, job.status_when_suspended(), JobStatus::Admitted);
        after
    }

    fn advance(&mut self, job: &Job, from: JobStatus, to: JobStatus) {
        job.leases(to).for_each(|resident| self.add_resident(resident));
        if from == JobStatus::Waiting && to != JobStatus::Waiting {
            self.fixed_bytes += job.own_bytes();
            self.plugin_bytes += job.plugin_bytes;
            self.jobs_with_plugins += usize::from(job.plugin_bytes > 0);
            self.short_jobs += usize::from(job.is_short());
        }
        if let (JobStatus::Admitted, Some(sequence), Some(model)) = (to, &job.sequence, job.model()) {
            self.kv_bytes += sequence.current_kv_bytes();
            self.largest_kv_bytes = self.largest_kv_bytes.max(sequence.kv_bytes(sequence.reserved_tokens));
            *self.residents.entry(model).or_default() += 1;
        }
    }

    /// Whether a job fits as well. A limit that is exceeded already stops only a job that adds to it.
    pub fn can_admit(&self, job: &Job, config: &Config) -> bool {
        // A full batch is the usual reason for a long queue, and the cheapest to see.
        let running = job.model().and_then(|model| self.residents.get(&model));
        if job.sequence.is_some() && running.is_some_and(|&count| count >= config.max_batch_size) {
            return false;
        }
        let after = self.with_admitted(job);
        let (bytes_before, bytes_after) = (self.bytes(), after.bytes());
        let fits_memory = config.devices.iter().all(|(&id, device)| {
            bytes_after[id] <= device.budget_bytes
                || (job.device() != Some(id) && bytes_after[id] == bytes_before[id])
        });
        let fits_plugin_budget = after.plugin_bytes <= config.plugin_budget_bytes
            || after.plugin_bytes == self.plugin_bytes
            || after.jobs_with_plugins == 1;
        let fits_model_limit = job.model().is_none() || after.models <= config.max_loaded_models;
        fits_memory && fits_plugin_budget && fits_model_limit
    }

    /// Whether a short job may borrow memory that is reserved for others and not yet used, even
    /// beyond the plugin budget. Only one short job borrows at a time, and it returns the memory soon.
    ///
    /// A tokenizer cannot be borrowed, because the job may keep it for the rest of its request.
    pub fn can_lend_to(&self, job: &Job, config: &Config) -> bool {
        let is_lendable =
            |spec: &ResidentSpec| spec.kind == ResidentKind::Image || self.residents.contains_key(&spec.id);
        let fits = |after: Self| {
            (after.fixed_bytes + after.kv_bytes)[DeviceId::HOST] <= config.budget()[DeviceId::HOST]
        };
        job.is_short()
            && self.short_jobs == 0
            && job.residents.iter().all(is_lendable)
            && fits(self.with_admitted(job))
    }

    fn bytes(&self) -> DeviceBytes {
        self.fixed_bytes + self.kv_bytes.max(self.largest_kv_bytes)
    }

    /// With this much, every admitted sequence can use up its reservation, if they take turns.
    pub fn bytes_to_progress(&self) -> DeviceBytes {
        self.fixed_bytes + self.largest_kv_bytes
    }

    /// What is left of the budget with the `pinned` models added, or why they do not fit.
    pub fn available_beside(
        mut self,
        pinned: impl Iterator<Item = ResidentSpec>,
        config: &Config,
    ) -> Result<DeviceBytes, Refusal> {
        let needed = self.bytes();
        pinned.for_each(|model| self.add_resident(&model));
        let (bytes, budget) = (self.bytes(), config.budget());
        if let Some(device) = bytes.first_device_exceeding(budget) {
            let needed_bytes = needed[device];
            Err(Refusal::Memory { device, needed_bytes, pinned_bytes: bytes[device] - needed_bytes })
        } else if self.models > config.max_loaded_models {
            Err(Refusal::ModelLimit)
        } else {
            Ok(DeviceBytes::each(|device| budget[device] - bytes[device]))
        }
    }
}
