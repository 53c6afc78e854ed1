//! What an inspection learns of a model's files.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bulkhead_model::{GenerationConfig, PooledOutput};
use bulkhead_sandbox::{ParserModel, TemplateModel};
use bulkhead_scheduler::ResidentId;
use bulkhead_tokenizer::{Manifest, Vocabulary};

use super::adapter::AdapterInfo;
use super::fingerprint::{fingerprint, tokenizer_fingerprint};
use super::weights::WeightsInfo;
use crate::error::{Error, quoted};
use crate::status::Task;

/// A checkpoint as it was on disk at one moment.
pub(crate) struct ModelInfo {
    pub manifest: Manifest,
    pub generation: Arc<GenerationConfig>,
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
    pub(super) parser_model: OnceLock<Arc<ParserModel>>,
    pub(super) has_begun_warming: AtomicBool,
}

impl ModelInfo {
    pub fn weights_id(&self) -> Option<ResidentId> {
        self.weights.as_ref().ok().map(|weights| weights.id)
    }

    pub fn adapter(&self) -> Option<&AdapterInfo> {
        self.weights.as_ref().ok()?.adapter.as_deref()
    }

    /// `None` if the weights are missing or damaged.
    pub fn task(&self) -> Option<Task> {
        Some(match self.weights.as_ref().ok()?.checkpoint.pooling().map(|spec| spec.output) {
            None => Task::Generate,
            Some(PooledOutput::Embedding { .. }) => Task::Embed,
            Some(PooledOutput::Score) => Task::Rerank,
        })
    }

    /// Returns the model, which is known by `name`, unless it is for another task than `wanted`.
    pub fn for_task(self: Arc<Self>, name: &str, wanted: Task) -> Result<Arc<Self>, Error> {
        let kind = |task| match task {
            Task::Generate => "a model that generates text",
            Task::Embed => "an embedding model",
            Task::Rerank => "a reranker",
        };
        let Some(task) = self.task().filter(|&task| task != wanted) else { return Ok(self) };
        Err(Error::invalid(
            "model",
            format!("must be {}, but {} is {}", kind(wanted), quoted(name), kind(task)),
        ))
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
        let uses_plugins = self.task().is_none_or(|task| task == Task::Generate);
        uses_plugins && !self.has_begun_warming.swap(true, Ordering::Relaxed)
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

    pub fn parser_model(&self, vocabulary: &Vocabulary) -> Arc<ParserModel> {
        let describe = || {
            Arc::new(ParserModel {
                special_tokens: self.template_model(vocabulary).special_tokens.clone(),
                response_template_json: self.manifest.response_template.clone(),
            })
        };
        self.parser_model.get_or_init(describe).clone()
    }
}
