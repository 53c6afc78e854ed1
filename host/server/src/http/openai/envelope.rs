//! Wraps the updates of a request's choices in OpenAI's reply, whole or streamed.

use std::time::SystemTime;

use axum::Json;
use axum::response::{IntoResponse, Response};
use bulkhead_engine::{Finish, FinishReason, Update};
use futures::stream::{self, BoxStream, Stream, StreamExt};
use serde::Serialize;
use utoipa::ToSchema;

use super::options::ReplyOptions;
use crate::http::caller::Role;
use crate::http::common::{PluginReport, reports};
use crate::http::error::{ApiError, FieldNames};
use crate::http::logprobs::heap_bytes;
use crate::http::observe::trace::Trace;
use crate::http::sse::event;

/// Turns one choice's updates into what a route puts in `choices`.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` field of a complete reply.
    const OBJECT: &str;
    /// The `object` field of a streamed chunk.
    const CHUNK_OBJECT: &str;
    const FIELD_NAMES: FieldNames;
    type Complete: Serialize + Send;
    type Chunk: Serialize;

    /// Writes the choice of a reply that is not streamed, from all of its updates joined.
    fn complete(&mut self, index: usize, all: &Update) -> Self::Complete;
    /// Writes the chunks that stream one update.
    fn chunks(&mut self, index: usize, update: &Update) -> Vec<Self::Chunk>;
}

#[derive(Serialize, ToSchema)]
pub struct Reply<Choice> {
    id: String,
    object: &'static str,
    created: u64,
    /// The model that served the request, after routing.
    model: String,
    choices: Vec<Choice>,
    /// In a stream, only in a last chunk that `stream_options.include_usage` asks for.
    usage: Option<Usage>,
    /// In a stream, only in each choice's last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    plugins: Option<Vec<PluginReport>>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

/// These count the drafts from the request's own text too, and not only those from its `prediction`.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct CompletionDetails {
    /// Draft tokens that are in the reply.
    accepted_prediction_tokens: usize,
    /// Draft tokens that were computed in vain. They do not count as completion tokens.
    rejected_prediction_tokens: usize,
}

/// Each update comes with the index of its choice.
pub type Updates = BoxStream<'static, (usize, Result<Update, ApiError>)>;

/// The parts of a reply that all its choices share.
pub struct Envelope<W> {
    id: String,
    created: u64,
    model: String,
    usage: Usage,
    role: Role,
    reply_options: ReplyOptions,
    writers: Vec<W>,
}

impl<W: ChoiceWriter> Envelope<W> {
    pub fn new(model: String, role: Role, reply_options: ReplyOptions, writers: Vec<W>) -> Self {
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let id = format!("{}-{:032x}", W::ID_PREFIX, rand::random::<u128>());
        Self { id, created, model, usage: Usage::default(), role, reply_options, writers }
    }

    pub async fn collect(mut self, mut updates: Updates, trace: &Trace) -> Result<Response, ApiError> {
        let mut choices = vec![Update::default(); self.writers.len()];
        // The engine stops charging for a choice when it ends, so charge for its output until the reply is
        // sent.
        let mut kept = trace.reserve_intake(0)?;
        let mut running = choices.len();
        while let Some((index, update)) = updates.next().await {
            let update = update?;
            self.count_usage(index, &update);
            choices[index].append(update);
            if choices[index].finish.is_some() && running > 1 {
                running -= 1;
                kept.grow(heap_bytes(&choices[index]))?;
            }
        }
        let plugins = choices
            .iter()
            .filter_map(|choice| choice.finish.as_ref())
            .flat_map(|finish| finish.plugins.clone());
        let plugins = Some(reports(plugins.collect(), &self.role));
        let writers = self.writers.iter_mut().zip(&choices).enumerate();
        let choices = writers.map(|(index, (writer, all))| writer.complete(index, all)).collect();
        Ok(Json(Reply { object: W::OBJECT, usage: Some(self.usage), plugins, ..self.chunk(choices) })
            .into_response())
    }

    pub fn stream(self, updates: Updates) -> impl Stream<Item = Result<String, ApiError>> {
        stream::unfold(Some((self, updates)), async |state| {
            let (mut envelope, mut updates) = state?;
            Some(match updates.next().await {
                Some((index, update)) => {
                    (update.map(|update| envelope.events(index, update)), Some((envelope, updates)))
                }
                None => (Ok(envelope.last_events()), None),
            })
        })
    }

    fn count_usage(&mut self, index: usize, update: &Update) {
        if let Some(finish) = &update.finish {
            // A prompt counts once, however many choices it has.
            if index.is_multiple_of(self.reply_options.choices) {
                self.usage.prompt_tokens += finish.prompt_tokens;
                self.usage.prompt_tokens_details.cached_tokens += finish.cached_tokens;
            }
            self.usage.completion_tokens += finish.generated_tokens;
            let details = &mut self.usage.completion_tokens_details;
            details.accepted_prediction_tokens += finish.accepted_draft_tokens;
            details.rejected_prediction_tokens += finish.rejected_draft_tokens;
            self.usage.total_tokens = self.usage.prompt_tokens + self.usage.completion_tokens;
        }
    }

    fn events(&mut self, index: usize, update: Update) -> String {
        self.count_usage(index, &update);
        let chunks = self.writers[index].chunks(index, &update).into_iter();
        let mut chunks: Vec<_> = chunks.map(|chunk| self.chunk(vec![chunk])).collect();
        if let (Some(last), Some(finish)) = (chunks.last_mut(), update.finish) {
            last.plugins = Some(reports(finish.plugins, &self.role));
        }
        chunks.iter().map(event).collect()
    }

    fn last_events(&self) -> String {
        let usage = Reply { usage: Some(self.usage), ..self.chunk(Vec::<()>::new()) };
        format!(
            "{}data: [DONE]\n\n",
            if self.reply_options.include_usage { event(&usage) } else { String::new() }
        )
    }

    fn chunk<C>(&self, choices: Vec<C>) -> Reply<C> {
        let (id, model) = (self.id.clone(), self.model.clone());
        Reply {
            id,
            object: W::CHUNK_OBJECT,
            created: self.created,
            model,
            choices,
            usage: None,
            plugins: None,
        }
    }
}

pub fn finish_reason(finish: &Finish) -> &'static str {
    if finish.reason == FinishReason::Length { "length" } else { "stop" }
}
