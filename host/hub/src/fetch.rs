//! Works out which files a model needs, and puts each of them into the cache.

use std::path::{Path, PathBuf};

use bulkhead_checkpoint::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, TOOL_USE_TEMPLATE,
    WEIGHTS, WEIGHTS_INDEX,
};
use bulkhead_checkpoint::{foreign, shard_names};

use crate::cache::{Cache, NoExist, is_path_component};
use crate::error::Error;
use crate::hub::Hub;
use crate::repository::{Attempts, FileMetadata, Lookup, Progress, Repository};

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Everything but the weights.
    Tokenizer,
    /// Every file, with the weights.
    All,
}

impl Hub {
    /// Returns the folder or the GGUF file that `source` stands for. A source is a local path, a Hub id or
    /// `ID:FILE.gguf`. A branch or tag that is in the cache keeps the commit that it had then.
    ///
    /// This function blocks, so an async caller needs `spawn_blocking`.
    pub fn fetch(
        &self,
        source: &str,
        revision: Option<&str>,
        files: Files,
        progress: &dyn Fn(Progress<'_>),
    ) -> Result<PathBuf, Error> {
        if Path::new(source).exists() {
            return match revision {
                None => std::path::absolute(source)
                    .map_err(|cause| bulkhead_checkpoint::Error::in_file(Path::new(source), cause).into()),
                Some(revision) => Err(Error::Input(format!(
                    "{source} is a folder or a file, so it has no revision {revision:?}"
                ))),
            };
        }
        let revision = revision.unwrap_or("main");
        let (id, gguf) = source.split_once(':').map_or((source, None), |(id, file)| (id, Some(file)));
        let is_gguf_path = |file: &str| is_relative_path(file) && file.ends_with(".gguf");
        if !is_repository_id(id) || !gguf.is_none_or(is_gguf_path) {
            return Err(Error::Input(format!(
                "{source:?} is neither a folder nor a Hub id such as \"owner/model\", nor a GGUF file, here or as \"owner/model:file.gguf\""
            )));
        }
        if !is_relative_path(revision) {
            return Err(Error::Input(format!(
                "the revision {revision:?} is not a branch, a tag or a commit"
            )));
        }

        let (cache, repository) = (Cache::new(&self.cache, id), Repository::new(self, id));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let file = gguf.unwrap_or(CONFIG);
                let Lookup::Found(FileMetadata { commit, .. }) =
                    repository.look_up(revision, file, Attempts::Several)?
                else {
                    return Err(Error::Input(format!(
                        "{id} is not a folder, and the Hub has no {file} for it at the revision {revision}"
                    )));
                };
                cache
                    .set_commit(revision, &commit)
                    .map_err(|cause| repository.download_error(file, cause))?;
                commit
            }
        };
        let folder = cache.snapshot(&commit);
        let snapshot = Snapshot { hub: self, cache, repository, commit, folder, progress };
        match gguf {
            Some(file) => snapshot.require(file).map(|()| snapshot.folder.join(file)),
            None => snapshot.fetch_model(files).map(|()| snapshot.folder),
        }
    }
}

fn is_repository_id(id: &str) -> bool {
    let is_name = |name: &str| {
        (1..=128).contains(&name.len())
            && !name.starts_with('.')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    // The cache writes the slash as `--`, so an id with `--` could collide with another.
    id.split('/').count() <= 2 && id.split('/').all(is_name) && !id.contains("--") && !id.ends_with(".gguf")
}

fn is_relative_path(path: &str) -> bool {
    path.split('/').all(is_path_component)
}

/// One commit of a repository, and its folder in the cache.
struct Snapshot<'a> {
    hub: &'a Hub,
    cache: Cache,
    repository: Repository<'a>,
    commit: String,
    folder: PathBuf,
    progress: &'a dyn Fn(Progress<'_>),
}

