//! OpenAI's routes.

pub mod chat;
mod chat_reply;
mod choices;
pub mod completions;
pub mod models;
mod options;
mod tools;
