//! Checks a request against one model, and works out all that it will need.

use std::sync::Arc;

use bulkhead_sandbox::{Init, Kind};
use bulkhead_scheduler::{DeviceId, SequenceSpec};

use super::capacity::Capacity;
use super::filters::PreparedFilter;
use super::output::PluginUsage;
use super::route::RoutedRequest;
use crate::engine::Engine;
use crate::engine_core::{JobGuard, ResourceRequest};
use crate::error::{Error, ErrorKind};
use crate::inspect::{ModelInfo, WeightsInfo};
use crate::intake::Reservation;
use crate::request::{Input, Request};

/// What a token of output takes: in the sequence, in the scheduler, and in the reply, first as a
/// value and then as JSON.
const OUTPUT_TOKEN_BYTES: usize = 256;
/// What each alternative that a token lists takes, likewise.
const ALTERNATIVE_BYTES: usize = 224;
/// A token of the prompt is only an id, of which there are four copies.
const PROMPT_TOKEN_BYTES: usize = 16;

/// A request that is known to fit its model.
pub(super) struct PreparedRequest {
    /// The name that serves the request.
    pub name: String,
    pub model: Arc<ModelInfo>,
    pub device: DeviceId,
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    /// For a model with an encoder, the token between the prompt and the output.
    pub start_token: Option<u32>,
    /// With LongRoPE, the length past which every position of a sequence is rotated differently.
    pub short_rope_tokens: Option<usize>,
    /// Whether the output is a text of its own, and does not continue the prompt.
    pub starts_text: bool,
    /// How many ids have both bytes in the tokenizer and a logit in the model.
    pub vocabulary_len: usize,
    pub stop: Vec<String>,
    pub filters: Vec<PreparedFilter>,
    /// What the router and the template cost.
    pub plugin_usage: Vec<PluginUsage>,
    /// Covers the prompt and the filters' parameters while the request waits.
    _reservation: Reservation,
}

impl Engine {
    /// Renders and tokenizes the prompt and prepares the filters, which leaves `guard` holding the
    /// tokenizer. Also returns what the guard must acquire for the request to run.
    pub(super) async fn prepare_request(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        model: &Arc<ModelInfo>,
    ) -> Result<(PreparedRequest, ResourceRequest), Error> {
        let (request, weights) = (routed.request, model.weights.clone()?);
        let mut resources = ResourceRequest {
            model: Some(self.0.core.place(weights.clone(), 0)?),
            tokenizer: Some(model.clone()),
            ..ResourceRequest::default()
        };
        // This is checked before even the tokenizer is loaded, so that a model that cannot fit evicts nothing.
        self.0.core.available_bytes(&resources)?;
        let has_encoder = weights.checkpoint.start_token().is_some();
        if has_encoder && request.prompt_logprobs {
            return Err(Error::invalid(
                "input",
                "has no log-probabilities, as this model reads it with an encoder",
            ));
        }

        guard.acquire_tokenizer(model).await?;
        let mut text = self.prompt_text(guard, routed, model).await?;
        let mut stop = [request.stop.clone(), std::mem::take(&mut text.stop)].concat();
        // The checkpoint's stop strings could cut short the text that the request's grammar asks for.
        if request.filters.is_empty() {
            stop.extend_from_slice(&model.generation.stop_strings);
        }
        let continues_message = matches!(&request.input, Input::Chat(chat) if !chat.add_generation_prompt);
        let starts_text = has_encoder || (text.template_usage.is_some() && !continues_message);
        let plugin_usage = text.template_usage.take().into_iter().collect();
        // The prompt must leave the context a token for the reply, unless the reply has a context of its own.
        let longest = model.context_tokens - usize::from(request.max_new_tokens != Some(0) && !has_encoder);
        let max_input_tokens = self.0.config.max_input_tokens.unwrap_or(usize::MAX);
        let prompt = self.tokenize_prompt(guard, request, text, longest.min(max_input_tokens)).await;
        let prompt = prompt.map_err(|error| match error.kind() {
            ErrorKind::DoesNotFit => error.exceeding_context(model.context_tokens.min(max_input_tokens)),
            _ => error,
        })?;
        let filters = self.prepare_filters(guard, routed).await?;
        let vocabulary_len = guard.tokenizer().vocabulary().len().min(weights.checkpoint.logits_len());
        check_tokens(request, &prompt, vocabulary_len)?;

        if weights.candidates.len() > 1 {
            // Now that the length is known, a model that is not loaded yet may be better off on another
            // GPU. The old placement is dropped first, because `place` returns the same device for as
            // long as any clone of it exists.
            resources.model = None;
            let tokens = match prompt.len().saturating_add(request.max_new_tokens.unwrap_or(1)) {
                // The limit will be cut, and the reply is then open-ended.
                tokens if request.clamp_max_new_tokens && tokens > model.context_tokens => prompt.len() + 1,
                tokens => tokens,
            };
            resources.model = Some(self.0.core.place(weights.clone(), tokens)?);
        }
        let params_bytes = filters.iter().map(|filter| filter.params_json.len()).sum::<usize>();
        let mut prepared = PreparedRequest {
            name: routed.served.name.clone(),
            model: model.clone(),
            device: resources.model.as_ref().map_or(DeviceId::HOST, |model| model.device()),
            _reservation: self.0.intake.reserve(2 * size_of_val(&*prompt) + params_bytes)?,
            prompt,
            max_new_tokens: 0,
            start_token: weights.checkpoint.start_token(),
            short_rope_tokens: weights.checkpoint.short_rope_tokens(),
            starts_text,
            vocabulary_len,
            stop,
            filters,
            plugin_usage,
        };
        prepared.max_new_tokens = self.add_sequence(&mut resources, request, &prepared, &weights)?;
        Ok((prepared, resources))
    }

