//! Carries out the scheduler's decisions on real memory.
//!
//! The scheduler and all that it has loaded sit behind one lock, which is never held during a
//! forward pass or a load. A request's task takes it to queue, to start its sequence and to leave, so none
//! of those waits for a step to end.

mod claim;
mod compute;
mod gpu;
mod placement;
mod pulse;
mod resident;
mod sampler;
mod stream;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::Instant;

use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{Action, DeviceId, JobId, Key, Need, Policy, Reason, Scheduler, Time};
use claim::Seat;
use pulse::Pulse;
use resident::Loaded;
use tokio::sync::watch;

use crate::device::Gpu;
use crate::{Device, Error, StepTotals};

pub(crate) use claim::{Claim, Demand};
pub(crate) use placement::Placement;
pub(crate) use resident::{Lexicon, Recipe};
pub(crate) use sampler::{Output, SamplerSpec};
pub(crate) use stream::TokenStream;

const MAX_DEPARTURES: usize = 64;

pub(crate) struct Driver {
    state: Mutex<State>,
    /// Wakes the compute threads that are idle.
    work: Condvar,
    started: Instant,
    config: bulkhead_scheduler::Config,
    gpus: Vec<Gpu>,
    pulse: Pulse,
}

pub(crate) struct State {
    pub scheduler: Scheduler,
    /// The host comes first.
    pub devices: BTreeMap<DeviceId, DeviceState>,
    /// For each model that has a name.
    pub history: HashMap<Key, History>,
    /// The latest evictions of models, newest first.
    pub departures: VecDeque<(Key, Reason, Time)>,
    residents: HashMap<Key, Resident>,
    seats: HashMap<JobId, Seat>,
    /// The device of each model that is loaded or asked for.
    placements: HashMap<Key, Weak<Need>>,
}

pub(crate) struct DeviceState {
    pub name: Device,
    pub steps: StepTotals,
    /// The earliest that a budget which has shrunk may grow again.
    recheck_at: Time,
}

/// Why a load or a step failed.
enum Failure {
    /// It is tried again with a smaller budget, and no request hears of it.
    GpuFull,
    Other(Error),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct History {
    pub loads: u64,
    pub evictions: u64,
}

struct Resident {
    recipe: Recipe,
    /// `None` while it loads.
    loaded: Option<Loaded>,
    /// Never sends. Its receivers learn that the resident has gone when it is dropped, last.
    presence: watch::Sender<()>,
}

impl Driver {
    pub fn start(
        config: bulkhead_scheduler::Config,
        gpus: Vec<Gpu>,
        sandbox: &Sandbox,
    ) -> Result<Arc<Self>, Error> {
        let mut names = vec![(DeviceId::HOST, Device::Cpu)];
        names.extend(gpus.iter().map(|gpu| (gpu.id, gpu.name)));
        let device = |name| DeviceState { name, steps: StepTotals::default(), recheck_at: Time::ZERO };
        let state = State {
            devices: names.iter().map(|&(id, name)| (id, device(name))).collect(),
            scheduler: Scheduler::new(config.clone()),
            history: HashMap::new(),
            departures: VecDeque::new(),
            residents: HashMap::new(),
            seats: HashMap::new(),
            placements: HashMap::new(),
        };
        let driver = Arc::new(Self {
            state: Mutex::new(state),
            work: Condvar::new(),
            started: Instant::now(),
            pulse: Pulse::new(config.devices.keys().copied()),
            config,
            gpus,
        });
        for (device, name) in names {
            let (compute, sandbox) = (driver.clone(), sandbox.clone());
            let thread = std::thread::Builder::new().name(format!("compute {name}"));
            let spawned = thread.spawn(move || compute.run(device, &sandbox));
            spawned.map_err(Error::internal).inspect_err(|_| driver.stop())?;
        }
        Ok(driver)
    }

    /// Fails every request, frees all memory and ends the compute threads.
    pub fn stop(&self) {
        self.halt(&mut self.lock());
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> Result<T, Error> {
        let state = self.lock();
        if self.has_stopped() { Err(stopped()) } else { Ok(read(&state)) }
    }

    /// Unloads a model once its running requests have finished.
    pub async fn unload(self: &Arc<Self>, key: Key) -> Result<(), Error> {
        let presence = self.update(|state, now| {
            state.scheduler.unload(key, now);
            state.residents.get(&key).map(|resident| resident.presence.subscribe())
        })?;
        if let Some(mut presence) = presence {
            _ = presence.changed().await;
        }
        Ok(())
    }

    /// Sets which models have a name, and drains those that no longer have one.
    pub fn set_models(self: &Arc<Self>, policies: BTreeMap<Key, Policy>) -> Result<(), Error> {
        self.update(|state, now| {
            let history = |&key| (key, state.history.get(&key).copied().unwrap_or_default());
            state.history = policies.keys().map(history).collect();
            state.scheduler.set_policies(policies);
            state.drain_nameless(now);
        })
    }

    /// Applies an event and carries out what follows from it.
    ///
    /// A panic here is a bug in the books. It stops the engine, so that requests and health checks
    /// fail and nothing hangs.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut State, Time) -> T) -> Result<T, Error> {
        let result = self.update_locked(&mut self.lock(), event);
        self.work.notify_all();
        result
    }

