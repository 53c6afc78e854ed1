//! What a request asks of the reply parser, and what the parser reports.

/// What to look for in a reply, besides its content. See
/// [`Request::parse_reply`](crate::Request::parse_reply).
///
/// The engine knows how models mark up reasoning and tool calls, and may learn more ways in any release.
/// Parsing only reads the output. To force a tool call, add a filter to the request.
///
/// ```no_run
/// use bulkhead_engine::{Chat, Engine, Error, Message, ParseOptions, ReplyEvent, Request};
///
/// # async fn ask(engine: Engine) -> Result<(), Error> {
/// let mut chat = Chat::new(vec![Message::new("user", "Is it raining in Oslo?")]);
/// chat.tools.push(serde_json::json!({ "type": "function", "function": { "name": "weather" } }));
/// let mut options = ParseOptions::default();
/// options.tool_names.push("weather".into());
/// let mut request = Request::new(chat);
/// request.parse_reply = Some(options);
///
/// for event in engine.generate(request).await?.collect().await?.events {
///     match event {
///         ReplyEvent::Content(text) => print!("{text}"),
///         ReplyEvent::ToolCall { name, .. } => print!("calls {name} with "),
///         ReplyEvent::ToolArguments(json) => print!("{json}"),
///         _ => {}
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParseOptions {
    /// Whether to separate the model's reasoning from its answer. The default is true.
    pub reasoning: bool,
    /// The tools whose calls to report. A call of any other tool stays content. The default is none.
    pub tool_names: Vec<String>,
}

impl Default for ParseOptions {
    fn default() -> Self {
        Self { reasoning: true, tool_names: Vec::new() }
    }
}

/// A piece of a parsed reply, with the model's markup removed.
///
/// Text is held back until its meaning is certain, so an event may come later than the tokens that it
/// stands for. Consecutive pieces of one kind are to be joined: where they are split is not specified.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// A piece of the answer.
    Content(String),
    /// A piece of the model's reasoning.
    Reasoning(String),
    /// The start of a tool call.
    #[non_exhaustive]
    ToolCall {
        /// The tool's name.
        name: String,
    },
    /// A piece of the latest tool call's arguments, which may come in a later update than the call.
    /// The pieces join to a JSON object, unless the reply is cut short.
    ToolArguments(String),
}

impl ReplyEvent {
    /// Appends this event to `events`, joining it to the last event if that is text of the same kind.
    pub(crate) fn append_to(self, events: &mut Vec<Self>) {
        match (events.last_mut(), self) {
            (Some(Self::Content(text)), Self::Content(more))
            | (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::ToolArguments(text)), Self::ToolArguments(more)) => *text += &more,
            (_, event) => events.push(event),
        }
    }
}
