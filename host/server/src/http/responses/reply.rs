//! Takes a response from `created` to its end, and stores it.

use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_engine::{Finish, FinishReason, Generation, Reservation, Update};
use serde_json::{Map, Value, json};

use super::ids::response_id;
use super::output::ItemFormat;
use super::shapes::{
    self, IncompleteDetails, InputDetails, Outcome, OutputDetails, ResponseUsage, Status, to_text,
};
use crate::http::access::KeyId;
use crate::http::caller::Role;
use crate::http::common::reports;
use crate::http::conversation::parts::{Part, PartEvent, PartKind, Parts};
use crate::http::error::{ApiError, FieldNames};
use crate::http::logprobs::{ScoredToken, heap_bytes, scored_tokens};
use crate::http::single_reply::ReplyWriter;
use crate::http::store::{Record, Store};

/// What a response needs of its request.
pub struct Context {
    pub format: ItemFormat,
    /// The text of the response's `Settings`.
    pub settings: Arc<str>,
    pub previous_response_id: Option<String>,
    pub parallel_calls: bool,
    pub has_logprobs: bool,
    pub wants_truncation: bool,
    /// `None` if the response is not to be stored.
    pub storage: Option<Storage>,
    pub role: Role,
    /// Covers the rest of this struct, and grows by the log-probabilities.
    pub reservation: Reservation,
}

pub struct Storage {
    pub store: Store,
    pub key: KeyId,
    /// The conversation so far.
    pub items: Vec<Arc<str>>,
}

pub struct ResponseWriter {
    context: Context,
    outcome: Outcome,
    parts: Parts,
    /// The tokens whose text has not come yet.
    unsent_logprobs: Vec<ScoredToken>,
    /// The tokens of the open message.
    logprobs: Vec<ScoredToken>,
    sent_events: u64,
}

impl ResponseWriter {
    pub fn new(mut context: Context) -> Self {
        let outcome = Outcome {
            id: response_id(context.format.response),
            object: "response",
            created_at: unix_time(),
            previous_response_id: context.previous_response_id.take(),
            store: context.storage.is_some(),
            ..Outcome::default()
        };
        let parts = Parts::new(context.parallel_calls);
        Self { context, outcome, parts, unsent_logprobs: Vec::new(), logprobs: Vec::new(), sent_events: 0 }
    }

    fn follow(&mut self, event: PartEvent) -> Vec<Value> {
        let (format, index) = (&self.context.format, self.outcome.output.len());
        match event {
            PartEvent::Begin(kind) => format.begin(index, &kind),
            PartEvent::Text(kind, text) => {
                let logprobs = std::mem::take(&mut self.unsent_logprobs);
                let events = format.text(index, &kind, &text, &logprobs);
                self.logprobs.extend(logprobs);
                events
            }
            PartEvent::End(part) => {
                let (item, events) = format.end(index, &part, std::mem::take(&mut self.logprobs));
                self.outcome.output.push(item);
                if let Some(storage) = &mut self.context.storage {
                    storage.items.push(to_text(&format.history_item(part)));
                }
                events
            }
        }
    }

    fn finish(&mut self, finish: Finish) -> Vec<Value> {
        let is_cut_short = finish.reason == FinishReason::Length && !self.parts.ends_in_calls(&finish);
        let mut events = Vec::new();
        // Agents take a response without any output for a fault of the server.
        if self.outcome.output.is_empty() {
            events.extend(self.follow(PartEvent::Begin(PartKind::Content)));
            let empty = Part { kind: PartKind::Content, text: String::new(), is_cut_short };
            events.extend(self.follow(PartEvent::End(empty)));
        }
        let outcome = &mut self.outcome;
        outcome.status = if is_cut_short { Status::Incomplete } else { Status::Completed };
        outcome.completed_at = (!is_cut_short).then(unix_time);
        outcome.incomplete_details =
            is_cut_short.then_some(IncompleteDetails { reason: "max_output_tokens" });
        outcome.usage = Some(ResponseUsage {
            input_tokens: finish.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: finish.cached_tokens, cache_write_tokens: 0 },
            output_tokens: finish.generated_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: finish.reasoning_tokens },
            total_tokens: finish.prompt_tokens + finish.generated_tokens,
        });
        outcome.plugins = reports(finish.plugins, &self.context.role);
        // The client may send its next turn as soon as it has the last event.
        if let Some(Storage { store, key, items }) = self.context.storage.take() {
            let (settings, output_items) = (self.context.settings.clone(), outcome.output.len());
            let record = Record { settings, outcome: to_text(outcome), items, output_items };
            outcome.store = store.insert(key, self.context.format.response, record);
        }
        events.push(self.snapshot(if is_cut_short { "response.incomplete" } else { "response.completed" }));
        events
    }

    fn response(&self) -> Map<String, Value> {
        shapes::join(&[self.context.settings.clone(), to_text(&self.outcome)])
    }

    fn snapshot(&self, name: &str) -> Value {
        json!({ "type": name, "response": self.response() })
    }

    fn numbered(&mut self, mut events: Vec<Value>) -> Vec<Value> {
        for event in &mut events {
            event["sequence_number"] = self.sent_events.into();
            self.sent_events += 1;
        }
        events
    }
}

impl ReplyWriter for ResponseWriter {
    const FIELD_NAMES: FieldNames =
        &[("messages", "input"), ("max_new_tokens", "max_output_tokens"), ("logprobs", "top_logprobs")];
    type Reply = Map<String, Value>;

    fn begin(&mut self, generation: &Generation) -> Vec<Value> {
        self.outcome.model = generation.model().into();
        self.numbered(vec![self.snapshot("response.created"), self.snapshot("response.in_progress")])
    }

    fn update(&mut self, update: Update) -> Result<Vec<Value>, ApiError> {
        if self.context.has_logprobs {
            self.context.reservation.grow(heap_bytes(&update))?;
            self.unsent_logprobs.extend(scored_tokens(&update));
        }
        let mut events: Vec<_> =
            self.parts.read(&update).into_iter().flat_map(|event| self.follow(event)).collect();
        events.extend(update.finish.into_iter().flat_map(|finish| self.finish(finish)));
        Ok(self.numbered(events))
    }

    /// Some clients look for `error`, and others for `response.failed`.
    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        let event = Self::error_event(error);
        // OpenAI's types allow only a few codes here. The event before this one has Bulkhead's own.
        let code = match error.error_type() {
            "overloaded" => "rate_limit_exceeded",
            "validation" => "invalid_prompt",
            _ => "server_error",
        };
        self.outcome.error = Some(json!({ "code": code, "message": event["message"] }));
        (self.outcome.status, self.outcome.store) = (Status::Failed, false);
        self.numbered(vec![event, self.snapshot("response.failed")])
    }

    /// OpenAI documents the fields at the top of the event, but its SDKs raise only for those under `error`.
    fn error_event(error: &ApiError) -> Value {
        let error = json!(error.openai_body())["error"].take();
        json!({
            "type": "error",
            "sequence_number": 0,
            "code": error["code"],
            "message": error["message"],
            "param": error["param"],
            "error": error,
        })
    }

    fn into_reply(self) -> Self::Reply {
        self.response()
    }

    fn explain(&self, error: ApiError) -> ApiError {
        if self.context.wants_truncation && error.exceeds_context() {
            return error
                .with_note("`truncation: \"auto\"` is not supported, so drop the oldest items yourself");
        }
        error
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
