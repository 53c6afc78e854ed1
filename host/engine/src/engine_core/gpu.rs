//! Keeps each GPU's budget within what the driver can really give, and notices a GPU that is lost.
//!
//! Nothing tells a process that another has taken a GPU's memory or given it back. Taken memory shows
//! as a failed allocation. Returned memory is looked for when a request arrives, so an idle server sleeps.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_scheduler::{DeviceId, Time};

use super::EngineCore;
use super::load::LoadSpec;
use super::state::State;
use crate::devices::Gpu;
use crate::error::Error;
use crate::units::size;

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

impl EngineCore {
    /// `None` for the host.
    pub(super) fn gpu(&self, device: DeviceId) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.id == device)
    }

    /// The most that a GPU's budget can be now, with a twentieth left for the allocator's rounding.
    /// This waits for the GPU, so it must be called without the lock.
    pub(super) fn measure_gpu_budget(&self, device: DeviceId) -> u64 {
        let memory = self.gpu(device).map(Gpu::memory).unwrap_or_default();
        (memory.free_bytes + memory.held_bytes) / 20 * 19
    }

    /// By how much a device's budget has shrunk below the operator's limit.
    pub fn budget_shortfall_bytes(&self, device: DeviceId) -> u64 {
        let Some(gpu) = self.gpu(device) else { return 0 };
        self.read(|state| gpu.limit_bytes - state.scheduler.memory(device).budget).unwrap_or(0)
    }

    /// Grows the budgets that have shrunk, as far as their GPUs have free memory again.
    pub(super) fn regrow_gpu_budgets(self: &Arc<Self>) {
        for gpu in self.gpus.iter().filter(|gpu| self.begin_recheck(gpu)) {
            let budget_bytes = self.measure_gpu_budget(gpu.id).min(gpu.limit_bytes);
            _ = self.update(|state, _| {
                if budget_bytes > state.scheduler.memory(gpu.id).budget {
                    tracing::info!("{} has room again, and its budget is {}", gpu.name, size(budget_bytes));
                    state.scheduler.grow_budget(gpu.id, budget_bytes);
                }
            });
        }
    }

    /// True if the GPU's budget has shrunk and was not measured in the last [`RECHECK_INTERVAL`].
    fn begin_recheck(&self, gpu: &Gpu) -> bool {
        let (mut state, now) = (self.state.lock(), self.now());
        let has_shrunk = state.scheduler.memory(gpu.id).budget < gpu.limit_bytes;
        let recheck_at = &mut state.device(gpu.id).recheck_at;
        let is_due = has_shrunk && now >= *recheck_at;
        if is_due {
            *recheck_at = now + RECHECK_INTERVAL;
        }
        is_due
    }

    /// After an error on a GPU, asks whether the GPU still works. If it does not, its requests fail,
    /// and so does the health check, since CUDA recovers only in a new process. Other devices go on.
    pub(super) fn check_gpu(self: &Arc<Self>, device: DeviceId) {
        let Some(gpu) = self.gpu(device) else { return };
        let Err(cause) = gpu.runtime.check_device() else { return };
        let error =
            Error::internal(format!("the GPU {} is lost until the server restarts: {cause}", gpu.name));
        _ = self.update(|state, now| {
            if self.watchdog.devices[&device].lost.set(error.clone()).is_ok() {
                tracing::error!("{error}");
                state.abandon_device(device, &error, now);
            }
        });
    }
}

impl State {
    pub(super) fn note_gpu_full(&mut self, device: DeviceId, available_bytes: u64, now: Time) {
        let gpu = self.device(device);
        tracing::warn!("{} ran out of memory; trying again within {}", gpu.name, size(available_bytes));
        gpu.recheck_at = now + RECHECK_INTERVAL;
    }

    /// Fails the jobs that need a device, and unloads its models.
    fn abandon_device(&mut self, device: DeviceId, error: &Error, now: Time) {
        let is_there = |spec: &LoadSpec| spec.device() == device;
        for job in self.jobs.values_mut().filter(|job| job.residents.iter().any(is_there)) {
            job.fail(error.clone());
        }
        for (&id, _) in self.residents.iter().filter(|(_, resident)| is_there(&resident.spec)) {
            self.scheduler.unload(id, now);
        }
    }
}
