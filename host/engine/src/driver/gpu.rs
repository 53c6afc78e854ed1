//! Keeps the GPU's budget within what its driver can really give.
//!
//! Nothing tells a process that another has taken the GPU's memory or given it back. The first shows
//! as a failed allocation. The second is looked for when a request arrives, so an idle server sleeps.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_scheduler::{Place, Time};

use super::resident::Loaded;
use super::{Driver, State};
use crate::device::Gpu;
use crate::units::size;

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Driver {
    /// The most that the budget can be now, with a twentieth left for the allocator's rounding. It
    /// waits for the GPU, so call it without the lock.
    pub(super) fn gpu_available_bytes(&self) -> u64 {
        let memory = self.gpu.as_ref().map(Gpu::memory).unwrap_or_default();
        (memory.free_bytes + memory.held_bytes) / 20 * 19
    }

    /// By how much the budget is now below the operator's limit.
    pub fn gpu_taken_bytes(&self) -> u64 {
        let Some(gpu) = &self.gpu else { return 0 };
        self.read(|state| gpu.limit_bytes - state.scheduler.memory(Place::Gpu).budget).unwrap_or(0)
    }

    /// A GPU that has failed for good would fail every request while the server looked healthy.
    pub(super) fn stop_if_gpu_is_lost(&self) {
        if let Some(Err(error)) = self.gpu.as_ref().map(|gpu| gpu.runtime.check_device()) {
            tracing::error!("the engine has stopped, because the GPU needs a new process: {error}");
            self.stop();
        }
    }

    /// Grows a budget that has shrunk, as far as there is room again.
    pub fn recheck_gpu(self: &Arc<Self>) {
        if self.gpu.is_none() || !self.update(|state, now| self.begin_recheck(state, now)).unwrap_or(false) {
            return;
        }
        let available_bytes = self.gpu_available_bytes();
        _ = self.update(|state, _| {
            let budget_bytes = available_bytes.min(self.gpu_limit_bytes(state));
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
    pub(super) fn note_gpu_full(&mut self, available_bytes: u64, now: Time) {
        tracing::warn!("the GPU ran out of memory; trying again within {}", size(available_bytes));
        self.gpu_recheck_at = now + RECHECK_INTERVAL;
    }
}
