//! Parses a model's output into content, reasoning and tool calls while it is generated.

pub(crate) mod event;
pub(crate) mod parser;
