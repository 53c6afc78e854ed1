//! Decides what is in memory and what runs next.
//!
//! The [`Scheduler`] is a plain value with no I/O, threads or clock. Events and the time go in;
//! [`Action`]s and [`Step`]s come out, and the caller carries them out in order. Everything is
//! charged to the ledger before the action that allocates it is returned.
//!
//! It knows two things. A *resident* is shared and outlives requests: a model, a tokenizer or a
//! plugin image. A *job* leases some residents and holds some memory of its own, and one that
//! generates also has a *sequence*, which takes KV pages as it grows.
//!
//! Each device, which is the host or a GPU, has its own ledger and runs its own steps. A model's
//! weights and pages are all on one device, and everything else is on the host.
//!
//! This crate is internal to Bulkhead, and its API may change in any release.

mod admission;
mod audit;
mod batch;
mod device;
mod job;
mod ledger;
mod pages;
mod placement;
mod residency;
mod room;
mod shrink;
mod tally;
mod token_budget;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use batch::{Chunk, Step};
pub use device::{Bytes, DeviceConfig, DeviceId, MAX_GPUS};
pub use job::{JobId, JobSpec, SequenceSpec};
pub use ledger::Memory;
pub use residency::{Key, Kind, Need, Policy, Reason, Residency};
pub use tally::Refusal;

use device::DeviceState;
use job::{Job, Stage};
use ledger::Ledger;
use residency::Resident;

/// A token's id.
pub type Token = u32;

/// Time since any fixed moment.
pub type Time = Duration;

/// The ledger, the residents, the queue and the running sequences.
pub struct Scheduler {
    config: Config,
    ledger: Ledger,
    devices: BTreeMap<DeviceId, DeviceState>,
    residents: BTreeMap<Key, Resident>,
    policies: BTreeMap<Key, Policy>,
    jobs: BTreeMap<JobId, Job>,
    /// Oldest first.
    waiting: BTreeSet<(Time, JobId)>,
    /// Oldest first, which is also the order of their right to KV pages.
    admitted: Vec<JobId>,
    actions: Vec<Action>,
    /// When the queue must be looked at again. An event that may let a job in makes it zero.
    review_at: Option<Time>,
    next_job: u64,
    /// Orders cached pages across models.
    page_clock: u64,
    counters: Counters,
}

/// The limits that a [`Scheduler`] keeps to.
#[derive(Clone, Debug)]
pub struct Config {
    /// The host, and any GPUs.
    pub devices: BTreeMap<DeviceId, DeviceConfig>,
    /// Charged to the host from the start, for memory that the caller bounds by itself.
    pub reserved_bytes: u64,
    /// Plugin instances together. A job that needs more runs alone, and one job with no model may
    /// always run beside them.
    pub plugin_budget_bytes: u64,
    /// Sequences admitted for one model.
    pub max_batch_size: usize,
    /// Models in memory at once.
    pub max_loaded_models: usize,
    /// How long a job waits before a busy model is drained for it.
    pub swap_wait: Duration,
    /// How long a drain lasts before what still runs is preempted. It doubles for a job each time.
    pub drain_limit: Duration,
    /// Tokens in a KV page.
    pub page_tokens: usize,
    /// How long a step of prompt tokens should take. Half as many tokens share a step with
    /// sequences that are decoding.
    pub target_step_time: Duration,
}

impl Config {
    /// All that may be charged to each device.
    pub fn budget(&self) -> Bytes {
        self.devices.iter().map(|(&id, device)| (id, device.budget_bytes)).collect()
    }
}

/// Something that the caller must do before it acts on anything later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start loading, then call [`Scheduler::handle_loaded`] or [`Scheduler::handle_load_failed`].
    Load {
        /// What to load.
        key: Key,
        /// The job that needs it.
        job: JobId,
    },
    /// Free a resident, and with a model all its pages.
    Unload(Key, Reason),
    /// Free one KV page of a model.
    FreePage(Key, u32),
    /// The job's memory is charged and its residents are loaded, so it may begin.
    Grant(JobId),
    /// The job can never run. It must still be finished.
    Refuse(JobId, Refusal),
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Prompt tokens that went through a model, so not those from the prefix cache.
    pub prefilled_tokens: u64,
    /// Prompt tokens that the prefix cache supplied.
    pub cached_tokens: u64,
    /// Times that a sequence lost its KV pages.
    pub preemptions: u64,
}

impl Scheduler {
    /// A scheduler with nothing loaded.
    pub fn new(config: Config) -> Self {
        Self {
            ledger: Ledger::new(&config),
            devices: config.devices.keys().map(|&id| (id, DeviceState::default())).collect(),
            config,
            residents: BTreeMap::new(),
            policies: BTreeMap::new(),
            jobs: BTreeMap::new(),
            waiting: BTreeSet::new(),
            admitted: Vec::new(),
            actions: Vec::new(),
            review_at: None,
            next_job: 0,
            page_clock: 0,
            counters: Counters::default(),
        }
    }

    /// What to do now. Call it after every event and after [`plan`](Self::plan), and by
    /// [`deadline`](Self::deadline) at the latest.
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if self.review_at.is_some_and(|at| at <= now) {
            self.review(now);
        }
        std::mem::take(&mut self.actions)
    }

    /// When [`poll`](Self::poll) has something to do even if no event comes.
    pub fn deadline(&self) -> Option<Time> {
        self.review_at
    }

    /// The ledger of one device.
    pub fn memory(&self, device: DeviceId) -> Memory {
        self.ledger.memory(device)
    }

    /// Totals since the start.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// How many sequences are running and how many are waiting, for one model or for all.
    pub fn sequences(&self, model: Option<Key>) -> (usize, usize) {
        let jobs = self.jobs.values().filter(|job| job.sequence.is_some() && !job.finished);
        let jobs = jobs.filter(|job| model.is_none() || job.model() == model);
        jobs.fold((0, 0), |(running, waiting), job| match job.stage {
            Stage::Admitted if job.granted => (running + 1, waiting),
            _ => (running, waiting + 1),
        })
    }

    /// Whether no other job with a sequence is admitted on this job's device.
    pub fn is_alone_on_its_device(&self, id: JobId) -> bool {
        let Some(device) = self.jobs.get(&id).and_then(Job::device) else { return false };
        let mut others = self.admitted.iter().filter(|&&other| other != id).map(|other| &self.jobs[other]);
        !others.any(|job| job.sequence.is_some() && job.device() == Some(device))
    }

    /// How many jobs have begun and now wait for their model to come back.
    pub fn parked_jobs(&self) -> usize {
        self.parked().count()
    }

    /// Whether jobs wait although nothing runs, loads or is due, which should never last.
    pub fn is_stuck(&self) -> bool {
        !self.waiting.is_empty()
            && self.admitted.is_empty()
            && self.review_at.is_none()
            && self.residents.values().all(|resident| resident.loaded_at.is_some())
    }

    fn device_mut(&mut self, id: DeviceId) -> &mut DeviceState {
        self.devices.get_mut(&id).expect("only configured devices are named")
    }

    fn review_by(&mut self, at: Time) {
        self.review_at = Some(self.review_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn review_soon(&mut self) {
        self.review_by(Time::ZERO);
    }
}
