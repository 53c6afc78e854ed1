//! The few settings of a command that needs no server.

use std::path::PathBuf;

use bulkhead_engine::Config;

use super::devices::DeviceList;
use super::{Backend, DEFAULT_MODEL, Quantize, Settings};

#[derive(clap::Args)]
pub struct LocalSettings {
    /// A Hub id, ID:Q4_K_M, ID:FILE.gguf, checkpoint folder or GGUF file
    #[arg(long, value_name = "SOURCE", default_value = DEFAULT_MODEL)]
    model: String,
    /// auto, cpu, cuda or cuda:N [default: auto, which is a GPU if one works]
    #[arg(long, env = "BULKHEAD_DEVICE")]
    device: Option<DeviceList>,
    /// What computes the forward pass on the CPU [default: auto]
    #[arg(long, env = "BULKHEAD_BACKEND")]
    backend: Option<Backend>,
    /// Hold the weights in 8 bits
    #[arg(long, env = "BULKHEAD_QUANTIZE")]
    quantize: Option<Quantize>,
    /// Compute threads [default: one for each core]
    #[arg(long, env = "BULKHEAD_THREADS", value_name = "N")]
    threads: Option<usize>,
    /// Where uploaded plugins are kept [default: ~/.local/share/bulkhead]
    #[arg(long, env = "BULKHEAD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where compiled plugins are kept [default: ~/.cache/bulkhead]
    #[arg(long, env = "BULKHEAD_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl LocalSettings {
    pub fn engine_config(self) -> anyhow::Result<Config> {
        let Self { model, device, backend, quantize, threads, data_dir, cache_dir } = self;
        let mut config = Settings {
            model: vec![model],
            device,
            backend,
            quantize,
            threads,
            data_dir,
            cache_dir,
            ..Settings::default()
        }
        .engine_config()?;
        // A server on the same data folder may have stored or removed a model under the name that this model
        // would normally get, so use a name of our own.
        config.models[0].0 = "(local)".into();
        Ok(config)
    }
}
