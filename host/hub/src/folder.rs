//! Works out which files a checkpoint folder needs, and fetches no others.

use std::path::PathBuf;

use bulkhead_checkpoint::files::{
    ADDED_TOKENS, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, CONFIG, GENERATION_CONFIG, INDEX_SUFFIX, MERGES,
    MODULES, SENTENCE_TRANSFORMERS_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, TOOL_USE_TEMPLATE,
    TRANSFORMER_CONFIG, VOCAB, VOCABULARY_FILES, WEIGHT_FILES, WEIGHTS,
};
use bulkhead_checkpoint::{Module, shard_names};

use crate::error::Error;
use crate::repository::Attempts;
use crate::snapshot::Snapshot;

/// The files that a model can do without, each with the newer file that makes it needless.
const OPTIONAL_FILES: [(&str, Option<&str>); 8] = [
    (TOKENIZER_CONFIG, None),
    (GENERATION_CONFIG, None),
    (SPECIAL_TOKENS, None),
    (CHAT_TEMPLATE, None),
    (TOOL_USE_TEMPLATE, None),
    (CHAT_TEMPLATE_JSON, Some(CHAT_TEMPLATE)),
    (TOKENIZER, None),
    (ADDED_TOKENS, Some(TOKENIZER)),
];

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Everything but the weights.
    Tokenizer,
    /// Every file, with the weights.
    All,
}

impl Snapshot<'_> {
    pub fn fetch_folder(&self, files: Files) -> Result<PathBuf, Error> {
        self.require(CONFIG)?;
        // These say what the model is for, which decides whether its class is supported.
        let is_reachable = self.fetch_optional(files, |attempts| self.fetch_modules(attempts))?;
        if files == Files::All {
            (self.hub.check_config)(&self.folder.join(CONFIG)).map_err(|error| {
                // CTranslate2 has a `config.json` of its own, and naming that format helps more.
                if self.is_on_hub("model.bin") { self.missing_file_error(WEIGHTS) } else { error.into() }
            })?;
        }
        if is_reachable {
            self.fetch_optional(files, |attempts| self.fetch_optional_files(attempts))?;
        }
        if self.require_one_of(&VOCABULARY_FILES)? == VOCAB {
            self.require(MERGES)?;
        }
        if files == Files::All {
            self.fetch_weights()?;
        }
        Ok(self.folder.clone())
    }

    /// The cache cannot always tell a file that the repository lacks from a file that was never fetched.
    /// So the Hub is asked, but a model whose required files are cached neither fails nor waits for retries.
    ///
    /// Returns whether `fetch` ran to its end.
    fn fetch_optional(
        &self,
        files: Files,
        fetch: impl Fn(Attempts) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        if self.hub.offline {
            return Ok(false);
        }
        let is_usable =
            self.has_any(&VOCABULARY_FILES) && (files == Files::Tokenizer || self.has_any(&WEIGHT_FILES));
        match fetch(if is_usable { Attempts::One } else { Attempts::Several }) {
            Err(error) if is_usable => {
                tracing::warn!(%error, "going on with the files that are in the cache; HF_HUB_OFFLINE=1 skips this check");
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    fn fetch_optional_files(&self, attempts: Attempts) -> Result<(), Error> {
        let mut wanted = OPTIONAL_FILES.iter().filter(|(_, newer)| !self.has_any(newer.as_slice()));
        wanted.try_for_each(|(file, _)| self.fetch_file(file, attempts).map(drop))
    }

    /// Fetches the settings of sentence-transformers, if it saved the model.
    fn fetch_modules(&self, attempts: Attempts) -> Result<(), Error> {
        if !self.fetch_file(MODULES, attempts)? {
            return Ok(());
        }
        let pooling = Module::read_all(&self.folder)?.iter().find_map(Module::pooling_config);
        let mut wanted =
            pooling.as_deref().into_iter().chain([TRANSFORMER_CONFIG, SENTENCE_TRANSFORMERS_CONFIG]);
        wanted.try_for_each(|file| self.fetch_file(file, attempts).map(drop))
    }

    fn has_any(&self, files: &[&str]) -> bool {
        files.iter().any(|file| self.is_cached(file))
    }

    fn fetch_weights(&self) -> Result<(), Error> {
        let file = self.require_one_of(&WEIGHT_FILES)?;
        if !file.ends_with(INDEX_SUFFIX) {
            return Ok(());
        }
        shard_names(&self.folder.join(file))?.iter().try_for_each(|shard| self.require(shard))
    }

    /// Returns the first of `files` that is in the cache, or else fetches the first that the repository has.
    pub fn require_one_of(&self, files: &[&'static str]) -> Result<&'static str, Error> {
        if let Some(file) = files.iter().find(|file| self.is_cached(file)) {
            return Ok(file);
        }
        for file in files {
            if self.fetch_file(file, Attempts::Several)? {
                return Ok(file);
            }
        }
        Err(self.missing_file_error(files[0]))
    }
}
