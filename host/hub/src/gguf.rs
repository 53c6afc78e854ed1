//! Fetches a GGUF model, by the name of its file or by a tag.

use std::path::PathBuf;

use bulkhead_checkpoint::files::{CONFIG, WEIGHT_FILES};
use bulkhead_checkpoint::gguf::names::{self, Part};

use crate::error::Error;
use crate::repository::Attempts;
use crate::snapshot::Snapshot;
use crate::tags;

impl Snapshot<'_> {
    /// Fetches a file, or all the parts of the model that it is a part of. Returns the path of the first.
    pub fn fetch_gguf(&self, file: &str) -> Result<PathBuf, Error> {
        let parts =
            Part::parse(file).map_or_else(|| vec![file.to_owned()], |part| part.all_names().collect());
        parts.iter().try_for_each(|part| self.require(part))?;
        Ok(self.folder.join(&parts[0]))
    }

    /// Fetches the model that a tag means, or the default one. A loose match in the cache is never taken, so
    /// that the choice does not depend on whether the Hub can be reached.
    pub fn fetch_tagged(&self, tag: Option<&str>) -> Result<PathBuf, Error> {
        let (id, commit) = (self.repository.id, &self.commit);
        if self.cache.listing(commit).is_none() {
            // Another program may have filled the cache.
            let cached = names::models(&self.cache.files(commit));
            if let Some(model) = tags::choose_exact(&cached, tag) {
                return self.fetch_gguf(model);
            }
            if self.hub.offline && !cached.is_empty() {
                return Err(Error::Input(format!(
                    "{id}:{} is not in the Hub cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set; the cache has {}",
                    tag.unwrap_or("latest"),
                    names::list(&cached)
                )));
            }
        }
        let models = names::models(&self.listing(Attempts::Several)?);
        match (tags::choose(&models, tag), tag) {
            (Some(model), _) => self.fetch_gguf(model),
            (None, Some(tag)) if !models.is_empty() => Err(Error::Input(format!(
                "{id} has no GGUF model for the tag {tag} at the revision {commit}; it has {}",
                names::list(&models)
            ))),
            (None, _) => Err(Error::Input(format!(
                "{id} has no GGUF models at the revision {commit}; leave out the tag to use its other weights"
            ))),
        }
    }

    /// Whether the repository is known to have GGUF models and no other weights. It may have a `config.json`.
    pub fn has_only_gguf(&self, attempts: Attempts) -> bool {
        if WEIGHT_FILES.iter().any(|file| self.is_cached(file)) {
            return false;
        }
        // Repositories of that kind have `GGUF` in their name, which is all there is to go by without the Hub.
        let is_named_so = self.repository.id.to_ascii_lowercase().contains("gguf");
        let from_cache = || (is_named_so && !self.is_cached(CONFIG)).then(|| self.cache.files(&self.commit));
        let files = self.listing(attempts).ok().or_else(from_cache).unwrap_or_default();
        !names::models(&files).is_empty() && !files.iter().any(|file| WEIGHT_FILES.contains(&file.as_str()))
    }
}
