//! One repository's part of the Hub cache, laid out and locked as `huggingface_hub` does it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

/// A blob that is being downloaded, which no other thread or process is writing.
pub(super) struct Partial {
    /// Open for appending, with whatever an earlier attempt left.
    pub file: File,
    blob: PathBuf,
    _lock: File,
}

impl Cache {
    pub(super) fn new(cache: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        is_commit(commit.trim()).then(|| commit.trim().to_owned())
    }

    /// Whoever reads this half-written sees no commit, and asks the Hub.
    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        fs::write(with_parents(self.root.join("refs").join(revision))?, commit)
    }

    pub(super) fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub(super) fn set_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::write(with_parents(self.absence(commit, file))?, "")
    }

    /// Waits for anyone who is downloading this blob, and returns `None` if it is then complete.
    pub(super) fn begin_blob(&self, etag: &str) -> io::Result<Option<Partial>> {
        let lock = File::create(with_parents(self.locks.join(format!("{etag}.lock")))?)?;
        lock.lock()?;
        let blob = with_parents(self.root.join("blobs").join(etag))?;
        if blob.exists() {
            return Ok(None);
        }
        let file = File::options().create(true).read(true).append(true).open(incomplete(&blob))?;
        Ok(Some(Partial { file, blob, _lock: lock }))
    }

    pub(super) fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let (link, blob) =
            (with_parents(self.snapshot(commit).join(file))?, Path::new("../../blobs").join(etag));
        match std::os::unix::fs::symlink(blob, &link) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists && link.exists() => Ok(()),
            result => result,
        }
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }
}

impl Partial {
    /// Only a whole file ever has a blob's name, even after a power cut.
    pub(super) fn finish(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(incomplete(&self.blob), &self.blob)
    }
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn incomplete(blob: &Path) -> PathBuf {
    blob.with_added_extension("incomplete")
}

fn with_parents(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(path)
}

/// Safe as one component of a path and of a URL.
pub(super) fn is_plain_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && !name.starts_with('.')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
