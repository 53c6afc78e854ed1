//! Fetches a LoRA adapter that PEFT saved.

use std::path::{Path, PathBuf};

use bulkhead_checkpoint::files::{ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES};

use crate::error::Error;
use crate::hub::Hub;
use crate::repository::{Attempts, Lookup, Progress, Repository};
use crate::source::{Selector, Source};

const REVISION: &str = "main";

impl Hub {
    /// Returns the folder that `source` stands for, which is a local path or a Hub id. This blocks.
    pub fn fetch_adapter(&self, source: &str, progress: &dyn Fn(Progress<'_>)) -> Result<PathBuf, Error> {
        if Path::new(source).exists() {
            return Ok(source.into());
        }
        let Some(Source { id, selector: Selector::Whole }) = Source::parse(source) else {
            return Err(Error::Input(format!(
                "the adapter {source:?} is neither a folder nor a Hub id such as \"owner/adapter\""
            )));
        };
        let snapshot = self.snapshot(id, REVISION, progress, |_, repository| {
            match repository.look_up(REVISION, ADAPTER_CONFIG, Attempts::Several)? {
                Lookup::Found(metadata) => Ok(metadata.commit),
                _ => Err(Error::Input(format!(
                    "{id} is not a folder, and the Hub has no {ADAPTER_CONFIG} for it"
                ))),
            }
        })?;
        snapshot.require(ADAPTER_CONFIG)?;
        snapshot.require_one_of(&ADAPTER_WEIGHT_FILES)?;
        Ok(snapshot.folder)
    }
}

impl Repository<'_> {
    /// Says what to do if a repository that lacks a model's files has an adapter's.
    pub(crate) fn refuse_adapter_as_model(&self, revision: &str) -> Option<Error> {
        let is_adapter =
            matches!(self.look_up(revision, ADAPTER_CONFIG, Attempts::One), Ok(Lookup::Found(_)));
        is_adapter.then(|| {
            Error::Input(format!(
                "{} is a LoRA adapter, not a whole model; give its base model as `source`, and this as `adapter`",
                self.id
            ))
        })
    }
}
