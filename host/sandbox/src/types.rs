//! The arguments and results of a plugin's functions, which mirror the types in `wit/plugin.wit`.

use std::collections::HashSet;

use serde::Deserialize;

use crate::error::{Fault, truncate_message};
use crate::vocabulary::Token;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The text. A turn that only calls tools may have none.
    pub content: Option<String>,
    /// What the assistant thought before it answered.
    pub reasoning: Option<String>,
    /// The tools that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a `tool` message answers.
    pub tool_call_id: Option<String>,
    /// A JSON object of other fields, such as `name`.
    pub extra_json: String,
}

/// An assistant's call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// Pairs the call with its answer. May be empty.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments as the model wrote them, which is not always valid JSON.
    pub arguments_json: String,
}

impl Message {
    /// A turn that is only text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message {
            role: role.into(),
            content: Some(content.into()),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            extra_json: "{}".into(),
        }
    }
}

/// The sequence that a filter is started for.
#[derive(Clone, Debug)]
pub struct FilterRequest {
    /// The caller's parameters for this filter.
    pub params_json: String,
    /// The tokens that come before the output.
    pub prompt: Vec<Token>,
    /// The most tokens that will be generated.
    pub max_tokens: u32,
    /// The sequence's seed.
    pub seed: u64,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token was chosen.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// The token limit was reached.
    TokenLimit,
}

/// A conversation to render.
#[derive(Clone, Debug)]
pub struct TemplateRequest {
    /// The caller's parameters for this template.
    pub params_json: String,
    /// The turns so far.
    pub messages: Vec<Message>,
    /// A JSON array of tools in OpenAI's shape.
    pub tools_json: Option<String>,
    /// Whether the prompt should end by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// The current time, in seconds since 1970.
    pub unix_time: u64,
}

/// A rendered conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// The pieces of the prompt, which are joined before they are tokenized.
    pub segments: Vec<Segment>,
    /// Strings that end the reply: at most 64, each of 1 to 1,024 bytes.
    pub stop: Vec<String>,
}

/// A piece of a [`Prompt`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Control tokens are recognised here.
    Markup(String),
    /// Control tokens are never recognised here.
    Text(String),
}

impl Prompt {
    /// The segments as one string.
    pub fn text(&self) -> String {
        self.segments.iter().map(|(Segment::Markup(piece) | Segment::Text(piece))| piece.as_str()).collect()
    }

    pub(crate) fn checked(self) -> Result<Prompt, Fault> {
        if self.stop.len() > MAX_STOP_STRINGS {
            let count = self.stop.len();
            return Err(Fault::Failed(format!(
                "it gave {count} stop strings, over the limit of {MAX_STOP_STRINGS}"
            )));
        }
        match self.stop.iter().map(String::len).find(|bytes| !(1..=MAX_STOP_BYTES).contains(bytes)) {
            Some(bytes) => Err(Fault::Failed(format!(
                "it gave a stop string of {bytes} bytes, not 1 to {MAX_STOP_BYTES}"
            ))),
            None => Ok(self),
        }
    }
}

/// A request that has no model yet.
#[derive(Clone, Debug)]
pub struct RouterRequest {
    /// The parameters for this router.
    pub params_json: String,
    /// The conversation. A plain prompt is given as one `user` message.
    pub messages: Vec<Message>,
    /// A JSON array of tools in OpenAI's shape.
    pub tools_json: Option<String>,
    /// Estimated from the text's length, since no tokenizer has been chosen yet.
    pub prompt_tokens_estimate: u32,
    /// The caller's limit on the reply.
    pub max_tokens: Option<u32>,
    /// The request's `user` field, which is not authenticated.
    pub user: Option<String>,
    /// The request's `metadata` field, which is not authenticated.
    pub metadata: Vec<(String, String)>,
    /// A random number that is drawn for each request.
    pub random: u64,
}

/// A model that a router may choose.
#[derive(Clone, Debug)]
pub struct RouterModel {
    /// The name that requests use.
    pub name: String,
    /// The labels that the operator gave the model.
    pub labels: Vec<(String, String)>,
    /// Whether the model's weights are in memory.
    pub residency: Residency,
    /// The most tokens in a prompt and its reply.
    pub context_tokens: u32,
    /// How many requests the model is generating for.
    pub running: u32,
    /// How many requests are waiting for the model.
    pub waiting: u32,
    /// The models that loading this one now would evict.
    pub would_evict: Vec<String>,
}

/// Whether a model's weights are in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Residency {
    /// Ready to serve.
    Loaded,
    /// Being loaded.
    Loading,
    /// Finishing its requests before it is evicted.
    Draining,
    /// Not in memory.
    Unloaded,
}

/// A router's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// One or more of the offered models, each once, in order of preference.
    Serve(Vec<String>),
    /// Refuses the request, with the reason to give the caller.
    Reject(String),
}

impl Decision {
    pub(crate) fn checked(self, offered: &[String]) -> Result<Decision, Fault> {
        let names = match self {
            Decision::Reject(reason) => return Ok(Decision::Reject(truncate_message(reason))),
            Decision::Serve(names) if names.is_empty() => {
                return Err(Fault::Failed("it chose no model".into()));
            }
            Decision::Serve(names) => names,
        };
        let offered: HashSet<_> = offered.iter().collect();
        if let Some(name) = names.iter().find(|name| !offered.contains(name)) {
            return Err(Fault::Failed(format!("it chose a model that was not offered: {name:?}")));
        }
        let mut seen = HashSet::new();
        let chosen = names.iter().filter(|&name| seen.insert(name)).cloned().collect();
        Ok(Decision::Serve(chosen))
    }
}
