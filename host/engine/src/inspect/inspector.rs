//! Downloads a model if need be, and reads its settings and the headers of its weights.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bulkhead_checkpoint::files::MODULES;
use bulkhead_hub::{Files, Hub, Progress};
use bulkhead_model::{
    Checkpoint, DType, GenerationConfig, LoadOptions, PooledOutput, Runtime, adapter_base_name,
};
use bulkhead_scheduler::{DeviceId, ResidentId, ResidentKind, ResidentSpec};
use bulkhead_tokenizer::Manifest;
use parking_lot::Mutex;

use super::adapter::AdapterInfo;
use super::fingerprint::{canonical, digest, fingerprint, tokenizer_fingerprint};
use super::model::ModelInfo;
use super::weights::{Candidate, WeightsInfo, kv_spec, step_cost};
use crate::config::{Config, Download, DownloadObserver};
use crate::device::Device;
use crate::devices::{Devices, GPU_PREFILL_TOKENS};
use crate::error::Error;
use crate::model_options::{ModelOptions, Quantize};
use crate::setting::Setting;

/// A step of a model that only encodes holds at least this many tokens, which is the longest input of most. Such
/// models are small, so the step is still short.
const MIN_ENCODER_STEP_TOKENS: usize = 512;

pub(crate) struct Inspector {
    pub devices: Devices,
    /// Whether models that name no dtype are held in 8 bits.
    quantizes: bool,
    max_batch_size: usize,
    max_total_tokens: Option<usize>,
    on_download: Option<DownloadObserver>,
}

