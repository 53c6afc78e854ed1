//! One request's task: ask the filters, take the next token from the model, pass it on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bulkhead_sandbox::{Constraint, Ending};
use bulkhead_scheduler::DeviceId;
use futures::FutureExt;

use super::filters::Filters;
use super::outlet::Outlet;
use super::output::{Finish, FinishReason, Generation, PluginUsage, Update};
use super::parsers::Parsers;
use super::prepare::PreparedRequest;
use super::thinking::ThinkingBudget;
use super::transcript::Transcript;
use crate::engine::Engine;
use crate::engine_core::{JobGuard, SamplerOutput, SamplerPlugin, SamplerSpec, TokenStream};
use crate::error::{Error, quoted};
use crate::request::Request;

/// How long a paused sequence waits for its filters before it starts the next pass. If the filters
/// force a run of tokens, one pass then serves for the whole run. Slower filters go on beside the pass.
const FILTER_HEAD_START: Duration = Duration::from_millis(1);

pub(super) struct GenerationTask {
    engine: Engine,
    /// The name that serves the request.
    model: String,
    transcript: Transcript,
    /// Shared with the [`Generation`].
    generated_tokens: Arc<AtomicUsize>,
    seed: u64,
    /// What the router and the template cost. `finish` adds the other plugins.
    usage: Vec<PluginUsage>,
    thinking: Option<ThinkingBudget>,
    outlet: Outlet,
    filters: Filters,
    stream: TokenStream,
    /// Last, so that the memory of the filters and the logits is gone before it is credited.
    guard: JobGuard,
}

impl GenerationTask {
    /// Starts the plugins, and then the task.
    pub async fn spawn(
        engine: Engine,
        request: &Request,
        mut prepared: PreparedRequest,
        guard: JobGuard,
    ) -> Result<Generation, Error> {
        let mut sampling = request.sampling.seeded(&prepared.model.generation.defaults);
        let has_filters = prepared.has_filters(request);
        let thinking = prepared.thinking_budget(request, &guard.tokenizer().native);
        let (filters, max_tokens) =
            (std::mem::take(&mut prepared.filters), prepared.prompt.len() + prepared.max_new_tokens);
        let filters = Filters::start(filters, &guard, &prepared.prompt, max_tokens, sampling.seed).await?;
        let sampler = match prepared.sampler.take() {
            Some(sampler) => {
                Some(sampler.start(&guard, &prepared.prompt, prepared.max_new_tokens, &mut sampling).await?)
            }
            None => None,
        };
        let plan = std::mem::take(&mut prepared.plan);
        let parsers = Parsers::start(&plan.parsers, &plan.request, plan.hides_tokens, &guard).await?;
        let (outlet, updates) = Outlet::new(parsers, engine.0.config.limits.stall);
        let (model, usage) = (std::mem::take(&mut prepared.name), std::mem::take(&mut prepared.plugin_usage));
        let (seed, device) = (sampling.seed, prepared.device);
        let spec = SamplerSpec {
            sampling,
            generation: prepared.model.generation.clone(),
            max_tokens,
            end_tokens: prepared.model.manifest.end_tokens.clone(),
            vocabulary_len: prepared.vocabulary_len,
            start_token: prepared.start_token,
            short_rope_tokens: prepared.short_rope_tokens,
            has_filters,
            plugin_candidates: sampler.as_ref().map(SamplerPlugin::candidates),
            top_logprobs: request.logprobs.or(request.prompt_logprobs.then_some(0)),
            prompt_logprobs: request.prompt_logprobs,
            drafts: prepared.speculation.take().map(|plan| plan.start(&prepared.prompt, max_tokens)),
        };
        let stream = TokenStream::new(&guard, prepared.prompt.clone(), spec, sampler)?;
        let prompt_tokens = prepared.prompt.len();
        let transcript = Transcript::new(request, prepared, &guard.tokenizer().native);
        let task = Self {
            engine: engine.clone(),
            model: model.clone(),
            transcript,
            generated_tokens: Arc::default(),
            seed,
            usage,
            thinking,
            outlet,
            filters,
            stream,
            guard,
        };
        Ok(Generation {
            model,
            prompt_tokens,
            generated_tokens: task.generated_tokens.clone(),
            updates,
            task: Some(tokio::spawn(task.run(device))),
            _engine: engine,
        })
    }

    /// Returns the last update, so by the time that it is read the request's memory is free. The exception
    /// is a step that ran on past a stop string, which keeps its pages until it ends.
    async fn run(self, device: DeviceId) -> Result<Update, Error> {
        let core = self.engine.0.core.clone();
        let last_update = self.generate().await;
        core.wait_until_freed(device).await?;
        last_update
    }

