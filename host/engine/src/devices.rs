//! Opens the CPU and the GPUs that an engine computes on.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_cuda::{CudaRuntime, DeviceMemory};
use bulkhead_model::Runtime;
use bulkhead_scheduler::{DeviceConfig, DeviceId, MAX_GPUS};

use crate::config::{Backend, Config};
use crate::device::Device;
use crate::error::Error;
use crate::setting::Setting;
use crate::units::size;

// The measured step time decides how many prompt tokens go into a step, within these bounds. The upper
// bound also sizes each model's workspace.

/// With fewer, a step spends most of its time reading the weights.
const MIN_PREFILL_TOKENS: usize = 64;
/// This many keep a thread's matrix kernels busy. More would be no faster, and would make a new request
/// or a cancellation wait longer.
const CPU_PREFILL_TOKENS_PER_THREAD: usize = 32;
const MAX_CPU_PREFILL_TOKENS: usize = 512;
pub(crate) const GPU_PREFILL_TOKENS: RangeInclusive<usize> = MIN_PREFILL_TOKENS..=2048;

/// The CPU, and the GPUs that the engine uses.
#[derive(Clone)]
pub(crate) struct Devices {
    pub cpu: Arc<CpuRuntime>,
    pub cpu_prefill_tokens: RangeInclusive<usize>,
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
        let cpu_prefill_tokens = MIN_PREFILL_TOKENS
            ..=(CPU_PREFILL_TOKENS_PER_THREAD * threads).clamp(MIN_PREFILL_TOKENS, MAX_CPU_PREFILL_TOKENS);
        Ok(Self { cpu, cpu_prefill_tokens, gpus: gpus.collect::<Result<_, _>>()? })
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

    /// Its budget starts below the limit if another process has some of that memory.
    pub fn scheduler_config(&self) -> (DeviceId, DeviceConfig) {
        let budget_bytes = self.limit_bytes.min(self.memory().free_bytes);
        (self.id, DeviceConfig { budget_bytes, prefill_tokens: GPU_PREFILL_TOKENS })
    }

    /// What the driver says, once it has been given back all that is not in use.
    pub fn memory(&self) -> DeviceMemory {
        self.runtime.trim();
        self.runtime.memory()
    }
}
