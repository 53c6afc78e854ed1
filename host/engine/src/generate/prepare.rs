//! Checks a request against one model, and works out all that it will need.

use std::sync::Arc;

use bulkhead_sandbox::{FilterUse, Init, Kind, Parser, Plugin, Prepared};
use bulkhead_scheduler::{DeviceId, SequenceSpec};
use bulkhead_tokenizer::Tokenizer;

use super::capacity::Capacity;
use super::filters::PreparedFilter;
use super::output::PluginUsage;
use super::plan::ReplyPlan;
use super::route::RoutedRequest;
use super::sampler::PreparedSampler;
use super::speculation::SpeculationPlan;
use super::thinking::ThinkingBudget;
use crate::engine::Engine;
use crate::engine_core::{JobGuard, ResourceRequest, SamplerPlugin};
use crate::error::{Error, ErrorKind};
use crate::inspect::{ModelInfo, WeightsInfo};
use crate::intake::Reservation;
use crate::request::{Input, Origin, PluginCall, Request};
use crate::wait_times::WaitCause;

/// An agent offers tools in every chat, and each reserves its grammar's whole memory limit. So where a call is
/// optional, that limit is divided by this. The grammar compiles only the tool that is called.
const OPTIONAL_CALL_DIVISOR: u64 = 3;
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
    pub sampler: Option<PreparedSampler>,
    pub plan: ReplyPlan,
    /// `None` if the request does not speculate.
    pub speculation: Option<SpeculationPlan>,
    /// Whether a filter or a response format is promised that the text is exactly its tokens' bytes.
    pub is_verbatim: bool,
    /// What the router and the template cost.
    pub plugin_usage: Vec<PluginUsage>,
    /// Covers the prompt and the filters' parameters while the request waits.
    _reservation: Reservation,
}

