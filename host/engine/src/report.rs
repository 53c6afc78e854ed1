//! Builds the [`Status`] from a snapshot of the core and the registry's names.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_scheduler::{DeviceId, MemoryUsage, Residency, ResidentId, ResidentSpec, UnloadReason};

use crate::device::Device;
use crate::engine::Engine;
use crate::engine_core::CoreSnapshot;
use crate::error::Error;
use crate::registry::{Entry, SharedCopies};
use crate::status::{
    AdapterStatus, AdapterTotals, DeviceStatus, Eviction, EvictionReason, MemoryStatus, ModelState,
    ModelStatus, RequestCounts, Status, TokenCounts,
};

/// How long [`Engine::recent_status`] waits for a fresh status.
const REFRESH_WAIT: Duration = Duration::from_millis(25);

impl Engine {
    /// Fails if a bug has stopped the engine, if a GPU is lost, or if the engine has made no progress for
    /// [`Limits::progress`](crate::Limits::progress). It never waits.
    pub fn health(&self) -> Result<(), Error> {
        self.0.core.health(self.0.config.limits.progress)
    }

    /// The [`status`](Self::status), or the last one that this returned if the engine is slow to
    /// answer or has stopped. It is meant for monitoring, which matters most at such times.
    pub async fn recent_status(&self) -> Arc<Status> {
        let refresh = async {
            // The thread keeps the lock, so however many callers ask, only one thread can be stuck.
            let (refreshing, engine) = (self.0.refreshing_status.clone().lock_owned().await, self.clone());
            let refresh = move || {
                let _refreshing = refreshing;
                let Ok(status) = engine.status() else { return };
                *engine.0.recent_status.lock() = Arc::new(status);
            };
            tokio::task::spawn_blocking(refresh).await
        };
        _ = tokio::time::timeout(REFRESH_WAIT, refresh).await;
        self.0.recent_status.lock().clone()
    }

    /// One name's part of the [`status`](Self::status).
    pub fn model(&self, name: &str) -> Result<ModelStatus, Error> {
        let entry = self.0.registry.get(Some(name))?;
        let entries = self.0.registry.entries();
        Ok(self.model_status(&entry, &SharedCopies::new(&entries), &self.0.core.snapshot()?))
    }

    /// Does not wait for a forward pass or a load. Fails only if a bug has stopped the engine.
    pub fn status(&self) -> Result<Status, Error> {
        let entries = self.0.registry.entries();
        let copies = SharedCopies::new(&entries);
        let snapshot = self.0.core.snapshot()?;
        let CoreSnapshot { scheduler, devices, .. } = &snapshot;
        let gpus =
            scheduler.memory.iter().filter(|&(&id, _)| id != DeviceId::HOST).map(|(_, &memory)| memory);
        let device_statuses = devices.iter().map(|(id, device)| DeviceStatus {
            name: device.name,
            memory: memory_status(scheduler.memory[id]),
            steps: device.steps,
        });
        Ok(Status {
            memory: memory_status(scheduler.memory[&DeviceId::HOST]),
            gpu_memory: gpus.reduce(sum).map(memory_status),
            devices: device_statuses.collect(),
            kv_usage: devices.keys().map(|&id| scheduler.kv_usage(id)).fold(0.0, f64::max),
            requests: RequestCounts {
                running: scheduler.running_sequences(),
                waiting: self.0.intake.queue.len() + scheduler.suspended_jobs,
            },
            tokens: TokenCounts {
                prefilled: scheduler.counters.prefilled_tokens,
                cached: scheduler.counters.cached_tokens,
                generated: self.0.generated_tokens.load(Ordering::Relaxed),
                accepted_drafts: self.0.accepted_draft_tokens.load(Ordering::Relaxed),
                rejected_drafts: self.0.rejected_draft_tokens.load(Ordering::Relaxed),
            },
            preemptions: scheduler.counters.preemptions,
            adapters: AdapterTotals {
                loads: scheduler.counters.adapter_loads,
                evictions: scheduler.counters.adapter_evictions,
            },
            plugin_instances: self.0.sandbox.instances(),
            models: entries.iter().map(|entry| self.model_status(entry, &copies, &snapshot)).collect(),
            evictions: self.evictions(&copies, &snapshot),
            backend: self.0.backend.clone(),
        })
    }

    /// Leaves out the models that have no name any more.
    fn evictions(&self, copies: &SharedCopies<'_>, snapshot: &CoreSnapshot) -> Vec<Eviction> {
        let name = |id| copies.first_name(id).map(str::to_owned);
        let evictions = snapshot.recent_evictions.iter().filter_map(|&(id, reason, at)| {
            let (reason, to_load) = match reason {
                UnloadReason::Memory(to_load) => (EvictionReason::Memory, to_load),
                UnloadReason::ModelLimit(to_load) => (EvictionReason::ModelLimit, Some(to_load)),
                UnloadReason::BudgetShrank => (EvictionReason::GpuMemoryTaken, None),
                UnloadReason::TimedOut => (EvictionReason::Idle, None),
                UnloadReason::Requested | UnloadReason::ModelUnloaded => return None,
            };
            let seconds_ago = self.0.core.now().saturating_sub(at).as_secs_f64();
            Some(Eviction { model: name(id)?, reason, to_load: to_load.and_then(name), seconds_ago })
        });
        evictions.collect()
    }

