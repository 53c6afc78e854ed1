//! A copy of what is loaded, for questions that should not hold the scheduler up.
//!
//! A status or a router asks about every registered name, and there may be thousands. The size of a
//! snapshot depends only on the models and adapters that are loaded or asked for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::device::{DeviceBytes, DeviceId};
use crate::ledger::MemoryUsage;
use crate::resident::{Residency, ResidentId, ResidentSpec};

/// The state of a [`Scheduler`](crate::Scheduler) at one moment.
pub struct Snapshot {
    /// Each device's ledger.
    pub memory: BTreeMap<DeviceId, MemoryUsage>,
    /// Totals since the start.
    pub counters: Counters,
    /// How many jobs have begun and now wait to get their model back.
    pub suspended_jobs: usize,
    /// In the order of eviction: idle before busy, and then least recently used first.
    pub(crate) models: Vec<LoadedModel>,
    pub(crate) adapters: BTreeMap<ResidentId, Residency>,
    pub(crate) sequences: BTreeMap<ResidentId, SequenceCounts>,
    /// What could be had without evicting a model or a tokenizer.
    pub spare_bytes: DeviceBytes,
    /// The part of that which idle adapters hold.
    pub(crate) idle_adapter_bytes: DeviceBytes,
    /// What could be had without waiting for any job.
    pub(crate) reclaimable_bytes: DeviceBytes,
    pub(crate) max_loaded_models: usize,
}

pub(crate) struct LoadedModel {
    pub spec: ResidentSpec,
    pub residency: Residency,
    pub is_pinned: bool,
    pub is_busy: bool,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Prompt tokens that went through a model, so not those from the prefix cache.
    pub prefilled_tokens: u64,
    /// Prompt tokens that the prefix cache supplied.
    pub cached_tokens: u64,
    /// Times that a sequence lost its KV.
    pub preemptions: u64,
    /// Adapters that were loaded.
    pub adapter_loads: u64,
    /// Adapters that were unloaded, other than on request.
    pub adapter_evictions: u64,
}

/// The sequences of one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceCounts {
    /// Admitted, with the model loaded.
    pub running: usize,
    /// In the queue, or waiting for the model to load.
    pub waiting: usize,
}

impl Snapshot {
    /// Whether a model or an adapter is in memory.
    pub fn residency(&self, id: ResidentId) -> Residency {
        let adapter = || self.adapters.get(&id).copied();
        self.model(id).map(|model| model.residency).or_else(adapter).unwrap_or(Residency::Unloaded)
    }

    /// The sequences of one model.
    pub fn sequences(&self, model: ResidentId) -> SequenceCounts {
        self.sequences.get(&model).copied().unwrap_or_default()
    }

    /// How many sequences run, on all models together.
    pub fn running_sequences(&self) -> usize {
        self.sequences.values().map(|counts| counts.running).sum()
    }

    /// The share, from 0 to 1, that sequences hold of all the memory on a device that they could have.
    pub fn kv_usage(&self, device: DeviceId) -> f64 {
        let held_bytes = self.memory[&device].kv;
        held_bytes as f64 / (held_bytes + self.reclaimable_bytes[device]).max(1) as f64
    }

    /// The models that would be evicted if `model` were loaded now.
    pub fn would_evict(&self, model: ResidentSpec) -> Vec<ResidentId> {
        if self.model(model.id).is_some() {
            return Vec::new();
        }
        let (mut available_bytes, mut victims) = (self.spare_bytes, Vec::new());
        for LoadedModel { spec, .. } in self.unpinned() {
            let is_at_model_limit = self.models.len() - victims.len() >= self.max_loaded_models;
            if model.total_bytes().first_device_exceeding(available_bytes) == Some(spec.device())
                || is_at_model_limit
            {
                available_bytes += spec.total_bytes();
                victims.push(spec.id);
            }
        }
        victims
    }

    /// Of one model's `candidates`, each on another device, the one whose load would evict least.
    /// Among equals it is the one that leaves most memory free, which spreads models over devices.
    ///
    /// A device comes last if it could never have `sequence_bytes` to spare beside the model.
    ///
    /// `placed` are the models that have a device already. Those that have not begun to load count
    /// as if they had, or models that are asked for at once would all choose the same device.
    pub fn choose_device(
        &self,
        candidates: &[ResidentSpec],
        placed: &[ResidentSpec],
        sequence_bytes: u64,
    ) -> Option<ResidentSpec> {
        let cost = |candidate: &ResidentSpec| {
            let device = candidate.device();
            let bytes = |model: &ResidentSpec| model.total_bytes()[device];
            let memory = self.memory[&device];
            let own_bytes = bytes(candidate) + candidate.kv().page_bytes;
            let least_bytes = own_bytes.max(bytes(candidate).saturating_add(sequence_bytes));
            let never_fits = least_bytes > memory.budget.saturating_sub(self.pinned_bytes(device, |_| true));

            let arriving = placed.iter().filter(|model| self.model(model.id).is_none());
            let needed_bytes = own_bytes + arriving.map(bytes).sum::<u64>();
            let mut available_bytes =
                memory.budget - memory.used() + memory.prefix_cache + self.idle_adapter_bytes[device];
            let (mut evicted_bytes, mut needs_drain) = (0, false);
            for victim in self.unpinned().filter(|model| model.spec.device() == device) {
                if available_bytes < needed_bytes {
                    available_bytes += bytes(&victim.spec);
                    evicted_bytes += bytes(&victim.spec);
                    needs_drain |= victim.is_busy;
                }
            }
            let spare_bytes = available_bytes.checked_sub(needed_bytes);
            // Draining a busy model makes requests wait, so it costs more than evicting any idle model.
            (never_fits, needs_drain || spare_bytes.is_none(), evicted_bytes, Reverse(spare_bytes))
        };
        candidates.iter().copied().min_by_key(cost)
    }

    /// What the pinned models hold on a device, counting only those for which `include_pinned` is true.
    pub fn pinned_bytes(&self, device: DeviceId, include_pinned: impl Fn(ResidentId) -> bool) -> u64 {
        let pinned = self.models.iter().filter(|model| model.is_pinned && include_pinned(model.spec.id));
        pinned.map(|model| model.spec.total_bytes()[device]).sum()
    }

    fn unpinned(&self) -> impl Iterator<Item = &LoadedModel> {
        self.models.iter().filter(|model| !model.is_pinned)
    }

    fn model(&self, id: ResidentId) -> Option<&LoadedModel> {
        self.models.iter().find(|model| model.spec.id == id)
    }
}
