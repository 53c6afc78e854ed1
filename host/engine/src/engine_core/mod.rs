//! Carries out the scheduler's decisions on real memory.
//!
//! The scheduler and all that it has loaded sit behind one lock. Nothing slow happens under that lock:
//! forward passes run on the compute threads, loads on threads of their own, and memory is freed by
//! the reclaimers. So a request can queue, start and leave without waiting for a step to end.

mod compute;
mod gpu;
mod grace;
mod guard;
mod handoff;
mod load;
mod pass;
mod placement;
mod plugin_draw;
mod pooling;
mod reclaimer;
mod refusal;
mod sampler;
mod snapshot;
mod state;
mod stream;
mod watchdog;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_model::KvKind;
use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{Action, DeviceId, EvictionPolicy, PageKind, ResidentId, Scheduler, Time};
use parking_lot::{Condvar, Mutex};

pub(crate) use guard::JobGuard;
pub(crate) use load::{Placement, ResourceRequest};
pub(crate) use plugin_draw::{SamplerPlugin, step_arguments};
pub(crate) use sampler::{DraftCounts, DraftSpec, SamplerOutput, SamplerSpec};
pub(crate) use snapshot::CoreSnapshot;
pub(crate) use stream::TokenStream;

use crate::device::Device;
use crate::devices::Gpu;
use crate::error::Error;
use load::{Failure, LoadSpec};
use reclaimer::Reclaimer;
use state::{Directory, LoadCounts, State};
use watchdog::{Watchdog, stopped};

pub(crate) struct EngineCore {
    state: Mutex<State>,
    /// Wakes the compute threads that are idle.
    has_work: Condvar,
    /// The part of the state that can be read without the lock.
    directory: Arc<Directory>,
    reclaimers: BTreeMap<DeviceId, Arc<Reclaimer>>,
    watchdog: Watchdog,
    started: Instant,
    config: bulkhead_scheduler::Config,
    gpus: Vec<Gpu>,
}

impl EngineCore {
    /// Starts a compute thread and a reclaimer for each device.
    pub fn start(
        config: bulkhead_scheduler::Config,
        gpus: Vec<Gpu>,
        sandbox: &Sandbox,
    ) -> Result<Arc<Self>, Error> {
        let mut names = vec![(DeviceId::HOST, Device::Cpu)];
        names.extend(gpus.iter().map(|gpu| (gpu.id, gpu.name)));
        let directory = Arc::<Directory>::default();
        let core = Arc::new(Self {
            state: Mutex::new(State::new(Scheduler::new(config.clone()), &names, directory.clone())),
            has_work: Condvar::new(),
            directory,
            reclaimers: names.iter().map(|&(id, _)| (id, Arc::default())).collect(),
            watchdog: Watchdog::new(config.devices.keys().copied()),
            started: Instant::now(),
            config,
            gpus,
        });
        for (device, name) in names {
            let (compute, sandbox, reclaimer) =
                (core.clone(), sandbox.clone(), core.reclaimers[&device].clone());
            spawn(format!("compute {name}"), move || compute.run_steps(device, &sandbox))
                .and_then(|()| spawn(format!("reclaim {name}"), move || reclaimer.run()))
                .inspect_err(|_| core.stop())?;
        }
        Ok(core)
    }

    /// Fails every request, frees all memory and ends the threads.
    pub fn stop(&self) {
        self.halt(&mut self.state.lock());
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    /// Fails if the engine has stopped, has lost a GPU, or has made no progress for `limit`. It never waits.
    pub fn health(&self, limit: Duration) -> Result<(), Error> {
        self.watchdog.check(self.now(), limit)
    }

    /// Whether a resident is loading or loaded. This does not take the lock.
    pub fn is_in_memory(&self, id: ResidentId) -> bool {
        self.directory.in_memory.contains(&id)
    }

    /// This does not take the lock either.
    pub fn load_counts(&self, model: ResidentId) -> LoadCounts {
        self.directory.named.get(&model).map_or_else(LoadCounts::default, |counts| *counts)
    }

    /// Unloads a model or an adapter once its running requests have finished, and returns when its memory is free.
    pub async fn unload(self: &Arc<Self>, model: ResidentId) -> Result<(), Error> {
        let freed = self.update(|state, now| {
            state.scheduler.unload(model, now);
            state.residents.get(&model).map(|resident| resident.freed.subscribe())
        })?;
        if let Some(mut freed) = freed {
            _ = freed.changed().await;
        }
        Ok(())
    }

    /// Sets the policy of a model, adapter or tokenizer that some name uses. `None` says that no name uses it
    /// any more, and it is unloaded once its running requests have finished.
    pub fn set_policy(self: &Arc<Self>, id: ResidentId, policy: Option<EvictionPolicy>) -> Result<(), Error> {
        self.update(|state, now| state.set_policy(id, policy, now))
    }

    /// Returns when the memory that the scheduler has freed on a device so far is really free.
    pub async fn wait_until_freed(&self, device: DeviceId) -> Result<(), Error> {
        let reclaimer = self.reclaimers[&device].clone();
        if !reclaimer.is_idle() {
            tokio::task::spawn_blocking(move || reclaimer.reclaim()).await?;
        }
        Ok(())
    }

    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> Result<T, Error> {
        let state = self.state.lock();
        if self.watchdog.has_stopped() { Err(stopped()) } else { Ok(read(&state)) }
    }

    /// Applies an event, carries out the actions that follow from it, and wakes the compute threads.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut State, Time) -> T) -> Result<T, Error> {
        let result = self.update_locked(&mut self.state.lock(), event);
        self.has_work.notify_all();
        result
    }