impl Engine {
    /// Renders and tokenizes the prompt and prepares the other plugins, which leaves `guard` holding the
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
        if !request.filters.iter().any(|call| self.may_constrain(call)) && !request.constrains_answer() {
            stop.extend_from_slice(&model.generation.stop_strings);
        }
        let continues_message = matches!(&request.input, Input::Chat(chat) if !chat.add_generation_prompt);
        let starts_text = has_encoder || (!text.template_usage.is_empty() && !continues_message);
        let plugin_usage = std::mem::take(&mut text.template_usage);
        let chat_template = text.jinja_source.take();
        // The prompt must leave the context a token for the reply, unless the reply has a context of its own.
        let longest = model.context_tokens - usize::from(request.max_new_tokens != Some(0) && !has_encoder);
        let max_input_tokens = self.0.config.max_input_tokens.unwrap_or(usize::MAX);
        let prompt = self.tokenize_prompt(guard, request, text, longest.min(max_input_tokens)).await;
        let prompt = prompt.map_err(|error| match error.kind() {
            ErrorKind::DoesNotFit => error.exceeding_context(model.context_tokens.min(max_input_tokens)),
            _ => error,
        })?;
        let vocabulary_len = guard.tokenizer().vocabulary().len().min(weights.checkpoint.logits_len());
        check_tokens(request, &prompt, vocabulary_len)?;
        let mut plan = self.plan_reply(guard, routed, model, &prompt, chat_template).await?;
        let planned_filters = plan.filters.len();
        let mut filters = self.prepare_filters(guard, routed, std::mem::take(&mut plan.filters)).await?;
        if plan.request.tools_json.is_some() && !request.constrains_answer() {
            let limit_bytes = self.0.config.limits.plugin_instance_bytes / OPTIONAL_CALL_DIVISOR;
            let planned = filters.iter_mut().rev().take(planned_filters);
            for filter in planned.filter(|filter| filter.prepared.name() == "grammar") {
                filter.prepared = filter.prepared.limited_to(limit_bytes);
            }
        }
        let sampler = self.prepare_sampler(guard, routed).await?;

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
        let named_filters = &filters[..filters.len() - planned_filters];
        let params_bytes = params_bytes(named_filters, sampler.as_ref());
        let mut prepared = PreparedRequest {
            name: routed.served.name.clone(),
            model: model.clone(),
            device: resources.model.as_ref().map_or(DeviceId::HOST, |model| model.device()),
            _reservation: self.0.intake.reserve(guard.share(), 2 * size_of_val(&*prompt) + params_bytes)?,
            is_verbatim: routed.filters().any(|(call, _)| self.may_constrain(call))
                || request.constrains_answer(),
            prompt,
            max_new_tokens: 0,
            start_token: weights.checkpoint.start_token(),
            short_rope_tokens: weights.checkpoint.short_rope_tokens(),
            starts_text,
            vocabulary_len,
            stop,
            filters,
            sampler,
            plan,
            speculation: None,
            plugin_usage,
        };
        let capacity;
        (prepared.max_new_tokens, capacity) =
            self.add_sequence(&mut resources, request, &prepared, &weights)?;
        if let Some((speculation, bytes)) = self.plan_speculation(guard, routed, &prepared, &capacity).await?
        {
            prepared.speculation = Some(speculation);
            resources.other_bytes += bytes;
        }
        Ok((prepared, resources))
    }

    /// Compiles a plugin and runs its `init`, unless that has been done before.
    pub(super) async fn prepare_plugin(
        &self,
        guard: &JobGuard,
        plugin: &Plugin,
        init: Init,
    ) -> Result<Prepared, Error> {
        let prepared = self.0.sandbox.prepare(plugin, init);
        let prepared = guard.wait_times().during(WaitCause::PluginPreparation, prepared).await;
        prepared.map_err(|error| Error::from(error).of_plugin(plugin.name()))
    }

    /// Whether a filter may depend on the exact text of the reply. The built-in `dry` is only a penalty.
    fn may_constrain(&self, filter: &PluginCall) -> bool {
        !self
            .resolve(&filter.name, Kind::Filter)
            .is_ok_and(|plugin| plugin.is_builtin() && plugin.name() == "dry")
    }

    /// The filters that are named, and then those that the parsers have `planned`.
    async fn prepare_filters(
        &self,
        guard: &JobGuard,
        routed: &RoutedRequest<'_>,
        planned: Vec<FilterUse>,
    ) -> Result<Vec<PreparedFilter>, Error> {
        let filter_use = |call: &PluginCall| FilterUse {
            name: call.name.clone(),
            params_json: call.params_json(),
            after: call.after.clone(),
        };
        let named = routed.filters().map(|(call, origin)| (filter_use(call), origin));
        let uses = named.chain(planned.into_iter().map(|filter| (filter, Origin::Request)));
        // All are looked up first, so that a wrong name is reported before anything is compiled.
        let plugins = uses.map(|(filter, origin)| {
            Ok((self.resolve_for(guard.share(), &filter.name, Kind::Filter)?, filter, origin))
        });
        let plugins = plugins.collect::<Result<Vec<_>, Error>>()?;

        let mut filters = Vec::new();
        for (plugin, FilterUse { params_json, after, .. }, origin) in plugins {
            let init = Init::Filter(guard.tokenizer().for_plugins.clone());
            let prepared = self.prepare_plugin(guard, &plugin, init).await?;
            filters.push(PreparedFilter {
                prepared,
                params_json,
                after,
                origin,
                team: routed.request.team_name(),
            });
        }
        Ok(filters)
    }

    /// Adds the plugins, the buffers and the sequence to `resources`. Returns the reply's limit, and what
    /// the sequence has room for.
    fn add_sequence(
        &self,
        resources: &mut ResourceRequest,
        request: &Request,
        prepared: &PreparedRequest,
        weights: &WeightsInfo,
    ) -> Result<(usize, Capacity), Error> {
        let device = prepared.device;
        let (parsed_bytes, forced_token_bytes) = match prepared.plan.parsers.len() {
            0 => (0, OUTPUT_TOKEN_BYTES),
            _ => (Parser::BASE_OUTPUT_BYTES, OUTPUT_TOKEN_BYTES + Parser::OUTPUT_BYTES_PER_TOKEN),
        };
        let output_token_bytes = forced_token_bytes + request.logprobs.unwrap_or(0) * ALTERNATIVE_BYTES;
        let prompt_bytes = prepared.prompt.len()
            * if request.prompt_logprobs { output_token_bytes } else { PROMPT_TOKEN_BYTES };
        let params_bytes =
            params_bytes(&prepared.filters, prepared.sampler.as_ref()) + prepared.plan.request_bytes();
        // Saved logits stay on the model's device. Masks, biases and sampling take as much again on the host.
        let logits_bytes = size_of::<f32>() * prepared.vocabulary_len;
        resources.other_bytes = device.bytes(logits_bytes as u64)
            + DeviceId::HOST.bytes((logits_bytes + prompt_bytes + params_bytes + parsed_bytes) as u64);
        resources.plugins = prepared.filters.iter().map(|filter| filter.prepared.clone()).collect();
        for parser in &prepared.plan.parsers {
            // Every chat has a parser for its format. In the plugins' share, that would make a plain chat
            // queue behind other callers' constrained replies.
            let plugins =
                if parser.is_builtin_format { &mut resources.exempt_plugins } else { &mut resources.plugins };
            plugins.push(parser.prepared.clone());
        }
        if let Some(sampler) = &prepared.sampler {
            resources.plugins.push(sampler.prepared.clone());
            resources.other_bytes +=
                DeviceId::HOST.bytes((SamplerPlugin::BYTES_PER_LOGIT * prepared.vocabulary_len) as u64);
        }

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
        let up_front_bytes = if prepared.filters.is_empty() { 0 } else { forced_token_bytes };
        resources.other_bytes += DeviceId::HOST.bytes((max_new_tokens * up_front_bytes) as u64);
        let prompt = [&prepared.prompt[..], prepared.start_token.as_slice()].concat();
        resources.sequence = Some(SequenceSpec {
            max_tokens: prompt.len() + max_new_tokens,
            prompt,
            is_open_ended,
            output_token_bytes: (output_token_bytes - up_front_bytes) as u64,
            encoder_tokens,
            state_slot_bytes,
            cache_scope: weights.cache_scope(request.team.as_deref(), request.cache_salt.as_deref()),
        });
        Ok((max_new_tokens, capacity))
    }
}

