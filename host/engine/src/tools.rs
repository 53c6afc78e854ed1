//! What the `bulkhead` binary needs beyond the public API. None of it is stable.

use std::path::Path;

use bulkhead_models::Files;
use bulkhead_sandbox::harness::{self, CaseResult, Subject, Summary};

pub use bulkhead_sandbox::harness::Outcome;

pub use crate::intake::Reservation;
pub use crate::units::{parse_duration, parse_size, read_duration, read_size, size};
use crate::{Config, Engine, Error, Generation, Update};

/// Charges a request's body to the share of the budget for intake.
pub fn reserve(engine: &Engine, bytes: usize) -> Result<Reservation, Error> {
    engine.0.intake.reserve(bytes)
}

/// Fails if a bug has stopped the engine.
pub fn check_health(engine: &Engine) -> Result<(), Error> {
    engine.0.driver.read(|_| ())
}

/// About what an update holds on the heap.
pub fn update_bytes(update: &Update) -> usize {
    let tokens = update.prompt.iter().chain(&update.tokens);
    tokens.map(|token| (1 + token.alternatives.len()) * (size_of_val(token) + 64)).sum()
}

/// Whether a request's prompt ends with a short `marker`, whitespace aside.
pub fn prompt_ends_with(generation: &Generation, marker: &str) -> bool {
    generation.prompt_tail.trim_ascii_end().ends_with(marker.as_bytes())
}

/// Tokens per second of the default model's forward pass, by kind of work.
pub fn bench_engine(config: &Config) -> Result<Vec<(String, f64)>, Error> {
    config.validate()?;
    let (_, options) = config.models.first().ok_or_else(|| Error::invalid("model", "is missing"))?;
    config.inspector()?.inspect(options, Files::All)?.weights?.bench()
}

/// Runs a `.wasm` file or a named plugin over `cases`, with the default model's tokenizer.
pub async fn test_plugin(
    engine: &Engine,
    plugin: &str,
    cases: &str,
    on_case: &mut (dyn FnMut(&CaseResult) + Send),
) -> Result<Summary, Error> {
    let sandbox = &engine.0.sandbox;
    let is_file = Path::new(plugin).is_file() || plugin.ends_with(".wasm");
    let plugin = if is_file { sandbox.open(Path::new(plugin)).await? } else { sandbox.resolve(plugin)? };
    let model = engine.0.registry.inspect(&engine.0.registry.get(None)?, Files::Tokenizer).await?;
    let claim = engine.claim_tokenizer(&model, engine.0.driver.now()).await?;
    let (tokenizer, template_model) =
        (claim.lexicon().for_plugins.clone(), model.template_model(claim.lexicon()));
    Ok(harness::run(sandbox, &Subject { plugin, tokenizer, template_model }, cases, on_case).await?)
}
