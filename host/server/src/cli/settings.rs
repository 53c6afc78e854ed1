//! The server's settings. Flags override `BULKHEAD_*` variables, which override the file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bulkhead_engine::tools::{parse_duration, parse_size, read_duration, read_size};
use bulkhead_engine::{Config, ModelOptions};
use serde::Deserialize;
use toml::Spanned;

use super::progress;
use crate::http::{self, Access, Role};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
/// As deep as serde_json reads, here and in plugins.
const MAX_JSON_DEPTH: usize = 128;

/// Each flag is also a key of the file, with underscores.
#[derive(Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A Hub id, ID:FILE.gguf, checkpoint folder or GGUF file to serve; the first is the default
    #[arg(long, env = "BULKHEAD_MODEL", value_name = "[NAME=]SOURCE", value_delimiter = ',')]
    #[serde(skip)]
    pub model: Vec<String>,
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long, env = "BULKHEAD_HOST")]
    pub host: Option<String>,
    /// [default: 8080]
    #[arg(long, env = "BULKHEAD_PORT")]
    pub port: Option<u16>,
    /// Where added models and uploaded plugins are kept [default: ~/.local/share/bulkhead]
    #[arg(long, env = "BULKHEAD_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where compiled plugins are kept [default: ~/.cache/bulkhead]
    #[arg(long, env = "BULKHEAD_CACHE_DIR", value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The memory budget, such as 8GiB [default: 80% of the machine's or its cgroup's]
    #[arg(long, env = "BULKHEAD_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "read_size")]
    pub memory: Option<u64>,
    /// The part of it that plugin instances may hold [default: a quarter]
    #[arg(long, env = "BULKHEAD_PLUGIN_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "read_size")]
    pub plugin_memory: Option<u64>,
    /// auto or cpu
    #[arg(long, env = "BULKHEAD_DEVICE")]
    pub device: Option<String>,
    /// What computes the forward pass [default: auto]
    #[arg(long, env = "BULKHEAD_BACKEND")]
    pub backend: Option<Backend>,
    /// Hold the weights of models that name no dtype in 8 bits
    #[arg(long, env = "BULKHEAD_QUANTIZE")]
    pub quantize: Option<Quantize>,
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
    /// How long a request waits before a busy model is drained for it [default: 2s]
    #[arg(long, env = "BULKHEAD_SWAP_WAIT", value_name = "TIME", value_parser = parse_duration)]
    #[serde(deserialize_with = "read_duration")]
    pub swap_wait: Option<Duration>,
    /// How long running requests get after SIGTERM or Ctrl-C [default: 30s]
    #[arg(long, env = "BULKHEAD_SHUTDOWN_WAIT", value_name = "TIME", value_parser = parse_duration)]
    #[serde(deserialize_with = "read_duration")]
    pub shutdown_wait: Option<Duration>,
    /// The key for generating
    #[arg(long, env = "BULKHEAD_API_KEY", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// The key for everything
    #[arg(long, env = "BULKHEAD_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    pub admin_key: Option<String>,
    /// A key for generating and for managing the plugins named TEAM.*
    #[arg(
        long,
        env = "BULKHEAD_PLUGIN_KEY",
        value_name = "TEAM=KEY",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub plugin_key: Vec<String>,
    /// Let web pages on this origin call the server, such as http://localhost:3000
    #[arg(long, env = "BULKHEAD_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
    /// Listen beyond this machine even with no admin key
    #[arg(long, env = "BULKHEAD_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub insecure: Option<bool>,
    #[arg(skip)]
    models: BTreeMap<Spanned<String>, ModelOptions>,
    #[arg(skip)]
    limits: Limits,
}

#[derive(Clone, Copy, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Auto,
    Cpu,
    Candle,
}

#[derive(Clone, Copy, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Q8,
}

