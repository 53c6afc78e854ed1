//! The server's settings. Flags override `BULKHEAD_*` variables, which override the file.

mod access;
mod changes;
mod devices;
mod engine;
mod file;
mod key_lines;
mod limits;
pub mod local;
mod models;
mod teams;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_engine::{ModelOptions, parse_duration};
use serde::Deserialize;

use crate::units::{parse_size, read_duration, read_size};
use devices::DeviceList;
use key_lines::KeyLines;
use limits::FileLimits;
use teams::TeamTable;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// Each flag is also a key of the file, with underscores.
#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A Hub id, ID:Q4_K_M, ID:FILE.gguf, checkpoint folder or GGUF file to serve; the first is the default
    #[arg(long, env = "BULKHEAD_MODEL", value_name = "[NAME=]SOURCE", value_delimiter = ',')]
    #[serde(deserialize_with = "values::one_or_many")]
    pub model: Vec<String>,
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long, env = "BULKHEAD_HOST")]
    pub host: Option<String>,
    /// The port to listen on [default: 8080]
    #[arg(long, env = "BULKHEAD_PORT")]
    pub port: Option<u16>,
    /// Where added models and uploaded plugins are kept [default: ~/.local/share/bulkhead]
    #[arg(long, env = "BULKHEAD_DATA_DIR", value_name = "DIR")]
    #[serde(deserialize_with = "values::folder")]
    pub data_dir: Option<PathBuf>,
    /// Where compiled plugins are kept [default: ~/.cache/bulkhead]
    #[arg(long, env = "BULKHEAD_CACHE_DIR", value_name = "DIR")]
    #[serde(deserialize_with = "values::folder")]
    pub cache_dir: Option<PathBuf>,
    /// The memory budget, such as 8GiB [default: 80% of the machine's or its cgroup's]
    #[arg(long, env = "BULKHEAD_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "read_size")]
    pub memory: Option<u64>,
    /// The part of --memory that plugin instances may hold [default: a quarter]
    #[arg(long, env = "BULKHEAD_PLUGIN_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "read_size")]
    pub plugin_memory: Option<u64>,
    /// auto, cpu, cuda, or GPUs such as cuda:0,cuda:1 [default: auto, which is every working GPU, or else the CPU]
    #[arg(long, env = "BULKHEAD_DEVICE")]
    pub device: Option<DeviceList>,
    /// Each GPU's memory budget [default: 90% of what is free there]
    #[arg(long, env = "BULKHEAD_GPU_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "read_size")]
    pub gpu_memory: Option<u64>,
    /// What computes the forward pass on the CPU [default: auto]
    #[arg(long, env = "BULKHEAD_BACKEND")]
    pub backend: Option<Backend>,
    /// Hold the weights of models that name no dtype in 8 bits
    #[arg(long, env = "BULKHEAD_QUANTIZE")]
    pub quantize: Option<Quantize>,
    /// Whether steps also compute guesses at the next tokens, which never changes a reply [default: auto]
    #[arg(long, env = "BULKHEAD_SPECULATION")]
    pub speculation: Option<Speculation>,
    /// Compute threads [default: one for each core]
    #[arg(long, env = "BULKHEAD_THREADS", value_name = "N")]
    pub threads: Option<usize>,
    /// The longest prompt [default: the model's context]
    #[arg(long, env = "BULKHEAD_MAX_INPUT_TOKENS", value_name = "N", alias = "max-input-length")]
    #[serde(alias = "max_input_length")]
    pub max_input_tokens: Option<usize>,
    /// The longest prompt and reply together [default: the model's context]
    #[arg(long, env = "BULKHEAD_MAX_TOTAL_TOKENS", value_name = "N")]
    pub max_total_tokens: Option<usize>,
    /// Sequences that run on one model at once [default: 64]
    #[arg(long, env = "BULKHEAD_MAX_BATCH_SIZE", value_name = "N")]
    pub max_batch_size: Option<usize>,
    /// Models in memory at once [default: as many as fit]
    #[arg(long, env = "BULKHEAD_MAX_LOADED_MODELS", value_name = "N")]
    pub max_loaded_models: Option<usize>,
    /// How long a request waits before a busy model is drained to load the requested one [default: 2s]
    #[arg(long, env = "BULKHEAD_SWAP_WAIT", value_name = "TIME", value_parser = parse_duration)]
    #[serde(deserialize_with = "read_duration")]
    pub swap_wait: Option<Duration>,
    /// How long running requests get after SIGTERM or Ctrl-C [default: 30s]
    #[arg(long, env = "BULKHEAD_SHUTDOWN_WAIT", value_name = "TIME", value_parser = parse_duration)]
    #[serde(deserialize_with = "read_duration")]
    pub shutdown_wait: Option<Duration>,
    /// A key for generating; repeat the flag for several
    #[arg(long, env = "BULKHEAD_API_KEY", value_name = "KEY", hide_env_values = true)]
    #[serde(deserialize_with = "values::one_or_many")]
    pub api_key: Vec<String>,
    /// The key for everything
    #[arg(long, env = "BULKHEAD_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    pub admin_key: Option<String>,
    /// A team's key, for generating and for managing the plugins named TEAM.*
    #[arg(
        long,
        env = "BULKHEAD_PLUGIN_KEY",
        value_name = "TEAM=KEY",
        value_delimiter = ',',
        hide_env_values = true
    )]
    #[serde(deserialize_with = "values::one_or_many")]
    pub plugin_key: Vec<String>,
    /// Let web pages on this origin call the server, such as http://localhost:3000
    #[arg(long, env = "BULKHEAD_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    #[serde(deserialize_with = "values::one_or_many")]
    pub allow_origin: Vec<String>,
    /// Answer to this host name even with no key, such as host.docker.internal
    #[arg(long, env = "BULKHEAD_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "values::one_or_many")]
    pub allow_host: Vec<String>,
    /// Listen beyond this machine even with no admin key
    #[arg(long, env = "BULKHEAD_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub insecure: Option<bool>,
    #[arg(skip)]
    models: BTreeMap<String, ModelOptions>,
    #[arg(skip)]
    teams: BTreeMap<String, TeamTable>,
    #[arg(skip)]
    pub limits: FileLimits,
    #[arg(skip)]
    #[serde(skip)]
    pub key_lines: KeyLines,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Auto,
    Cpu,
    Candle,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Q8,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speculation {
    Auto,
    Off,
}
