//! What is stored about one name, and how that changes from version to version.

use bulkhead_sandbox::{Kind, PluginLimits, digest_of_stream};
use serde::{Deserialize, Serialize};

use super::reference::{hex_part, unknown_version};
use crate::error::{Error, ErrorKind};

/// Raised only for a change that an older reader would misread. Unknown fields are ignored.
const FORMAT: u32 = 1;
const MAX_VERSIONS: usize = 256;
/// How many times in a row a name can be rolled back.
const MAX_HISTORY: usize = 32;

/// Release 0.1.0 knows neither `history`, `pending` nor a version's `config`, and leaves them out when it
/// writes. A record without them therefore means what it means to that release.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    pub kind: Kind,
    /// The current version's config. It is kept here so that a request reads only one file.
    pub config_json: String,
    /// Each digest as it was when it was last current, oldest first. The last is the current version.
    pub versions: Vec<Version>,
    /// The versions that rolling back returns to, oldest first. A digest may appear with several configs.
    history: Option<Vec<Version>>,
    /// Code whose `init` failed with the current config, and waits for a config of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<Version>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    pub digest: String,
    pub limits: PluginLimits,
    /// The digest of this version's config, unless that is the record's `config_json`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
}

/// How a new current version relates to the one before it.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// Rolling back will return to the version before.
    Forward,
    /// The version before does not work, so rolling back will pass over it.
    Repair,
    /// The new version is the last of the history.
    Back,
}

impl Record {
    pub fn new(kind: Kind, version: Version, config_json: &str) -> Record {
        Record {
            format: FORMAT,
            kind,
            config_json: config_json.into(),
            versions: vec![version],
            history: Some(Vec::new()),
            pending: None,
        }
    }

    /// An error says what is wrong with the file, and what to do about it.
    pub fn parse(json: &[u8]) -> Result<Record, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |error: serde_json::Error| format!("{:.500}; restore the file", error.to_string());
        match serde_json::from_slice(json).map_err(damaged)? {
            Header { format: FORMAT } => {}
            Header { format } => {
                return Err(format!("it has format {format}, not {FORMAT}; upgrade Bulkhead"));
            }
        }
        let record: Record = serde_json::from_slice(json).map_err(damaged)?;
        let has_bad_digest = |Version { digest, config, .. }: &Version| {
            config.iter().chain([digest]).any(|digest| hex_part(digest).is_none())
        };
        let has_zero_limit = |Version { limits, .. }: &Version| {
            [limits.memory_bytes, limits.start_ms, limits.step_ms].contains(&Some(0))
        };
        let problem = if record.versions.is_empty() {
            "it lists no version"
        } else if record.all_versions().any(has_bad_digest) {
            "a version's digest is malformed"
        } else if record.all_versions().any(has_zero_limit) {
            "a version has a limit of 0"
        } else if serde_json::from_str::<serde_json::Value>(&record.config_json).is_err() {
            "its config is not JSON"
        } else {
            return Ok(record);
        };
        Err(format!("{problem}; restore the file"))
    }

    pub fn current(&self) -> &Version {
        &self.versions[self.versions.len() - 1]
    }

    /// The version that rolling back returns to.
    pub fn previous(&self) -> Option<&Version> {
        self.history().last()
    }

    pub fn pinned(&self, name: &str, digest: &str) -> Result<&Version, Error> {
        let version = self.versions.iter().find(|version| version.digest == digest);
        version.ok_or_else(|| unknown_version(name, digest, &self.current().digest))
    }

    /// Every version whose files must be kept. Some appear twice.
    pub fn all_versions(&self) -> impl Iterator<Item = &Version> {
        self.versions.iter().chain(self.history.iter().flatten()).chain(&self.pending)
    }

    /// Fails if the name cannot take one more digest.
    pub fn check_room(&self, name: &str, digest: &str) -> Result<(), Error> {
        if self.versions.iter().filter(|version| version.digest != digest).count() < MAX_VERSIONS {
            return Ok(());
        }
        let remedy = format!("delete an old one as `{name}@sha256:DIGEST`");
        let message = format!("plugin `{name}` has {MAX_VERSIONS} versions already; {remedy}");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Makes `version` current, with this config. Every other version keeps the config that it has.
    pub fn switch_to(&mut self, version: Version, config_json: &str, step: Step) -> Result<(), Error> {
        let mut history = self.history().to_vec();
        match step {
            Step::Forward => history.push(self.current().clone()),
            Step::Repair => {}
            Step::Back => _ = history.pop(),
        }
        let (old_config, new_config) = (config_digest(&self.config_json)?, config_digest(config_json)?);
        for other in self.versions.iter_mut().chain(&mut history) {
            let config = other.config.take().unwrap_or_else(|| old_config.clone());
            other.config = Some(config).filter(|config| *config != new_config);
        }
        self.versions.retain(|other| other.digest != version.digest);
        self.versions.push(version);
        (self.config_json, self.pending) = (config_json.into(), None);
        self.set_history(history);
        Ok(())
    }

    /// Forgets a digest that is not the current one, with every config that it has had.
    pub fn remove(&mut self, name: &str, digest: &str) -> Result<(), Error> {
        if self.pending.take_if(|pending| pending.digest == digest).is_some() {
            return Ok(());
        }
        if self.pinned(name, digest)? == self.current() {
            let remedy = format!("roll back or upload another first, or delete `{name}`");
            let message = format!("{digest} is the current version of plugin `{name}`; {remedy}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let history = self.history().iter().filter(|version| version.digest != digest).cloned().collect();
        self.versions.retain(|version| version.digest != digest);
        self.set_history(history);
        Ok(())
    }

    fn history(&self) -> &[Version] {
        self.history.as_deref().unwrap_or(&self.versions[..self.versions.len() - 1])
    }

    /// Leaves out the steps that would change nothing, such as a second push of the same files.
    fn set_history(&mut self, mut history: Vec<Version>) {
        history.dedup();
        history.pop_if(|previous| previous == self.current());
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
        self.history = Some(history);
    }
}

pub(super) fn config_digest(config_json: &str) -> Result<String, Error> {
    digest_of_stream(config_json.as_bytes()).map_err(Error::internal)
}

#[cfg(test)]
mod tests;
