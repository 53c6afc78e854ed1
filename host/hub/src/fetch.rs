//! Turns a model's source into a path, by way of the cache if the source is on the Hub.

use std::path::{Path, PathBuf};

use bulkhead_checkpoint::files::CONFIG;
use bulkhead_checkpoint::gguf::names;

use crate::cache::{Cache, is_relative_path};
use crate::error::Error;
use crate::folder::Files;
use crate::hub::Hub;
use crate::repository::{Attempts, Lookup, Progress, Repository};
use crate::snapshot::Snapshot;
use crate::source::{Selector, Source};

impl Hub {
    /// Returns the folder or the GGUF file that `source` stands for. A source is a local path, a Hub id,
    /// `ID:TAG` or `ID:FILE.gguf`. A branch or tag that is in the cache keeps the commit that it had then.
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
                None => local_model(Path::new(source)),
                Some(revision) => Err(Error::Input(format!(
                    "{source} is a folder or a file, so it has no revision {revision:?}"
                ))),
            };
        }
        let Some(Source { id, selector }) = Source::parse(source) else {
            return Err(Error::Input(format!(
                "{source:?} is neither a folder nor a Hub id such as \"owner/model\", nor a GGUF file, here or as \"owner/model:Q4_K_M\" or \"owner/model:file.gguf\""
            )));
        };
        let revision = revision.unwrap_or("main");
        if !is_relative_path(revision) {
            return Err(Error::Input(format!(
                "the revision {revision:?} is not a branch, a tag or a commit"
            )));
        }

        let snapshot = self.snapshot(id, revision, progress, |cache, repository| {
            find_commit(cache, repository, revision, selector)
        })?;
        match selector {
            Selector::File(file) => snapshot.fetch_gguf(file),
            Selector::Tag(tag) => snapshot.fetch_tagged(tag),
            // Most models need no listing, so it is waited for only once the usual files have failed.
            Selector::Whole if snapshot.has_only_gguf(Attempts::One) => snapshot.fetch_tagged(None),
            Selector::Whole => match snapshot.fetch_folder(files) {
                Err(error) if error.is_callers() && snapshot.has_only_gguf(Attempts::Several) => {
                    snapshot.fetch_tagged(None)
                }
                Err(error) if error.is_callers() => {
                    Err(snapshot.repository.refuse_adapter_as_model(&snapshot.commit).unwrap_or(error))
                }
                result => result,
            },
        }
    }

    /// The commit that the cache has for a revision, or else the one that `find_commit` gets from the Hub.
    pub(crate) fn snapshot<'a>(
        &'a self,
        id: &'a str,
        revision: &str,
        progress: &'a dyn Fn(Progress<'_>),
        find_commit: impl FnOnce(&Cache, &Repository<'_>) -> Result<String, Error>,
    ) -> Result<Snapshot<'a>, Error> {
        let (cache, repository) = (Cache::new(&self.cache, id), Repository::new(self, id));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let commit = find_commit(&cache, &repository)?;
                let saved = cache.set_commit(revision, &commit);
                saved.map(|()| commit).map_err(|cause| repository.download_error(revision, cause))?
            }
        };
        let folder = cache.snapshot(&commit);
        Ok(Snapshot { hub: self, cache, repository, commit, folder, progress })
    }
}

fn local_model(path: &Path) -> Result<PathBuf, Error> {
    let path = std::path::absolute(path).map_err(|cause| bulkhead_checkpoint::Error::in_file(path, cause))?;
    Ok(names::only_model(&path)?.unwrap_or(path))
}

/// Asks the Hub which commit a revision stands for.
fn find_commit(
    cache: &Cache,
    repository: &Repository<'_>,
    revision: &str,
    selector: Selector<'_>,
) -> Result<String, Error> {
    let list = || {
        let listing = repository.list(revision, Attempts::Several);
        listing.inspect(|listing| _ = cache.set_listing(&listing.commit, &listing.files))
    };
    let file = match selector {
        Selector::Tag(_) => return Ok(list()?.commit),
        Selector::File(file) => file,
        Selector::Whole => CONFIG,
    };
    if let Lookup::Found(metadata) = repository.look_up(revision, file, Attempts::Several)? {
        return Ok(metadata.commit);
    }
    let missing = format!(
        "{} is not a folder, and the Hub has no {file} for it at the revision {revision}",
        repository.id
    );
    match (list().map(|listing| (names::models(&listing.files), listing.commit)), selector) {
        (Ok((models, commit)), Selector::Whole) if !models.is_empty() => Ok(commit),
        (Ok((models, _)), _) if !models.is_empty() => {
            Err(Error::Input(format!("{missing}; it has {}", names::list(&models))))
        }
        (Err(error), Selector::Whole) if !error.is_callers() => Err(error),
        _ => Err(repository.refuse_adapter_as_model(revision).unwrap_or(Error::Input(missing))),
    }
}
