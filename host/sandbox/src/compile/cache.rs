//! Compiled plugins on disk, named by key and limited in total size.
//!
//! A file is wasmtime's machine code followed by a trailer of [`Metadata`]. The server runs what it
//! finds here, so the folder must be private, and a file is never changed once it has its name.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use wasmtime::Engine;
use wasmtime::component::Component;

use super::protocol::Metadata;
use crate::digest::{CacheKey, hex};
use crate::error::Error;

/// The trailer is JSON, padded with spaces to this size.
const TRAILER_BYTES: usize = 256;
/// How many artifacts are kept open. Each holds a file descriptor.
const MAX_OPEN: usize = 128;
const EXTENSION: &str = "cwasm";
const TEMP_PREFIX: &str = ".tmp";
/// An unfinished file this old was left by a server that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(super) struct Cache {
    dir: PathBuf,
    limit_bytes: u64,
    /// The most recently used is first.
    open: Mutex<VecDeque<Arc<Artifact>>>,
}

/// A finished job's file. It is held open, so it can be loaded even after the cache has deleted it.
pub(crate) struct Artifact {
    pub(crate) key: CacheKey,
    pub(crate) metadata: Metadata,
    pub(crate) size_bytes: u64,
    /// Only for messages, since the file may have been deleted.
    pub(crate) path: PathBuf,
    file: File,
}

impl Artifact {
    #[expect(unsafe_code, reason = "wasmtime must trust machine code that it loads")]
    pub(crate) fn load(&self, engine: &Engine) -> wasmtime::Result<Component> {
        let descriptors = if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" };
        let path = format!("{descriptors}/{}", self.file.as_raw_fd());
        // SAFETY: only `Cache` makes an `Artifact`, from a folder that `Cache::open` found no other
        // user can write to. Its files are wasmtime's own output, synced before they are renamed
        // into place and never written again.
        unsafe { Component::deserialize_file(engine, path) }
    }
}

impl Cache {
    pub(super) fn open(dir: &Path, limit_bytes: u64) -> Result<Cache, Error> {
        create_private(dir).map_err(Error::io("create", dir))?;
        // Symbolic links are resolved once, so that changing one later cannot redirect the cache.
        let dir = dir.canonicalize().map_err(Error::io("open", dir))?;
        // A new file's owner is this process's user, and creating the file proves that it can write here.
        let owners = || Ok((fs::metadata(&dir)?, tempfile::tempfile_in(&dir)?.metadata()?.uid()));
        let (folder, our_uid) = owners().map_err(Error::io("write to", &dir))?;
        if folder.uid() != our_uid || folder.mode() & 0o022 != 0 {
            return Err(Error::Invalid(format!(
                "another user can write to {}, from which the server loads machine code; \
                 make it yours with mode 700, or choose another cache folder",
                dir.display()
            )));
        }
        let cache = Cache { dir, limit_bytes, open: Mutex::default() };
        cache.trim().map_err(Error::io("list", &cache.dir))?;
        Ok(cache)
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Looks among the open files, without touching the disk.
    pub(super) fn get_open(&self, key: &CacheKey) -> Option<Arc<Artifact>> {
        let mut open = self.open.lock();
        let index = open.iter().position(|artifact| artifact.key == *key)?;
        let artifact = open.remove(index)?;
        open.push_front(artifact.clone());
        Some(artifact)
    }

    /// Looks on disk. A file whose trailer is missing, or is not `plausible`, is logged and is a miss.
    pub(super) fn get_from_disk(
        &self,
        key: &CacheKey,
        plausible: impl FnOnce(&Metadata) -> bool,
    ) -> Option<Arc<Artifact>> {
        let path = self.path(key);
        let file = File::open(&path).ok()?;
        let size_bytes = file.metadata().ok()?.len();
        let Some(metadata) = read_trailer(&file, size_bytes).filter(plausible) else {
            tracing::warn!(?path, "a compiled plugin is damaged or over the limits, and is compiled again");
            return None;
        };
        _ = file.set_modified(SystemTime::now());
        Some(self.keep_open(Artifact { key: *key, metadata, size_bytes, path, file }))
    }

    pub(super) fn new_file(&self) -> io::Result<NamedTempFile> {
        // The folder may have been deleted since the server started.
        create_private(&self.dir)?;
        tempfile::Builder::new().prefix(TEMP_PREFIX).append(true).tempfile_in(&self.dir)
    }

    pub(super) fn insert(
        &self,
        key: CacheKey,
        mut file: NamedTempFile,
        metadata: Metadata,
    ) -> io::Result<Arc<Artifact>> {
        file.write_all(format!("{:TRAILER_BYTES$}", serde_json::to_string(&metadata)?).as_bytes())?;
        file.as_file().sync_all()?;
        let read_only = File::open(file.path())?;
        file.persist(self.path(&key))?;
        let artifact = self.keep_open(Artifact {
            key,
            metadata,
            size_bytes: read_only.metadata()?.len(),
            path: self.path(&key),
            file: read_only,
        });
        self.trim()?;
        Ok(artifact)
    }

    fn keep_open(&self, artifact: Artifact) -> Arc<Artifact> {
        let (mut open, artifact) = (self.open.lock(), Arc::new(artifact));
        open.retain(|other| other.key != artifact.key);
        open.push_front(artifact.clone());
        open.truncate(MAX_OPEN);
        artifact
    }

    /// Deletes the least recently used files until the rest fit.
    fn trim(&self) -> io::Result<()> {
        let in_use: Vec<_> = self.open.lock().iter().map(|artifact| self.path(&artifact.key)).collect();
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.dir)?.flatten() {
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
            let age = metadata.modified()?.elapsed().unwrap_or_default();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                let rank = in_use.iter().position(|used| *used == path).unwrap_or(MAX_OPEN);
                files.push((rank, age, metadata.len().max(metadata.blocks() * 512), path));
            } else if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX) && age > ABANDONED_AFTER {
                _ = fs::remove_file(path);
            }
        }
        files.sort();
        let mut available_bytes = self.limit_bytes;
        for (rank, _, size_bytes, path) in files {
            if size_bytes <= available_bytes {
                available_bytes -= size_bytes;
                continue;
            }
            _ = fs::remove_file(&path);
            // The most recently used artifact stays open even if it alone is over the limit. Otherwise
            // every request would compile it again.
            if rank > 0 {
                self.open.lock().retain(|artifact| self.path(&artifact.key) != path);
            }
        }
        Ok(())
    }

    fn path(&self, key: &CacheKey) -> PathBuf {
        self.dir.join(hex(key)).with_extension(EXTENSION)
    }
}

