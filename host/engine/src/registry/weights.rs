//! A checkpoint's weights: which devices they may go to, and what they would cost there.

use std::path::Path;
use std::sync::Arc;

use bulkhead_model::{Checkpoint, Footprint, LoadOptions, PAGE_TOKENS, Runtime, bench};
use bulkhead_scheduler::{DeviceId, Key, Kind, Need};

use super::inspect::{Inspector, key};
use crate::device::{CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS};
use crate::setting::Setting;
use crate::{Device, Error, ModelOptions, Quantize};

/// A model that names no device goes to the CPU rather than to a GPU with no room for a sequence this long.
const LEAST_GPU_TOKENS: usize = 1024;

pub(crate) struct Weights {
    pub source: String,
    /// The same for names with the same files, dtype, quantization and candidates, so they share one copy.
    pub key: Key,
    pub checkpoint: Checkpoint,
    /// The GPUs that it may go to, and last the CPU, unless its options name a GPU.
    pub candidates: Vec<Candidate>,
}

/// A device that could hold the weights.
pub(crate) struct Candidate {
    pub device: Device,
    pub runtime: Arc<dyn Runtime>,
    pub options: LoadOptions,
    pub need: Need,
    pub footprint: Footprint,
}

impl Inspector {
    /// Checks a checkpoint, and works out what it would take on each device that it may go to.
    pub(super) fn inspect_weights(
        &self,
        source: String,
        path: &Path,
        fingerprint: &[u8],
        model: &ModelOptions,
    ) -> Result<Weights, Error> {
        let device = model.device.unwrap_or_default();
        let mut gpus = self.devices.gpus_for(device)?;
        let checkpoint = Checkpoint::open(path)?;
        let dtype = model.dtype.map_or(checkpoint.dtype(), Into::into);
        let q8 = model.quantize == Some(Quantize::Q8) || (self.quantizes && model.dtype.is_none());
        if q8 && !checkpoint.can_quantize() {
            let problem = format!("is not supported for the family of {source}; leave it out, or under ");
            return Err(Error::invalid("quantize", problem)
                .and_setting(Setting::Quantize)
                .and_text(" give this model a `dtype`"));
        }

        if gpus.iter().any(|gpu| !checkpoint.runs_on(&*gpu.runtime)) {
            if device != Device::Auto {
                let problem =
                    format!("is {device}, but {source} runs only on the CPU; leave it out, or set it to cpu");
                return Err(Error::invalid("device", problem));
            }
            tracing::warn!(model = source, "the model goes to the CPU, since no GPU can run it");
            gpus.clear();
        }
        let mut devices: Vec<_> = gpus
            .iter()
            .map(|gpu| (gpu.id, gpu.name, gpu.runtime.clone() as Arc<dyn Runtime>, GPU_PREFILL_TOKENS))
            .collect();
        if !matches!(device, Device::Cuda(_)) {
            devices.push((DeviceId::HOST, Device::Cpu, self.devices.cpu.clone(), CPU_PREFILL_TOKENS));
        }

        let key = key(fingerprint, (dtype, q8, devices.iter().map(|&(id, ..)| id).collect::<Vec<_>>()));
        let candidates = devices.into_iter().map(|(id, device, runtime, prefill_tokens)| {
            let step_sequences = self.max_batch_size;
            let step_tokens = step_sequences + prefill_tokens.end();
            let options = LoadOptions { dtype: Some(dtype), q8, step_tokens, step_sequences };
            let footprint = checkpoint.footprint(&*runtime, options);
            let kind = Kind::Model {
                device: id,
                workspace_bytes: footprint.workspace_bytes,
                host_bytes: footprint.host_bytes,
                page_bytes: footprint.page_bytes,
            };
            let need = Need { key, kind, bytes: footprint.weights_bytes };
            Candidate { device, runtime, options, need, footprint }
        });
        Ok(Weights { source, key, candidates: candidates.collect(), checkpoint })
    }
}

impl Weights {
    pub fn gpu_count(&self) -> usize {
        self.candidates.iter().filter(|candidate| candidate.device != Device::Cpu).count()
    }

    /// What a sequence of this length holds on a candidate's device: its pages and a row of logits.
    pub fn sequence_bytes(&self, candidate: &Candidate, tokens: usize) -> u64 {
        let pages_bytes = candidate.footprint.page_bytes.saturating_mul(tokens.div_ceil(PAGE_TOKENS) as u64);
        pages_bytes.saturating_add((self.checkpoint.logits_len() * size_of::<f32>()) as u64)
    }

    /// The least memory with which a candidate's device is worth choosing.
    pub fn least_bytes(&self, candidate: &Candidate) -> u64 {
        let tokens = self.checkpoint.context_tokens().min(LEAST_GPU_TOKENS);
        candidate.need.total_bytes()[candidate.need.device()]
            .saturating_add(self.sequence_bytes(candidate, tokens))
    }

    pub fn on(&self, device: DeviceId) -> &Candidate {
        let candidate = self.candidates.iter().find(|candidate| candidate.need.device() == device);
        candidate.expect("a model is placed on one of its candidates")
    }

    /// On the first of its devices.
    pub fn bench(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        let (checkpoint, &Candidate { ref runtime, options, .. }) = (&self.checkpoint, &self.candidates[0]);
        let prefill_tokens = options.step_tokens - options.step_sequences;
        Ok(match long_tokens {
            None => bench::engine(checkpoint, &**runtime, options, prefill_tokens),
            Some(tokens) => bench::long_context(checkpoint, &**runtime, options, prefill_tokens, tokens),
        }?)
    }

    pub fn limits(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        let Candidate { runtime, options, .. } = &self.candidates[0];
        Ok(bench::limits(&self.checkpoint, &**runtime, *options, long_tokens)?)
    }
}
