//! What the `bulkhead` binary needs beyond the public API. None of it is stable.

use std::path::Path;
use std::sync::Arc;

use bulkhead_models::Files;
use bulkhead_sandbox::{Init, Kind};

pub use crate::intake::Reservation;
use crate::plugin_test::{self, Subject};
pub use crate::plugin_test::{CaseResult, Findings, Outcome, Summary, Walks};
pub use crate::process::runtime;
use crate::registry::Weights;
pub use crate::units::{parse_duration, parse_size, read_duration, read_size, size};
use crate::{Config, Engine, Error, ErrorKind, Limits, ModelOptions, Request, Update};

/// Charges a request's body to the share of the budget for intake.
pub fn reserve(engine: &Engine, bytes: usize) -> Result<Reservation, Error> {
    engine.0.intake.reserve(bytes)
}

/// The part of that share which is for bodies and replies in transit.
pub fn transfer_bytes(engine: &Engine) -> usize {
    engine.0.intake.transfer_bytes
}

/// Sends a request that names a router to the model that it chose for an earlier one.
pub fn route_to(request: &mut Request, model: &str) {
    request.routed_to = Some(model.into());
}

/// Checks a configured name as [`Engine::new`] will, so that a fault can be traced to its line.
pub fn check_model(name: &str, options: &ModelOptions, limits: &Limits) -> Result<(), Error> {
    options.validate(name, limits)
}

/// About what an update holds on the heap.
pub fn update_bytes(update: &Update) -> usize {
    let tokens = update.prompt.iter().chain(&update.tokens);
    tokens.map(|token| (1 + token.alternatives.len()) * (size_of_val(token) + 64)).sum()
}

/// Tokens per second of the default model's forward pass, by kind of work. With `long_tokens` the
/// work is one prompt of that length and the decoding that follows it.
pub fn bench_engine(config: &Config, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
    default_weights(config)?.bench(long_tokens)
}

/// What this machine can read and multiply, and the most that this allows for each figure of [`bench_engine`].
pub fn bench_limits(config: &Config, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
    default_weights(config)?.limits(long_tokens)
}

fn default_weights(config: &Config) -> Result<Arc<Weights>, Error> {
    config.validate()?;
    let (_, options) = config.models.first().ok_or_else(|| Error::invalid("model", "is missing"))?;
    config.inspector()?.inspect(options, Files::All)?.weights
}

/// What `bulkhead plugin test` is asked to do.
pub struct PluginTest {
    /// A `.wasm` file, or a plugin's name.
    pub plugin: String,
    /// For the cases that have none of their own.
    pub config: Option<serde_json::Value>,
    /// One JSON object a line.
    pub cases: String,
    /// Taken if it is a filter.
    pub walks: Walks,
}

/// Runs a plugin over its cases. A filter or a template gets the default model's tokenizer.
pub async fn test_plugin(
    engine: &Engine,
    test: &PluginTest,
    on_case: &mut (dyn FnMut(&CaseResult) + Send),
) -> Result<Summary, Error> {
    let (sandbox, path) = (&engine.0.sandbox, Path::new(&test.plugin));
    let is_file = path.is_file() || test.plugin.ends_with(".wasm") || test.plugin.contains('/');
    let unknown =
        |error| Error::new(ErrorKind::NotFound, format!("there is no such crate or file, and {error}"));
    let mut plugin = if is_file {
        sandbox.open(&path.file_stem().unwrap_or_default().to_string_lossy(), path).await?
    } else {
        engine.0.plugins.get(&test.plugin).map_err(unknown)?.plugin
    };
    if let Some(config) = &test.config {
        plugin = plugin.with_config(&config.to_string())?;
    }
    let claim;
    let init = if plugin.kind() == Kind::Router {
        Init::Router
    } else {
        let model = engine.0.registry.inspect(&engine.0.registry.get(None)?, Files::Tokenizer).await?;
        claim = engine.claim_tokenizer(&model, engine.0.driver.now()).await?;
        match plugin.kind() {
            Kind::Filter => Init::Filter(claim.lexicon().for_plugins.clone()),
            _ => Init::Template(model.template_model(claim.lexicon())),
        }
    };
    Ok(plugin_test::run(sandbox, &Subject { plugin, init, walks: test.walks }, &test.cases, on_case).await?)
}