    fn model_status(&self, entry: &Entry, copies: &SharedCopies<'_>, snapshot: &CoreSnapshot) -> ModelStatus {
        let info = copies.info(entry);
        let weights = info.as_ref().and_then(|info| info.weights.as_ref().ok());
        let id = weights.map(|weights| weights.id);
        let placed = id.and_then(|id| snapshot.placements.get(&id));
        let state = model_state(id, snapshot);
        let counts = id.map(|id| self.0.core.load_counts(id)).unwrap_or_default();
        let sequences = id.map(|id| snapshot.scheduler.sequences(id)).unwrap_or_default();
        let device = match (placed, weights.map(|weights| weights.candidates.as_slice())) {
            (Some(placed), _) => Some(snapshot.devices[&placed.device()].name),
            (None, Some([only])) => Some(only.device),
            (None, None) if snapshot.devices.len() == 1 && entry.options.router.is_none() => {
                Some(Device::Cpu)
            }
            _ => entry.options.device.filter(|&device| device != Device::Auto),
        };
        let first_choice = weights.map(|weights| weights.candidates[0].resident);
        let first_name = id.and_then(|id| copies.first_name(id));
        let has_chat_template = match entry.options.template {
            Some(_) => Some(true),
            None => info.as_ref().map(|info| info.manifest.chat_templates.default.is_some()),
        };
        ModelStatus {
            name: entry.name.clone(),
            state,
            device,
            bytes: placed.filter(|_| state != ModelState::Unloaded).map_or(0, |placed| placed.bytes),
            shares_weights_with: first_name.filter(|&name| name != entry.name).map(str::to_owned),
            adapter: entry.options.adapter.is_some().then(|| self.adapter_status(entry, placed, snapshot)),
            has_chat_template,
            task: info.as_ref().and_then(|info| info.task()),
            loads: counts.loads,
            evictions: counts.evictions,
            requests: RequestCounts { running: sequences.running, waiting: sequences.waiting },
            context_tokens: entry.info().map(|info| info.context_tokens),
            max_kv_pages: placed.copied().or(first_choice).and_then(|model| max_kv_pages(model, snapshot)),
            options: entry.options.clone(),
        }
    }

    fn adapter_status(
        &self,
        entry: &Entry,
        base: Option<&ResidentSpec>,
        snapshot: &CoreSnapshot,
    ) -> AdapterStatus {
        let info = entry.info();
        let adapter = info.as_ref().and_then(|info| info.adapter());
        let state = model_state(adapter.map(|adapter| adapter.id), snapshot);
        let counts = adapter.map(|adapter| self.0.core.load_counts(adapter.id)).unwrap_or_default();
        let loaded = adapter.zip(base).filter(|_| state != ModelState::Unloaded);
        let bytes = loaded.map_or(0, |(adapter, base)| adapter.on(base.device()).bytes);
        AdapterStatus { state, bytes, loads: counts.loads, evictions: counts.evictions }
    }
}

fn model_state(id: Option<ResidentId>, snapshot: &CoreSnapshot) -> ModelState {
    match id.map_or(Residency::Unloaded, |id| snapshot.scheduler.residency(id)) {
        Residency::Unloaded => ModelState::Unloaded,
        Residency::Loading => ModelState::Loading,
        Residency::Loaded => ModelState::Loaded,
        Residency::Draining => ModelState::Draining,
    }
}

fn max_kv_pages(model: ResidentSpec, snapshot: &CoreSnapshot) -> Option<u64> {
    let (device, kv) = (model.device(), model.kv());
    let spare_bytes = snapshot.scheduler.memory[&device].budget.saturating_sub(model.total_bytes()[device]);
    spare_bytes.checked_div(kv.page_bytes + kv.sliding.map_or(0, |sliding| sliding.page_bytes))
}

fn sum(a: MemoryUsage, b: MemoryUsage) -> MemoryUsage {
    MemoryUsage {
        budget: a.budget + b.budget,
        weights: a.weights + b.weights,
        kv: a.kv + b.kv,
        prefix_cache: a.prefix_cache + b.prefix_cache,
        plugins: a.plugins + b.plugins,
        other: a.other + b.other,
    }
}

fn memory_status(memory: MemoryUsage) -> MemoryStatus {
    let MemoryUsage { budget, weights, kv, prefix_cache, plugins, other } = memory;
    MemoryStatus { budget, used: memory.used(), weights, kv, prefix_cache, plugins, other }
}
