//! Finds a source's files and learns what they would cost, without loading anything.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bulkhead_hub::{Files, Hub, Progress};
use bulkhead_model::Defaults;
use bulkhead_sandbox::TemplateModel;
use bulkhead_scheduler::Key;
use bulkhead_tokenizer::Manifest;
use sha2::{Digest, Sha256};

use super::Weights;
use crate::config::DownloadObserver;
use crate::device::Devices;
use crate::driver::Lexicon;
use crate::{Download, Error, ModelOptions};

#[derive(Clone)]
pub(crate) struct Inspector {
    pub devices: Devices,
    /// Whether models that name no dtype are held in 8 bits.
    pub quantizes: bool,
    pub max_batch_size: usize,
    pub max_total_tokens: Option<usize>,
    pub on_download: Option<DownloadObserver>,
}

/// A checkpoint as it was on disk at one moment.
pub(crate) struct Inspected {
    pub manifest: Manifest,
    pub defaults: Defaults,
    pub tokenizer_key: Key,
    /// The least of the checkpoint's, the model's options' and the engine's.
    pub context_tokens: usize,
    /// An error does not stop tokenizing and rendering.
    pub weights: Result<Arc<Weights>, Error>,
    /// A folder or a GGUF file.
    path: PathBuf,
    fingerprint: [u8; 32],
    template_model: OnceLock<Arc<TemplateModel>>,
    has_begun_warming: AtomicBool,
}

impl Inspector {
    /// Blocks, and downloads whichever of `files` are missing.
    pub fn inspect(&self, options: &ModelOptions, files: Files) -> Result<Inspected, Error> {
        let source = options.source.clone().unwrap_or_default();
        let path = self.fetch(&source, options.revision.as_deref(), files)?;
        let fingerprint = fingerprint(&path);
        let weights = self.inspect_weights(source.clone(), &path, &fingerprint, options).map(Arc::new);
        let model_context_tokens = match &weights {
            Ok(weights) => weights.checkpoint.context_tokens(),
            Err(_) => bulkhead_model::context_tokens(&path)?,
        };
        let (manifest, defaults) = (Manifest::read(&path)?, Defaults::read(&path)?);
        if let Some(tokens) = options.context_tokens.filter(|&tokens| tokens > model_context_tokens) {
            let problem = format!("is {tokens}, but {source} has a context of {model_context_tokens}");
            return Err(Error::invalid("context_tokens", problem));
        }
        let limits = [options.context_tokens, self.max_total_tokens];
        Ok(Inspected {
            // Plugins see the end tokens as part of the vocabulary.
            tokenizer_key: key(&manifest.tokenizer_digest, &manifest.end_tokens),
            context_tokens: limits.into_iter().flatten().fold(model_context_tokens, usize::min),
            weights,
            defaults,
            manifest,
            path,
            fingerprint,
            template_model: OnceLock::new(),
            has_begun_warming: AtomicBool::new(false),
        })
    }

    fn fetch(&self, source: &str, revision: Option<&str>, files: Files) -> Result<PathBuf, Error> {
        let progress = |Progress { file, done_bytes, total_bytes }: Progress<'_>| {
            if let Some(observer) = &self.on_download {
                observer(Download { source, file, done_bytes, total_bytes });
            }
        };
        let hub = Hub { check_config: bulkhead_model::check_config, ..Hub::from_env() };
        let path = hub.fetch(source, revision, files, &progress)?;
        Ok(path.canonicalize().unwrap_or(path))
    }
}

impl Inspected {
    pub fn weights_key(&self) -> Option<Key> {
        self.weights.as_ref().ok().map(|weights| weights.key)
    }

    /// The checkpoint is asked too, since it is stricter and would refuse to load.
    pub fn is_unchanged(&self) -> bool {
        fingerprint(&self.path) == self.fingerprint
            && self.weights.iter().all(|weights| weights.checkpoint.is_unchanged())
    }

    /// Whether the caller is the first to ask, and so should prepare the built-in plugins for this model.
    pub fn begin_warming(&self) -> bool {
        !self.has_begun_warming.swap(true, Ordering::Relaxed)
    }

    /// Lets the next caller of [`begin_warming`](Self::begin_warming) try again.
    pub fn abandon_warming(&self) {
        self.has_begun_warming.store(false, Ordering::Relaxed);
    }

    pub fn template_model(&self, lexicon: &Lexicon) -> Arc<TemplateModel> {
        let describe = || {
            let vocabulary = lexicon.vocabulary();
            let spell = |&token| String::from_utf8_lossy(vocabulary.token_bytes(token)).into_owned();
            Arc::new(TemplateModel {
                chat_template: self.manifest.chat_template.clone(),
                named_tokens: self.manifest.named_tokens.clone(),
                special_tokens: vocabulary.special.iter().map(spell).collect(),
            })
        };
        self.template_model.get_or_init(describe).clone()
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
pub(super) fn key(digest: &[u8], variant: impl std::fmt::Debug) -> Key {
    Key(Sha256::new_with_prefix(digest).chain_update(format!("{variant:?}")).finalize().into())
}
