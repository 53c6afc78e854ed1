//! Where models compute.

use std::fmt::{self, Display};
use std::num::NonZeroUsize;
use std::str::FromStr;

use bulkhead_models::{BackendKind, DeviceMemory, Runtime};
use bulkhead_scheduler::Place;
use serde::{Deserialize, Serialize};

use crate::error::quoted;
use crate::units::size;
use crate::{Backend, Config, Error};

/// What holds a model and computes with it. It is written `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Device {
    /// For an engine, the first GPU if there is one. For a model, the engine's device.
    #[default]
    Auto,
    /// The processor and main memory.
    Cpu,
    /// An NVIDIA GPU, by its number. This needs the `cuda` feature.
    Cuda(usize),
    /// The CPU with a meter in the place of a GPU's driver, for tests.
    #[doc(hidden)]
    Simulated,
}

/// The CPU, and the engine's one GPU if it has one.
#[derive(Clone)]
pub(crate) struct Devices {
    cpu: Runtime,
    pub gpu: Option<Gpu>,
}

#[derive(Clone)]
pub(crate) struct Gpu {
    pub runtime: Runtime,
    /// Its budget for as long as no other process needs the memory.
    pub limit_bytes: u64,
    device: Device,
}

impl Devices {
    pub fn open(config: &Config) -> Result<Self, Error> {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = config.threads.unwrap_or_else(cores);
        let device = match (config.device, config.backend) {
            (Device::Auto, Backend::Auto | Backend::Candle) if Runtime::cuda_devices() > 0 => Device::Cuda(0),
            (Device::Auto | Device::Cpu, _) => Device::Cpu,
            (device, Backend::Cpu) => {
                return Err(Error::invalid(
                    "backend",
                    format!("must be auto or candle on {device}, not cpu"),
                ));
            }
            (device, _) => device,
        };
        let gpu = Gpu::open(device, config.gpu_memory_bytes, threads)?;
        let backend = if config.backend == Backend::Candle { BackendKind::Candle } else { BackendKind::Cpu };
        Ok(Self { cpu: Runtime::new(backend, threads)?, gpu })
    }

    /// For a model whose options name this `device`.
    pub fn choose(&self, device: Option<Device>) -> Result<(&Runtime, Place), Error> {
        match (device.unwrap_or_default(), &self.gpu) {
            (Device::Cpu, _) | (Device::Auto, None) => Ok((&self.cpu, Place::Host)),
            (device, Some(gpu)) if [Device::Auto, gpu.device].contains(&device) => {
                Ok((&gpu.runtime, Place::Gpu))
            }
            (device, gpu) => {
                let own = gpu.as_ref().map_or(Device::Cpu, |gpu| gpu.device);
                let problem = format!(
                    "is {device}, but the server runs on {own}; leave it out, or start with --device {device}"
                );
                Err(Error::invalid("device", problem))
            }
        }
    }

    /// What computes unless a model says otherwise, in words.
    pub fn describe(&self) -> String {
        self.gpu.as_ref().map_or(&self.cpu, |gpu| &gpu.runtime).describe()
    }
}

impl Gpu {
    fn open(device: Device, limit_bytes: Option<u64>, threads: usize) -> Result<Option<Self>, Error> {
        let runtime = match (device, limit_bytes) {
            (Device::Cuda(ordinal), _) => Runtime::cuda(ordinal, threads),
            // A budget of nine tenths, as on a real one.
            (Device::Simulated, bytes) => {
                Runtime::simulated(bytes.unwrap_or(4 << 30).div_ceil(9).saturating_mul(10), threads)
            }
            (_, Some(_)) => {
                return Err(Error::invalid(
                    "gpu_memory",
                    "is set, but no GPU is in use; leave it out, or see --device",
                ));
            }
            (_, None) => return Ok(None),
        };
        let runtime = runtime.map_err(|error| Error::from(error).at("device"))?;
        let memory =
            runtime.device_memory().ok_or_else(|| Error::internal(format!("{device} reports no memory")))?;
        let limit_bytes = limit_bytes.unwrap_or(memory.free_bytes / 10 * 9);
        if limit_bytes > memory.total_bytes {
            let problem = format!("is {}, but {device} has {}", size(limit_bytes), size(memory.total_bytes));
            return Err(Error::invalid("gpu_memory", problem));
        }
        Ok(Some(Self { runtime, limit_bytes, device }))
    }

    /// What the driver says, once it has been given back all that is not in use.
    pub fn memory(&self) -> DeviceMemory {
        self.runtime.trim();
        self.runtime.device_memory().unwrap_or_default()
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
            "simulated" => Some(Self::Simulated),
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
            Self::Simulated => f.write_str("simulated"),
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
