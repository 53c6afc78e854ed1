//! The diagnostics behind `bulkhead bench`, `bulkhead plugin test` and `bulkhead doctor`, and
//! what else the server shares with the engine.
//!
//! This module needs the cargo feature `unstable`. What it reports follows the engine's internals, so
//! **it may change in any release**. A program that uses it should pin the engine's exact version.

use std::path::Path;
use std::sync::Arc;

use bulkhead_hub::Files;
use bulkhead_model::bench;
use bulkhead_sandbox::{Init, Kind};

use crate::config::Config;
use crate::device::Device;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::inspect::{Candidate, Inspector, WeightsInfo};
use crate::model_options::ModelOptions;
use crate::plugin_test::{self, Model, Subject};

pub use bulkhead_model::PAGE_TOKENS;
pub use bulkhead_model::bench::Roofline;

pub use crate::doctor::{Finding, examine};
pub use crate::intake::TOKENIZING_THREADS;
pub use crate::plugin_test::{CaseResult, Findings, Outcome, Summary, Walks};
pub use crate::reply::format::default_parser;
pub use crate::request::one_or_more_plugins;
pub use crate::surrogates::replace_lone_surrogates;

/// Measures the default model's forward pass, and returns tokens per second for each kind of work. With
/// `long_tokens`, the work is a single prompt of that length and the decoding that follows it. Otherwise
/// `only` may name the kinds to measure.
pub fn bench_engine(
    config: &Config,
    long_tokens: Option<usize>,
    only: &[String],
) -> Result<Vec<(String, f64)>, Error> {
    let weights = default_weights(config)?;
    let Candidate { runtime, options, .. } = &weights.candidates[0];
    let prefill_tokens = options.step_tokens - options.step_sequences;
    Ok(match long_tokens {
        None => bench::engine(&weights.checkpoint, &**runtime, *options, prefill_tokens, only),
        Some(tokens) => {
            bench::long_context(&weights.checkpoint, &**runtime, *options, prefill_tokens, tokens)
        }
    }?)
}

/// Measures this machine's memory bandwidth and arithmetic speed, and returns them together with the
/// upper bound that they set on each figure of [`bench_engine`].
pub fn bench_limits(config: &Config, long_tokens: Option<usize>) -> Result<Roofline, Error> {
    let weights = default_weights(config)?;
    let Candidate { runtime, options, .. } = &weights.candidates[0];
    Ok(bench::limits(&weights.checkpoint, &**runtime, *options, long_tokens)?)
}

/// Writes a PEFT folder with random weights for every linear layer of the model at `source`.
pub fn write_adapter(source: &str, folder: &Path, rank: usize, seed: u64) -> Result<(), Error> {
    let models = vec![("base".into(), ModelOptions::new(source))];
    let weights = default_weights(&Config { models, device: Device::Cpu, ..Config::default() })?;
    Ok(bench::write_adapter(&weights.checkpoint, folder, rank, seed)?)
}

fn default_weights(config: &Config) -> Result<Arc<WeightsInfo>, Error> {
    config.validate()?;
    let (_, options) = config.models.first().ok_or_else(|| Error::invalid("model", "is missing"))?;
    Inspector::new(config)?.inspect(options, Files::All)?.weights
}

/// A plugin and the cases to run it on.
pub struct PluginTest {
    /// A `.wasm` file, or a plugin's name.
    pub plugin: String,
    /// The plugin's config, for the cases that have no config of their own.
    pub config: Option<serde_json::Value>,
    /// The cases, as one JSON object on each line.
    pub cases: String,
    /// The random walks to take, if the plugin is a filter or a sampler.
    pub walks: Walks,
}

/// Runs a plugin over its cases. Any kind but a router gets the default model's tokenizer.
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
    let mut guard = JobGuard::new(&engine.0.core);
    let (init, model) = if plugin.kind() == Kind::Router {
        (Init::Router, None)
    } else {
        let model = engine.0.registry.inspect(&engine.0.registry.get(None)?, Files::Tokenizer).await?;
        guard.acquire_tokenizer(&model).await?;
        let tokenizer = guard.tokenizer().for_plugins.clone();
        (model.plugin_init(plugin.kind(), guard.tokenizer()), Some(Model { info: model, tokenizer }))
    };
    Ok(plugin_test::run(sandbox, &Subject { plugin, init, model, walks: test.walks }, &test.cases, on_case)
        .await?)
}