fn read_trailer(file: &File, size_bytes: u64) -> Option<Metadata> {
    let mut trailer = [0; TRAILER_BYTES];
    file.read_exact_at(&mut trailer, size_bytes.checked_sub(TRAILER_BYTES as u64)?).ok()?;
    serde_json::from_slice(&trailer).ok()
}

fn create_private(dir: &Path) -> io::Result<()> {
    dir.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::compile::Job;
    use crate::damage::{damage, seeded};
    use crate::init::Init;
    use crate::limits::Limits;
    use crate::plugin::{Code, Kind, Plugin};

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_trailer_is_a_miss_or_fits_its_job(damage in damage(), keeps_its_size: bool) {
            let folder = tempfile::tempdir().unwrap();
            let cache = Cache::open(&folder.path().join("plugins"), 1 << 20).unwrap();
            let plugin = Plugin::new("p", Kind::Router, Code::builtin(b"").into(), "{}", Limits::default());
            let job = Job::snapshot(&plugin, Init::Router);
            let get = |key| cache.get_from_disk(key, |metadata| job.could_yield(metadata));

            let (sound, victim) = ([1; 32], [2; 32]);
            let json = br#"{"kind":"router","is_snapshot":true,"memory_bytes":1114112}"#;
            let write = |key, mut trailer: Vec<u8>, is_padded| {
                if is_padded {
                    trailer.resize(TRAILER_BYTES, b' ');
                }
                fs::write(cache.path(key), [b"machine code".as_slice(), &trailer].concat()).unwrap();
            };
            write(&sound, json.into(), true);
            write(&victim, damage.apply(json), keeps_its_size);

            if let Some(artifact) = get(&victim) {
                prop_assert_eq!(artifact.metadata.kind, Kind::Router);
                prop_assert!(artifact.metadata.memory_bytes <= Limits::default().compile_memory_bytes);
            }
            prop_assert_eq!(get(&sound).unwrap().metadata.memory_bytes, 1114112);
        }
    }
}
