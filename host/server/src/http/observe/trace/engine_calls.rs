//! The way from a handler to the engine. Each call is made for the caller's team, is charged to its account,
//! and is recorded in the request's [`Trace`].

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use bulkhead_engine::{
    EmbedRequest, Embeddings, Error, Generation, RenderedPrompt, Request, RerankRequest, Reservation, Scores,
    Team, TokenSpan, Update, WaitTimes,
};
use futures::stream::{self, Stream};

use super::{RequestRecord, Trace};
use crate::http::observe::traffic::Latencies;
use crate::http::usage::account::Usage;

/// A requested model name is cut to this length, which is longer than any registered name.
const MAX_MODEL_NAME_BYTES: usize = 256;

impl Trace {
    /// Starts one of the request's sequences.
    pub async fn generate(&self, request: Request) -> Result<Traced, Error> {
        self.generate_choice(request, true).await
    }

    /// As in OpenAI's `usage`, a prompt with several choices is charged only with the first of them.
    pub async fn generate_choice(
        &self,
        mut request: Request,
        is_first_choice: bool,
    ) -> Result<Traced, Error> {
        let RequestRecord { app, began, .. } = &*self.0;
        (request.team, request.wait_times) = (self.team(), self.wait_times());
        self.set_requested_model(request.model.as_deref());
        let generation = app.engine.generate(request).await.inspect_err(|error| self.fail(error))?;
        let latencies = app.traffic.latencies(generation.model(), &app.engine);
        if self.start(generation.model(), if is_first_choice { generation.prompt_tokens() } else { 0 }) {
            latencies.queue.observe(began.elapsed());
        }
        Ok(Traced {
            generation,
            trace: self.clone(),
            latencies,
            is_first_choice,
            last_token: None,
            counted_tokens: 0,
        })
    }

    pub async fn embed(&self, mut request: EmbedRequest) -> Result<Embeddings, Error> {
        (request.team, request.wait_times) = (self.team(), self.wait_times());
        self.set_requested_model(request.model.as_deref());
        let embeddings = self.0.app.engine.embed(request).await.inspect_err(|error| self.fail(error))?;
        self.set_pooled(&embeddings.model, embeddings.prompt_tokens);
        Ok(embeddings)
    }

    pub async fn rerank(&self, mut request: RerankRequest) -> Result<Scores, Error> {
        (request.team, request.wait_times) = (self.team(), self.wait_times());
        self.set_requested_model(request.model.as_deref());
        let scores = self.0.app.engine.rerank(request).await.inspect_err(|error| self.fail(error))?;
        self.set_pooled(&scores.model, scores.prompt_tokens);
        Ok(scores)
    }

    pub async fn render(&self, mut request: Request) -> Result<RenderedPrompt, Error> {
        (request.team, request.wait_times) = (self.team(), self.wait_times());
        self.0.app.engine.render(&request).await.inspect_err(|error| self.fail(error))
    }

    pub async fn tokenize(&self, model: Option<&str>, text: &str) -> Result<Vec<TokenSpan>, Error> {
        self.0.app.engine.tokenize_for(self.team().as_deref(), model, text).await
    }

    pub fn reserve_intake(&self, bytes: usize) -> Result<Reservation, Error> {
        self.0.app.engine.reserve_intake_for(self.team().as_deref(), bytes)
    }

    fn team(&self) -> Option<Arc<Team>> {
        self.authenticated().0.team.clone()
    }

    /// A recorder for the request's first call of the engine, and `None` for any later call.
    fn wait_times(&self) -> Option<WaitTimes> {
        let recorded = &mut self.0.fields.lock().wait_times;
        recorded.is_none().then(|| recorded.insert(WaitTimes::default()).clone())
    }

    /// Records that the request asks the engine to run the model with this name, which may be any text.
    fn set_requested_model(&self, name: Option<&str>) {
        let requested = name.map(|name| name[..name.floor_char_boundary(MAX_MODEL_NAME_BYTES)].into());
        self.record(|fields| (fields.runs_model, fields.requested_model) = (true, requested));
    }

    /// Records that a registered `model` has taken a prompt, and returns whether that is the request's first.
    /// The prompt is charged now, so that hanging up does not make it free.
    fn start(&self, model: &str, prompt_tokens: usize) -> bool {
        self.set_model(model);
        let is_first = !std::mem::replace(&mut self.0.fields.lock().has_started, true);
        let usage =
            Usage { requests: is_first.into(), prompt_tokens: prompt_tokens as u64, completion_tokens: 0 };
        self.account().charge(usage, 0);
        is_first
    }

    fn set_pooled(&self, model: &str, prompt_tokens: usize) {
        self.start(model, prompt_tokens);
        self.record(|fields| fields.prompt_tokens = Some(prompt_tokens));
    }

    fn fail(&self, error: &Error) {
        self.record(|fields| {
            if fields.error.is_none() {
                (fields.error, fields.failed_plugin) =
                    (Some(error.clone().into()), error.plugin().map(Into::into));
            }
        });
    }
}

/// A generation that reports its tokens and timings to the request's [`Trace`] as it is read.
pub struct Traced {
    generation: Generation,
    trace: Trace,
    latencies: Latencies,
    is_first_choice: bool,
    last_token: Option<Instant>,
    counted_tokens: usize,
}

impl Deref for Traced {
    type Target = Generation;

    fn deref(&self) -> &Generation {
        &self.generation
    }
}

impl Traced {
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        let update = self.generation.next().await?;
        Some(update.inspect(|update| self.count(update)).inspect_err(|error| self.trace.fail(error)))
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Update, Error>> {
        stream::unfold(self, async |mut generation| Some((generation.next().await?, generation)))
    }

    pub async fn collect(mut self) -> Result<Update, Error> {
        let mut all = Update::default();
        while let Some(update) = self.next().await {
            all.append(update?);
        }
        Ok(all)
    }

    /// Asks the engine instead of counting what was read, since a parser may withhold tokens.
    fn charge_new_tokens(&mut self) {
        let total = self.generation.generated_tokens();
        let tokens = total - std::mem::replace(&mut self.counted_tokens, total);
        self.trace.account().charge(Usage { completion_tokens: tokens as u64, ..Usage::default() }, 0);
        self.trace.record(|fields| *fields.generated_tokens.get_or_insert(0) += tokens);
    }

    fn count(&mut self, update: &Update) {
        let (now, tokens) = (Instant::now(), update.tokens.len());
        // Tokens that filters forced arrive together, so the time since the last update is divided among
        // them.
        if let Some(last) = self.last_token.replace(now) {
            (0..tokens).for_each(|_| _ = self.latencies.between_tokens.observe((now - last) / tokens as u32));
        }
        self.charge_new_tokens();
        let cached_tokens =
            update.finish.as_ref().filter(|_| self.is_first_choice).map_or(0, |finish| finish.cached_tokens);
        let account = self.trace.account();
        account.charge(Usage::default(), cached_tokens as u64);
        self.trace.record(|fields| {
            fields.first_token.get_or_insert_with(|| {
                account.first_token.observe(self.latencies.first_token.observe(now - self.trace.0.began))
            });
            if let Some(finish) = &update.finish {
                *fields.prompt_tokens.get_or_insert(0) += finish.prompt_tokens;
                *fields.cached_tokens.get_or_insert(0) += finish.cached_tokens;
                fields.reason = Some(finish.reason);
            }
        });
    }
}

impl Drop for Traced {
    fn drop(&mut self) {
        self.charge_new_tokens();
    }
}
