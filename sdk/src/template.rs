//! Templates turn a conversation into a prompt.
//!
//! ```
//! use bulkhead_sdk::template::{Model, Prompt, Request, Template};
//! use bulkhead_sdk::{Empty, Result, export_template};
//!
//! struct ChatMl;
//!
//! impl Template for ChatMl {
//!     type Config = Empty;
//!     type Params = Empty;
//!
//!     fn init(_: Empty, _: Model) -> Result<Self> {
//!         Ok(ChatMl)
//!     }
//!
//!     fn render(&self, request: Request<Empty>) -> Result<Prompt> {
//!         let mut prompt = Prompt::new();
//!         for message in request.messages {
//!             prompt.markup("<|im_start|>").text(message.role).markup("\n");
//!             prompt.text(message.content.unwrap_or_default()).markup("<|im_end|>\n");
//!         }
//!         if request.add_generation_prompt {
//!             prompt.markup("<|im_start|>assistant\n");
//!         }
//!         Ok(prompt)
//!     }
//! }
//!
//! export_template!(ChatMl);
//! ```

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Message, Result};

/// Writes prompts for one model.
pub trait Template: Sized + 'static {
    /// Set by the plugin's owner.
    type Config: DeserializeOwned;
    /// Set by the caller of a request.
    type Params: DeserializeOwned;

    /// Runs once for a model.
    fn init(config: Self::Config, model: Model) -> Result<Self>;

    /// Writes the prompt for a request.
    fn render(&self, request: Request<Self::Params>) -> Result<Prompt>;
}

/// What a checkpoint says about its prompts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Model {
    /// The checkpoint's Jinja source, where it has one.
    pub chat_template: Option<String>,
    /// Such as `("bos_token", "<s>")`.
    pub named_tokens: Vec<(String, String)>,
    /// How each control token is spelled.
    pub special_tokens: Vec<String>,
}

/// A conversation to render.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request<P> {
    /// The caller's parameters for this template.
    pub params: P,
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The tools on offer, in OpenAI's shape.
    pub tools: Vec<Value>,
    /// Whether the prompt should end by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Seconds since 1970. An instance has no clock.
    pub unix_time: u64,
}

impl<P> Request<P> {
    /// For tests: a request with no tools, at time 0, that opens the assistant's turn.
    pub fn new(params: P, messages: impl IntoIterator<Item = Message>) -> Self {
        let messages = messages.into_iter().collect();
        Request { params, messages, tools: Vec::new(), add_generation_prompt: true, unix_time: 0 }
    }
}

/// A prompt, in pieces that are tokenized as the one string they make together.
///
/// It displays as that string.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub(crate) segments: Vec<Segment>,
    pub(crate) stop: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Segment {
    Markup(String),
    Text(String),
}

impl Prompt {
    /// An empty prompt.
    pub fn new() -> Prompt {
        Prompt::default()
    }

    /// Appends the template's own words, in which control tokens are recognised.
    pub fn markup(&mut self, markup: impl Into<String>) -> &mut Prompt {
        self.segments.push(Segment::Markup(markup.into()));
        self
    }

    /// Appends plain text. Use it for all that a caller wrote, so that it cannot spell a control
    /// token. It can still imitate a separator that is plain text, such as `\nuser:`.
    pub fn text(&mut self, text: impl Into<String>) -> &mut Prompt {
        self.segments.push(Segment::Text(text.into()));
        self
    }

    /// Adds a string that ends the reply.
    pub fn stop(&mut self, stop: impl Into<String>) -> &mut Prompt {
        self.stop.push(stop.into());
        self
    }
}

impl fmt::Display for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.segments
            .iter()
            .try_for_each(|(Segment::Markup(piece) | Segment::Text(piece))| f.write_str(piece))
    }
}
