//! What the lock guards: the scheduler, and the real things behind its ids.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Weak};

use bulkhead_model::{Adapter, Model};
use bulkhead_scheduler::{
    DeviceId, EvictionPolicy, JobId, ResidentId, ResidentSpec, Scheduler, Time, UnloadReason,
};
use dashmap::{DashMap, DashSet};
use tokio::sync::{mpsc, oneshot, watch};

use super::grace::Grace;
use super::handoff::SamplerEvent;
use super::load::{LoadSpec, Loaded};
use super::pooling::Pooler;
use super::sampler::Sampler;
use crate::device::Device;
use crate::error::Error;
use crate::status::StepTotals;

const MAX_RECENT_EVICTIONS: usize = 64;

/// A job's tokenizer and images. Its model and adapter are left out, since a job that is suspended must not
/// keep their weights alive.
pub(super) type Granted = HashMap<ResidentId, Loaded>;

pub(super) struct State {
    pub scheduler: Scheduler,
    /// The host comes first.
    pub devices: BTreeMap<DeviceId, DeviceState>,
    pub residents: HashMap<ResidentId, Resident>,
    pub jobs: HashMap<JobId, JobState>,
    /// The device of each model that is loaded or asked for. See [`Placement`](super::load::Placement).
    pub placements: HashMap<ResidentId, Weak<ResidentSpec>>,
    /// Of models only, newest first.
    pub recent_evictions: VecDeque<(ResidentId, UnloadReason, Time)>,
    directory: Arc<Directory>,
}

