//! A request's way through the engine: validate, route, render, tokenize, plan the reply, wait for memory,
//! and then generate in a task of its own. `start.rs` is the place to begin reading.

mod capacity;
mod detokenizer;
mod filters;
mod outlet;
mod output;
mod parsers;
mod plan;
mod prepare;
mod prompt;
mod route;
mod sampler;
mod short_job;
mod shown_tokens;
mod speculation;
mod start;
mod task;
mod template;
mod template_lock;
mod thinking;
mod transcript;

pub use output::{Finish, FinishReason, Generation, PluginUsage, Token, Update};
pub use prompt::{RenderedPrompt, TokenSpan};
