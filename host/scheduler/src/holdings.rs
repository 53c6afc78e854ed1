//! Measures how much of a device a team holds, as in dominant resource fairness.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::job::Job;
use crate::ledger::MemoryUsage;
use crate::resident::ResidentId;

/// The whole of a resource, in fixed point.
const WHOLE: u64 = 1 << 32;

/// What some jobs on one device hold together.
#[derive(Clone, Default)]
pub(crate) struct Holdings {
    batch_slots: BTreeMap<ResidentId, u64>,
    bytes: u64,
    plugin_bytes: u64,
}

impl Holdings {
    /// Adds what a job holds while it is admitted.
    pub fn add(&mut self, job: &Job) {
        let mut bytes = job.own_bytes();
        if let Some(sequence) = &job.sequence {
            *self.batch_slots.entry(sequence.model).or_default() += 1;
            bytes += sequence.current_kv_bytes();
        }
        self.bytes = self.bytes.saturating_add(bytes[job.device_or_host()]);
        self.plugin_bytes = self.plugin_bytes.saturating_add(job.plugin_bytes);
    }

    pub fn has_sequences(&self) -> bool {
        !self.batch_slots.is_empty()
    }

    /// The largest fraction that the jobs hold of any one resource: a model's batch, the device's `memory`
    /// beside the weights, or the plugin budget.
    pub fn dominant_share(&self, memory: MemoryUsage, config: &Config) -> u64 {
        let fraction = |part: u64, whole: u64| {
            let fraction = (u128::from(part) * u128::from(WHOLE)).div_ceil(u128::from(whole.max(1)));
            u64::try_from(fraction).unwrap_or(u64::MAX)
        };
        // Every slot counts exactly the same, so that rounding never decides between teams.
        let batch = self.batch_slots.values().max().unwrap_or(&0) * fraction(1, config.max_batch_size as u64);
        batch
            .max(fraction(self.bytes, memory.budget - memory.weights))
            .max(fraction(self.plugin_bytes, config.plugin_budget_bytes))
    }
}
