//! Finding which files a source needs, and putting each into the cache.

use std::path::{Path, PathBuf};

use bulkhead_checkpoint::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS,
    WEIGHTS_INDEX,
};
use bulkhead_checkpoint::shard_names;

use crate::cache::{Cache, is_plain_name};
use crate::error::Error;
use crate::hub::Hub;
use crate::remote::{Progress, Remote};

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Everything but the weights.
    Tokenizer,
    /// The weights too.
    All,
}

impl Hub {
    /// Returns the folder or the GGUF file that `source` stands for, which is a path already, a Hub id
    /// or `ID:FILE.gguf`. A revision that is in the cache is never looked up again.
    ///
    /// It blocks, so an async caller needs `spawn_blocking`.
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
        let is_id = id.split('/').count() <= 2 && id.split('/').all(is_plain_name) && !id.contains("--");
        if !is_id
            || id.ends_with(".gguf")
            || gguf.is_some_and(|file| !is_plain_name(file) || !file.ends_with(".gguf"))
        {
            return Err(Error::Input(format!(
                "{source:?} is neither a folder nor a Hub id such as \"owner/model\", nor a GGUF file, here or as \"owner/model:file.gguf\""
            )));
        }
        if !revision.split('/').all(is_plain_name) {
            return Err(Error::Input(format!(
                "the revision {revision:?} is not a branch, a tag or a commit"
            )));
        }

        let (cache, remote) = (Cache::new(&self.cache, id), Remote::new(self, id));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let commit = remote.commit(revision, gguf.unwrap_or(CONFIG))?;
                cache.set_commit(revision, &commit).map_err(|cause| remote.failed(CONFIG, &cause))?;
                commit
            }
        };
        let snapshot = Snapshot { folder: cache.snapshot(&commit), cache, remote, commit, progress };
        match gguf {
            Some(file) => snapshot.require(file).map(|()| snapshot.folder.join(file)),
            None => snapshot.complete(self, files),
        }
    }
}

/// One commit of a repository, on its way into the cache.
struct Snapshot<'a> {
    cache: Cache,
    remote: Remote<'a>,
    commit: String,
    folder: PathBuf,
    progress: &'a dyn Fn(Progress<'_>),
}

impl Snapshot<'_> {
    fn complete(self, hub: &Hub, files: Files) -> Result<PathBuf, Error> {
        self.require(CONFIG)?;
        if files == Files::All {
            (hub.check_config)(&self.folder.join(CONFIG)).map_err(|error| {
                // CTranslate2 has a `config.json` of its own.
                if matches!(self.remote.entry(&self.commit, "model.bin"), Ok(Some(_))) {
                    self.remote.lacks(&self.commit, WEIGHTS)
                } else {
                    error.into()
                }
            })?;
        }
        let optional = [TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];
        if let Err(error) = optional.iter().try_for_each(|file| self.get(file).map(drop)) {
            // The tokenizer is fetched after these. So if it is here, another program filled the cache
            // without noting which files do not exist, and that is no reason to need the Hub.
            if !self.folder.join(TOKENIZER).exists() {
                return Err(error);
            }
            tracing::warn!(%error, "going on with the files that are in the cache");
        }
        self.require(TOKENIZER)?;
        if files == Files::All {
            let index = self.folder.join(WEIGHTS_INDEX);
            let is_sharded = !self.folder.join(WEIGHTS).exists() && (index.exists() || !self.get(WEIGHTS)?);
            if is_sharded && !self.get(WEIGHTS_INDEX)? {
                return Err(self.remote.lacks(&self.commit, WEIGHTS));
            }
            if is_sharded {
                shard_names(&index)?.iter().try_for_each(|shard| self.require(shard))?;
            }
        }
        Ok(self.folder)
    }

    fn require(&self, file: &str) -> Result<(), Error> {
        if self.get(file)? { Ok(()) } else { Err(self.remote.lacks(&self.commit, file)) }
    }

    /// Puts a file into the snapshot, or returns false if the repository has none of that name.
    fn get(&self, file: &str) -> Result<bool, Error> {
        if self.folder.join(file).exists() {
            return Ok(true);
        }
        if self.cache.is_known_absent(&self.commit, file) {
            return Ok(false);
        }
        let Some(entry) = self.remote.entry(&self.commit, file)? else {
            // A cache that is read-only only costs this question again.
            let _ = self.cache.set_absent(&self.commit, file);
            return Ok(false);
        };
        let unwritable = |cause: std::io::Error| self.remote.failed(file, &cause);
        if let Some(mut partial) = self.cache.begin_blob(&entry.etag).map_err(unwritable)? {
            self.remote.download(&self.commit, file, &entry, &mut partial.file, self.progress)?;
            partial.finish().map_err(unwritable)?;
        }
        self.cache.link(&self.commit, file, &entry.etag).map_err(unwritable)?;
        Ok(true)
    }
}
