//! OpenAI's routes.

pub mod chat;
mod chat_reply;
mod choices;
pub mod completions;
pub mod models;
mod options;
mod tools;

/// In one request to `/v1/completions`.
pub const MAX_PROMPTS: usize = 64;