    /// The filters of the router's name, of the model's name and of the request, in that order.
    async fn prepare_filters(
        &self,
        guard: &JobGuard,
        routed: &RoutedRequest<'_>,
    ) -> Result<Vec<PreparedFilter>, Error> {
        let router = Some(routed.requested).filter(|requested| requested.options.router.is_some());
        let names = router.into_iter().chain([&**routed.served]);
        let calls =
            names.flat_map(|entry| entry.options.filters.iter().map(|call| (call, Some(entry.name.clone()))));
        let calls = calls.chain(routed.request.filters.iter().map(|call| (call, None)));
        // All are looked up first, so that a wrong name is reported before anything is compiled.
        let plugins = calls.map(|(call, owner)| Ok((call, owner, self.resolve(call, Kind::Filter)?)));
        let plugins = plugins.collect::<Result<Vec<_>, Error>>()?;

        let mut filters = Vec::new();
        for (call, owner, plugin) in plugins {
            let prepared =
                self.0.sandbox.prepare(&plugin, Init::Filter(guard.tokenizer().for_plugins.clone())).await?;
            let (name, after) = (call.name.clone(), call.after.clone());
            filters.push(PreparedFilter { name, prepared, params_json: call.params_json(), after, owner });
        }
        Ok(filters)
    }

    /// Adds the filters, the buffers and the sequence to `resources`, and returns the reply's limit.
    fn add_sequence(
        &self,
        resources: &mut ResourceRequest,
        request: &Request,
        prepared: &PreparedRequest,
        weights: &WeightsInfo,
    ) -> Result<usize, Error> {
        let device = prepared.device;
        let output_token_bytes = OUTPUT_TOKEN_BYTES + request.logprobs.unwrap_or(0) * ALTERNATIVE_BYTES;
        let prompt_bytes = prepared.prompt.len()
            * if request.prompt_logprobs { output_token_bytes } else { PROMPT_TOKEN_BYTES };
        let params_bytes = prepared.filters.iter().map(|filter| filter.params_json.len()).sum::<usize>();
        // Saved logits stay on the model's device. Masks, biases and sampling take as much again on the host.
        let logits_bytes = size_of::<f32>() * prepared.vocabulary_len;
        resources.other_bytes = device.bytes(logits_bytes as u64)
            + DeviceId::HOST.bytes((logits_bytes + prompt_bytes + params_bytes) as u64);
        resources.plugins = prepared.filters.iter().map(|filter| filter.prepared.clone()).collect();

        let has_encoder = prepared.start_token.is_some();
        let encoder_tokens = if has_encoder { prepared.prompt.len() } else { 0 };
        let candidate = weights.on(device);
        let state_slot_bytes = candidate.footprint.state_slot_bytes(encoder_tokens);
        let capacity = Capacity {
            prompt_tokens: prepared.prompt.len(),
            // With an encoder, the output has a context of its own.
            context_tokens: (encoder_tokens + prepared.model.context_tokens)
                .min(self.0.config.max_total_tokens.unwrap_or(usize::MAX)),
            has_encoder,
            device,
            available_bytes: self.0.core.available_bytes(resources)?,
            shortfall_bytes: self.0.core.budget_shortfall_bytes(device),
            kv: candidate.resident.kv(),
            state_slot_bytes: state_slot_bytes.unwrap_or(0),
            output_token_bytes: output_token_bytes as u64,
        };
        // A limit that has to be cut says nothing about the reply's length, so no memory is reserved for it.
        let reserved_limit =
            request.max_new_tokens.filter(|&limit| !request.clamp_max_new_tokens || capacity.holds(limit));
        let is_open_ended = reserved_limit.is_none();
        let ceiling = request
            .max_new_tokens
            .or(prepared.model.generation.defaults.max_new_tokens)
            .unwrap_or(usize::MAX);
        let max_new_tokens = capacity.max_new_tokens(reserved_limit)?.min(ceiling);

        // Forced tokens are appended without a step, so the scheduler cannot charge for them as they come.
        // With filters, the tokens of the longest possible reply are therefore charged now. Top
        // log-probabilities do need a step, so they are still charged as the reservation grows.
        let up_front_bytes = if prepared.filters.is_empty() { 0 } else { OUTPUT_TOKEN_BYTES };
        resources.other_bytes += DeviceId::HOST.bytes((max_new_tokens * up_front_bytes) as u64);
        let prompt = [&prepared.prompt[..], prepared.start_token.as_slice()].concat();
        resources.sequence = Some(SequenceSpec {
            max_tokens: prompt.len() + max_new_tokens,
            prompt,
            is_open_ended,
            output_token_bytes: (output_token_bytes - up_front_bytes) as u64,
            encoder_tokens,
            state_slot_bytes,
        });
        Ok(max_new_tokens)
    }
}

fn check_tokens(request: &Request, prompt: &[u32], vocabulary_len: usize) -> Result<(), Error> {
    if prompt.is_empty() {
        return Err(Error::invalid("input", "has no tokens; the model needs at least one"));
    }
    let prompt = prompt.iter().map(|id| ("input", id));
    let mut ids = prompt.chain(request.sampling.logit_bias.keys().map(|id| ("logit_bias", id)));
    match ids.find(|&(_, &id)| id as usize >= vocabulary_len) {
        Some((field, id)) => {
            Err(Error::invalid(field, format!("has token {id}, but ids are below {vocabulary_len}")))
        }
        None => Ok(()),
    }
}
