//! An engine's settings.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_cpu::MAX_THREADS;
use bulkhead_model::PAGE_TOKENS;
use bulkhead_scheduler::{DeviceConfig, DeviceId};

use crate::device::Device;
use crate::error::Error;
use crate::limits::Limits;
use crate::model_options::{ModelOptions, Quantize, Speculation};
use crate::process;
use crate::setting::Setting;
use crate::units::size;

/// How long a step of prefill alone should take. A step that also decodes gets half as many prompt tokens.
const TARGET_STEP_TIME: Duration = Duration::from_millis(200);
const DRAIN_LIMIT: Duration = Duration::from_secs(30);
/// A request with no output limit reserves memory this far ahead. Less would only make it ask more often.
const HEADROOM_TOKENS: usize = 128;
const MAX_BATCH_SIZE: usize = 4096;

/// How an [`Engine`](crate::Engine) is set up.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The models to serve from the start, by name. The first is the default. They are not stored in the
    /// data folder, and a model's files are not read until a request asks for the model.
    pub models: Vec<(String, ModelOptions)>,
    /// The budget for main memory. By default 80% of what the machine or its cgroup allows.
    pub memory_bytes: Option<u64>,
    /// The part of the budget that plugin instances may hold. By default a quarter.
    pub plugin_memory_bytes: Option<u64>,
    /// Where models run, unless their options say `cpu`.
    pub device: Device,
    /// Several GPUs to run on. Unless this list is empty, `device` is ignored.
    pub devices: Vec<Device>,
    /// Each GPU's budget. By default 90% of what is free there at the start.
    pub gpu_memory_bytes: Option<u64>,
    /// What computes the forward pass on the CPU. Naming a back end keeps [`Device::Auto`] off the GPUs.
    pub backend: Backend,
    /// The quantization for models whose options name neither a `dtype` nor a `quantize`.
    pub quantize: Option<Quantize>,
    /// Whether models speculate, unless their options say otherwise.
    pub speculation: Speculation,
    /// The number of compute threads. By default there is one for each core that the process may use.
    pub threads: Option<usize>,
    /// The longest prompt. By default a model's context.
    pub max_input_tokens: Option<usize>,
    /// The longest prompt and output together. By default a model's context. A model with an encoder
    /// has one context for the prompt and another for the output.
    pub max_total_tokens: Option<usize>,
    /// The most sequences that run on one model at once.
    pub max_batch_size: usize,
    /// The most models that are in memory at once. By default as many as fit.
    pub max_loaded_models: Option<usize>,
    /// How long a request waits before a busy model is drained to free memory for the requested model.
    pub swap_wait: Duration,
    /// Where added models and uploaded plugins are kept. Without a data folder they last as long as the engine.
    pub data_dir: Option<PathBuf>,
    /// Where compiled plugins are kept. By default `bulkhead` in the user's cache folder. Its files
    /// run as native code, so nobody else may be able to write there.
    pub cache_dir: Option<PathBuf>,
    /// Bounds on requests and plugins.
    pub limits: Limits,
    /// Called with the progress of each download.
    pub on_download: Option<DownloadObserver>,
}

pub(crate) type DownloadObserver = Arc<dyn Fn(Download<'_>) + Send + Sync>;

/// What computes the forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest for the device.
    #[default]
    Auto,
    /// Bulkhead's own kernels.
    Cpu,
    /// candle's tensor operations.
    Candle,
}

/// How far one file's download has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The Hub id.
    pub source: &'a str,
    /// The file's name.
    pub file: &'a str,
    /// How much of the file is on disk.
    pub done_bytes: u64,
    /// The file's size.
    pub total_bytes: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            memory_bytes: None,
            plugin_memory_bytes: None,
            device: Device::Auto,
            devices: Vec::new(),
            gpu_memory_bytes: None,
            backend: Backend::Auto,
            threads: None,
            quantize: None,
            speculation: Speculation::Auto,
            max_input_tokens: None,
            max_total_tokens: None,
            max_batch_size: 64,
            max_loaded_models: None,
            swap_wait: Duration::from_secs(2),
            data_dir: None,
            cache_dir: None,
            limits: Limits::default(),
            on_download: None,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        for (setting, value, least, most) in [
            (Setting::Threads, self.threads, 1, MAX_THREADS),
            (Setting::MaxBatchSize, Some(self.max_batch_size), 1, MAX_BATCH_SIZE),
            (Setting::MaxInputTokens, self.max_input_tokens, 1, u32::MAX as usize),
            (Setting::MaxTotalTokens, self.max_total_tokens, 2, u32::MAX as usize),
            (Setting::MaxLoadedModels, self.max_loaded_models, 1, u32::MAX as usize),
            (Setting::WaitingRequests, Some(self.limits.waiting_requests), 1, u32::MAX as usize),
        ] {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(Error::invalid_setting(
                    setting,
                    format!("must be from {least} to {most}, not {value}"),
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn scheduler(
        &self,
        cpu_prefill_tokens: RangeInclusive<usize>,
        gpus: impl Iterator<Item = (DeviceId, DeviceConfig)>,
    ) -> Result<bulkhead_scheduler::Config, Error> {
        let budget_bytes = self.memory_bytes.unwrap_or_else(|| process::machine_memory_bytes() / 5 * 4);
        let intake_bytes = self.limits.intake_bytes.unwrap_or((budget_bytes / 16).clamp(56 << 20, 1 << 30));
        if budget_bytes <= intake_bytes {
            let (budget, reserved) = (size(budget_bytes), size(intake_bytes));
            return Err(match self.limits.intake_bytes {
                Some(_) => Error::invalid_setting(
                    Setting::IntakeBytes,
                    format!("is {reserved}, which leaves nothing of the budget of {budget}"),
                ),
                None => Error::invalid_setting(
                    Setting::MemoryBytes,
                    format!("is {budget}, but taking in requests alone needs {reserved}"),
                ),
            });
        }
        let host = (DeviceId::HOST, DeviceConfig { budget_bytes, prefill_tokens: cpu_prefill_tokens });
        Ok(bulkhead_scheduler::Config {
            devices: gpus.chain([host]).collect(),
            intake_bytes,
            plugin_budget_bytes: self.plugin_memory_bytes.unwrap_or(budget_bytes / 4),
            max_batch_size: self.max_batch_size,
            max_loaded_models: self.max_loaded_models.unwrap_or(usize::MAX),
            swap_wait: self.swap_wait,
            drain_limit: DRAIN_LIMIT,
            page_tokens: PAGE_TOKENS,
            headroom_tokens: HEADROOM_TOKENS,
            target_step_time: TARGET_STEP_TIME,
        })
    }

    pub(crate) fn sandbox(&self) -> Result<bulkhead_sandbox::Config, Error> {
        let cache_dir = self.cache_dir.clone().or_else(|| Some(dirs::cache_dir()?.join("bulkhead")));
        let limits = &self.limits;
        Ok(bulkhead_sandbox::Config {
            cache_dir: cache_dir.ok_or_else(|| {
                Error::invalid_setting(Setting::CacheDir, "must be set: there is no home folder")
            })?,
            limits: bulkhead_sandbox::Limits {
                memory_bytes: limits.plugin_instance_bytes,
                start: limits.plugin_start,
                step: limits.plugin_step,
                value_bytes: limits.plugin_value_bytes,
                log_bytes: limits.plugin_log_bytes,
                upload_bytes: limits.plugin_upload_bytes,
                compile_memory_bytes: limits.plugin_compile_bytes,
                compile_time: limits.plugin_compile,
                cache_bytes: limits.plugin_cache_bytes,
            },
        })
    }
}
