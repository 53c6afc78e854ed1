//! What an inspection learns of a model's files.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bulkhead_model::Defaults;
use bulkhead_sandbox::TemplateModel;
use bulkhead_scheduler::ResidentId;
use bulkhead_tokenizer::{Manifest, TOOL_USE_TEMPLATE, Vocabulary};
use sha2::{Digest, Sha256};

use super::weights::WeightsInfo;
use crate::error::Error;

/// A checkpoint as it was on disk at one moment.
pub(crate) struct ModelInfo {
    pub manifest: Manifest,
    pub defaults: Defaults,
    pub tokenizer_id: ResidentId,
    /// The checkpoint's context, unless the model's options or the engine's settings shorten it.
    pub context_tokens: usize,
    /// Tokenizing and rendering work even if the weights are missing or damaged.
    pub weights: Result<Arc<WeightsInfo>, Error>,
    /// A folder or a GGUF file.
    pub(super) path: PathBuf,
    pub(super) fingerprint: [u8; 32],
    pub(super) tokenizer_fingerprint: [u8; 32],
    pub(super) template_model: OnceLock<Arc<TemplateModel>>,
    pub(super) has_begun_warming: AtomicBool,
}

impl ModelInfo {
    pub fn weights_id(&self) -> Option<ResidentId> {
        self.weights.as_ref().ok().map(|weights| weights.id)
    }

    /// The checkpoint has a stricter check of its own, and would refuse to load if that failed.
    pub fn is_unchanged(&self) -> bool {
        fingerprint(&self.path) == self.fingerprint
            && self.weights.iter().all(|weights| weights.checkpoint.is_unchanged())
    }

    /// Whether the tokenizer could be loaded again, whatever has happened to the other files.
    pub fn is_tokenizer_unchanged(&self) -> bool {
        tokenizer_fingerprint(&self.path) == self.tokenizer_fingerprint
    }

    /// Whether the caller is the first to ask, and so should prepare the built-in plugins for this model.
    pub fn begin_warming(&self) -> bool {
        !self.has_begun_warming.swap(true, Ordering::Relaxed)
    }

    /// Lets the next caller of [`begin_warming`](Self::begin_warming) try again.
    pub fn abandon_warming(&self) {
        self.has_begun_warming.store(false, Ordering::Relaxed);
    }

    pub fn template_model(&self, vocabulary: &Vocabulary) -> Arc<TemplateModel> {
        let describe = || {
            let text = |&token| String::from_utf8_lossy(vocabulary.token_bytes(token)).into_owned();
            Arc::new(TemplateModel {
                chat_template: self.manifest.chat_templates.default.clone(),
                named_tokens: self.manifest.named_tokens.clone(),
                special_tokens: vocabulary.special.iter().map(text).collect(),
            })
        };
        self.template_model.get_or_init(describe).clone()
    }
}

/// Changes when one of a checkpoint's files is added, removed, replaced or written to.
pub(super) fn fingerprint(path: &Path) -> [u8; 32] {
    let matters =
        |path: &PathBuf| path.extension().is_some_and(|e| e == "json" || e == "safetensors" || e == "jinja");
    let files = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut paths: Vec<_> = files.map(|file| file.path()).filter(matters).collect();
    paths.extend(path.is_file().then(|| path.to_owned()));
    paths.push(path.join(TOOL_USE_TEMPLATE));
    paths.sort();
    let stat = |path: &PathBuf| {
        path.metadata().ok().map(|file| (file.len(), file.modified().ok(), file.created().ok()))
    };
    digest(&[], paths.iter().map(|path| (path, stat(path))).collect::<Vec<_>>())
}

pub(super) fn tokenizer_fingerprint(path: &Path) -> [u8; 32] {
    if path.is_file() { fingerprint(path) } else { fingerprint(&path.join("tokenizer.json")) }
}

/// These digests live only as long as the process, so hashing the `Debug` form is stable enough.
pub(super) fn digest(prefix: &[u8], value: impl std::fmt::Debug) -> [u8; 32] {
    Sha256::new_with_prefix(prefix).chain_update(format!("{value:?}")).finalize().into()
}
