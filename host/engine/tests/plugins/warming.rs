//! The built-ins are prepared when a model loads, before any request needs them.

use std::time::{Duration, Instant};

use bulkhead_engine::{Engine, ModelOptions};
use tempfile::TempDir;

use crate::common::repository;
use crate::fixtures::config;
use crate::trials;

trials! { slow: [models_that_load_together_each_get_their_built_ins] }

/// Turns a hang into a failure. Even a background compile on a busy machine does not come near it.
const DEADLINE: Duration = Duration::from_secs(1800);

async fn models_that_load_together_each_get_their_built_ins() {
    let (cache, mut config) = (TempDir::new().unwrap(), config());
    (config.cache_dir, config.limits.plugin_compile) = (Some(cache.path().into()), DEADLINE);
    let engine = Engine::new(config).unwrap();
    for name in ["llama2", "llama3"] {
        let source = repository().join("tests/data/tiny").join(name);
        engine.add_model(name, ModelOptions::new(source.to_str().unwrap())).await.unwrap();
        engine.load(name).await.unwrap();
    }

    // The tokenizers differ, so each model has its own template and four filters. The three routers are shared.
    let compiled = || {
        let paths =
            std::fs::read_dir(cache.path().join("plugins")).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "cwasm")).count()
    };
    let started = Instant::now();
    while compiled() < 2 * (1 + 4) + 3 {
        assert!(started.elapsed() < DEADLINE, "only {} built-ins were prepared", compiled());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
