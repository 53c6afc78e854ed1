//! A folder of small files that several servers may share, on one machine or over NFS.
//!
//! A writer holds a file lock, which the kernel releases if the writer dies. Every file is put in
//! place by a rename, so a reader needs no lock and a killed process leaves nothing half written.
//! Nothing depends on clocks or on change notifications, since neither works across a network.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::Error;

/// The largest file that is read whole. A sound record is far smaller.
pub(crate) const MAX_FILE_BYTES: u64 = 16 << 20;
/// Most files fit in a buffer of this size, and so take one read.
const TYPICAL_FILE_BYTES: usize = 1024;
const LOCK: &str = ".lock";
const TEMP_PREFIX: &str = ".tmp";

/// Reads a shared folder. File names are relative to the folder.
#[derive(Clone)]
pub(crate) struct Folder(PathBuf);

/// Holds a [`Folder`]'s write lock until it is dropped.
pub(crate) struct Writer {
    folder: Folder,
    _lock: File,
}

impl Folder {
    /// Creates the folder if it is missing.
    pub fn open(path: PathBuf) -> Result<Folder, Error> {
        fs::create_dir_all(&path).map_err(io_error("create", &path))?;
        Ok(Folder(path))
    }

    /// A file's full path, for error messages.
    pub fn path(&self, file: &str) -> PathBuf {
        self.0.join(file)
    }

    /// The names of the files in a subfolder. `""` stands for the folder itself.
    pub fn list(&self, subfolder: &str) -> Result<Vec<String>, Error> {
        let path = self.path(subfolder);
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(&path).and_then(|entries| entries.map(name).collect()).map_err(io_error("list", &path))
    }

    /// Opens the file that has this name now, even if another machine has just replaced it.
    pub fn open_file(&self, file: &str) -> io::Result<File> {
        let path = self.path(file);
        // An NFS client caches lookups, even failed ones, until it sees that the folder has changed.
        // Opening the folder makes the client check for a change.
        File::open(parent(&path)).and_then(|_| File::open(&path))
    }

    /// A file's bytes, or `None` if there is no such file. A file over [`MAX_FILE_BYTES`] is an error.
    pub fn read(&self, file: &str) -> io::Result<Option<Vec<u8>>> {
        let attempt = || {
            let mut bytes = Vec::with_capacity(TYPICAL_FILE_BYTES);
            self.open_file(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                let problem = format!("it has more than {MAX_FILE_BYTES} bytes, so it is damaged");
                return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
            }
            Ok(bytes)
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

    /// Takes the write lock, and blocks while another writer holds it.
    pub fn writer(&self) -> Result<Writer, Error> {
        let path = self.path(LOCK);
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        Ok(Writer { folder: self.clone(), _lock: lock.map_err(io_error("lock", &path))? })
    }

    /// Takes the write lock unless it is held or the folder is read-only. Use this for cleaning up,
    /// which can be skipped.
    pub fn writer_if_free(&self) -> Option<Writer> {
        let lock = File::create(self.path(LOCK)).ok()?;
        lock.try_lock().ok().map(|()| Writer { folder: self.clone(), _lock: lock })
    }

    /// Whether a writer holds the lock now.
    pub fn is_being_written(&self) -> bool {
        let is_held = |lock: File| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        self.open_file(LOCK).is_ok_and(is_held)
    }
}

impl Writer {
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Replaces a file atomically, and syncs it so that the change survives a power cut.
    pub fn write(&self, file: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
        let path = self.folder.path(file);
        let write = || {
            // A plugin's config may hold a secret, so only the owner and the group get access.
            // Replicas that run as different users can share a group.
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
        write().map_err(io_error("write", &path))
    }

    /// Deletes a file. Returns false if there was no such file.
    pub fn remove(&self, file: &str) -> Result<bool, Error> {
        let path = self.folder.path(file);
        match File::open(parent(&path))
            .and_then(|folder| fs::remove_file(&path).and_then(|()| folder.sync_all()))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true).map_err(io_error("delete", &path)),
        }
    }

    /// Deletes the temporary files that killed writers left. Only the holder of the lock creates such
    /// files, so none of them can still be in use.
    pub fn remove_temp_files(&self, subfolder: &str) {
        let files = self.folder.list(subfolder).unwrap_or_default();
        for file in files.iter().filter(|file| file.starts_with(TEMP_PREFIX)) {
            _ = fs::remove_file(self.folder.path(subfolder).join(file));
        }
    }
}

/// For `map_err` on a file operation.
pub(crate) fn io_error(action: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::internal(format!("cannot {action} {}: {error}", path.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
