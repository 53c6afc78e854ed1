//! Says how much memory a request could have, or why it can never fit and what to do about that.

use bulkhead_scheduler::{DeviceBytes, Refusal, ResidentId, Time};

use super::EngineCore;
use super::load::{LoadSpec, ResourceRequest};
use super::state::State;
use crate::error::{Error, ErrorKind};
use crate::setting::Setting;
use crate::units::size;

impl EngineCore {
    /// The most memory that `request` could have for its tokens, with every unpinned model evicted.
    pub fn available_bytes(&self, request: &ResourceRequest) -> Result<DeviceBytes, Error> {
        self.available_bytes_beside(request, |_| true)
    }

    /// The same, counting only the pinned models for which `include_pinned` is true.
    pub fn available_bytes_beside(
        &self,
        request: &ResourceRequest,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> Result<DeviceBytes, Error> {
        let (residents, spec) = request.specs(Time::ZERO);
        self.read(|state| {
            state
                .scheduler
                .available_bytes(spec, include_pinned)
                .map_err(|refusal| self.explain(state, &residents, refusal))
        })?
    }

    pub(super) fn explain(&self, state: &State, residents: &[LoadSpec], refusal: Refusal) -> Error {
        let Refusal::Memory { device, needed_bytes, pinned_bytes } = refusal else {
            let most = self.config.max_loaded_models;
            return Error::new(ErrorKind::DoesNotFit, "")
                .and_setting(Setting::MaxLoadedModels)
                .and_text(format!(" is {most}, and pinned models take every place; unpin one or raise it"));
        };
        let weights = residents.iter().find_map(|spec| match spec {
            LoadSpec::Model(model) if model.device() == device => {
                let adapter = model.weights.adapter.as_ref();
                let adapter =
                    adapter.map(|adapter| format!(", {} for its adapter", size(adapter.on(device).bytes)));
                let (bytes, source) = (size(model.resident.bytes), &model.weights.source);
                Some(format!(" ({bytes} of it for {source}{})", adapter.unwrap_or_default()))
            }
            _ => None,
        });
        let (memory, setting, limit_bytes) = match self.gpu(device) {
            Some(gpu) => (format!("GPU memory on {}", gpu.name), Setting::GpuMemoryBytes, gpu.limit_bytes),
            None => ("memory".into(), Setting::MemoryBytes, self.config.budget()[device]),
        };
        let needs = format!("this needs {} of {memory}{}", size(needed_bytes), weights.unwrap_or_default());
        // It would fit the operator's limit, so a GPU's budget must have shrunk.
        if needed_bytes.saturating_add(pinned_bytes) <= limit_bytes {
            let left = size(state.scheduler.memory(device).budget.saturating_sub(pinned_bytes));
            let message =
                format!("{needs}, and only {left} can be had now; is another process using the GPU?");
            return Error::new(ErrorKind::Overloaded, message);
        }
        let remedy = if needed_bytes > limit_bytes {
            "; raise ".into()
        } else {
            format!(", of which pinned models hold {}; unpin one or raise ", size(pinned_bytes))
        };
        Error::new(ErrorKind::DoesNotFit, format!("{needs}, and the budget is {}{remedy}", size(limit_bytes)))
            .and_setting(setting)
    }
}