impl PreparedRequest {
    /// Whether each token waits for the task to work out its mask, for filters or to limit the reasoning.
    pub fn has_filters(&self, request: &Request) -> bool {
        let limits_reasoning = request.thinking_token_budget.is_some() || request.constrains_answer();
        !self.filters.is_empty() || (self.plan.reasoning.is_some() && limits_reasoning)
    }

    /// What limits the reply's reasoning, if anything does.
    pub fn thinking_budget(&mut self, request: &Request, tokenizer: &Tokenizer) -> Option<ThinkingBudget> {
        let reasoning = self.plan.reasoning.take()?;
        let follows_reasoning = |filter: &PreparedFilter| filter.after.as_ref() == Some(&reasoning.closing);
        let is_constrained = request.constrains_answer() || self.filters.iter().any(follows_reasoning);
        let constrained_limit = is_constrained.then_some(self.max_new_tokens);
        ThinkingBudget::new(reasoning, request.thinking_token_budget, constrained_limit, tokenizer)
    }
}

fn params_bytes(filters: &[PreparedFilter], sampler: Option<&PreparedSampler>) -> usize {
    let of_filters = filters.iter().map(|filter| filter.params_json.len());
    of_filters.chain(sampler.map(|sampler| sampler.params_json.len())).sum()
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
