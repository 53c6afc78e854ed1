//! Chooses a device for a model that could run on several.

use std::cmp::Reverse;

use crate::{DeviceId, Key, Need, Scheduler};

impl Scheduler {
    /// Of one model's `candidates`, each on another device, the one whose load would evict least.
    /// Among equals it is the one that leaves most memory free, which spreads models over devices.
    ///
    /// A device comes last if it could never have `sequence_bytes` to spare beside the model.
    ///
    /// `placed` are the models that have a device already. Those that have not begun to load count
    /// as if they had, or models that are asked for at once would all choose the same device.
    pub fn choose_device(&self, candidates: &[Need], placed: &[Need], sequence_bytes: u64) -> Option<Need> {
        let cost = |candidate: &Need| {
            let device = candidate.device();
            let bytes = |need: &Need| need.total_bytes()[device];
            let memory = self.memory(device);
            let own_bytes = bytes(candidate) + candidate.page_bytes()[device];
            let least_bytes = own_bytes.max(bytes(candidate).saturating_add(sequence_bytes));
            let never_fits = least_bytes > memory.budget.saturating_sub(self.pinned_bytes(device, |_| true));

            let arriving = placed.iter().filter(|need| !self.residents.contains_key(&need.key));
            let needed_bytes = own_bytes + arriving.map(bytes).sum::<u64>();
            let mut available_bytes = memory.budget - memory.used() + memory.prefix_cache;
            let (mut evicted_bytes, mut interrupts) = (0, false);
            for victim in self.eviction_order().into_iter().filter(|model| model.need.device() == device) {
                if available_bytes < needed_bytes {
                    available_bytes += bytes(&victim.need);
                    evicted_bytes += bytes(&victim.need);
                    interrupts |= victim.leases > 0;
                }
            }
            let spare_bytes = available_bytes.checked_sub(needed_bytes);
            // Draining a busy model makes requests wait, so it costs more than evicting any idle one.
            (never_fits, interrupts || spare_bytes.is_none(), evicted_bytes, Reverse(spare_bytes))
        };
        candidates.iter().copied().min_by_key(cost)
    }

    /// What the pinned models that `stay` hold on a device.
    pub fn pinned_bytes(&self, device: DeviceId, stay: impl Fn(Key) -> bool) -> u64 {
        self.pinned().filter(|need| stay(need.key)).map(|need| need.total_bytes()[device]).sum()
    }
}
