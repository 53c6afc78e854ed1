//! One repository's folder in the Hub cache, laid out and locked as `huggingface_hub` does it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// What Bulkhead writes into a `.no_exist` marker. `huggingface_hub` checks only that a marker exists.
const CONFIRMED: &str = "confirmed\n";

/// Where Bulkhead keeps the names of each commit's weight files. Other programs do not look there.
const LISTINGS: &str = ".listings";

/// How deep in a snapshot files are looked for. Repositories have one folder for each quantization.
const MAX_DEPTH: usize = 4;

pub(crate) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

/// The marker in `.no_exist` that says that a commit lacks a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NoExist {
    Confirmed,
    /// The marker is empty. `huggingface_hub` writes such markers, but the first release of Bulkhead also
    /// wrote one after any 404, so the file may exist after all.
    Unconfirmed,
}

/// The right to write one blob, which excludes other threads and processes until it is dropped.
pub(crate) struct BlobLock {
    blob: PathBuf,
    _lock: File,
}

impl Cache {
    pub(crate) fn new(cache: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commit that `revision` stood for when it was last looked up.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_ascii_lowercase());
        }
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        is_commit(commit.trim()).then(|| commit.trim().to_owned())
    }

    /// The write need not be atomic: a reader who finds half a commit ignores it and asks the Hub.
    pub(crate) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        fs::write(create_parents(self.root.join("refs").join(revision))?, commit)
    }

    pub(crate) fn no_exist(&self, commit: &str, file: &str) -> Option<NoExist> {
        let marker = self.no_exist_path(commit, file).metadata().ok()?;
        Some(if marker.len() > 0 { NoExist::Confirmed } else { NoExist::Unconfirmed })
    }

    pub(crate) fn confirm_no_exist(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::write(create_parents(self.no_exist_path(commit, file))?, CONFIRMED)
    }

    pub(crate) fn remove_no_exist(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::remove_file(self.no_exist_path(commit, file))
    }

    /// The weight files that the Hub listed for this commit, if it has been asked.
    pub(crate) fn listing(&self, commit: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.root.join(LISTINGS).join(commit)).ok()?).ok()
    }

    /// The write need not be atomic, since half a listing is not JSON.
    pub(crate) fn set_listing(&self, commit: &str, files: &[String]) -> io::Result<()> {
        fs::write(create_parents(self.root.join(LISTINGS).join(commit))?, serde_json::to_vec(files)?)
    }

    /// The names of the files in a snapshot, as the repository has them.
    pub(crate) fn files(&self, commit: &str) -> Vec<String> {
        let (snapshot, mut files, mut folders) = (self.snapshot(commit), Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in snapshot.join(&folder).read_dir().into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.path().is_file() {
                    files.push(name);
                } else if name.split('/').count() < MAX_DEPTH {
                    folders.push(name + "/");
                }
            }
        }
        files
    }

    /// Waits for anyone else who is downloading this blob.
    pub(crate) fn lock_blob(&self, etag: &str) -> io::Result<BlobLock> {
        let lock = File::create(create_parents(self.locks.join(format!("{etag}.lock")))?)?;
        lock.lock()?;
        Ok(BlobLock { blob: create_parents(self.root.join("blobs").join(etag))?, _lock: lock })
    }

    /// Makes `file` in the snapshot a relative link to a blob.
    pub(crate) fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let link = create_parents(self.snapshot(commit).join(file))?;
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        let to_root = "../".repeat(file.split('/').count() + 1);
        std::os::unix::fs::symlink(format!("{to_root}blobs/{etag}"), link)
    }

    fn no_exist_path(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }
}

impl BlobLock {
    pub(crate) fn is_complete(&self) -> bool {
        self.blob.exists()
    }

    /// Opens the blob's temporary file for appending, with whatever an earlier download left in it.
    pub(crate) fn open_incomplete(&self) -> io::Result<File> {
        File::options().create(true).read(true).append(true).open(self.incomplete_path())
    }

    /// Syncs before it renames, so that even after a power cut a blob is either whole or absent.
    pub(crate) fn complete(&self, incomplete: &File) -> io::Result<()> {
        incomplete.sync_all()?;
        fs::rename(self.incomplete_path(), &self.blob)
    }

    /// Puts the blob's contents at `path` without a link. Only a new blob may be moved there, since other
    /// snapshots may link to an older blob.
    pub(crate) fn store_at(&self, path: PathBuf, is_new: bool) -> io::Result<()> {
        let path = create_parents(path)?;
        if is_new {
            return fs::rename(&self.blob, path);
        }
        fs::copy(&self.blob, self.incomplete_path())?;
        fs::rename(self.incomplete_path(), path)
    }

    fn incomplete_path(&self) -> PathBuf {
        self.blob.with_added_extension("incomplete")
    }
}

pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether joining `name` to a folder gives a path directly inside that folder.
pub(crate) fn is_path_component(name: &str) -> bool {
    (1..=255).contains(&name.len())
        && ![".", ".."].contains(&name)
        && !name.contains(|c: char| c == '/' || c == '\\' || c.is_control())
}

pub(crate) fn is_relative_path(path: &str) -> bool {
    path.split('/').all(is_path_component)
}

fn create_parents(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(path)
}
