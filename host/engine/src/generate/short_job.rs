//! Runs the one call of a template, a router or a parser's `plan`, and holds its instance's memory only for
//! that call.

use std::sync::Arc;

use bulkhead_sandbox::{Image, Prepared};

use crate::engine_core::{JobGuard, ResourceRequest};
use crate::error::Error;
use crate::inspect::ModelInfo;

/// A template or a router may use tens of megabytes and nearly always uses about one. Charging its whole
/// limit for every call would push cached pages and models out of a tight budget.
const TRIAL_MEMORY_BYTES: u64 = 4 << 20;

/// Makes `call` in a fresh instance of `plugin`. The guard holds the `tokenizer` of that model
/// throughout, and nothing else afterwards.
///
/// The call is first tried with little memory. It has no effects outside its instance, so if it needs
/// more, it is simply made again.
pub(super) async fn run<T, Call>(
    guard: &mut JobGuard,
    plugin: &Prepared,
    tokenizer: Option<&Arc<ModelInfo>>,
    call: impl Fn(Prepared, Image) -> Call,
) -> Result<T, Error>
where
    Call: Future<Output = Result<T, bulkhead_sandbox::Error>>,
{
    let request =
        |plugins| ResourceRequest { tokenizer: tokenizer.cloned(), plugins, ..ResourceRequest::default() };
    let mut attempt = plugin.on_trial(TRIAL_MEMORY_BYTES);
    let result = loop {
        guard.acquire(request(vec![attempt.clone()])).await?;
        match call(attempt, guard.image(plugin).clone()).await {
            Err(bulkhead_sandbox::Error::TrialTooSmall) => attempt = plugin.clone(),
            result => break result,
        }
    };
    guard.acquire(request(Vec::new())).await?;
    result.map_err(|error| Error::from(error).of_plugin(plugin.name()))
}
