//! Turns the settings into an engine.

use std::sync::Arc;

use anyhow::anyhow;
use bulkhead_engine::{Config, Engine};

use super::{Backend, Quantize, Settings, Speculation};
use crate::cli::progress;

impl Settings {
    pub fn engine_config(&self) -> anyhow::Result<Config> {
        let mut config = Config::default();
        config.limits = self.limits.engine(&self.key_lines)?;
        config.models = self.models(&config.limits)?;
        config.memory_bytes = self.memory;
        config.plugin_memory_bytes = self.plugin_memory;
        if let Some(devices) = &self.device {
            devices.apply(&mut config);
        }
        config.gpu_memory_bytes = self.gpu_memory;
        config.backend = match self.backend.unwrap_or(Backend::Auto) {
            Backend::Auto => bulkhead_engine::Backend::Auto,
            Backend::Cpu => bulkhead_engine::Backend::Cpu,
            Backend::Candle => bulkhead_engine::Backend::Candle,
        };
        config.quantize = self.quantize.map(|Quantize::Q8| bulkhead_engine::Quantize::Q8);
        config.speculation = match self.speculation.unwrap_or(Speculation::Auto) {
            Speculation::Auto => bulkhead_engine::Speculation::Auto,
            Speculation::Off => bulkhead_engine::Speculation::Off,
        };
        config.threads = self.threads;
        config.max_input_tokens = self.max_input_tokens;
        config.max_total_tokens = self.max_total_tokens;
        config.max_loaded_models = self.max_loaded_models;
        config.data_dir = self.data_dir.clone().or_else(|| Some(dirs::data_dir()?.join("bulkhead")));
        config.cache_dir = self.cache_dir.clone();
        config.on_download = Some(Arc::new(progress::show_download));
        config.max_batch_size = self.max_batch_size.unwrap_or(config.max_batch_size);
        config.swap_wait = self.swap_wait.unwrap_or(config.swap_wait);
        Ok(config)
    }

    /// Starts an engine from the result of [`engine_config`](Self::engine_config).
    pub fn start_engine(&self, config: Config) -> anyhow::Result<Engine> {
        for (key, folder) in [("data_dir", &config.data_dir), ("cache_dir", &config.cache_dir)] {
            let Some(folder) = folder else { continue };
            std::fs::create_dir_all(folder).map_err(|error| {
                self.key_lines.locate(key, anyhow!("cannot create `{key}` {folder:?}: {error}"))
            })?;
        }
        Engine::new(config)
            .map_err(|error| self.key_lines.locate(error.field().unwrap_or_default(), error.clone()))
    }
}