/// The file's `[limits]`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    #[serde(deserialize_with = "read_size")]
    body: Option<u64>,
    json_depth: Option<usize>,
    choices: Option<usize>,
    connections: Option<u32>,
    #[serde(deserialize_with = "read_size")]
    intake: Option<u64>,
    waiting_requests: Option<usize>,
    filters: Option<usize>,
    stop_strings: Option<usize>,
    #[serde(deserialize_with = "read_duration")]
    stall: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_upload: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_instance: Option<u64>,
    #[serde(deserialize_with = "read_duration")]
    plugin_start: Option<Duration>,
    #[serde(deserialize_with = "read_duration")]
    plugin_step: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_value: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_log: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_compile_memory: Option<u64>,
    #[serde(deserialize_with = "read_duration")]
    plugin_compile_time: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_cache: Option<u64>,
}

impl Settings {
    /// Fills what is not set from a file.
    pub fn over_file(mut self, path: &Path) -> anyhow::Result<Self> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        // toml's own report would quote the line, which may hold a key.
        let file: Self = toml::from_str(&text).map_err(|error| {
            let line = 1 + text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|&byte| byte == b'\n')
                .count();
            anyhow::anyhow!("{}, line {line}: {}", path.display(), error.message())
        })?;
        macro_rules! fill {
            ($($field:ident)*) => { $(self.$field = self.$field.or(file.$field);)* };
        }
        fill!(host port data_dir cache_dir memory plugin_memory device backend quantize threads max_input_tokens);
        fill!(max_total_tokens max_batch_size max_loaded_models swap_wait shutdown_wait api_key admin_key insecure);
        let or = |given: Vec<String>, from_file| if given.is_empty() { from_file } else { given };
        Ok(Self {
            plugin_key: or(self.plugin_key, file.plugin_key),
            allow_origin: or(self.allow_origin, file.allow_origin),
            models: file.models,
            limits: file.limits,
            ..self
        })
    }

    pub fn engine(&self) -> anyhow::Result<Config> {
        if let Some(device) = self.device.as_deref().filter(|device| !["auto", "cpu"].contains(device)) {
            bail!("--device must be auto or cpu, not {device:?}: this build has no GPU support");
        }
        let mut config = Config::default();
        config.models = self.models();
        config.memory_bytes = self.memory;
        config.plugin_memory_bytes = self.plugin_memory;
        config.backend = match self.backend.unwrap_or(Backend::Auto) {
            Backend::Auto => bulkhead_engine::Backend::Auto,
            Backend::Cpu => bulkhead_engine::Backend::Cpu,
            Backend::Candle => bulkhead_engine::Backend::Candle,
        };
        config.quantize = self.quantize.map(|Quantize::Q8| bulkhead_engine::Quantize::Q8);
        config.threads = self.threads;
        config.max_input_tokens = self.max_input_tokens;
        config.max_total_tokens = self.max_total_tokens;
        config.max_loaded_models = self.max_loaded_models;
        config.data_dir = self.data_dir.clone().or_else(|| Some(dirs::data_dir()?.join("bulkhead")));
        config.cache_dir = self.cache_dir.clone();
        config.on_download = Some(Arc::new(progress::show_download));
        set(&mut config.max_batch_size, self.max_batch_size);
        set(&mut config.swap_wait, self.swap_wait);

        let (limits, given) = (&mut config.limits, &self.limits);
        limits.intake_bytes = given.intake;
        set(&mut limits.waiting_requests, given.waiting_requests);
        set(&mut limits.filters, given.filters);
        set(&mut limits.stop_strings, given.stop_strings);
        set(&mut limits.stall, given.stall);
        set(&mut limits.plugin_upload_bytes, given.plugin_upload);
        set(&mut limits.plugin_instance_bytes, given.plugin_instance);
        set(&mut limits.plugin_start, given.plugin_start);
        set(&mut limits.plugin_step, given.plugin_step);
        set(&mut limits.plugin_value_bytes, given.plugin_value);
        set(&mut limits.plugin_log_bytes, given.plugin_log);
        set(&mut limits.plugin_compile_bytes, given.plugin_compile_memory);
        set(&mut limits.plugin_compile, given.plugin_compile_time);
        set(&mut limits.plugin_cache_bytes, given.plugin_cache);
        Ok(config)
    }

    pub fn http_limits(&self) -> anyhow::Result<http::Limits> {
        let mut limits = http::Limits::default();
        set(&mut limits.body_bytes, self.limits.body);
        set(&mut limits.json_depth, self.limits.json_depth);
        set(&mut limits.choices, self.limits.choices);
        set(&mut limits.connections, self.limits.connections);
        ensure!(
            (1..=MAX_JSON_DEPTH).contains(&limits.json_depth),
            "`json_depth` must be from 1 to {MAX_JSON_DEPTH}"
        );
        ensure!(
            limits.choices > 0 && limits.connections > 0,
            "`choices` and `connections` must be at least 1"
        );
        Ok(limits)
    }

    /// No message here may show a key.
    pub fn access(&self, is_local: bool) -> anyhow::Result<Access> {
        ensure!(
            is_local || self.admin_key.is_some() || self.insecure == Some(true),
            "other machines can reach this --host, so set --admin-key, or pass --insecure to do without"
        );
        let mut keys = vec![(self.api_key.as_deref(), Role::User), (self.admin_key.as_deref(), Role::Admin)];
        for pair in &self.plugin_key {
            // With a dot, one team's names could be another's.
            let pair = pair.split_once('=').filter(|(team, _)| !team.is_empty() && !team.contains('.'));
            let (team, key) = pair.context("--plugin-key takes TEAM=KEY, with no dot in TEAM")?;
            keys.push((Some(key), Role::Team(team.into())));
        }
        let origins = self.allow_origin.iter().map(|origin| {
            ensure!(
                origin == "*" || origin.contains("://"),
                "--allow-origin takes a URL such as http://{origin}, or *"
            );
            Ok(origin.trim_end_matches('/').to_owned())
        });
        let mut access = Access::new(origins.collect::<anyhow::Result<_>>()?, is_local);
        for (key, role) in keys {
            let Some(key) = key.map(str::trim) else { continue };
            ensure!(!key.is_empty(), "a key is empty; is its variable set?");
            ensure!(access.add_key(key, role), "the same key is given for two roles; give each its own");
        }
        Ok(access)
    }

    /// The flags' and then the file's, in the order written. A flag changes only the source of a name in the file.
    fn models(&self) -> Vec<(String, ModelOptions)> {
        let mut from_file: Vec<_> = self.models.iter().collect();
        from_file.sort_by_key(|(name, _)| name.span().start);
        let mut models = Vec::new();
        for (name, source) in self.model.iter().map(|flag| name_and_source(flag)) {
            let in_file = from_file.extract_if(.., |(other, _)| *other.get_ref() == name).next();
            let mut options = in_file.map(|(_, options)| options.clone()).unwrap_or_default();
            options.source = Some(source);
            models.push((name, options));
        }
        models.extend(from_file.into_iter().map(|(name, options)| (name.get_ref().clone(), options.clone())));
        if models.is_empty() {
            vec![(DEFAULT_MODEL.into(), ModelOptions::new(DEFAULT_MODEL))]
        } else {
            models
        }
    }
}