    /// The same for a compute thread, which holds the lock already. It wakes the other compute threads
    /// only if the scheduler is due to run admission, since that is the only way in which one device's
    /// step can create work for another device.
    ///
    /// A panic here is a bug that leaves the ledger in doubt. It stops the engine, so that requests
    /// and health checks fail and nothing hangs.
    fn update_locked<T>(
        self: &Arc<Self>,
        state: &mut State,
        event: impl FnOnce(&mut State, Time) -> T,
    ) -> Result<T, Error> {
        if self.watchdog.has_stopped() {
            return Err(stopped());
        }
        let now = self.now();
        self.watchdog.lock_held.start(now);
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = event(state, now);
            if state.scheduler.deadline().is_some_and(|at| at <= now) {
                self.has_work.notify_all();
            }
            while let actions @ [_, ..] = state.scheduler.poll(now).as_slice() {
                actions.iter().for_each(|action| self.apply(state, action, now));
            }
            if state.scheduler.is_stuck() {
                self.watchdog.queue_stuck.start(now)
            } else {
                self.watchdog.queue_stuck.stop()
            }
            result
        }));
        self.watchdog.lock_held.stop();
        result.map_err(|_| {
            tracing::error!("the engine has stopped because of a bug");
            self.halt(state);
            stopped()
        })
    }

    fn apply(self: &Arc<Self>, state: &mut State, action: &Action, now: Time) {
        match *action {
            Action::Load { resident, job } => {
                let (spec, core) = (state.begin_load(resident, job), self.clone());
                if let Err(error) = spawn("load".into(), move || core.load(spec)) {
                    state.fail_load(resident, &error, now);
                }
            }
            Action::Unload(id, reason) => {
                let (device, memory) = state.unload(id, reason, now);
                self.reclaimers[&device].defer(memory);
            }
            Action::FreePage(model, kind, page) => self.free_page(state, model, kind, page),
            Action::Grant(job) => state.grant(job),
            Action::Truncate(job) => state.job(job).sampler.iter_mut().for_each(|sampler| sampler.truncate()),
            Action::Refuse(job, refusal) => {
                let error = self.explain(state, &state.jobs[&job].residents, refusal);
                state.job(job).fail(error);
            }
        }
    }

    fn free_page(&self, state: &State, model: ResidentId, kind: PageKind, page: u32) {
        // This is `None` if the model never came to allocate the page.
        let memory = match kind {
            PageKind::Full => state.model(model).remove_page(KvKind::Full, page),
            PageKind::Sliding => state.model(model).remove_page(KvKind::Sliding, page),
            PageKind::State => state.model(model).remove_state_slot(page),
        };
        let reclaimer = &self.reclaimers[&state.residents[&model].spec.device()];
        memory.into_iter().for_each(|memory| reclaimer.defer(memory));
    }

    /// The body of a load thread.
    fn load(self: &Arc<Self>, spec: LoadSpec) {
        let (id, device) = (spec.resident().id, spec.device());
        self.reclaimers[&device].reclaim();
        let loaded = spec.load();
        // The state has a copy of the spec. This one must not keep a placement alive after an unload.
        drop(spec);
        _ = match loaded {
            Ok(loaded) => self.update(|state, now| state.finish_load(id, loaded, now)),
            Err(Failure::Other(error)) => {
                self.check_gpu(device);
                self.update(|state, now| state.fail_load(id, &error, now))
            }
            Err(Failure::GpuFull) => {
                let available_bytes = self.measure_gpu_budget(device);
                self.update(|state, now| {
                    state.note_gpu_full(device, available_bytes, now);
                    state.retry_load(id, available_bytes, now);
                })
            }
        };
    }

    /// The engine was dropped, or a bug left the ledger in doubt.
    fn halt(&self, state: &mut State) {
        self.watchdog.stop();
        state.jobs.clear();
        state.residents.clear();
        self.reclaimers.values().for_each(|reclaimer| reclaimer.stop());
        self.has_work.notify_all();
    }
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    std::thread::Builder::new().name(name).spawn(work).map(drop).map_err(Error::internal)
}
