//! Short ways to start an engine and to run a plugin over cases.

use std::sync::LazyLock;

use bulkhead_engine::unstable::{self, CaseResult, PluginTest, Summary, Walks};
use bulkhead_engine::{Config, Device, Engine, Error, ModelOptions};

use crate::common::{built, cache_dir};

/// Shared, so that tests which need the same snapshot wait for one job. Its model's weights are never read.
pub static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let mut config = config();
    config.models.push(("small".into(), ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct")));
    Engine::new(config).unwrap()
});

pub fn config() -> Config {
    let mut config = Config::default();
    (config.device, config.cache_dir) = (Device::Cpu, Some(cache_dir()));
    config
}

/// The path of an example or a rogue plugin, as `plugin test` takes it.
pub fn path_of(name: &str) -> String {
    built(name).to_str().unwrap().into()
}

pub fn test_of(plugin: &str, cases: &str) -> PluginTest {
    PluginTest { plugin: plugin.into(), config: None, cases: cases.into(), walks: Walks::default() }
}

pub async fn run(test: PluginTest) -> Result<(Vec<CaseResult>, Summary), Error> {
    let mut results = Vec::new();
    let summary = unstable::test_plugin(&ENGINE, &test, &mut |result| results.push(result.clone())).await?;
    Ok((results, summary))
}

/// Asserts an error of this kind whose message has all these parts.
#[macro_export]
macro_rules! assert_error {
    ($result:expr, $kind:ident $(, $part:expr)*) => {{
        let error = $result.unwrap_err();
        assert_eq!(error.kind(), bulkhead_engine::ErrorKind::$kind, "{error}");
        $(assert!(error.to_string().contains($part), "{:?} is not in: {error}", $part);)*
        assert!(error.to_string().len() < 4096);
    }};
}
