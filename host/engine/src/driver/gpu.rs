//! Keeps the GPU's budget within what its driver can really give.
//!
//! Nothing tells a process that another has taken the GPU's memory or given it back. The first shows
//! as a failed allocation. The second is looked for when a request arrives, so an idle server sleeps.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_scheduler::{Place, Time};

use super::resident::Loaded;
use super::{Driver, State};
use crate::units::size;

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Driver {
    /// Asks the GPU's driver, so call it without the lock.
    pub(super) fn gpu_free_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.free_bytes())
    }

    /// Grows a budget that has shrunk, as far as there is room again.
    pub fn recheck_gpu(self: &Arc<Self>) {
        if self.gpu.is_none() || !self.update(|state, now| self.begin_recheck(state, now)).unwrap_or(false) {
            return;
        }
        let free_bytes = self.gpu_free_bytes();
        _ = self.update(|state, _| {
            let budget_bytes = state.gpu_available_bytes(free_bytes).min(self.gpu_limit_bytes(state));
            if budget_bytes > state.scheduler.memory(Place::Gpu).budget {
                tracing::info!("the GPU has room again, and its budget is {}", size(budget_bytes));
                state.scheduler.grow_gpu(budget_bytes);
            }
        });
    }

    fn begin_recheck(&self, state: &mut State, now: Time) -> bool {
        let has_shrunk = state.scheduler.memory(Place::Gpu).budget < self.gpu_limit_bytes(state);
        let is_due = has_shrunk && now >= state.gpu_recheck_at;
        if is_due {
            state.gpu_recheck_at = now + RECHECK_INTERVAL;
        }
        is_due
    }

    /// The operator's limit, less what the loaded models were seen to take beyond their charges.
    pub(super) fn gpu_limit_bytes(&self, state: &State) -> u64 {
        let excess = state.residents.values().map(|resident| match &resident.loaded {
            Some(Loaded::Model(model)) => model.excess_bytes(),
            _ => 0,
        });
        self.gpu.as_ref().map_or(0, |gpu| gpu.limit_bytes).saturating_sub(excess.sum())
    }
}

impl State {
    /// Notes a failed allocation, and returns the most that the budget can be now.
    pub(super) fn gpu_ran_out(&mut self, free_bytes: u64, now: Time) -> u64 {
        let available_bytes = self.gpu_available_bytes(free_bytes);
        tracing::warn!("the GPU ran out of memory; trying again within {}", size(available_bytes));
        self.gpu_recheck_at = now + RECHECK_INTERVAL;
        available_bytes
    }

    /// A twentieth is left for the allocator's rounding.
    fn gpu_available_bytes(&self, free_bytes: u64) -> u64 {
        (free_bytes + self.scheduler.gpu_filled_bytes()) / 20 * 19
    }
}