    /// For the compute threads, which wake each other only if the queue was reviewed. Nothing else
    /// that happens on one device can give another work.
    fn update_locked<T>(
        self: &Arc<Self>,
        state: &mut State,
        event: impl FnOnce(&mut State, Time) -> T,
    ) -> Result<T, Error> {
        if self.has_stopped() {
            return Err(stopped());
        }
        let now = self.now();
        self.pulse.lock.start(now);
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = event(state, now);
            if state.scheduler.deadline().is_some_and(|at| at <= now) {
                self.work.notify_all();
            }
            while let actions @ [_, ..] = state.scheduler.poll(now).as_slice() {
                actions.iter().for_each(|action| self.apply(state, action, now));
            }
            if state.scheduler.is_stuck() {
                self.pulse.queue.start(now)
            } else {
                self.pulse.queue.stop()
            }
            result
        }));
        self.pulse.lock.stop();
        result.map_err(|_| {
            tracing::error!("the engine has stopped because of a bug");
            self.halt(state);
            stopped()
        })
    }

    fn apply(self: &Arc<Self>, state: &mut State, action: &Action, now: Time) {
        match *action {
            Action::Load { key, job } => {
                let recipe = state.seats[&job].recipe(key);
                let resident =
                    Resident { recipe: recipe.clone(), loaded: None, presence: watch::Sender::new(()) };
                state.residents.insert(key, resident);
                let driver = self.clone();
                if let Err(error) =
                    std::thread::Builder::new().name("load".into()).spawn(move || driver.load(recipe))
                {
                    state.fail_load(key, &Error::internal(error), now);
                }
            }
            Action::Unload(key, reason) => state.unload(key, reason, now),
            Action::FreePage(key, page) => drop(state.model(key).remove_page(page)),
            Action::Grant(job) => state.grant(job),
            Action::Refuse(job, refusal) => {
                let error = self.explain(state, &state.seats[&job].recipes, refusal);
                state.seat(job).fail(error);
            }
        }
    }

    fn load(self: &Arc<Self>, recipe: Recipe) {
        let (key, device) = (recipe.need().key, recipe.need().device());
        let loaded = recipe.load();
        // The resident has a copy. This one must not keep a placement alive after the model has gone.
        drop(recipe);
        _ = match loaded {
            Ok(loaded) => self.update(|state, now| state.finish_load(key, loaded, now)),
            Err(Failure::Other(error)) => {
                self.check_gpu(device);
                self.update(|state, now| state.fail_load(key, &error, now))
            }
            Err(Failure::GpuFull) => {
                let available_bytes = self.available_bytes(device);
                self.update(|state, now| {
                    state.note_gpu_full(device, available_bytes, now);
                    state.residents.remove(&key);
                    state.scheduler.retry_load(key, available_bytes, now);
                })
            }
        };
    }

    /// The engine was dropped, or a bug left the books in doubt.
    fn halt(&self, state: &mut State) {
        self.pulse.stopped.store(true, Ordering::Relaxed);
        state.seats.clear();
        state.residents.clear();
        self.work.notify_all();
    }

    fn has_stopped(&self) -> bool {
        self.pulse.stopped.load(Ordering::Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}

impl State {
    fn finish_load(&mut self, key: Key, loaded: Loaded, now: Time) {
        self.residents.entry(key).and_modify(|resident| resident.loaded = Some(loaded));
        self.history.entry(key).and_modify(|history| history.loads += 1);
        self.scheduler.handle_loaded(key, now);
        self.drain_nameless(now);
    }

    fn fail_load(&mut self, key: Key, error: &Error, now: Time) {
        tracing::warn!("a load failed: {error}");
        self.residents.remove(&key);
        for job in self.scheduler.handle_load_failed(key, now) {
            self.seat(job).fail(error.clone());
        }
    }

    fn unload(&mut self, key: Key, reason: Reason, now: Time) {
        let Some(Resident { recipe, loaded, presence }) = self.residents.remove(&key) else { return };
        let unreturned = loaded.and_then(Loaded::retire);
        if let Recipe::Model(Placement { weights, .. }) = &recipe {
            tracing::info!(model = weights.source, %reason, "unloaded");
            if reason != Reason::Requested {
                self.history.entry(key).and_modify(|history| history.evictions += 1);
                self.departures.truncate(MAX_DEPARTURES - 1);
                self.departures.push_front((key, reason, now));
            }
        }
        bulkhead_cpu::trim_heap();
        // Handing memory back to a GPU's driver waits for other models' passes.
        if let Some(unreturned) = unreturned {
            _ = std::thread::Builder::new().name("trim".into()).spawn(move || drop((unreturned, presence)));
        }
    }

    fn drain_nameless(&mut self, now: Time) {
        for (key, resident) in &self.residents {
            if matches!(resident.recipe, Recipe::Model(_)) && !self.history.contains_key(key) {
                self.scheduler.unload(*key, now);
            }
        }
    }

    fn model(&self, key: Key) -> &Arc<bulkhead_model::Model> {
        match &self.residents[&key].loaded {
            Some(Loaded::Model(model)) => model,
            _ => unreachable!("only a loaded model has pages and steps"),
        }
    }

    fn device(&mut self, device: DeviceId) -> &mut DeviceState {
        self.devices.get_mut(&device).expect("only the engine's own devices are named")
    }

    fn seat(&mut self, job: JobId) -> &mut Seat {
        self.seats.get_mut(&job).expect("a job has a seat until its claim is dropped")
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<bulkhead_model::Error> for Failure {
    fn from(error: bulkhead_model::Error) -> Self {
        match error {
            bulkhead_model::Error::OutOfDeviceMemory => Self::GpuFull,
            error => Self::Other(error.into()),
        }
    }
}

fn stopped() -> Error {
    Error::internal("the engine has stopped")
}
