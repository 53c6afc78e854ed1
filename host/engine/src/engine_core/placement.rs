//! Chooses the device that a model goes to.

use std::sync::{Arc, Weak};

use bulkhead_scheduler::{ResidentId, ResidentSpec};

use super::EngineCore;
use super::load::Placement;
use super::snapshot::CoreSnapshot;
use crate::error::Error;
use crate::inspect::{Candidate, WeightsInfo};

impl EngineCore {
    /// If the model has no device yet, a GPU that can hold a sequence of `tokens` is preferred.
    pub fn place(self: &Arc<Self>, weights: Arc<WeightsInfo>, tokens: usize) -> Result<Placement, Error> {
        self.place_beside(weights, tokens, |_| true)
    }

    /// The same, counting only the pinned models for which `include_pinned` is true.
    pub fn place_beside(
        self: &Arc<Self>,
        weights: Arc<WeightsInfo>,
        tokens: usize,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> Result<Placement, Error> {
        self.regrow_gpu_budgets();
        let mut state = self.state.lock();
        let placed = state.placements.get(&weights.id).and_then(Weak::upgrade);
        let resident = placed.unwrap_or_else(|| {
            Arc::new(self.choose_device(&state.snapshot(), &weights, tokens, include_pinned))
        });
        self.watchdog.check_device(resident.device())?;
        state.placements.retain(|_, resident| resident.strong_count() > 0);
        state.placements.insert(weights.id, Arc::downgrade(&resident));
        Ok(Placement { weights, resident })
    }

    /// The models that would have been evicted for this one, had it loaded when `snapshot` was taken.
    pub fn would_evict(&self, snapshot: &CoreSnapshot, weights: &WeightsInfo) -> Vec<ResidentId> {
        let placed = snapshot.placements.get(&weights.id).copied();
        snapshot
            .scheduler
            .would_evict(placed.unwrap_or_else(|| self.choose_device(snapshot, weights, 0, |_| true)))
    }

    /// Chooses among the GPUs whose budget can hold the model. If there is none, it takes the model's
    /// last candidate, which is the CPU unless the model's options name a GPU.
    fn choose_device(
        &self,
        snapshot: &CoreSnapshot,
        weights: &WeightsInfo,
        tokens: usize,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> ResidentSpec {
        let can_hold = |candidate: &&Candidate| {
            self.gpu(candidate.resident.device()).is_some_and(|gpu| {
                let pinned_bytes = snapshot.scheduler.pinned_bytes(gpu.id, &include_pinned);
                weights.least_bytes(candidate) <= gpu.limit_bytes.saturating_sub(pinned_bytes)
            })
        };
        let gpus: Vec<_> = weights.candidates.iter().filter(can_hold).collect();
        let Some(first) = gpus.first() else {
            return weights.candidates[weights.candidates.len() - 1].resident;
        };
        let mut working: Vec<_> = gpus.iter().map(|gpu| gpu.resident).collect();
        working.retain(|resident| self.watchdog.check_device(resident.device()).is_ok());
        let placed: Vec<_> = snapshot.placements.values().copied().collect();
        let chosen =
            snapshot.scheduler.choose_device(&working, &placed, weights.sequence_bytes(first, tokens));
        // If all those GPUs are lost, the caller should hear of that, and not get a slow reply from the CPU.
        chosen.unwrap_or(first.resident)
    }
}
