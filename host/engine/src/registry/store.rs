//! Registrations on disk, in a folder that replicas may share.
//!
//! ```text
//! HEX.json      a `Record`, named by the digest of the model's name
//! HEX.removed   empty: the configuration has this name, and it was removed since the last start
//! .revision     random, and replaced before each change, so that one read shows whether to read more
//! ```

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::path::Path;

use bulkhead_sandbox::{Folder, Writer};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, ModelOptions};

const VERSION: u32 = 1;
const REVISION: &str = ".revision";
const RECORD: &str = ".json";
const REMOVED: &str = ".removed";

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    pub name: String,
    pub options: ModelOptions,
    /// What the configuration said for this name when the record was written. The record stands
    /// only until that is edited, so the later of the two changes wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<ModelOptions>,
    /// Gives every replica the order in which the names were added.
    #[serde(default)]
    pub rank: u64,
}

pub(super) struct Store {
    folder: Folder,
}

/// Empty in a folder that has never been changed.
pub(super) type Revision = Vec<u8>;

pub(super) struct Contents {
    /// In the order that they were added.
    pub records: Vec<Record>,
    files: HashSet<String>,
}

impl Store {
    /// A start brings back those of the `configured` names that were removed.
    pub fn open<'a>(data_dir: &Path, configured: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let store = Self { folder: Folder::open(data_dir.join("models"))? };
        store.folder.writer_if_free().inspect(|writer| writer.sweep(""));
        let files = store.folder.list("")?;
        for mark in configured.map(|name| file(name, REMOVED)).filter(|mark| files.contains(mark)) {
            let writer = store.writer()?;
            announce(&writer)?;
            writer.remove(&mark)?;
        }
        Ok(store)
    }

    pub fn writer(&self) -> Result<Writer, Error> {
        Ok(self.folder.writer()?)
    }

    pub fn revision(&self) -> Result<Revision, Error> {
        Ok(self.folder.read(REVISION).map_err(|error| self.unreadable(REVISION, error))?.unwrap_or_default())
    }

    /// If so, the change that the revision announces may not have been made yet.
    pub fn is_being_written(&self) -> bool {
        self.folder.is_being_written()
    }

    /// A file that is damaged or forbidden is reported and left as it is. Any other failure may
    /// pass, so it must not look as if a name had been removed.
    pub fn contents(&self) -> Result<Contents, Error> {
        let (files, mut records) = (self.folder.list("")?, Vec::new());
        for file in files.iter().filter(|file| file.ends_with(RECORD)) {
            let record = match self.folder.read(file) {
                Ok(None) => continue,
                Ok(Some(json)) => Record::parse(&json),
                Err(error)
                    if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory) =>
                {
                    Err(error.into())
                }
                Err(error) => return Err(self.unreadable(file, error)),
            };
            match record {
                Ok(record) => records.push(record),
                Err(error) => tracing::error!(path = ?self.folder.path(file), "skipped: {error}"),
            }
        }
        records.sort_by(|a, b| (a.rank, &a.name).cmp(&(b.rank, &b.name)));
        Ok(Contents { records, files: files.into_iter().collect() })
    }

    fn unreadable(&self, file: &str, error: std::io::Error) -> Error {
        Error::internal(format!("cannot read {}: {error}", self.folder.path(file).display()))
    }
}

impl Contents {
    pub fn is_removed(&self, name: &str) -> bool {
        self.files.contains(&file(name, REMOVED))
    }

    /// The name's place if it has one, or else the last.
    pub fn rank(&self, name: &str) -> u64 {
        let own = self.records.iter().find(|record| record.name == name).map(|record| record.rank);
        own.or(self.records.last().map(|last| last.rank.saturating_add(1))).unwrap_or(0)
    }
}

impl Record {
    pub fn new(name: &str, options: &ModelOptions, overrides: Option<&ModelOptions>, rank: u64) -> Self {
        let (options, overrides) = (options.clone(), overrides.cloned());
        Self { version: VERSION, name: name.into(), options, overrides, rank }
    }

    fn parse(json: &[u8]) -> Result<Self, Box<dyn std::error::Error>> {
        let json: serde_json::Value = serde_json::from_slice(json)?;
        match &json["version"] {
            version if version == VERSION => Ok(serde_json::from_value(json)?),
            version => {
                Err(format!("its format version is {version}, and this release reads {VERSION}").into())
            }
        }
    }
}

pub(super) fn write(writer: &Writer, record: &Record) -> Result<(), Error> {
    let json = serde_json::to_vec_pretty(record).map_err(Error::internal)?;
    announce(writer)?;
    writer.write(&file(&record.name, RECORD), |file| file.write_all(&json))?;
    writer.remove(&file(&record.name, REMOVED))?;
    Ok(())
}

pub(super) fn remove(writer: &Writer, name: &str, is_configured: bool) -> Result<(), Error> {
    announce(writer)?;
    if is_configured {
        writer.write(&file(name, REMOVED), |_| Ok(()))?;
    }
    writer.remove(&file(name, RECORD))?;
    Ok(())
}

/// Comes before a change and not after it, or a writer that was killed between the two would
/// leave a change that no running replica ever reads.
fn announce(writer: &Writer) -> Result<(), Error> {
    writer.sweep("");
    Ok(writer.write(REVISION, |file| writeln!(file, "{:032x}", rand::random::<u128>()))?)
}

/// By digest, since a name may hold slashes, or differ from another only in case.
fn file(name: &str, suffix: &str) -> String {
    let digest: String = Sha256::digest(name)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    digest + suffix
}
