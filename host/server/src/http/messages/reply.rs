//! A message and the events that stream it.

use bulkhead_engine::{Finish, FinishReason, Generation, Request, Update};
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::http::caller::Role;
use crate::http::common::{PluginReport, reports};
use crate::http::conversation::parts::{Call, PartEvent, PartKind, Parts};
use crate::http::conversation::thinking::carrier;
use crate::http::error::{ApiError, FieldNames};
use crate::http::single_reply::ReplyWriter;

#[derive(Default, Serialize, ToSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    /// The model that served the request, after routing.
    model: String,
    content: Vec<ContentBlock>,
    /// `end_turn`, `tool_use`, `stop_sequence`, `max_tokens` or `model_context_window_exceeded`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
    /// In a stream, they come in `message_delta`.
    plugins: Vec<PluginReport>,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock {
    Thinking {
        thinking: String,
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// Empty if the call was cut short.
        #[schema(value_type = Object)]
        input: Map<String, Value>,
    },
}

#[derive(Default, Serialize, ToSchema)]
struct MessageUsage {
    /// Leaves out the tokens that came from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0, since caching costs nothing.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingDetails,
}

#[derive(Default, Serialize, ToSchema)]
struct ThinkingDetails {
    thinking_tokens: usize,
}

/// How much of the model's output a message shows.
#[derive(PartialEq)]
pub enum Shown {
    All,
    /// A thinking block has no text, and carries the reasoning in its signature.
    AllButThinking,
    Nothing,
}

pub struct MessageWriter {
    message: MessageReply,
    parts: Parts,
    stop_sequences: Vec<String>,
    max_tokens: Option<usize>,
    shown: Shown,
    role: Role,
}

impl MessageWriter {
    pub fn new(request: &Request, shown: Shown, role: Role) -> Self {
        let id = format!("msg_{:032x}", rand::random::<u128>());
        Self {
            message: MessageReply { id, r#type: "message", role: "assistant", ..MessageReply::default() },
            parts: Parts::new(request.parse_reply.as_ref().is_none_or(|options| options.parallel_calls)),
            stop_sequences: request.stop.clone(),
            max_tokens: request.max_new_tokens,
            shown,
            role,
        }
    }

    fn follow(&mut self, event: PartEvent) -> Vec<Value> {
        let index = self.message.content.len();
        let delta = |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        let omits_thinking = self.shown == Shown::AllButThinking;
        match event {
            _ if self.shown == Shown::Nothing => Vec::new(),
            PartEvent::Begin(kind) => {
                let block = ContentBlock::new(kind, String::new());
                vec![json!({ "type": "content_block_start", "index": index, "content_block": block })]
            }
            PartEvent::Text(PartKind::Reasoning, _) if omits_thinking => Vec::new(),
            PartEvent::Text(kind, text) => vec![delta(match kind {
                PartKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                PartKind::Content => json!({ "type": "text_delta", "text": text }),
                PartKind::Call(_) => json!({ "type": "input_json_delta", "partial_json": text }),
            })],
            PartEvent::End(part) => {
                let (mut block, mut events) = (ContentBlock::new(part.kind, part.text), Vec::new());
                if let ContentBlock::Thinking { thinking, signature } = &mut block {
                    // Clients send back only the thinking blocks that have a signature.
                    *signature =
                        carrier(&if omits_thinking { std::mem::take(thinking) } else { String::new() });
                    events.push(delta(json!({ "type": "signature_delta", "signature": signature })));
                }
                self.message.content.push(block);
                events.push(json!({ "type": "content_block_stop", "index": index }));
                events
            }
        }
    }

    fn finish(&mut self, mut finish: Finish) -> [Value; 2] {
        if self.shown == Shown::Nothing {
            (finish.generated_tokens, finish.reasoning_tokens) = (0, 0);
        }
        // A stop string of the template or the checkpoint is the model's way to end its turn.
        let stop_sequence = finish.stop_string.take().filter(|stop| self.stop_sequences.contains(stop));
        let is_under_limit = self.max_tokens.is_some_and(|limit| finish.generated_tokens < limit);
        let (stop_reason, stop_sequence) = match finish.reason {
            _ if self.shown == Shown::Nothing => ("max_tokens", None),
            _ if self.parts.ends_in_calls(&finish) => ("tool_use", None),
            FinishReason::Length if is_under_limit => ("model_context_window_exceeded", None),
            FinishReason::Length => ("max_tokens", None),
            FinishReason::StopString if stop_sequence.is_some() => ("stop_sequence", stop_sequence),
            _ => ("end_turn", None),
        };
        let message = &mut self.message;
        (message.stop_reason, message.stop_sequence) = (Some(stop_reason), stop_sequence);
        message.usage = MessageUsage {
            input_tokens: finish.prompt_tokens.saturating_sub(finish.cached_tokens),
            cache_read_input_tokens: finish.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: finish.generated_tokens,
            output_tokens_details: ThinkingDetails { thinking_tokens: finish.reasoning_tokens },
        };
        message.plugins = reports(finish.plugins, &self.role);
        let delta = json!({ "stop_reason": stop_reason, "stop_sequence": message.stop_sequence });
        [
            json!({ "type": "message_delta", "delta": delta, "usage": message.usage, "plugins": message.plugins }),
            json!({ "type": "message_stop" }),
        ]
    }
}

impl ContentBlock {
    fn new(kind: PartKind, text: String) -> Self {
        match kind {
            PartKind::Reasoning => Self::Thinking { thinking: text, signature: String::new() },
            PartKind::Content => Self::Text { text },
            PartKind::Call(Call { id, name, .. }) => {
                Self::ToolUse { id, name, input: serde_json::from_str(&text).unwrap_or_default() }
            }
        }
    }
}

impl ReplyWriter for MessageWriter {
    const FIELD_NAMES: FieldNames =
        &[("input", "messages"), ("max_new_tokens", "max_tokens"), ("stop", "stop_sequences")];
    type Reply = MessageReply;

    fn begin(&mut self, generation: &Generation) -> Vec<Value> {
        self.message.model = generation.model().into();
        self.message.usage.input_tokens = generation.prompt_tokens();
        vec![json!({ "type": "message_start", "message": self.message })]
    }

    fn update(&mut self, update: Update) -> Result<Vec<Value>, ApiError> {
        let mut events: Vec<_> =
            self.parts.read(&update).into_iter().flat_map(|event| self.follow(event)).collect();
        events.extend(update.finish.into_iter().flat_map(|finish| self.finish(finish)));
        Ok(events)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        vec![Self::error_event(error)]
    }

    fn error_event(error: &ApiError) -> Value {
        json!(error.anthropic_body())
    }

    fn into_reply(self) -> MessageReply {
        self.message
    }
}
