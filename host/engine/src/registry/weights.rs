//! A checkpoint's weights: which devices they may go to, and what they would cost there.

use std::path::Path;

use bulkhead_models::{Checkpoint, LoadOptions, Runtime, bench};
use bulkhead_scheduler::{DeviceId, Key, Kind, Need};

use super::inspect::{Inspector, key};
use crate::device::{CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS, Gpu};
use crate::units::size;
use crate::{Device, Error, ModelOptions, Quantize};

pub(crate) struct Weights {
    pub source: String,
    /// The same for names with the same files, dtype, quantization and candidates, so they share one copy.
    pub key: Key,
    pub checkpoint: Checkpoint,
    pub options: LoadOptions,
    /// Either the CPU alone, or one or more GPUs.
    pub candidates: Vec<Candidate>,
}

/// A device that could hold the weights.
pub(crate) struct Candidate {
    pub device: Device,
    pub runtime: Runtime,
    pub need: Need,
    pub page_bytes: u64,
}

impl Inspector {
    pub(super) fn weigh(
        &self,
        source: String,
        path: &Path,
        fingerprint: &[u8],
        model: &ModelOptions,
    ) -> Result<Weights, Error> {
        let device = model.device.unwrap_or_default();
        let allowed = self.devices.gpus_for(device)?;
        let checkpoint = Checkpoint::open(path)?;
        let dtype = model.dtype.map_or(checkpoint.dtype(), Into::into);
        let q8 = model.quantize == Some(Quantize::Q8) || (self.quantizes && model.dtype.is_none());
        if q8 && !checkpoint.can_quantize() {
            let problem = format!(
                "is not supported for the family of {source}; leave it out, or under --quantize give this model a `dtype`"
            );
            return Err(Error::invalid("quantize", problem));
        }
        let options_for = |prefill_tokens: usize| LoadOptions {
            dtype: Some(dtype),
            q8,
            step_tokens: self.max_batch_size + prefill_tokens,
            step_sequences: self.max_batch_size,
        };

        let gpu_options = options_for(*GPU_PREFILL_TOKENS.end());
        let gpus = suitable_gpus(allowed, device, &source, &checkpoint, gpu_options)?;
        let (options, devices) = if gpus.is_empty() {
            (options_for(*CPU_PREFILL_TOKENS.end()), vec![(DeviceId::HOST, Device::Cpu, &self.devices.cpu)])
        } else {
            (gpu_options, gpus.iter().map(|gpu| (gpu.id, gpu.name, &gpu.runtime)).collect())
        };
        let key = key(fingerprint, (options, devices.iter().map(|&(id, ..)| id).collect::<Vec<_>>()));
        let candidates = devices.into_iter().map(|(id, device, runtime)| {
            let footprint = checkpoint.footprint(runtime, options);
            let kind = Kind::Model {
                device: id,
                workspace_bytes: footprint.workspace_bytes,
                host_bytes: footprint.host_bytes,
                page_bytes: footprint.page_bytes,
            };
            let need = Need { key, kind, bytes: footprint.weights_bytes };
            Candidate { device, runtime: runtime.clone(), need, page_bytes: footprint.page_bytes }
        });
        Ok(Weights { source, key, candidates: candidates.collect(), checkpoint, options })
    }
}

/// Those of the allowed `gpus` that can run a model and hold it. If none can, a model that names no
/// device goes to the CPU. One that names its GPU is refused, here or when it is to be loaded.
fn suitable_gpus<'a>(
    mut gpus: Vec<&'a Gpu>,
    device: Device,
    source: &str,
    checkpoint: &Checkpoint,
    options: LoadOptions,
) -> Result<Vec<&'a Gpu>, Error> {
    if gpus.is_empty() {
        return Ok(gpus);
    }
    gpus.retain(|gpu| checkpoint.runs_on(&gpu.runtime));
    let least_bytes = |gpu: &Gpu| {
        let footprint = checkpoint.footprint(&gpu.runtime, options);
        footprint.weights_bytes.saturating_add(footprint.workspace_bytes).saturating_add(footprint.page_bytes)
    };
    match (gpus.iter().copied().max_by_key(|gpu| gpu.limit_bytes), device) {
        (None, Device::Auto) => tracing::warn!(model = source, "it goes to the CPU, since no GPU can run it"),
        (None, _) => {
            let problem =
                format!("is {device}, but {source} runs only on the CPU; leave it out, or set it to cpu");
            return Err(Error::invalid("device", problem));
        }
        (Some(largest), Device::Auto) => {
            gpus.retain(|gpu| least_bytes(gpu) <= gpu.limit_bytes);
            if gpus.is_empty() {
                let (needed, budget) = (size(least_bytes(largest)), size(largest.limit_bytes));
                tracing::warn!(
                    model = source,
                    "it goes to the CPU, since it needs {needed} and no GPU's budget is over {budget}"
                );
            }
        }
        (Some(_), _) => {}
    }
    Ok(gpus)
}

impl Weights {
    pub fn on(&self, device: DeviceId) -> &Candidate {
        let candidate = self.candidates.iter().find(|candidate| candidate.need.device() == device);
        candidate.expect("a model is placed on one of its candidates")
    }

    /// On the first of its devices.
    pub fn bench(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        let (checkpoint, runtime, options) = (&self.checkpoint, &self.candidates[0].runtime, self.options);
        let prefill_tokens = options.step_tokens - options.step_sequences;
        Ok(match long_tokens {
            None => bench::engine(checkpoint, runtime, options, prefill_tokens),
            Some(tokens) => bench::long_context(checkpoint, runtime, options, prefill_tokens, tokens),
        }?)
    }

    pub fn limits(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        Ok(bench::limits(&self.checkpoint, &self.candidates[0].runtime, self.options, long_tokens)?)
    }
}
