//! Where models compute.

use std::fmt::{self, Display};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_cuda::{CudaRuntime, DeviceMemory};
use bulkhead_model::Runtime;
use bulkhead_scheduler::{DeviceId, MAX_GPUS};
use serde::{Deserialize, Serialize};

use crate::error::quoted;
use crate::setting::Setting;
use crate::units::size;
use crate::{Backend, Config, Error};

/// Prompt tokens in one pass on the CPU: enough to keep the matrix kernels busy, and few enough that
/// a newcomer or a cancellation does not wait long. More would be no faster, and fewer much slower.
pub(crate) const CPU_PREFILL_TOKENS: RangeInclusive<usize> = 64..=64;
/// On a GPU the measured step time decides. The ceiling sizes each model's workspace.
pub(crate) const GPU_PREFILL_TOKENS: RangeInclusive<usize> = 64..=2048;

/// What holds a model and computes with it. It is written `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Device {
    /// For an engine, every GPU that passes its start-up check, or else the CPU. For a model, the
    /// GPU where loading it evicts least, or the CPU if no GPU can hold or run it.
    #[default]
    Auto,
    /// The processor and main memory.
    Cpu,
    /// An NVIDIA GPU, by its number.
    Cuda(usize),
}

/// The CPU, and the GPUs that the engine uses.
#[derive(Clone)]
pub(crate) struct Devices {
    pub cpu: Arc<CpuRuntime>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone)]
pub(crate) struct Gpu {
    /// What the scheduler calls it.
    pub id: DeviceId,
    /// What the operator calls it.
    pub name: Device,
    pub runtime: Arc<CudaRuntime>,
    /// Its budget for as long as no other process needs the memory.
    pub limit_bytes: u64,
}

impl Devices {
    pub fn open(config: &Config) -> Result<Self, Error> {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = config.threads.unwrap_or_else(cores);
        let backend = if config.backend == Backend::Candle { BackendKind::Candle } else { BackendKind::Cpu };
        let cpu = Arc::new(CpuRuntime::new(backend, threads)?);
        // Left to the GPUs, a misspelt kernel name would only look like a reason to use the CPU.
        bulkhead_cuda::skipped_kernels().map_err(bulkhead_model::Error::from)?;

        let (setting, named) = match config.devices.as_slice() {
            [] => (Setting::Device, std::slice::from_ref(&config.device)),
            several => (Setting::Devices, several),
        };
        let runtimes = match named {
            [Device::Cpu] => Vec::new(),
            [Device::Auto] => open_working_gpus(config.backend, threads),
            named => open_named_gpus(setting, named, threads)?,
        };
        if runtimes.is_empty() && config.gpu_memory_bytes.is_some() {
            let problem = "is set, but no GPU is in use; leave it out, or see ";
            return Err(Error::invalid_setting(Setting::GpuMemoryBytes, problem).and_setting(Setting::Device));
        }
        let gpus = runtimes.into_iter().enumerate().map(|(index, (name, runtime))| {
            Gpu::new(DeviceId::gpu(index), name, runtime, config.gpu_memory_bytes)
        });
        Ok(Self { cpu, gpus: gpus.collect::<Result<_, _>>()? })
    }

    /// The GPUs that a model's `device` option allows.
    pub fn gpus_for(&self, device: Device) -> Result<Vec<&Gpu>, Error> {
        let gpus: Vec<_> =
            self.gpus.iter().filter(|gpu| [Device::Auto, gpu.name].contains(&device)).collect();
        if gpus.is_empty() && matches!(device, Device::Cuda(_)) {
            let names: Vec<_> = self.gpus.iter().map(|gpu| gpu.name.to_string()).collect();
            let own = if names.is_empty() { Device::Cpu.to_string() } else { names.join(",") };
            let problem = format!("is {device}, but the server runs on {own}; leave it out, or start with ");
            return Err(Error::invalid("device", problem)
                .and_setting(Setting::Device)
                .and_text(format!(" {device}")));
        }
        Ok(gpus)
    }

    /// What computes unless a model says otherwise, in words.
    pub fn describe(&self) -> String {
        let gpus: Vec<_> = self.gpus.iter().map(|gpu| gpu.runtime.describe()).collect();
        match gpus.as_slice() {
            [] => self.cpu.describe(),
            [first, _, ..] if gpus.iter().all(|gpu| gpu == first) => {
                format!("{first} on {} GPUs", gpus.len())
            }
            _ => gpus.join(" and "),
        }
    }
}

