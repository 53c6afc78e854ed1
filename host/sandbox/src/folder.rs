//! A folder of small files that several servers may share, on one machine or over NFS.
//!
//! Writers take turns by a lock that the kernel drops when its holder dies. Every file appears by
//! rename, so a reader needs no lock and the folder is whole whenever a process is killed. Nothing
//! depends on clocks or on notifications, which do not cross a network.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Error;

const LOCK: &str = ".lock";
const TEMP_PREFIX: &str = ".tmp";

/// Reads a shared folder. Its files are named relative to it.
#[derive(Clone)]
pub struct Folder(PathBuf);

/// The turn to change a [`Folder`], which ends when this is dropped.
pub struct Writer {
    folder: Folder,
    _lock: File,
}

impl Folder {
    /// Creates it if it is missing.
    pub fn open(path: PathBuf) -> Result<Folder, Error> {
        fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        Ok(Folder(path))
    }

    /// Where a file is, for messages.
    pub fn path(&self, file: &str) -> PathBuf {
        self.0.join(file)
    }

    /// The names of the files in a subfolder, or with `""` in this one.
    pub fn list(&self, subfolder: &str) -> Result<Vec<String>, Error> {
        let path = self.path(subfolder);
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(&path).and_then(|entries| entries.map(name).collect()).map_err(Error::io("list", &path))
    }

    /// Opens what the name stands for now.
    pub fn open_file(&self, file: &str) -> io::Result<File> {
        let path = self.path(file);
        // An NFS client remembers names, even missing ones, until it sees that their folder has
        // changed. Opening the folder makes it look.
        File::open(parent(&path)).and_then(|_| File::open(&path))
    }

    /// A file's bytes, or `None` if there is no such file.
    pub fn read(&self, file: &str) -> io::Result<Option<Vec<u8>>> {
        let attempt = || {
            let mut bytes = Vec::new();
            io::Read::read_to_end(&mut self.open_file(file)?, &mut bytes).map(|_| bytes)
        };
        let result = match attempt() {
            // Over NFS, an open file is gone once another machine has replaced it.
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => attempt(),
            result => result,
        };
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    /// Blocks until no other writer is at work.
    pub fn writer(&self) -> Result<Writer, Error> {
        let path = self.path(LOCK);
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        Ok(Writer { folder: self.clone(), _lock: lock.map_err(Error::io("lock", &path))? })
    }

    /// For tidying, which is not worth a wait and which a read-only folder does without.
    pub fn writer_if_free(&self) -> Option<Writer> {
        let lock = File::create(self.path(LOCK)).ok()?;
        lock.try_lock().ok().map(|()| Writer { folder: self.clone(), _lock: lock })
    }

    /// Whether a writer has its turn now.
    pub fn is_being_written(&self) -> bool {
        let is_held = |lock: File| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        self.open_file(LOCK).is_ok_and(is_held)
    }
}

impl Writer {
    /// Replaces a file in one step that also survives a power cut.
    pub fn write(&self, file: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
        let path = self.folder.path(file);
        let write = || {
            // A plugin's config may hold a secret. Replicas can share a group.
            let permissions = fs::Permissions::from_mode(0o660);
            let mut file = tempfile::Builder::new()
                .prefix(TEMP_PREFIX)
                .permissions(permissions)
                .tempfile_in(parent(&path))?;
            fill(file.as_file_mut())?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(parent(&path))?.sync_all()
        };
        write().map_err(Error::io("write", &path))
    }

    /// False if there was no such file.
    pub fn remove(&self, file: &str) -> Result<bool, Error> {
        let path = self.folder.path(file);
        match File::open(parent(&path))
            .and_then(|folder| fs::remove_file(&path).and_then(|()| folder.sync_all()))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true).map_err(Error::io("delete", &path)),
        }
    }

    /// Deletes half-written files. Only a writer makes them, so any that one finds is a dead one's.
    pub fn sweep(&self, subfolder: &str) {
        let files = self.folder.list(subfolder).unwrap_or_default();
        for file in files.iter().filter(|file| file.starts_with(TEMP_PREFIX)) {
            _ = fs::remove_file(self.folder.path(subfolder).join(file));
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
