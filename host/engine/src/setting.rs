//! The settings that an error can name.

use std::fmt::{self, Display};

/// A field of [`Config`](crate::Config) or [`Limits`](crate::Limits) that an [`Error`](crate::Error) names.
///
/// It displays as a Rust path in backticks, such as `` `Config::memory_bytes` ``. A program whose users
/// know the setting by another name writes its own with [`Error::message_with`](crate::Error::message_with).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Setting {
    /// [`Config::memory_bytes`](crate::Config::memory_bytes)
    MemoryBytes,
    /// [`Config::device`](crate::Config::device)
    Device,
    /// [`Config::devices`](crate::Config::devices)
    Devices,
    /// [`Config::gpu_memory_bytes`](crate::Config::gpu_memory_bytes)
    GpuMemoryBytes,
    /// [`Config::quantize`](crate::Config::quantize)
    Quantize,
    /// [`Config::threads`](crate::Config::threads)
    Threads,
    /// [`Config::max_input_tokens`](crate::Config::max_input_tokens)
    MaxInputTokens,
    /// [`Config::max_total_tokens`](crate::Config::max_total_tokens)
    MaxTotalTokens,
    /// [`Config::max_batch_size`](crate::Config::max_batch_size)
    MaxBatchSize,
    /// [`Config::max_loaded_models`](crate::Config::max_loaded_models)
    MaxLoadedModels,
    /// [`Config::cache_dir`](crate::Config::cache_dir)
    CacheDir,
    /// [`Limits::intake_bytes`](crate::Limits::intake_bytes)
    IntakeBytes,
    /// [`Limits::waiting_requests`](crate::Limits::waiting_requests)
    WaitingRequests,
}

impl Setting {
    /// The name of the field, such as `memory_bytes`.
    pub fn field(self) -> &'static str {
        match self {
            Self::MemoryBytes => "memory_bytes",
            Self::Device => "device",
            Self::Devices => "devices",
            Self::GpuMemoryBytes => "gpu_memory_bytes",
            Self::Quantize => "quantize",
            Self::Threads => "threads",
            Self::MaxInputTokens => "max_input_tokens",
            Self::MaxTotalTokens => "max_total_tokens",
            Self::MaxBatchSize => "max_batch_size",
            Self::MaxLoadedModels => "max_loaded_models",
            Self::CacheDir => "cache_dir",
            Self::IntakeBytes => "intake_bytes",
            Self::WaitingRequests => "waiting_requests",
        }
    }

    /// What [`Error::field`](crate::Error::field) gives for the setting. Programs match on these names, so
    /// they do not follow the fields' own.
    pub(crate) fn short_name(self) -> &'static str {
        match self {
            Self::Devices => "device",
            _ => self.field().trim_end_matches("_bytes"),
        }
    }

    /// Whether the field belongs to [`Limits`](crate::Limits) rather than to [`Config`](crate::Config)
    /// itself.
    pub fn is_limit(self) -> bool {
        matches!(self, Self::IntakeBytes | Self::WaitingRequests)
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}::{}`", if self.is_limit() { "Limits" } else { "Config" }, self.field())
    }
}
