//! One request's task: ask the filters, get logits, choose a token, pass it on.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_models::Sampling;
use bulkhead_sandbox::{Constraint, Ending};
use tokio::sync::mpsc;

use super::filters::Filters;
use super::plan::Plan;
use super::transcript::Transcript;
use super::{Finish, FinishReason, Generation, PluginUsage, Update};
use crate::driver::Claim;
use crate::{Engine, Error, ErrorKind, Request};

/// Filters are asked before the model, because if they leave no choice it need not be asked at all.
/// After a sampled token, one that takes longer than this runs beside the forward pass.
const FILTER_HEAD_START: Duration = Duration::from_millis(1);
const UNREAD_UPDATES: usize = 64;
const PROMPT_TAIL_TOKENS: usize = 16;

pub(super) struct Sequence {
    engine: Engine,
    transcript: Transcript,
    sampling: Sampling,
    usage: Vec<PluginUsage>,
    updates: mpsc::Sender<Update>,
    filters: Filters,
    /// Last, so that the filters' memory is gone before it is credited.
    claim: Claim,
}

impl Sequence {
    pub async fn start(
        engine: Engine,
        request: &Request,
        mut plan: Plan,
        claim: Claim,
    ) -> Result<Generation, Error> {
        let sampling = request.sampling.seeded(&plan.model.manifest.defaults);
        let (planned, max_tokens) =
            (std::mem::take(&mut plan.filters), plan.prompt.len() + plan.max_new_tokens);
        let filters = Filters::start(planned, &claim, &plan.prompt, max_tokens, sampling.seed).await?;
        let (model, usage) = (std::mem::take(&mut plan.name), std::mem::take(&mut plan.usage));
        let vocabulary = claim.lexicon().vocabulary();
        let tail = &plan.prompt[plan.prompt.len().saturating_sub(PROMPT_TAIL_TOKENS)..];
        let prompt_tail = tail.iter().flat_map(|&token| vocabulary.spell(token)).copied().collect();
        // A filter's output is exactly its tokens' bytes.
        let strips_space =
            plan.starts_text && filters.is_empty() && claim.lexicon().tokenizer.strips_first_space();
        let transcript = Transcript::new(request, plan, vocabulary, strips_space);
        let (sender, updates) = mpsc::channel(UNREAD_UPDATES);
        let sequence =
            Self { engine: engine.clone(), transcript, sampling, usage, updates: sender, filters, claim };
        Ok(Generation {
            model,
            prompt_tail,
            updates,
            task: Some(tokio::spawn(sequence.run())),
            _engine: engine,
        })
    }

    /// Returns the last update, so by the time that it is read everything has been freed.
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
            let token = match forced {
                Some(token) => token,
                None => self.sample(&constraint?).await?,
            };
            self.engine.0.generated_tokens.fetch_add(1, Ordering::Relaxed);
            if let Some(reason) = self.transcript.append(token, self.claim.lexicon().vocabulary())? {
                return self.finish(reason, None).await;
            }
        }
    }

    async fn sample(&mut self, constraint: &Constraint) -> Result<u32, Error> {
        self.transcript.catch_up(&self.claim).await?;
        self.transcript.sample(&self.sampling, constraint)?.ok_or_else(|| self.filters.allowed_nothing())
    }

    async fn constraint(&mut self, was_sampled: bool) -> Result<Constraint, Error> {
        let tokens = self.transcript.tokens();
        let mut step = std::pin::pin!(self.filters.step(&self.claim, &tokens));
        // A forced run is likely to go on, and a busy machine must not break it into passes.
        if !was_sampled {
            return step.await;
        }
        match tokio::time::timeout(FILTER_HEAD_START, &mut step).await {
            Ok(constraint) => constraint,
            Err(_late) => Ok(tokio::try_join!(step, self.transcript.catch_up(&self.claim))?.0),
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
        let tokens = [&self.transcript.tokens(), forced_end.as_slice()].concat();
        self.usage.extend(self.filters.finish(&tokens, ending).await?);
        if self.transcript.owes_scores() {
            self.transcript.catch_up(&self.claim).await?;
        }
        let (prompt_tokens, cached_tokens, generated_tokens) = self.transcript.counts();
        let (seed, plugins) = (self.sampling.seed, std::mem::take(&mut self.usage));
        let finish = Finish { reason, prompt_tokens, cached_tokens, generated_tokens, seed, plugins };
        Ok(Update { finish: Some(finish), ..self.transcript.take_update().unwrap_or_default() })
    }
}
