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
/// One that takes longer than this runs beside the forward pass.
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
        let sampling = request.sampling.seeded();
        let (planned, max_tokens) =
            (std::mem::take(&mut plan.filters), plan.prompt.len() + plan.max_new_tokens);
        let filters = Filters::start(planned, &claim, &plan.prompt, max_tokens, sampling.seed).await?;
        let (model, usage) = (std::mem::take(&mut plan.name), std::mem::take(&mut plan.usage));
        let vocabulary = claim.lexicon().vocabulary();
        let tail = &plan.prompt[plan.prompt.len().saturating_sub(PROMPT_TAIL_TOKENS)..];
        let prompt_tail = tail.iter().flat_map(|&token| vocabulary.spell(token)).copied().collect();
        let transcript = Transcript::new(request, plan, vocabulary);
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
        let mut ended = self.transcript.is_full().then_some(FinishReason::Length);
        let reason = loop {
            if let Some(reason) = ended {
                break reason;
            }
            self.send().await?;
            let token = self.next_token().await?;
            self.engine.0.generated_tokens.fetch_add(1, Ordering::Relaxed);
            ended = self.transcript.append(token, self.claim.lexicon().vocabulary());
        };
        self.finish(reason).await
    }

    async fn next_token(&mut self) -> Result<u32, Error> {
        let constraint = self.constraint().await?;
        if let Some(token) = constraint.only_token().filter(|&token| self.transcript.has_logit(token)) {
            return Ok(token);
        }
        self.transcript.catch_up(&self.claim).await?;
        let token = self.transcript.sample(&self.sampling, &constraint);
        token.ok_or_else(|| self.filters.allowed_nothing())
    }

    async fn constraint(&mut self) -> Result<Constraint, Error> {
        let tokens = self.transcript.tokens();
        let mut step = std::pin::pin!(self.filters.step(&self.claim, &tokens));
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

    async fn finish(&mut self, reason: FinishReason) -> Result<Update, Error> {
        let ending = match reason {
            FinishReason::EndToken => Ending::EndToken,
            FinishReason::StopString => Ending::StopString,
            FinishReason::Length => Ending::TokenLimit,
        };
        self.usage.extend(self.filters.finish(&self.transcript.tokens(), ending).await?);
        if self.transcript.owes_scores() {
            self.transcript.catch_up(&self.claim).await?;
        }
        let (prompt_tokens, cached_tokens, generated_tokens) = self.transcript.counts();
        let (seed, plugins) = (self.sampling.seed, std::mem::take(&mut self.usage));
        let finish = Finish { reason, prompt_tokens, cached_tokens, generated_tokens, seed, plugins };
        Ok(Update { finish: Some(finish), ..self.transcript.take_update().unwrap_or_default() })
    }
}