impl Snapshot<'_> {
    fn fetch_model(&self, files: Files) -> Result<(), Error> {
        self.require(CONFIG)?;
        if files == Files::All {
            (self.hub.check_config)(&self.folder.join(CONFIG)).map_err(|error| {
                // CTranslate2 has a `config.json` of its own, and naming that format helps more.
                if self.is_on_hub("model.bin") { self.missing_file_error(WEIGHTS) } else { error.into() }
            })?;
        }
        if !self.hub.offline {
            self.fetch_optional_files(files)?;
        }
        self.require(TOKENIZER)?;
        if files == Files::All { self.fetch_weights() } else { Ok(()) }
    }

    /// The cache cannot always tell a file that the repository lacks from a file that was never fetched.
    /// So the Hub is asked, but a model whose required files are cached neither fails nor waits for retries.
    fn fetch_optional_files(&self, files: Files) -> Result<(), Error> {
        let has_weights = self.is_cached(WEIGHTS) || self.is_cached(WEIGHTS_INDEX);
        let is_usable = self.is_cached(TOKENIZER) && (files == Files::Tokenizer || has_weights);
        let attempts = if is_usable { Attempts::One } else { Attempts::Several };
        let optional =
            [TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOOL_USE_TEMPLATE];
        match optional.iter().try_for_each(|file| self.fetch_file(file, attempts).map(drop)) {
            Err(error) if is_usable => {
                tracing::warn!(%error, "going on with the files that are in the cache; HF_HUB_OFFLINE=1 skips this check");
                Ok(())
            }
            result => result,
        }
    }

    fn fetch_weights(&self) -> Result<(), Error> {
        let is_known_sharded = self.is_cached(WEIGHTS_INDEX) && !self.is_cached(WEIGHTS);
        if !is_known_sharded && self.fetch_file(WEIGHTS, Attempts::Several)? {
            return Ok(());
        }
        if !self.fetch_file(WEIGHTS_INDEX, Attempts::Several)? {
            return Err(self.missing_file_error(WEIGHTS));
        }
        shard_names(&self.folder.join(WEIGHTS_INDEX))?.iter().try_for_each(|shard| self.require(shard))
    }

    fn require(&self, file: &str) -> Result<(), Error> {
        if self.fetch_file(file, Attempts::Several)? { Ok(()) } else { Err(self.missing_file_error(file)) }
    }

    /// Puts a file into the snapshot, or returns false if the repository has no such file.
    fn fetch_file(&self, file: &str, attempts: Attempts) -> Result<bool, Error> {
        if self.is_cached(file) {
            return Ok(true);
        }
        let marker = self.cache.no_exist(&self.commit, file);
        if marker == Some(NoExist::Confirmed) {
            return Ok(false);
        }
        // Errors in writing a marker are ignored: a read-only cache only means asking the Hub again.
        match self.repository.look_up(&self.commit, file, attempts)? {
            Lookup::Found(metadata) => {
                // `transformers` would go on believing a wrong marker.
                _ = self.cache.remove_no_exist(&self.commit, file);
                self.download(file, &metadata).map(|()| true)
            }
            Lookup::UnexplainedNotFound if marker.is_none() => Ok(false),
            // A 404 that agrees with an earlier marker is no passing fault.
            Lookup::EntryNotFound | Lookup::UnexplainedNotFound => {
                _ = self.cache.confirm_no_exist(&self.commit, file);
                Ok(false)
            }
        }
    }

    fn download(&self, file: &str, metadata: &FileMetadata) -> Result<(), Error> {
        let cache_error = |cause: std::io::Error| self.repository.download_error(file, cause);
        let blob = self.cache.lock_blob(&metadata.etag).map_err(cache_error)?;
        // Whoever held the lock before may have fetched the file.
        if self.is_cached(file) {
            return Ok(());
        }
        let is_new = !blob.is_complete();
        if is_new {
            let mut incomplete = blob.open_incomplete().map_err(cache_error)?;
            self.repository.download(&self.commit, file, metadata, &mut incomplete, self.progress)?;
            blob.complete(&incomplete).map_err(cache_error)?;
        }
        // Some file systems, such as SMB shares and mounted buckets, have no symbolic links.
        if self.hub.symlinks && self.cache.link(&self.commit, file, &metadata.etag).is_ok() {
            return Ok(());
        }
        blob.store_at(self.folder.join(file), is_new).map_err(cache_error)
    }

    fn is_cached(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    fn is_on_hub(&self, file: &str) -> bool {
        matches!(self.repository.look_up(&self.commit, file, Attempts::One), Ok(Lookup::Found(_)))
    }

    fn missing_file_error(&self, file: &str) -> Error {
        let cause = foreign::explain(file, |other| self.is_on_hub(other));
        let cause = cause.unwrap_or_else(|| format!("the revision is {}", self.commit));
        Error::Input(format!("the Hub's {} has no {file}, which Bulkhead needs: {cause}", self.repository.id))
    }
}
