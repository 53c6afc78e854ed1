//! Decides which device a model goes to, and keeps it there for as long as anything counts on that.

use std::sync::{Arc, Weak};

use bulkhead_scheduler::{Key, Need};

use super::{Driver, State};
use crate::Error;
use crate::registry::{Candidate, Weights};

/// A model together with its device.
///
/// The model's requests and its loaded copy each hold one. While any does, new requests get the same
/// device, so a model is never loaded twice. After the last has gone, the device is chosen afresh.
#[derive(Clone)]
pub(crate) struct Placement {
    pub weights: Arc<Weights>,
    pub need: Arc<Need>,
}

impl Driver {
    /// If the choice is open, a GPU that can hold a sequence of `tokens` is preferred.
    pub fn place(self: &Arc<Self>, weights: Arc<Weights>, tokens: usize) -> Result<Placement, Error> {
        self.place_beside(weights, tokens, |_| true)
    }

    /// The same, counting only the pinned models that `stay`.
    pub fn place_beside(
        self: &Arc<Self>,
        weights: Arc<Weights>,
        tokens: usize,
        stay: impl Fn(Key) -> bool,
    ) -> Result<Placement, Error> {
        self.recheck_gpus();
        let mut state = self.lock();
        let need = state
            .placed(weights.key)
            .unwrap_or_else(|| Arc::new(self.choose(&state, &weights, tokens, stay)));
        if let Some(error) = self.loss(need.device()) {
            return Err(error.clone());
        }
        state.placements.retain(|_, need| need.strong_count() > 0);
        state.placements.insert(weights.key, Arc::downgrade(&need));
        Ok(Placement { weights, need })
    }

    /// The models that would have to go for this one to load now.
    pub fn would_evict(&self, state: &State, weights: &Weights) -> Vec<Key> {
        let need =
            state.placed(weights.key).map_or_else(|| self.choose(state, weights, 0, |_| true), |need| *need);
        state.scheduler.would_evict(need)
    }

    /// Chooses among the GPUs whose budget can hold the model. If there is none, the last candidate is left.
    fn choose(&self, state: &State, weights: &Weights, tokens: usize, stay: impl Fn(Key) -> bool) -> Need {
        let can_hold = |candidate: &&Candidate| {
            self.gpu(candidate.need.device()).is_some_and(|gpu| {
                let pinned_bytes = state.scheduler.pinned_bytes(gpu.id, &stay);
                weights.least_bytes(candidate) <= gpu.limit_bytes.saturating_sub(pinned_bytes)
            })
        };
        let gpus: Vec<_> = weights.candidates.iter().filter(can_hold).collect();
        let Some(first) = gpus.first() else { return weights.candidates[weights.candidates.len() - 1].need };
        let working: Vec<_> =
            gpus.iter().map(|gpu| gpu.need).filter(|need| self.loss(need.device()).is_none()).collect();
        let placed: Vec<_> = state.placements.values().filter_map(Weak::upgrade).map(|need| *need).collect();
        // If all of them are lost, the caller should hear of that and not get a slow reply.
        state
            .scheduler
            .choose_device(&working, &placed, weights.sequence_bytes(first, tokens))
            .unwrap_or(first.need)
    }
}

impl State {
    /// What a model needs on the device that it is on, or on its way to.
    pub fn placed(&self, model: Key) -> Option<Arc<Need>> {
        self.placements.get(&model)?.upgrade()
    }
}
