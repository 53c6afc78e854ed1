//! One request's task: ask the filters, take the next token from the model, pass it on.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_sandbox::{Constraint, Ending};
use tokio::sync::mpsc;

use super::filters::Filters;
use super::plan::Plan;
use super::transcript::Transcript;
use super::{Finish, FinishReason, Generation, PluginUsage, Update};
use crate::driver::{Claim, SamplerSpec, TokenStream};
use crate::{Engine, Error, ErrorKind, Request};

/// A sequence that has paused asks its filters before the model, because if they leave no choice the
/// model need not be asked at all. Filters that take longer than this go on beside the forward pass.
const FILTER_HEAD_START: Duration = Duration::from_millis(1);
const UNREAD_UPDATES: usize = 64;

pub(super) struct Sequence {
    engine: Engine,
    transcript: Transcript,
    seed: u64,
    usage: Vec<PluginUsage>,
    updates: mpsc::Sender<Update>,
    filters: Filters,
    stream: TokenStream,
    /// Last, so that the memory of the filters and the logits is gone before it is credited.
    claim: Claim,
}

impl Sequence {
    pub async fn start(
        engine: Engine,
        request: &Request,
        mut plan: Plan,
        claim: Claim,
    ) -> Result<Generation, Error> {
        let sampling = request.sampling.seeded(&plan.model.defaults);
        let (planned, max_tokens) =
            (std::mem::take(&mut plan.filters), plan.prompt.len() + plan.max_new_tokens);
        let filters = Filters::start(planned, &claim, &plan.prompt, max_tokens, sampling.seed).await?;
        let (model, usage) = (std::mem::take(&mut plan.name), std::mem::take(&mut plan.usage));
        let vocabulary = claim.lexicon().vocabulary();
        // A filter's output is exactly its tokens' bytes.
        let strips_space =
            plan.starts_text && filters.is_empty() && claim.lexicon().tokenizer.strips_first_space();
        let seed = sampling.seed;
        let spec = SamplerSpec {
            sampling,
            max_tokens,
            end_tokens: plan.model.manifest.end_tokens.clone(),
            vocabulary_len: plan.vocabulary_len,
            has_encoder: plan.has_encoder,
            has_filters: !filters.is_empty(),
            top_logprobs: request.logprobs.or(request.prompt_logprobs.then_some(0)),
            scores_prompt: request.prompt_logprobs,
        };
        let stream = TokenStream::new(&claim, plan.prompt.clone(), spec)?;
        let transcript = Transcript::new(request, plan, vocabulary, strips_space);
        let (sender, updates) = mpsc::channel(UNREAD_UPDATES);
        let sequence =
            Self { engine: engine.clone(), transcript, seed, usage, updates: sender, filters, stream, claim };
        Ok(Generation { model, updates, task: Some(tokio::spawn(sequence.run())), _engine: engine })
    }

    /// Returns the last update, so by the time that it is read the claim has been dropped. That frees
    /// everything, except that a step which ran on past a stop string keeps its pages until it ends.
    async fn run(mut self) -> Result<Update, Error> {
        if self.transcript.is_full() {
            return self.finish(FinishReason::Length, None).await;
        }
        let mut was_sampled = false;
        loop {
            let constraint = self.constraint(was_sampled).await;
            let forced = constraint.as_ref().ok().and_then(Constraint::only_token);
            if forced.is_some_and(|token| self.transcript.end_before(token)) {
                return self.finish(FinishReason::EndToken, forced).await;
            }
            self.send().await?;
            let forced = forced.filter(|&token| self.transcript.has_logit(token));
            was_sampled = forced.is_none();
            let reason = match forced {
                Some(token) => self.transcript.append(token, self.claim.lexicon().vocabulary()),
                None => self.draw(constraint?).await?,
            };
            self.engine.0.generated_tokens.fetch_add(1, Ordering::Relaxed);
            if let Some(reason) = reason {
                return self.finish(reason, None).await;
            }
        }
    }

    /// Appends the model's next token. Says why the sequence ends, if that token ends it.
    async fn draw(&mut self, constraint: Constraint) -> Result<Option<FinishReason>, Error> {
        let output = self.stream.draw(&self.claim, self.transcript.forced(), constraint).await?;
        if output.token.is_none() {
            return Err(self.filters.allowed_nothing());
        }
        Ok(self.transcript.accept(output, self.claim.lexicon().vocabulary()))
    }

    async fn constraint(&mut self, was_sampled: bool) -> Result<Constraint, Error> {
        let mut step = std::pin::pin!(self.filters.step(&self.claim, self.transcript.tokens()));
        // A forced run is likely to go on, and a busy machine must not break it into passes.
        if !was_sampled {
            return step.await;
        }
        match tokio::time::timeout(FILTER_HEAD_START, &mut step).await {
            Ok(constraint) => constraint,
            Err(_late) => {
                self.stream.run_ahead(&self.claim)?;
                step.await
            }
        }
    }

    async fn send(&mut self) -> Result<(), Error> {
        let Some(update) = self.transcript.take_update() else { return Ok(()) };
        let stall = self.engine.0.config.limits.stall;
        self.updates.send_timeout(update, stall).await.map_err(|_| {
            Error::new(
                ErrorKind::Invalid,
                format!("the reply was not read for {}", humantime::format_duration(stall)),
            )
        })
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
        if self.transcript.awaits_logprobs() {
            let output = self.stream.finish_scoring(&self.claim, self.transcript.forced()).await?;
            self.transcript.accept(output, self.claim.lexicon().vocabulary());
        }
        let (prompt_tokens, cached_tokens, generated_tokens) = self.transcript.counts();
        let (seed, plugins) = (self.seed, std::mem::take(&mut self.usage));
        let finish = Finish { reason, prompt_tokens, cached_tokens, generated_tokens, seed, plugins };
        Ok(self.transcript.take_last_update(finish))
    }
}
