//! Registered models on disk, in a folder that replicas may share.
//!
//! ```text
//! HEX.json      a `Record`, named by the digest of the model's name
//! HEX.removed   empty: the configuration has this name, and it was removed since the last start
//! .revision     a random number that is replaced before each change, so one read detects a change
//! ```

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::model_options::ModelOptions;
use crate::shared_folder::{Folder, Writer, io_error};

const VERSION: u32 = 1;
const REVISION: &str = ".revision";
const RECORD: &str = ".json";
const REMOVED: &str = ".removed";

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    pub name: String,
    pub options: ModelOptions,
    /// What the configuration said for this name when the record was written. The record applies
    /// only until the configuration is edited, so the later of the two changes wins.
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
    /// Opens the folder, and brings back any of the `configured` names that were removed through the API.
    pub fn open<'a>(data_dir: &Path, configured: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let store = Self { folder: Folder::open(data_dir.join("models"))? };
        store.folder.writer_if_free().inspect(|writer| writer.remove_temp_files(""));
        let files = store.folder.list("")?;
        for mark in configured.map(|name| file(name, REMOVED)).filter(|mark| files.contains(mark)) {
            let writer = store.writer()?;
            bump_revision(&writer)?;
            writer.remove(&mark)?;
        }
        Ok(store)
    }

    pub fn writer(&self) -> Result<Writer, Error> {
        self.folder.writer()
    }

    pub fn revision(&self) -> Result<Revision, Error> {
        Ok(self.folder.read(REVISION).map_err(|error| self.unreadable(REVISION, error))?.unwrap_or_default())
    }

    /// While this is true, the change that the current revision announces may not have been made yet.
    pub fn is_being_written(&self) -> bool {
        self.folder.is_being_written()
    }

    /// Reads every record. A damaged or forbidden file is logged and skipped. Any other failure may
    /// be temporary and is returned as an error, because skipping the file would drop its model.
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
        io_error("read", &self.folder.path(file))(error)
    }
}

impl Contents {
    pub fn is_removed(&self, name: &str) -> bool {
        self.files.contains(&file(name, REMOVED))
    }

    /// The rank of this name's record, or for a new name a rank after all the others.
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
    bump_revision(writer)?;
    writer.write(&file(&record.name, RECORD), |file| file.write_all(&json))?;
    writer.remove(&file(&record.name, REMOVED))?;
    Ok(())
}

pub(super) fn remove(writer: &Writer, name: &str, is_configured: bool) -> Result<(), Error> {
    bump_revision(writer)?;
    if is_configured {
        writer.write(&file(name, REMOVED), |_| Ok(()))?;
    }
    writer.remove(&file(name, RECORD))?;
    Ok(())
}

/// Tells the other replicas to read the folder again. This must come before the change itself:
/// otherwise a writer that was killed between the two would leave a change that no replica notices.
fn bump_revision(writer: &Writer) -> Result<(), Error> {
    writer.remove_temp_files("");
    writer.write(REVISION, |file| writeln!(file, "{:032x}", rand::random::<u128>()))
}

/// Files are named by digest, since a model's name may hold slashes or differ from another only in case.
fn file(name: &str, suffix: &str) -> String {
    let digest: String = Sha256::digest(name)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    digest + suffix
}
