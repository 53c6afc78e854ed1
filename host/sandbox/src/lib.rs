//! Runs Bulkhead's plugins so that each can hurt only its own request.
//!
//! A plugin goes through four forms on its way to a request:
//!
//! | Form | What it is | Made by |
//! |---|---|---|
//! | [`Plugin`] | Wasm code with its config and limits | [`Sandbox::open`], [`Sandbox::builtin`], [`Plugin::new`] |
//! | [`Prepared`] | machine code and the memory that `init` left, on disk | [`Sandbox::prepare`] |
//! | [`Image`] | the same, mapped into this process | [`Prepared::map`] |
//! | an instance | a copy-on-write view of the image, for one request | [`Prepared::start_filter`], [`Prepared::render`], [`Prepared::route`] |
//!
//! Compiling and `init` happen in a child process, so a program that uses this crate must call
//! [`run_helper_if_asked`] first in `main`. Calls into instances run on the sandbox's own threads.
//! All that a plugin returns is checked before it leaves this crate.

mod builtins;
mod compile;
mod constraint;
mod digest;
mod error;
mod init;
mod limits;
mod plugin;
mod prepared;
mod records;
mod runtime;
mod sandbox;
mod totals;

pub use compile::run_helper_if_asked;
pub use constraint::Constraint;
pub use digest::digest_of_stream;
pub use error::Error;
pub use init::{Encoder, Init, TemplateModel, Tokenizer, Vocabulary};
pub use limits::{Limits, PluginLimits};
pub use plugin::{Code, Kind, Plugin, check_config};
pub use prepared::{Filter, Image, Prepared};
pub use records::{
    Decision, Ending, FilterRequest, Message, Prompt, Residency, RouterModel, RouterRequest, Segment,
    TemplateRequest, ToolCall, Usage,
};
pub use sandbox::{Config, Sandbox};
pub use totals::{Cause, Totals};

/// An index into a model's vocabulary.
pub type Token = u32;

/// Locks a mutex even after a panic elsewhere. Every critical section here leaves its data whole.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs file work where it cannot stall the caller's runtime.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Internal(error.to_string()))?
}
