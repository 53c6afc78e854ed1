//! A request's way through the engine: validate, route, render, tokenize, wait for memory, and then
//! generate in a task of its own. `start.rs` is the place to begin reading.

mod capacity;
mod detokenizer;
mod filters;
mod output;
mod prepare;
mod prompt;
mod route;
mod short_job;
mod start;
mod task;
mod transcript;

pub use output::{Finish, FinishReason, Generation, PluginUsage, Token, Update};
pub use prompt::{RenderedPrompt, TokenSpan};
