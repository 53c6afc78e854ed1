//! Decides which device a model goes to, and keeps it there for as long as anything counts on that.

use std::sync::{Arc, Weak};

use bulkhead_scheduler::{Key, Need};

use super::{Driver, State};
use crate::Error;
use crate::registry::Weights;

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
    pub fn place(self: &Arc<Self>, weights: Arc<Weights>) -> Result<Placement, Error> {
        self.recheck_gpus();
        let mut state = self.lock();
        let need = state.placed(weights.key).unwrap_or_else(|| Arc::new(self.choose(&state, &weights)));
        if let Some(error) = self.loss(need.device()) {
            return Err(error.clone());
        }
        state.placements.retain(|_, need| need.strong_count() > 0);
        state.placements.insert(weights.key, Arc::downgrade(&need));
        Ok(Placement { weights, need })
    }

    /// The models that would have to go for this one to load now.
    pub fn would_evict(&self, state: &State, weights: &Weights) -> Vec<Key> {
        let need = state.placed(weights.key).map_or_else(|| self.choose(state, weights), |need| *need);
        state.scheduler.would_evict(need)
    }

    /// A lost GPU is chosen only if there is no other.
    fn choose(&self, state: &State, weights: &Weights) -> Need {
        let candidates = weights.candidates.iter().map(|candidate| candidate.need);
        let working: Vec<_> = candidates.filter(|need| self.loss(need.device()).is_none()).collect();
        let placed: Vec<_> = state.placements.values().filter_map(Weak::upgrade).map(|need| *need).collect();
        state.scheduler.choose_device(&working, &placed).unwrap_or(weights.candidates[0].need)
    }
}

impl State {
    /// What a model needs on the device that it is on, or on its way to.
    pub fn placed(&self, model: Key) -> Option<Arc<Need>> {
        self.placements.get(&model)?.upgrade()
    }
}
