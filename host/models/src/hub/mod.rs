//! From a source to local files, by way of the Hugging Face Hub and its standard cache.
//!
//! Files are fetched here and not by `hf-hub`, whose downloads cannot resume or time out.

mod cache;
mod remote;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cache::Cache;
use remote::Remote;

use crate::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS,
    WEIGHTS_INDEX,
};
use crate::{Error, checkpoint, families};

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Everything but the weights.
    Tokenizer,
    /// The weights too.
    All,
}

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// What is on disk.
    pub done_bytes: u64,
    /// What will be.
    pub total_bytes: u64,
}

/// Returns the folder or the GGUF file that `source` stands for, which is a path already, a Hub id
/// or `ID:FILE.gguf`. It blocks, so an async caller needs `spawn_blocking`.
pub fn fetch(
    source: &str,
    revision: Option<&str>,
    files: Files,
    progress: Arc<dyn Fn(Progress<'_>) + Send + Sync>,
) -> Result<PathBuf, Error> {
    Hub::from_env().fetch(source, revision, files, &*progress)
}

/// A Hub, and the cache of what came from it.
#[derive(Clone)]
pub struct Hub {
    /// Its URL.
    pub endpoint: String,
    /// The folder that holds the `models--*` folders.
    pub cache: PathBuf,
    /// For private and gated models.
    pub token: Option<String>,
    /// Whether to make do with the cache.
    pub offline: bool,
    /// How long to wait to hear about a file.
    pub etag_timeout: Duration,
    /// How long to wait for the next bytes of a file.
    pub download_timeout: Duration,
}

impl Hub {
    /// What the `HF_*` variables say, with the defaults of `huggingface_hub`.
    pub fn from_env() -> Hub {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let flag = |name| {
            text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let seconds = |name| {
            Duration::from_secs(text(name).and_then(|value| value.parse::<u32>().ok()).unwrap_or(10).into())
        };
        let path = |name| text(name).map(PathBuf::from);
        // `~/.cache` on every system, as `huggingface_hub` has it.
        let caches =
            path("XDG_CACHE_HOME").unwrap_or_else(|| dirs::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token =
            if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { text("HF_TOKEN").or_else(saved_token) };
        Hub {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: flag("HF_HUB_OFFLINE"),
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }

    /// Like [`fetch`], from this Hub. A revision that is in the cache is never looked up again.
    pub fn fetch(
        &self,
        source: &str,
        revision: Option<&str>,
        files: Files,
        progress: &dyn Fn(Progress<'_>),
    ) -> Result<PathBuf, Error> {
        if Path::new(source).exists() {
            return match revision {
                None => std::path::absolute(source).map_err(|cause| Error::in_file(Path::new(source), cause)),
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
            None => snapshot.complete(files),
        }
    }
}

/// Safe as one component of a path and of a URL.
fn is_plain_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && !name.starts_with('.')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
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
    fn complete(self, files: Files) -> Result<PathBuf, Error> {
        self.require(CONFIG)?;
        if files == Files::All {
            // Better to hear that a model is not supported before its gigabytes than after.
            families::describe(&self.folder.join(CONFIG), &|_| false).map_err(|error| {
                // CTranslate2 has a `config.json` of its own.
                if matches!(self.remote.entry(&self.commit, "model.bin"), Ok(Some(_))) {
                    self.remote.lacks(&self.commit, WEIGHTS)
                } else {
                    error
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
                checkpoint::shard_names(&index)?.iter().try_for_each(|shard| self.require(shard))?;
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