/// The name defaults to the Hub id, or a path's last component.
fn name_and_source(flag: &str) -> (String, String) {
    let path = Path::new(flag);
    let name = match flag.split_once('=') {
        Some((name, source)) if !path.exists() => return (name.into(), source.into()),
        _ if path.exists() || path.is_absolute() || flag.starts_with('.') => {
            let named = if path.file_name().is_some() {
                path.into()
            } else {
                path.canonicalize().unwrap_or_default()
            };
            named.file_name().map_or(flag.into(), |name| name.to_string_lossy().into_owned())
        }
        _ => flag.into(),
    };
    (name, flag.into())
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

/// The settings of a command that runs one model by itself.
#[derive(clap::Args)]
pub struct Local {
    /// A Hub id, ID:FILE.gguf, checkpoint folder or GGUF file
    #[arg(long, value_name = "SOURCE", default_value = DEFAULT_MODEL)]
    model: String,
    /// What computes the forward pass [default: auto]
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

impl Local {
    pub fn engine(self) -> anyhow::Result<Config> {
        let Self { model, backend, quantize, threads, data_dir, cache_dir } = self;
        Settings {
            model: vec![model],
            backend,
            quantize,
            threads,
            data_dir,
            cache_dir,
            ..Settings::default()
        }
        .engine()
    }
}
