//! Finds a source's files and learns what they would cost, without loading anything.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bulkhead_models::{Checkpoint, Files, LoadOptions, Manifest, Model, Progress, Runtime, bench};
use bulkhead_sandbox::TemplateModel;
use bulkhead_scheduler::{Key, Kind, Need, Place};
use sha2::{Digest, Sha256};

use crate::config::{DownloadObserver, PREFILL_TOKENS};
use crate::device::Devices;
use crate::driver::Lexicon;
use crate::{Download, Error, ModelOptions, Quantize};

#[derive(Clone)]
pub(crate) struct Inspector {
    pub devices: Devices,
    pub load_options: LoadOptions,
    pub max_total_tokens: Option<usize>,
    pub on_download: Option<DownloadObserver>,
}

/// A checkpoint as it was on disk at one moment.
pub(crate) struct Inspected {
    pub manifest: Manifest,
    pub tokenizer_key: Key,
    /// The least of the checkpoint's, the model's options' and the engine's.
    pub context_tokens: usize,
    /// An error does not stop tokenizing and rendering.
    pub weights: Result<Arc<Weights>, Error>,
    /// A folder or a GGUF file.
    path: PathBuf,
    fingerprint: [u8; 32],
    template_model: OnceLock<Arc<TemplateModel>>,
    warming: OnceLock<()>,
}

pub(crate) struct Weights {
    pub source: String,
    /// Its key is the same for names with the same files, dtype, quantization and device, so they share one copy.
    pub need: Need,
    pub page_bytes: u64,
    pub checkpoint: Checkpoint,
    runtime: Runtime,
    options: LoadOptions,
}

impl Inspector {
    /// Blocks, and downloads whichever of `files` are missing.
    pub fn inspect(&self, options: &ModelOptions, files: Files) -> Result<Inspected, Error> {
        let source = options.source.clone().unwrap_or_default();
        let path = self.fetch(&source, options.revision.as_deref(), files)?;
        let fingerprint = fingerprint(&path);
        let manifest = Manifest::read(&path)?;
        if let Some(tokens) = options.context_tokens.filter(|&tokens| tokens > manifest.context_tokens) {
            let problem = format!("is {tokens}, but {source} has a context of {}", manifest.context_tokens);
            return Err(Error::invalid("context_tokens", problem));
        }
        let limits = [options.context_tokens, self.max_total_tokens];
        Ok(Inspected {
            // Plugins see the end tokens as part of the vocabulary.
            tokenizer_key: key(&manifest.tokenizer_digest, &manifest.end_tokens),
            context_tokens: limits.into_iter().flatten().fold(manifest.context_tokens, usize::min),
            weights: self.weigh(source, &path, &fingerprint, options).map(Arc::new),
            manifest,
            path,
            fingerprint,
            template_model: OnceLock::new(),
            warming: OnceLock::new(),
        })
    }

    fn fetch(&self, source: &str, revision: Option<&str>, files: Files) -> Result<PathBuf, Error> {
        let (observer, name) = (self.on_download.clone(), source.to_owned());
        let progress = Arc::new(move |Progress { file, done_bytes, total_bytes }: Progress<'_>| {
            if let Some(observer) = &observer {
                observer(Download { source: &name, file, done_bytes, total_bytes });
            }
        });
        let path = bulkhead_models::fetch(source, revision, files, progress)?;
        Ok(path.canonicalize().unwrap_or(path))
    }

    fn weigh(
        &self,
        source: String,
        path: &Path,
        fingerprint: &[u8],
        model: &ModelOptions,
    ) -> Result<Weights, Error> {
        let (runtime, place) = self.devices.choose(model.device)?;
        let checkpoint = Checkpoint::open(path)?;
        let dtype = model.dtype.map_or(checkpoint.dtype(), Into::into);
        let q8 = model.quantize == Some(Quantize::Q8) || (self.load_options.q8 && model.dtype.is_none());
        if q8 && !checkpoint.can_quantize() {
            let problem = format!(
                "is not supported for the family of {source}; leave it out, or under --quantize give this model a `dtype`"
            );
            return Err(Error::invalid("quantize", problem));
        }
        let options = LoadOptions { dtype: Some(dtype), q8, ..self.load_options };
        let footprint = checkpoint.footprint(runtime, options);
        let workspace = place.bytes(footprint.workspace_bytes) + Place::Host.bytes(footprint.host_bytes);
        let kind = Kind::Model { place, workspace, page_bytes: footprint.page_bytes };
        Ok(Weights {
            source,
            need: Need { key: key(fingerprint, (options, place)), kind, bytes: footprint.weights_bytes },
            page_bytes: footprint.page_bytes,
            checkpoint,
            runtime: runtime.clone(),
            options,
        })
    }
}

impl Inspected {
    pub fn weights_key(&self) -> Option<Key> {
        self.weights.as_ref().ok().map(|weights| weights.need.key)
    }

    /// The checkpoint is asked too, since it is stricter and would refuse to load.
    pub fn is_unchanged(&self) -> bool {
        fingerprint(&self.path) == self.fingerprint
            && self.weights.iter().all(|weights| weights.checkpoint.is_unchanged())
    }

    /// True the first time only.
    pub fn begin_warming(&self) -> bool {
        self.warming.set(()).is_ok()
    }

    pub fn template_model(&self, lexicon: &Lexicon) -> Arc<TemplateModel> {
        let describe = || {
            let vocabulary = lexicon.vocabulary();
            let spell = |&token| String::from_utf8_lossy(vocabulary.spell(token)).into_owned();
            Arc::new(TemplateModel {
                chat_template: self.manifest.chat_template.clone(),
                named_tokens: self.manifest.named_tokens.clone(),
                special_tokens: vocabulary.special.iter().map(spell).collect(),
            })
        };
        self.template_model.get_or_init(describe).clone()
    }
}

impl Weights {
    pub fn load(&self) -> Result<Model, bulkhead_models::Error> {
        self.checkpoint.load(&self.runtime, self.options)
    }

    pub fn bench(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        let Self { checkpoint, runtime, options, .. } = self;
        Ok(match long_tokens {
            None => bench::engine(checkpoint, runtime, *options, PREFILL_TOKENS),
            Some(tokens) => bench::long_context(checkpoint, runtime, *options, PREFILL_TOKENS, tokens),
        }?)
    }

    pub fn limits(&self, long_tokens: Option<usize>) -> Result<Vec<(String, f64)>, Error> {
        Ok(bench::limits(&self.checkpoint, &self.runtime, self.options, long_tokens)?)
    }
}

/// Changes when one of a checkpoint's files is added, removed, replaced or written to.
fn fingerprint(path: &Path) -> [u8; 32] {
    let matters =
        |path: &PathBuf| path.extension().is_some_and(|e| e == "json" || e == "safetensors" || e == "jinja");
    let files = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut paths: Vec<_> = files.map(|file| file.path()).filter(matters).collect();
    paths.extend(path.is_file().then(|| path.to_owned()));
    paths.sort();
    let stat = |path: &PathBuf| {
        path.metadata().ok().map(|file| (file.len(), file.modified().ok(), file.created().ok()))
    };
    key(&[], paths.iter().map(|path| (path, stat(path))).collect::<Vec<_>>()).0
}

/// Keys live only as long as the process, so `Debug` is stable enough.
fn key(digest: &[u8], variant: impl std::fmt::Debug) -> Key {
    Key(Sha256::new_with_prefix(digest).chain_update(format!("{variant:?}")).finalize().into())
}
