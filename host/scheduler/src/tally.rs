//! Adds up what a set of jobs and residents would take, to ask whether one more job fits.

use std::collections::BTreeMap;

use crate::job::{Job, Stage};
use crate::{Bytes, Config, DeviceId, JobSpec, Key, Need, Scheduler};

/// Why a job can never run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It would not fit even with everything else evicted.
    Memory {
        /// Where it does not fit.
        device: DeviceId,
        /// What it needs, with its full-length KV and the reserved share.
        needed_bytes: u64,
        /// What other, pinned models hold.
        pinned_bytes: u64,
    },
    /// Pinned models take every place that `max_loaded_models` allows.
    ModelSlots,
}

/// Leaves out whatever can be freed at once: cached pages and idle residents.
#[derive(Clone)]
pub(crate) struct Tally {
    /// With the number of sequences on each.
    residents: BTreeMap<Key, usize>,
    models: usize,
    /// What preemption cannot free.
    firm_bytes: Bytes,
    /// Pages for the tokens that sequences have now, as if none were shared.
    kv_bytes: Bytes,
    /// Pages for the longest sequence at its full length. With room for that, the oldest sequence
    /// can always finish by preempting the rest, so there is no deadlock.
    longest_kv_bytes: Bytes,
    plugin_bytes: u64,
    jobs_with_plugins: usize,
    errands: usize,
}

impl Tally {
    pub fn new(config: &Config) -> Self {
        Self {
            residents: BTreeMap::new(),
            models: 0,
            firm_bytes: DeviceId::HOST.bytes(config.reserved_bytes),
            kv_bytes: Bytes::default(),
            longest_kv_bytes: Bytes::default(),
            plugin_bytes: 0,
            jobs_with_plugins: 0,
            errands: 0,
        }
    }

    pub fn add_resident(&mut self, need: &Need) {
        self.residents.entry(need.key).or_insert_with(|| {
            self.models += usize::from(need.is_model());
            self.firm_bytes += need.total_bytes();
            0
        });
    }

    /// Adds what a job takes on in going from one stage to another that holds more.
    pub fn add_job(&mut self, job: &Job, from: Stage, to: Stage) {
        job.leases(to).for_each(|need| self.add_resident(need));
        if from == Stage::Waiting && to != Stage::Waiting {
            self.firm_bytes += DeviceId::HOST.bytes(job.plugin_bytes) + job.other_bytes;
            self.plugin_bytes += job.plugin_bytes;
            self.jobs_with_plugins += usize::from(job.plugin_bytes > 0);
            self.errands += usize::from(job.is_errand());
        }
        if let (Stage::Admitted, Some(sequence), Some(model)) = (to, &job.sequence, job.model()) {
            self.kv_bytes += sequence.kv_bytes();
            self.longest_kv_bytes = self.longest_kv_bytes.max(sequence.full_kv_bytes());
            *self.residents.entry(model).or_default() += 1;
        }
    }

    pub fn with(&self, job: &Job) -> Self {
        let mut after = self.clone();
        after.add_job(job, job.stage, Stage::Admitted);
        after
    }

    /// A job is held back only by the limits that it would add to.
    pub fn admits(&self, job: &Job, config: &Config) -> bool {
        let after = self.with(job);
        let (bytes_before, bytes_after) = (self.bytes(), after.bytes());
        let memory = config.devices.iter().all(|(&id, device)| {
            bytes_after[id] <= device.budget_bytes
                || (job.device() != Some(id) && bytes_after[id] == bytes_before[id])
        });
        let plugins = after.plugin_bytes <= config.plugin_budget_bytes
            || after.plugin_bytes == self.plugin_bytes
            || after.jobs_with_plugins == 1;
        let places = job.model().is_none_or(|model| {
            after.models <= config.max_loaded_models
                && (job.sequence.is_none() || after.residents[&model] <= config.max_batch_size)
        });
        memory && plugins && places
    }

    /// One errand at a time needs only room that is there now. It gives the room back before long,
    /// so it may borrow what is kept for others and what the plugins' budget does not have.
    pub fn lends_to(&self, job: &Job, config: &Config) -> bool {
        let fits = |after: Self| {
            (after.firm_bytes + after.kv_bytes)[DeviceId::HOST] <= config.budget()[DeviceId::HOST]
        };
        job.is_errand() && self.errands == 0 && fits(self.with(job))
    }

    fn bytes(&self) -> Bytes {
        self.firm_bytes + self.kv_bytes.max(self.longest_kv_bytes)
    }

    /// With this much, every admitted sequence can finish.
    pub fn bytes_to_finish(&self) -> Bytes {
        self.firm_bytes + self.longest_kv_bytes
    }

    /// The room that is left with the pinned models added, or why there is none.
    fn spare_beside(mut self, pinned: impl Iterator<Item = Need>, config: &Config) -> Result<Bytes, Refusal> {
        let needed = self.bytes();
        pinned.for_each(|need| self.add_resident(&need));
        let (bytes, budget) = (self.bytes(), config.budget());
        if let Some(device) = bytes.exceeds(budget) {
            let needed_bytes = needed[device];
            Err(Refusal::Memory { device, needed_bytes, pinned_bytes: bytes[device] - needed_bytes })
        } else if self.models > config.max_loaded_models {
            Err(Refusal::ModelSlots)
        } else {
            Ok(Bytes::each(|device| budget[device] - bytes[device]))
        }
    }
}

impl Scheduler {
    /// The most room that such a job could ever have for its tokens, beside the pinned models that
    /// `stay`. Its sequence is not looked at.
    pub fn room(&self, spec: &JobSpec, stay: impl Fn(Key) -> bool) -> Result<Bytes, Refusal> {
        let mut tally = Tally::new(&self.config);
        spec.needs.iter().for_each(|need| tally.add_resident(need));
        tally.firm_bytes += DeviceId::HOST.bytes(spec.plugin_bytes) + spec.other_bytes;
        tally.spare_beside(self.pinned().filter(|model| stay(model.key)), &self.config)
    }

    pub(crate) fn refusal(&self, job: &Job) -> Option<Refusal> {
        let mut tally = Tally::new(&self.config);
        tally.add_job(job, Stage::Waiting, Stage::Admitted);
        tally.spare_beside(self.pinned(), &self.config).err()
    }

    /// Leaves out those that were told to unload.
    pub(crate) fn pinned(&self) -> impl Iterator<Item = Need> {
        self.residents.values().filter(|r| r.pinned && r.closed_at.is_none()).map(|resident| resident.need)
    }
}
