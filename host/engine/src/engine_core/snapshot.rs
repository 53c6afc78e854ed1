//! A copy of the core's state, so that a status or a router can go through every name outside the lock.

use std::collections::{BTreeMap, HashMap};

use bulkhead_scheduler::{DeviceId, ResidentId, ResidentSpec, Snapshot, Time, UnloadReason};

use super::EngineCore;
use super::state::{DeviceState, State};
use crate::error::Error;

pub(crate) struct CoreSnapshot {
    pub scheduler: Snapshot,
    /// The host comes first.
    pub devices: BTreeMap<DeviceId, DeviceState>,
    /// Each model that is loaded or asked for, with what it costs on its device.
    pub placements: HashMap<ResidentId, ResidentSpec>,
    /// Of models only, newest first.
    pub recent_evictions: Vec<(ResidentId, UnloadReason, Time)>,
}

impl EngineCore {
    pub fn snapshot(&self) -> Result<CoreSnapshot, Error> {
        self.read(State::snapshot)
    }
}

impl State {
    pub(super) fn snapshot(&self) -> CoreSnapshot {
        CoreSnapshot {
            scheduler: self.scheduler.snapshot(),
            devices: self.devices.clone(),
            placements: self
                .placements
                .iter()
                .filter_map(|(&id, spec)| Some((id, *spec.upgrade()?)))
                .collect(),
            recent_evictions: self.recent_evictions.iter().copied().collect(),
        }
    }
}