/// Every GPU that passes its start-up check. The log says why any is left out.
fn open_working_gpus(backend: Backend, threads: usize) -> Vec<(Device, CudaRuntime)> {
    let count = match backend {
        Backend::Auto => CudaRuntime::device_count().map_err(|cause| cause.to_string()),
        _ => Err("`backend` is set and `device` is not".to_owned()),
    };
    let count = match count {
        Ok(0) => Err("the NVIDIA driver sees no GPU".to_owned()),
        other => other,
    };
    let Ok(count) = count.inspect_err(|reason| tracing::info!("using the CPU: {reason}")) else {
        return Vec::new();
    };
    if count > MAX_GPUS {
        tracing::warn!("using only the first {MAX_GPUS} of {count} GPUs, which is the most for one server");
    }
    let mut working = Vec::new();
    for (name, runtime) in open_gpus(0..count.min(MAX_GPUS), threads) {
        match runtime {
            Ok(runtime) => working.push((name, runtime)),
            Err(cause) => tracing::warn!("not using {name}: {cause}"),
        }
    }
    if working.is_empty() {
        tracing::warn!("using the CPU: no GPU passed its start-up check");
    }
    working
}

fn open_named_gpus(
    setting: Setting,
    named: &[Device],
    threads: usize,
) -> Result<Vec<(Device, CudaRuntime)>, Error> {
    let mut ordinals = Vec::new();
    for &device in named {
        let problem = match device {
            Device::Cuda(ordinal) if ordinals.contains(&ordinal) => format!("lists {device} twice"),
            Device::Cuda(_) if ordinals.len() == MAX_GPUS => format!("may list at most {MAX_GPUS} GPUs"),
            Device::Cuda(ordinal) => {
                ordinals.push(ordinal);
                continue;
            }
            _ => format!("may list only GPUs, such as cuda:0,cuda:1, and not {device}"),
        };
        return Err(Error::invalid_setting(setting, problem));
    }
    let opened = open_gpus(ordinals, threads).into_iter().map(|(name, runtime)| match runtime {
        Ok(runtime) => Ok((name, runtime)),
        Err(cause) => {
            Err(Error::invalid_setting(setting, format!("names {name}, which cannot be used: {cause}")))
        }
    });
    opened.collect()
}

/// Opens them side by side, since each compiles and checks its kernels.
fn open_gpus(
    ordinals: impl IntoIterator<Item = usize>,
    threads: usize,
) -> Vec<(Device, Result<CudaRuntime, Error>)> {
    std::thread::scope(|scope| {
        let start =
            |ordinal| (Device::Cuda(ordinal), scope.spawn(move || CudaRuntime::open(ordinal, threads)));
        let opening: Vec<_> = ordinals.into_iter().map(start).collect();
        let opened = opening.into_iter().map(|(name, thread)| match thread.join() {
            Ok(runtime) => (name, runtime.map_err(Error::from)),
            Err(_) => (name, Err(Error::internal("its start-up check panicked"))),
        });
        opened.collect()
    })
}

impl Gpu {
    fn new(
        id: DeviceId,
        name: Device,
        runtime: CudaRuntime,
        limit_bytes: Option<u64>,
    ) -> Result<Self, Error> {
        let memory = runtime.memory();
        let limit_bytes = limit_bytes.unwrap_or(memory.free_bytes / 10 * 9);
        if limit_bytes > memory.total_bytes {
            let problem = format!("is {}, but {name} has {}", size(limit_bytes), size(memory.total_bytes));
            return Err(Error::invalid_setting(Setting::GpuMemoryBytes, problem));
        }
        tracing::info!("using {name} ({}), which passed its start-up check", runtime.device_name());
        Ok(Self { id, name, runtime: Arc::new(runtime), limit_bytes })
    }

    /// What the driver says, once it has been given back all that is not in use.
    pub fn memory(&self) -> DeviceMemory {
        self.runtime.trim();
        self.runtime.memory()
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_lowercase();
        let device = match name.as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| {
            Error::invalid("device", format!("must be auto, cpu, cuda or cuda:N, not {}", quoted(text)))
        })
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}
