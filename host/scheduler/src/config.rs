//! The limits that a scheduler keeps to.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::device::{DeviceBytes, DeviceId};

/// Time since any fixed moment.
pub type Time = Duration;

/// The limits that a [`Scheduler`](crate::Scheduler) keeps to.
#[derive(Clone, Debug)]
pub struct Config {
    /// The host, and any GPUs.
    pub devices: BTreeMap<DeviceId, DeviceConfig>,
    /// Charged to the host from the start, for memory that the caller bounds by itself.
    pub intake_bytes: u64,
    /// For all plugin instances together. A job that needs more runs alone, and one short job (a
    /// template or a router) may always run beside the others.
    pub plugin_budget_bytes: u64,
    /// The most sequences that are admitted for one model.
    pub max_batch_size: usize,
    /// The most models in memory at once.
    pub max_loaded_models: usize,
    /// How long a job waits before a busy model is drained for it.
    pub swap_wait: Duration,
    /// How long a drain lasts before the sequences that still run are suspended.
    pub drain_limit: Duration,
    /// Tokens in a KV page.
    pub page_tokens: usize,
    /// How many tokens ahead an open-ended sequence reserves memory for. It must be at least 2.
    pub headroom_tokens: usize,
    /// How long a step of prompt tokens should take. Beside sequences that are decoding, prompts
    /// get half of this time.
    pub target_step_time: Duration,
}

/// The limits of one device.
#[derive(Clone, Debug)]
pub struct DeviceConfig {
    /// All that may be charged to the device.
    pub budget_bytes: u64,
    /// The range within which the tokens of a step of prompts follow the measured step time.
    pub prefill_tokens: RangeInclusive<usize>,
}

impl Config {
    /// All that may be charged to each device.
    pub fn budget(&self) -> DeviceBytes {
        self.devices.iter().map(|(&id, device)| (id, device.budget_bytes)).collect()
    }
}
