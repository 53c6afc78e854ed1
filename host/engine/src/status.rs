//! What an engine is doing, as of one moment.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_scheduler::{DeviceId, Key, Memory, Reason, Residency, Time};
use serde::Serialize;

use crate::driver::State;
use crate::registry::Entry;
use crate::{Device, Engine, Error, ModelOptions};

/// How long [`Engine::recent_status`] gives a fresh one.
const REFRESH_WAIT: Duration = Duration::from_millis(25);

/// Memory, requests and models.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Status {
    /// The host's memory.
    pub memory: MemoryStatus,
    /// The sum over the GPUs, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<MemoryStatus>,
    /// The CPU, and then each GPU.
    pub devices: Vec<DeviceStatus>,
    /// The share, from 0 to 1, that running sequences hold of the room that they could have. With
    /// GPUs it is that of the fullest.
    pub kv_usage: f64,
    /// Requests now.
    pub requests: RequestCounts,
    /// Totals since the start.
    pub tokens: TokenCounts,
    /// Times since the start that a sequence gave up its KV pages, to be recomputed.
    pub preemptions: u64,
    /// Plugin instances now.
    pub plugin_instances: usize,
    /// Every name; the first is the default.
    pub models: Vec<ModelStatus>,
    /// The last 64, newest first.
    pub evictions: Vec<Eviction>,
    /// What computes, in words.
    pub backend: String,
}

/// The CPU or one GPU.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct DeviceStatus {
    /// `cpu` or `cuda:N`.
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "cuda:0"))]
    pub name: Device,
    /// A GPU's budget is smaller while another process holds the memory.
    pub memory: MemoryStatus,
    /// Totals since the start.
    pub steps: StepTotals,
}

/// A device's forward passes since the start.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct StepTotals {
    /// How many there were.
    pub count: u64,
    /// The time in them, with sampling.
    pub seconds: f64,
    /// The time from the end of one to the start of the next, where there was work for it at once.
    pub gap_seconds: f64,
}

impl StepTotals {
    pub(crate) fn add(&mut self, elapsed: Duration, gap: Duration) {
        self.count += 1;
        self.seconds += elapsed.as_secs_f64();
        self.gap_seconds += gap.as_secs_f64();
    }
}

/// The ledger, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MemoryStatus {
    /// The most that may be used.
    pub budget: u64,
    /// The sum of the rest.
    pub used: u64,
    /// Models that are loading or loaded.
    pub weights: u64,
    /// KV pages of running sequences.
    pub kv: u64,
    /// KV pages kept for reuse until their room is wanted.
    pub prefix_cache: u64,
    /// Plugin images and instances.
    pub plugins: u64,
    /// Workspaces, tokenizers, output buffers and the intake share.
    pub other: u64,
}

/// Requests now.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RequestCounts {
    /// Generating.
    pub running: usize,
    /// Not yet started, or waiting for their model to come back.
    pub waiting: usize,
}

/// Tokens since the start.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TokenCounts {
    /// Of prompts, without those that came from the prefix cache.
    pub prefilled: u64,
    /// Of prompts, from the prefix cache.
    pub cached: u64,
    /// Of replies.
    pub generated: u64,
}

/// One name. Names that share a loaded copy show the same figures.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ModelStatus {
    /// What requests call it.
    pub name: String,
    /// A name that routes is always unloaded.
    pub state: ModelState,
    /// Where it is loaded, or else the only device that it can go to. `None` if that is still open.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, example = "cuda:0"))]
    pub device: Option<Device>,
    /// What its weights hold now.
    pub bytes: u64,
    /// Times that it was loaded.
    pub loads: u64,
    /// Times that it was unloaded without being asked to.
    pub evictions: u64,
    /// Its requests.
    #[serde(flatten)]
    pub requests: RequestCounts,
    /// The longest prompt and reply together. Unknown until its files have been looked at.
    #[serde(skip)]
    pub context_tokens: Option<usize>,
    /// How it was registered.
    #[serde(skip)]
    pub options: Arc<ModelOptions>,
}

/// Where a model's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum ModelState {
    /// On disk, or not yet downloaded.
    Unloaded,
    /// On their way into memory.
    Loading,
    /// In memory.
    Loaded,
    /// In memory until the running requests end.
    Draining,
}

/// A model that left memory without being asked to.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Eviction {
    /// Its name, or the first of them.
    pub model: String,
    /// Why it left.
    pub reason: EvictionReason,
    /// The model that took its place, if one did.
    pub to_load: Option<String>,
    /// When it left.
    pub seconds_ago: f64,
}

/// Why a model was evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum EvictionReason {
    /// Its memory was wanted, for another model or for requests.
    Memory,
    /// As many models were loaded as may be.
    ModelLimit,
    /// It was unused for its `idle_timeout`.
    Idle,
    /// Another process took memory on its GPU.
    GpuMemoryTaken,
}

/// The last status that [`Engine::recent_status`] got.
#[derive(Default)]
pub(crate) struct Recent {
    status: Mutex<Arc<Status>>,
    refreshing: Arc<tokio::sync::Mutex<()>>,
}

impl Engine {
    /// Fails if a bug has stopped the engine, if a GPU is lost, or if the engine has made no progress for
    /// [`Limits::progress`](crate::Limits::progress). It never waits.
    pub fn health(&self) -> Result<(), Error> {
        self.0.driver.health(self.0.config.limits.progress)
    }

