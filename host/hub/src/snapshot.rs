//! Puts the files of one commit into the cache.

use std::path::PathBuf;

use bulkhead_checkpoint::foreign;

use crate::cache::{Cache, NoExist};
use crate::error::Error;
use crate::hub::Hub;
use crate::repository::{Attempts, FileMetadata, Lookup, Progress, Repository};

/// One commit of a repository, and its folder in the cache.
pub(crate) struct Snapshot<'a> {
    pub hub: &'a Hub,
    pub cache: Cache,
    pub repository: Repository<'a>,
    pub commit: String,
    pub folder: PathBuf,
    pub progress: &'a dyn Fn(Progress<'_>),
}

impl Snapshot<'_> {
    pub fn require(&self, file: &str) -> Result<(), Error> {
        if self.fetch_file(file, Attempts::Several)? { Ok(()) } else { Err(self.missing_file_error(file)) }
    }

    /// Puts a file into the snapshot, or returns false if the repository has no such file.
    pub fn fetch_file(&self, file: &str, attempts: Attempts) -> Result<bool, Error> {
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

    /// The commit's weight files. The Hub is asked only once, since a commit never changes.
    pub fn listing(&self, attempts: Attempts) -> Result<Vec<String>, Error> {
        if let Some(files) = self.cache.listing(&self.commit) {
            return Ok(files);
        }
        let files = self.repository.list(&self.commit, attempts)?.files;
        _ = self.cache.set_listing(&self.commit, &files);
        Ok(files)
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

    pub fn is_cached(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    pub fn is_on_hub(&self, file: &str) -> bool {
        matches!(self.repository.look_up(&self.commit, file, Attempts::One), Ok(Lookup::Found(_)))
    }

    pub fn missing_file_error(&self, file: &str) -> Error {
        let cause = foreign::explain(file, |other| self.is_on_hub(other));
        let cause = cause.unwrap_or_else(|| format!("the revision is {}", self.commit));
        Error::Input(format!("the Hub's {} has no {file}, which Bulkhead needs: {cause}", self.repository.id))
    }
}
