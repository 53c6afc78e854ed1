//! Changes a name in two steps: propose, and then commit.
//!
//! The trial between the two may take minutes, so it runs without the folder's lock. A commit
//! therefore takes effect only if the record is still the one that the proposal was made from.

use std::fs::File;
use std::io::{self, Write};

use bulkhead_sandbox::{Plugin, PluginLimits, digest_of_stream};

use super::{CONFIGS, Registered, Store, code_file, config_file};
use crate::error::{Error, ErrorKind};
use crate::plugin_registry::record::{Record, Step, Version, config_digest};
use crate::shared_folder::{Folder, Writer};

const MAX_NAMES: usize = 512;

/// What a plugin's owner asks for.
#[derive(Clone)]
pub(crate) enum Change {
    /// Without a `config_json`, the name keeps its config.
    Upload {
        code: Box<Plugin>,
        limits: PluginLimits,
        config_json: Option<String>,
    },
    /// The config is for the pending code if there is some, and otherwise for the current code.
    Configure {
        config_json: String,
    },
    RollBack,
}

/// The version that a [`Change`] would make current.
pub(crate) struct Proposal {
    pub candidate: Plugin,
    /// `None` if the name is new, or if its files are damaged.
    pub current: Option<Plugin>,
    /// The limits as the owner gave them, which stay when the operator's change.
    limits: PluginLimits,
    record: Option<Record>,
}

/// What becomes of a [`Proposal`].
#[derive(Clone, Copy)]
pub(crate) enum Decision {
    Switch(Step),
    /// The candidate's code becomes pending.
    AwaitConfig,
    DropPending,
}

impl Proposal {
    pub fn has_pending_code(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.pending.is_some())
    }
}

impl Store {
    /// Returns `None` if the change needs a name that does not exist.
    pub fn propose(&self, name: &str, change: &Change) -> Result<Option<Proposal>, Error> {
        let record = self.read(name)?;
        let (candidate, limits) = match (change, &record) {
            (Change::Upload { code, limits, config_json }, record) => {
                record.iter().try_for_each(|record| check_upload(record, code))?;
                let config_json = config_json.as_ref().or(record.as_ref().map(|record| &record.config_json));
                let config_json = config_json.map_or("{}", String::as_str);
                let lowered = self.limits.lowered(*limits);
                (Plugin::new(name, code.kind(), code.code().clone(), config_json, lowered), *limits)
            }
            (Change::Configure { config_json }, Some(record)) => {
                let version = record.pending.as_ref().unwrap_or(record.current());
                (self.plugin(name, record, version)?.with_config(config_json)?, version.limits)
            }
            (Change::RollBack, Some(record)) => {
                let message = format!("plugin `{name}` has no earlier version to go back to");
                let version = record.previous().ok_or_else(|| Error::new(ErrorKind::Conflict, message))?;
                (self.plugin(name, record, version)?, version.limits)
            }
            (_, None) => return Ok(None),
        };
        let current = record.as_ref().and_then(|record| self.plugin(name, record, record.current()).ok());
        Ok(Some(Proposal { candidate, current, limits, record }))
    }

    /// Returns the candidate as it is stored, or `None` if the name has changed since the proposal.
    pub fn commit(&self, proposal: Proposal, decision: Decision) -> Result<Option<Registered>, Error> {
        let Proposal { candidate, limits, record: old, .. } = proposal;
        let (name, code) = (candidate.name(), candidate.code());
        let writer = self.folder.writer()?;
        if self.read(name)? != old {
            return Ok(None);
        }
        let version = Version { digest: code.digest().to_owned(), limits, config: None };
        let record = match old {
            Some(mut record) => {
                match decision {
                    Decision::Switch(step) => {
                        if record.config_json != candidate.config_json() {
                            self.keep_config(&writer, &record.config_json)?;
                        }
                        record.switch_to(version, candidate.config_json(), step)?;
                    }
                    Decision::AwaitConfig => record.pending = Some(version),
                    Decision::DropPending => record.pending = None,
                }
                record
            }
            None if self.names()?.len() < MAX_NAMES => {
                Record::new(candidate.kind(), version, candidate.config_json())
            }
            None => {
                let message = format!("the server holds {MAX_NAMES} plugins already; delete one");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
        };
        self.keep(&writer, &code_file(code.digest()), code.digest(), |file| code.write_to(file))?;
        self.write(&writer, name, &record)?;
        Ok(Some(Registered::new(candidate, &record)))
    }

    fn keep_config(&self, writer: &Writer, config_json: &str) -> Result<(), Error> {
        // The folder is made only when it is needed, so that a read-only data folder without it opens.
        Folder::open(self.folder.path(CONFIGS))?;
        let digest = config_digest(config_json)?;
        self.keep(writer, &config_file(&digest), &digest, |file| file.write_all(config_json.as_bytes()))
    }

    /// An intact file is left alone, because over NFS replacing it breaks the replicas that have it open.
    fn keep(
        &self,
        writer: &Writer,
        file: &str,
        digest: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<(), Error> {
        let is_intact = self.folder.open_file(file).and_then(digest_of_stream).is_ok_and(|it| it == digest);
        if is_intact { Ok(()) } else { writer.write(file, fill) }
    }
}

fn check_upload(record: &Record, upload: &Plugin) -> Result<(), Error> {
    let (name, old_kind, kind) = (upload.name(), record.kind, upload.kind());
    if kind != old_kind {
        let remedy = "delete it first or use another name";
        let message = format!("plugin `{name}` is a {old_kind}, but this upload is a {kind}; {remedy}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    record.check_room(name, upload.digest())
}
