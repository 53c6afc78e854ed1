//! What an engine is doing, as of one moment.

use std::sync::atomic::Ordering;

use bulkhead_scheduler::Residency;
use serde::Serialize;

use crate::driver::State;
use crate::registry::Entry;
use crate::{Engine, Error, ModelOptions};

/// Memory, requests and models.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Status {
    /// The host's memory.
    pub memory: MemoryStatus,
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
    /// What computes, in words.
    pub backend: String,
}

/// The ledger, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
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
#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RequestCounts {
    /// Generating.
    pub running: usize,
    /// Not yet started, or waiting for their model to come back.
    pub waiting: usize,
}

/// Tokens since the start.
#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TokenCounts {
    /// Of prompts, without those that came from the prefix cache.
    pub prefilled: u64,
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
    pub options: ModelOptions,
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

impl Engine {
    /// One name's part of the [`status`](Self::status).
    pub fn model(&self, name: &str) -> Result<ModelStatus, Error> {
        let entry = self.0.registry.get(Some(name))?;
        self.0.driver.read(|state| model_status(&entry, state))
    }

    /// Does not wait for a forward pass or a load. Fails only if a bug has stopped the engine.
    pub fn status(&self) -> Result<Status, Error> {
        let entries = self.0.registry.entries();
        self.0.driver.read(|state| {
            let (memory, counters) = (state.scheduler.memory(), state.scheduler.counters());
            let (running, _) = state.scheduler.sequences(None);
            Status {
                memory: MemoryStatus {
                    budget: memory.budget,
                    used: memory.used(),
                    weights: memory.weights,
                    kv: memory.kv,
                    prefix_cache: memory.prefix_cache,
                    plugins: memory.plugins,
                    other: memory.other,
                },
                requests: RequestCounts {
                    running,
                    waiting: self.0.intake.requests() + state.scheduler.parked_jobs(),
                },
                tokens: TokenCounts {
                    prefilled: counters.prefilled_tokens,
                    generated: self.0.generated_tokens.load(Ordering::Relaxed),
                },
                preemptions: counters.preemptions,
                plugin_instances: self.0.sandbox.instances(),
                models: entries.iter().map(|entry| model_status(entry, state)).collect(),
                backend: self.0.backend.clone(),
            }
        })
    }
}

pub(crate) fn model_status(entry: &Entry, driver: &State) -> ModelStatus {
    let inspected = entry.inspected();
    let need = inspected.as_ref().and_then(|model| model.weights.as_ref().ok()).map(|weights| weights.need);
    let state = match need.map_or(Residency::Unloaded, |need| driver.scheduler.residency(need.key)) {
        Residency::Unloaded => ModelState::Unloaded,
        Residency::Loading => ModelState::Loading,
        Residency::Loaded => ModelState::Loaded,
        Residency::Draining => ModelState::Draining,
    };
    let history = need.and_then(|need| driver.history.get(&need.key).copied()).unwrap_or_default();
    let (running, waiting) = need.map_or((0, 0), |need| driver.scheduler.sequences(Some(need.key)));
    ModelStatus {
        name: entry.name.clone(),
        state,
        bytes: need.filter(|_| state != ModelState::Unloaded).map_or(0, |need| need.bytes),
        loads: history.loads,
        evictions: history.evictions,
        requests: RequestCounts { running, waiting },
        context_tokens: inspected.map(|model| model.context_tokens),
        options: entry.options.clone(),
    }
}
