use serde_json::{Map, Value};

/// One turn of a conversation.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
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
    /// Other fields, such as `name`.
    pub extra: Map<String, Value>,
}

impl Message {
    /// A turn with only text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message { role: role.into(), content: Some(content.into()), ..Message::default() }
    }
}

/// An assistant's call of a tool.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ToolCall {
    /// Pairs the call with its answer. Empty if the caller gave none.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// Usually an object. Arguments that are not JSON arrive as a string.
    pub arguments: Value,
}