/// What lookups by name need to know. It is written under the lock, and read without it.
#[derive(Default)]
pub(super) struct Directory {
    pub in_memory: DashSet<ResidentId>,
    /// The models, adapters and tokenizers that some name uses.
    pub named: DashMap<ResidentId, LoadCounts>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LoadCounts {
    pub loads: u64,
    pub evictions: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct DeviceState {
    pub name: Device,
    pub steps: StepTotals,
    /// The earliest that a budget which has shrunk may grow again.
    pub(super) recheck_at: Time,
}

pub(super) struct Resident {
    pub spec: LoadSpec,
    /// `None` while it loads.
    loaded: Option<Loaded>,
    /// Never sends. Its receivers learn that the memory is free when it is dropped.
    pub freed: watch::Sender<()>,
}

/// The allocator keeps freed memory for itself unless it is told to give it back.
struct TrimHeapOnDrop;

/// The core's side of a [`JobGuard`](super::guard::JobGuard).
pub(super) struct JobState {
    pub residents: Vec<LoadSpec>,
    /// `Some` while the sequence is ready for a step, and `None` while a step or the request's task has
    /// the sampler.
    pub sampler: Option<Box<Sampler>>,
    /// Likewise, for a model that pools.
    pub pooler: Option<Pooler>,
    /// The channel to the request's task, until the sequence fails. Samplers travel through this
    /// channel, so a sampler must not own the sender: one that was sent to a task which had just gone
    /// would keep the channel, and so itself, alive.
    pub events: Option<mpsc::Sender<SamplerEvent>>,
    pub grace: Grace,
    on_grant: Option<oneshot::Sender<Result<Granted, Error>>>,
    pub failure: Option<Error>,
}

impl State {
    pub fn new(scheduler: Scheduler, devices: &[(DeviceId, Device)], directory: Arc<Directory>) -> Self {
        let device = |name| DeviceState { name, steps: StepTotals::default(), recheck_at: Time::ZERO };
        Self {
            scheduler,
            devices: devices.iter().map(|&(id, name)| (id, device(name))).collect(),
            residents: HashMap::new(),
            jobs: HashMap::new(),
            placements: HashMap::new(),
            recent_evictions: VecDeque::new(),
            directory,
        }
    }

    pub fn set_policy(&mut self, id: ResidentId, policy: Option<EvictionPolicy>, now: Time) {
        self.scheduler.set_policy(id, policy.unwrap_or_default());
        if policy.is_some() {
            self.directory.named.entry(id).or_default();
        } else {
            self.directory.named.remove(&id);
            self.scheduler.unload(id, now);
        }
    }

    /// Notes that a resident is on its way, and returns how to load it.
    pub fn begin_load(&mut self, id: ResidentId, job: JobId) -> LoadSpec {
        let spec = self.jobs[&job].residents.iter().find(|spec| spec.resident().id == id);
        let spec = spec.expect("a job loads only what it needs").clone();
        let resident = Resident { spec: spec.clone(), loaded: None, freed: watch::Sender::new(()) };
        self.residents.insert(id, resident);
        self.directory.in_memory.insert(id);
        spec
    }

    pub fn finish_load(&mut self, id: ResidentId, loaded: Loaded, now: Time) {
        let is_image = matches!(loaded, Loaded::Image(_));
        self.residents.entry(id).and_modify(|resident| resident.loaded = Some(loaded));
        self.scheduler.handle_loaded(id, now);
        match self.directory.named.get_mut(&id) {
            Some(mut counts) => counts.loads += 1,
            None if is_image => {}
            // Its name was removed while a request for it was on its way.
            None => self.scheduler.unload(id, now),
        }
    }

    pub fn fail_load(&mut self, id: ResidentId, error: &Error, now: Time) {
        tracing::warn!("a load failed: {error}");
        self.remove_resident(id);
        for job in self.scheduler.handle_load_failed(id, now) {
            self.job(job).fail(error.clone());
        }
    }

    pub fn retry_load(&mut self, id: ResidentId, available_bytes: u64, now: Time) {
        self.remove_resident(id);
        self.scheduler.retry_load(id, available_bytes, now);
    }

    /// Returns the resident's device, and its memory, which is to be dropped outside the lock.
    pub fn unload(&mut self, id: ResidentId, reason: UnloadReason, now: Time) -> (DeviceId, Box<dyn Send>) {
        let Resident { spec, loaded, freed } = self.remove_resident(id);
        let is_evicted = reason != UnloadReason::Requested;
        self.directory.named.entry(id).and_modify(|counts| counts.evictions += u64::from(is_evicted));
        if let LoadSpec::Model(placement) = &spec {
            tracing::info!(model = placement.weights.source, %reason, "unloaded");
            if is_evicted {
                self.recent_evictions.truncate(MAX_RECENT_EVICTIONS - 1);
                self.recent_evictions.push_front((id, reason, now));
            }
        }
        // A tuple's fields are dropped in order.
        (spec.device(), Box::new((loaded, TrimHeapOnDrop, freed)))
    }

    fn remove_resident(&mut self, id: ResidentId) -> Resident {
        self.directory.in_memory.remove(&id);
        self.residents.remove(&id).expect("the scheduler names only residents that it has had loaded")
    }

    pub fn grant(&mut self, job: JobId) {
        let shared = self.jobs[&job]
            .residents
            .iter()
            .filter(|spec| matches!(spec, LoadSpec::Tokenizer(_) | LoadSpec::Image(_)));
        let ids = shared.map(|spec| spec.resident().id);
        let granted = ids.filter_map(|id| Some((id, self.residents[&id].loaded.clone()?))).collect();
        if let Some(on_grant) = self.job(job).on_grant.take() {
            _ = on_grant.send(Ok(granted));
        }
    }

    /// Gives the scheduler a sequence's new tokens, which makes the sequence ready for its next step.
    pub fn resume(&mut self, job: JobId, mut sampler: Box<Sampler>) {
        let (tokens, logits_from) = sampler.take_unscheduled();
        self.scheduler.append_tokens(job, tokens, logits_from);
        self.scheduler.propose_draft(job, sampler.propose_draft());
        self.job(job).sampler = Some(sampler);
    }

    pub fn model(&self, id: ResidentId) -> &Arc<Model> {
        match &self.residents[&id].loaded {
            Some(Loaded::Model(model)) => model,
            _ => unreachable!("only a loaded model has pages and steps"),
        }
    }

    /// The adapter of a job that is in a step.
    pub fn adapter(&self, job: JobId) -> Option<Arc<Adapter>> {
        self.jobs[&job].residents.iter().find_map(|spec| {
            let LoadSpec::Adapter(adapter, _) = spec else { return None };
            match &self.residents[&adapter.id].loaded {
                Some(Loaded::Adapter(adapter)) => Some(adapter.clone()),
                _ => unreachable!("a sequence runs only while its adapter is loaded"),
            }
        })
    }

    pub fn device(&mut self, device: DeviceId) -> &mut DeviceState {
        self.devices.get_mut(&device).expect("only the engine's own devices are named")
    }

    pub fn job(&mut self, job: JobId) -> &mut JobState {
        self.jobs.get_mut(&job).expect("a job has a state until its guard is dropped")
    }

    /// `None` if the job's request has been cancelled, or the job has failed.
    pub fn live_job(&mut self, job: JobId) -> Option<&mut JobState> {
        self.jobs.get_mut(&job).filter(|job| job.failure.is_none())
    }
}

impl JobState {
    pub fn new(residents: Vec<LoadSpec>, on_grant: oneshot::Sender<Result<Granted, Error>>) -> Self {
        Self {
            residents,
            sampler: None,
            pooler: None,
            events: None,
            grace: Grace::default(),
            on_grant: Some(on_grant),
            failure: None,
        }
    }

    /// Tells the request now if it is waiting for a grant or a token, and otherwise when it next asks.
    pub fn fail(&mut self, error: Error) {
        if let Some(on_grant) = self.on_grant.take() {
            _ = on_grant.send(Err(error.clone()));
        }
        (self.sampler, self.pooler, self.events) = (None, None, None);
        self.failure.get_or_insert(error);
    }
}

impl Drop for TrimHeapOnDrop {
    fn drop(&mut self) {
        bulkhead_cpu::trim_heap();
    }
}