impl Inspector {
    /// Opens the devices too, since what a model costs depends on its device.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self {
            devices: Devices::open(config)?,
            quantizes: config.quantize == Some(Quantize::Q8),
            max_batch_size: config.max_batch_size,
            max_total_tokens: config.max_total_tokens,
            on_download: config.on_download.clone(),
        })
    }

    /// Blocks, and downloads whichever of `files` are missing.
    pub fn inspect(&self, options: &ModelOptions, files: Files) -> Result<ModelInfo, Error> {
        let (source, revision) = (options.source.as_deref().unwrap_or_default(), options.revision.as_deref());
        let hub = Hub { check_config: bulkhead_model::check_config, ..Hub::from_env() };
        let path = hub.fetch(source, revision, files, &self.progress_of(source))?;
        // An adapter is nothing but weights, so it is downloaded only when the base's are.
        self.inspect_path(options, path, &Hub { offline: hub.offline || files != Files::All, ..hub })
    }

    /// The base that an adapter names. This blocks, and downloads the adapter.
    pub fn adapter_base(&self, source: &str) -> Result<Option<String>, Error> {
        let folder = Hub::from_env().fetch_adapter(source, &self.progress_of(source));
        let base = folder.map_err(Error::from).and_then(|folder| Ok(adapter_base_name(&folder)?));
        base.map_err(|error| error.at("adapter"))
    }

    /// Blocks, and fails if the model's files have not been downloaded.
    pub fn inspect_offline(&self, options: &ModelOptions) -> Result<ModelInfo, Error> {
        let (hub, source) = (Hub { offline: true, ..Hub::from_env() }, options.source.as_deref());
        let path =
            hub.fetch(source.unwrap_or_default(), options.revision.as_deref(), Files::Tokenizer, &|_| ())?;
        self.inspect_path(options, path, &hub)
    }

    /// The base is at `path`, and its adapter comes from `hub`.
    fn inspect_path(&self, options: &ModelOptions, path: PathBuf, hub: &Hub) -> Result<ModelInfo, Error> {
        let source = options.source.clone().unwrap_or_default();
        let path = canonical(path);
        let (fingerprint, tokenizer_fingerprint) = (fingerprint(&path), tokenizer_fingerprint(&path));
        let weights = self.inspect_weights(source.clone(), &path, &fingerprint, options).and_then(|base| {
            let adapter = options.adapter.as_ref().map(|source| self.inspect_adapter(source, &base, hub));
            let adapter = adapter.transpose().map_err(|error| error.at("adapter"))?.map(Arc::new);
            Ok(Arc::new(WeightsInfo { adapter, ..base }))
        });
        let model_context_tokens = match &weights {
            Ok(weights) => weights.checkpoint.context_tokens(),
            // If this is no model at all, such as an adapter's folder, the checkpoint's error says more.
            Err(error) => bulkhead_model::context_tokens(&path).map_err(|_| error.clone())?,
        };
        let manifest = Manifest::read(&path)?;
        let adapter = weights.as_ref().ok().and_then(|weights| weights.adapter.as_ref());
        if let Some(adapter) = adapter.filter(|_| options.template.is_none()) {
            adapter.warn_of_own_template(&manifest.chat_templates);
        }
        let logits_len = weights.as_ref().map_or(usize::MAX, |weights| weights.checkpoint.logits_len());
        if let Some(tokens) = options.context_tokens.filter(|&tokens| tokens > model_context_tokens) {
            let problem = format!("is {tokens}, but {source} has a context of {model_context_tokens}");
            return Err(Error::invalid("context_tokens", problem));
        }
        let limits = [options.context_tokens, self.max_total_tokens];
        Ok(ModelInfo {
            // Plugins see the end tokens as part of the vocabulary.
            tokenizer_id: ResidentId(digest(&manifest.tokenizer_digest, &manifest.end_tokens)),
            context_tokens: limits.into_iter().flatten().fold(model_context_tokens, usize::min),
            weights,
            generation: Arc::new(GenerationConfig::read(&path, logits_len)),
            manifest,
            path,
            fingerprint,
            tokenizer_fingerprint,
            template_model: OnceLock::new(),
            parser_model: OnceLock::new(),
            has_begun_warming: false.into(),
        })
    }

    fn progress_of(&self, source: &str) -> impl Fn(Progress<'_>) {
        move |Progress { file, done_bytes, total_bytes }| {
            if let Some(observer) = &self.on_download {
                observer(Download { source, file, done_bytes, total_bytes });
            }
        }
    }

    fn inspect_adapter(&self, source: &str, base: &WeightsInfo, hub: &Hub) -> Result<AdapterInfo, Error> {
        AdapterInfo::inspect(source, &canonical(hub.fetch_adapter(source, &self.progress_of(source))?), base)
    }

    /// Checks a checkpoint, and works out what it would take on each device that it may go to.
    fn inspect_weights(
        &self,
        source: String,
        path: &Path,
        fingerprint: &[u8],
        model: &ModelOptions,
    ) -> Result<WeightsInfo, Error> {
        let device = model.device.unwrap_or_default();
        let mut gpus = self.devices.gpus_for(device)?;
        let checkpoint = Checkpoint::open(path)?;
        let embeds = checkpoint.pooling().is_some_and(|spec| spec.output != PooledOutput::Score);
        if embeds && !path.join(MODULES).exists() {
            // `transformers` leaves that file out of the cache, and out of the folders that it saves.
            tracing::warn!(
                model = source,
                "the model has no {MODULES}, so its vectors are means, not normalized"
            );
        }
        let dtype = model.dtype.map_or_else(|| default_dtype(&checkpoint), Into::into);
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
            devices.push((
                DeviceId::HOST,
                Device::Cpu,
                self.devices.cpu.clone(),
                self.devices.cpu_prefill_tokens.clone(),
            ));
        }

        let device_ids: Vec<_> = devices.iter().map(|&(id, ..)| id).collect();
        let resident_id = ResidentId(digest(fingerprint, (dtype, q8, device_ids)));
        let candidates = devices.into_iter().map(|(id, device, runtime, prefill_tokens)| {
            let step_sequences = self.max_batch_size;
            let least_tokens = if checkpoint.only_encodes() { MIN_ENCODER_STEP_TOKENS } else { 0 };
            let chunk_tokens = least_tokens.max(*prefill_tokens.end());
            let step_tokens = step_sequences + chunk_tokens;
            let options = LoadOptions { dtype: Some(dtype), q8, step_tokens, step_sequences };
            let footprint = checkpoint.footprint(&*runtime, options);
            let kind = ResidentKind::Model {
                device: id,
                workspace_bytes: footprint.workspace_bytes,
                host_bytes: footprint.host_bytes,
                kv: kv_spec(&checkpoint, &footprint, chunk_tokens),
                step_cost: step_cost(&checkpoint, &footprint, &*runtime, device),
            };
            let resident = ResidentSpec { id: resident_id, kind, bytes: footprint.weights_bytes };
            Candidate { device, runtime, options, resident, footprint }
        });
        Ok(WeightsInfo {
            source,
            id: resident_id,
            candidates: candidates.collect(),
            checkpoint,
            adapter: None,
            pooling_places: Mutex::default(),
        })
    }
}

/// Most encoders are published in `f32`. In bf16 they take half the memory and run up to twice as fast, and their
/// vectors hardly move.
fn default_dtype(checkpoint: &Checkpoint) -> DType {
    match checkpoint.dtype() {
        DType::F32 if checkpoint.only_encodes() => DType::Bf16,
        dtype => dtype,
    }
}