    async fn generate(mut self) -> Result<Update, Error> {
        if self.transcript.is_full() {
            return self.finish(FinishReason::Length, None).await;
        }
        let mut was_sampled = false;
        loop {
            // The filters are asked before the last token is sent, because a forced end token flushes the
            // text that was held back into that token. A filter's error is raised once the token has gone.
            let constraint = self.constraint(was_sampled).await;
            let forced = constraint.as_ref().ok().and_then(|constraint| self.forced_token(constraint));
            if forced.is_some_and(|token| self.transcript.try_end_on_forced_eos(token)) {
                return self.finish(FinishReason::EndToken, forced).await;
            }
            let forced = forced.filter(|&token| self.transcript.has_logit(token));
            was_sampled = forced.is_none();
            let reason = match (forced, constraint) {
                (Some(token), _) => {
                    self.send().await?;
                    self.transcript.append(token, self.guard.tokenizer().vocabulary())
                }
                (None, Ok(constraint)) => self.send_and_sample(constraint).await?,
                (None, Err(error)) => return self.send().await.and(Err(error)),
            };
            self.generated_tokens.fetch_add(1, Ordering::Relaxed);
            self.engine.0.generated_tokens.fetch_add(1, Ordering::Relaxed);
            if let Some(reason) = reason {
                return self.finish(reason, None).await;
            }
            if let Some((thinking, &token)) = self.thinking.as_mut().zip(self.transcript.tokens().last()) {
                thinking.push(token, self.guard.tokenizer().vocabulary());
            }
        }
    }

    /// The token that comes next whatever the model says. The filters outrank the budget for thinking.
    fn forced_token(&self, constraint: &Constraint) -> Option<u32> {
        let closing = self.thinking.as_ref().and_then(ThinkingBudget::due_token);
        closing.filter(|&token| constraint.allows(token)).or_else(|| constraint.only_token())
    }

    async fn send(&mut self) -> Result<(), Error> {
        self.outlet.send(self.transcript.take_update(), &self.guard).await
    }

    /// Appends the model's next token, and says why the sequence ends if that token ends it. The last token is
    /// parsed and sent meanwhile, so that no parser delays a step.
    async fn send_and_sample(&mut self, constraint: Constraint) -> Result<Option<FinishReason>, Error> {
        let send = self.outlet.send(self.transcript.take_update(), &self.guard);
        let sample = self.stream.next_token(&self.guard, self.transcript.forced(), constraint);
        // The model's failure is raised only once the last token has gone.
        let (output, ()) = futures::future::try_join(sample.map(Ok), send).await?;
        let output = output?;
        self.check_for_overflow(&output)?;
        if output.token.is_none() {
            return Err(self.filters.allowed_nothing());
        }
        Ok(self.transcript.accept(output, self.guard.tokenizer().vocabulary()))
    }

    fn check_for_overflow(&self, output: &SamplerOutput) -> Result<(), Error> {
        if !output.has_overflowed {
            return Ok(());
        }
        Err(Error::internal(format!(
            "model {} gave NaN or infinity as a logit; its weights are damaged, or too large for its `dtype`",
            quoted(&self.model)
        )))
    }

    /// Asks the filters what may come next. `was_sampled` is false if they forced the last token.
    async fn constraint(&mut self, was_sampled: bool) -> Result<Constraint, Error> {
        let mut constraint =
            std::pin::pin!(self.filters.next_constraint(&self.guard, self.transcript.tokens()));
        // A run of forced tokens is likely to go on, so the model waits for its end however slow the filters are.
        if !was_sampled {
            return constraint.await;
        }
        match tokio::time::timeout(FILTER_HEAD_START, &mut constraint).await {
            Ok(constraint) => constraint,
            Err(_late) => {
                self.stream.resume(&self.guard)?;
                constraint.await
            }
        }
    }

    /// `forced_end` is not part of the reply, but the filters are told of it.
    async fn finish(&mut self, reason: FinishReason, forced_end: Option<u32>) -> Result<Update, Error> {
        let ending = match reason {
            FinishReason::EndToken => Ending::EndToken,
            FinishReason::StopString => Ending::StopString,
            FinishReason::Length => Ending::TokenLimit,
        };
        let tokens = [self.transcript.tokens(), forced_end.as_slice()].concat();
        self.usage.extend(self.filters.finish(&tokens, ending).await?);
        self.usage.extend(self.stream.plugin.as_ref().map(|sampler| sampler.usage().into()));
        if self.transcript.awaits_logprobs() {
            let output = self.stream.remaining_logprobs(&self.guard, self.transcript.forced()).await?;
            self.check_for_overflow(&output)?;
            self.transcript.accept(output, self.guard.tokenizer().vocabulary());
        }
        let mut update = self.transcript.take_last_update();
        self.outlet.parsers.parse(&mut update, Some(ending)).await?;
        self.usage.extend(self.outlet.parsers.usage());
        let (prompt_tokens, cached_tokens, generated_tokens) = self.transcript.counts();
        let drafts = self.transcript.drafts();
        let (accepted_draft_tokens, rejected_draft_tokens) =
            (drafts.accepted, drafts.computed - drafts.accepted);
        self.engine.0.accepted_draft_tokens.fetch_add(accepted_draft_tokens as u64, Ordering::Relaxed);
        self.engine.0.rejected_draft_tokens.fetch_add(rejected_draft_tokens as u64, Ordering::Relaxed);
        let (seed, plugins) = (self.seed, std::mem::take(&mut self.usage));
        update.finish = Some(Finish {
            reason,
            stop_string: self.transcript.reached_stop().map(Into::into),
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            reasoning_tokens: self.outlet.parsers.reasoning_tokens,
            accepted_draft_tokens,
            rejected_draft_tokens,
            seed,
            plugins,
        });
        Ok(update)
    }
}