    /// The [`status`](Self::status), or the last one that this returned if the engine is slow to
    /// answer or has stopped. For monitoring, which must go on most of all then.
    pub async fn recent_status(&self) -> Arc<Status> {
        let refresh = async {
            // The thread keeps the turn, so however many ask, only one can be stuck.
            let (turn, engine) = (self.0.recent.refreshing.clone().lock_owned().await, self.clone());
            let refresh = move || {
                let _turn = turn;
                let Ok(status) = engine.status() else { return };
                *crate::lock(&engine.0.recent.status) = Arc::new(status);
            };
            tokio::task::spawn_blocking(refresh).await
        };
        _ = tokio::time::timeout(REFRESH_WAIT, refresh).await;
        crate::lock(&self.0.recent.status).clone()
    }

    /// One name's part of the [`status`](Self::status).
    pub fn model(&self, name: &str) -> Result<ModelStatus, Error> {
        let entry = self.0.registry.get(Some(name))?;
        self.0.driver.read(|state| model_status(&entry, state))
    }

    /// Does not wait for a forward pass or a load. Fails only if a bug has stopped the engine.
    pub fn status(&self) -> Result<Status, Error> {
        let entries = self.0.registry.entries();
        self.0.driver.read(|state| {
            let (counters, now) = (state.scheduler.counters(), self.0.driver.now());
            let gpus = state.devices.keys().copied().filter(|&id| id != DeviceId::HOST);
            let devices = state.devices.iter().map(|(&id, device)| DeviceStatus {
                name: device.name,
                memory: memory_status(state.scheduler.memory(id)),
                steps: device.steps,
            });
            let (running, _) = state.scheduler.sequences(None);
            Status {
                memory: memory_status(state.scheduler.memory(DeviceId::HOST)),
                gpu_memory: gpus.map(|gpu| state.scheduler.memory(gpu)).reduce(sum).map(memory_status),
                devices: devices.collect(),
                kv_usage: state.devices.keys().map(|&id| state.scheduler.kv_usage(id)).fold(0.0, f64::max),
                requests: RequestCounts {
                    running,
                    waiting: self.0.intake.requests() + state.scheduler.parked_jobs(),
                },
                tokens: TokenCounts {
                    prefilled: counters.prefilled_tokens,
                    cached: counters.cached_tokens,
                    generated: self.0.generated_tokens.load(Ordering::Relaxed),
                },
                preemptions: counters.preemptions,
                plugin_instances: self.0.sandbox.instances(),
                models: entries.iter().map(|entry| model_status(entry, state)).collect(),
                evictions: state
                    .departures
                    .iter()
                    .filter_map(|&gone| eviction(gone, &entries, now))
                    .collect(),
                backend: self.0.backend.clone(),
            }
        })
    }
}

fn sum(a: Memory, b: Memory) -> Memory {
    Memory {
        budget: a.budget + b.budget,
        weights: a.weights + b.weights,
        kv: a.kv + b.kv,
        prefix_cache: a.prefix_cache + b.prefix_cache,
        plugins: a.plugins + b.plugins,
        other: a.other + b.other,
    }
}

fn memory_status(memory: Memory) -> MemoryStatus {
    let Memory { budget, weights, kv, prefix_cache, plugins, other } = memory;
    MemoryStatus { budget, used: memory.used(), weights, kv, prefix_cache, plugins, other }
}

/// `None` for a model that has no name any more.
fn eviction((key, reason, at): (Key, Reason, Time), entries: &[Arc<Entry>], now: Time) -> Option<Eviction> {
    let name = |key| Some(entries.iter().find(|entry| entry.weights_key() == Some(key))?.name.clone());
    let (reason, to_load) = match reason {
        Reason::Memory(to_load) => (EvictionReason::Memory, to_load),
        Reason::ModelLimit(to_load) => (EvictionReason::ModelLimit, Some(to_load)),
        Reason::BudgetShrank => (EvictionReason::GpuMemoryTaken, None),
        Reason::TimedOut => (EvictionReason::Idle, None),
        Reason::Requested => return None,
    };
    let seconds_ago = now.saturating_sub(at).as_secs_f64();
    Some(Eviction { model: name(key)?, reason, to_load: to_load.and_then(name), seconds_ago })
}

pub(crate) fn model_status(entry: &Entry, driver: &State) -> ModelStatus {
    let inspected = entry.inspected();
    let weights = inspected.as_ref().and_then(|model| model.weights.as_ref().ok());
    let key = weights.map(|weights| weights.key);
    let need = key.and_then(|key| driver.placed(key));
    let state = match key.map_or(Residency::Unloaded, |key| driver.scheduler.residency(key)) {
        Residency::Unloaded => ModelState::Unloaded,
        Residency::Loading => ModelState::Loading,
        Residency::Loaded => ModelState::Loaded,
        Residency::Draining => ModelState::Draining,
    };
    let history = key.and_then(|key| driver.history.get(&key).copied()).unwrap_or_default();
    let (running, waiting) = key.map_or((0, 0), |key| driver.scheduler.sequences(Some(key)));
    let device = match (&need, weights.map(|weights| weights.candidates.as_slice())) {
        (Some(need), _) => Some(driver.devices[&need.device()].name),
        (None, Some([only])) => Some(only.device),
        (None, None) if driver.devices.len() == 1 && entry.options.router.is_none() => Some(Device::Cpu),
        _ => entry.options.device.filter(|&device| device != Device::Auto),
    };
    ModelStatus {
        name: entry.name.clone(),
        state,
        device,
        bytes: need.filter(|_| state != ModelState::Unloaded).map_or(0, |need| need.bytes),
        loads: history.loads,
        evictions: history.evictions,
        requests: RequestCounts { running, waiting },
        context_tokens: inspected.map(|model| model.context_tokens),
        options: entry.options.clone(),
    }
}
