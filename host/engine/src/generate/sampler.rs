//! Chooses and starts a request's sampler plugin. `engine_core/plugin_draw.rs` runs it.

use bulkhead_model::Sampling;
use bulkhead_sandbox::{Init, Kind, Prepared, SamplerRequest};

use super::route::{RoutedRequest, saturating_u32};
use crate::engine::Engine;
use crate::engine_core::{JobGuard, SamplerPlugin};
use crate::error::Error;
use crate::request::Origin;

pub(super) struct PreparedSampler {
    pub prepared: Prepared,
    pub params_json: String,
    origin: Origin,
}

impl Engine {
    /// The sampler of the request, or else of the router's name, or else of the model's name.
    pub(super) async fn prepare_sampler(
        &self,
        guard: &JobGuard,
        routed: &RoutedRequest<'_>,
    ) -> Result<Option<PreparedSampler>, Error> {
        let of_request = routed.request.sampler.as_ref().map(|call| (call, Origin::Request));
        let of_names = || {
            routed
                .names()
                .find_map(|entry| Some((entry.options.sampler.as_ref()?, Origin::Model(entry.name.clone()))))
        };
        let Some((call, origin)) = of_request.or_else(of_names) else { return Ok(None) };
        let plugin = self.resolve_for(guard.share(), &call.name, Kind::Sampler)?;
        let prepared =
            self.prepare_plugin(guard, &plugin, Init::Sampler(guard.tokenizer().for_plugins.clone())).await?;
        Ok(Some(PreparedSampler { prepared, params_json: call.params_json(), origin }))
    }
}

impl PreparedSampler {
    /// Also switches off those of the settings in `sampling` that the plugin takes the place of.
    pub async fn start(
        self,
        guard: &JobGuard,
        prompt: &[u32],
        max_new_tokens: usize,
        sampling: &mut Sampling,
    ) -> Result<SamplerPlugin, Error> {
        let request = SamplerRequest {
            params_json: self.params_json,
            prompt: prompt.to_vec(),
            max_tokens: saturating_u32(max_new_tokens),
            seed: sampling.seed,
            temperature: sampling.temperature,
        };
        let tokenizer = guard.tokenizer().for_plugins.clone();
        let started = self.prepared.start_sampler(guard.image(&self.prepared), tokenizer, request).await;
        let instance = started
            .map_err(|error| Error::from(error).of_plugin(self.prepared.name()).set_by(&self.origin))?;
        if instance.ignores_truncation() {
            *sampling = std::mem::take(sampling).without_truncation();
        }
        Ok(SamplerPlugin::new(instance, prompt.len()))
    }
}
