//! Registered models on disk, in a folder that replicas may share.
//!
//! ```text
//! HEX.json      a `Record`, named by the digest of the model's name
//! HEX.removed   empty: the configuration has this name, and it was removed since the last start
//! .revision     a random number that is replaced before each change, so one read detects a change
//! ```

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::limits::Limits;
use crate::model_options::ModelOptions;
use crate::shared_folder::{Folder, MAX_FILE_BYTES, Writer, io_error};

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

/// What a record's file holds.
enum Found {
    Nothing,
    Record(Box<Record>),
    Damage(Error),
}

impl Store {
    /// Opens the folder, and brings back any of the `configured` names that were removed through the API.
    pub fn open<'a>(data_dir: &Path, configured: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let store = Self { folder: Folder::open(data_dir.join("models"))? };
        store.folder.writer_if_free().inspect(|writer| writer.remove_temp_files(""));
        let files = store.folder.list("")?;
        for name in configured.filter(|name| files.contains(&file(name, REMOVED))) {
            restore(&store.writer()?, name)?;
        }
        Ok(store)
    }

    pub fn writer(&self) -> Result<Writer, Error> {
        self.folder.writer()
    }

    pub fn revision(&self) -> Result<Revision, Error> {
        let revision = self.folder.read(REVISION).map_err(io_error("read", &self.folder.path(REVISION)));
        Ok(revision?.unwrap_or_default())
    }

    /// While this is true, the change that the current revision announces may not have been made yet.
    pub fn is_being_written(&self) -> bool {
        self.folder.is_being_written()
    }

    /// Reads every record. A damaged or forbidden file is logged and skipped. Any other failure may
    /// be temporary and is returned as an error, because skipping the file would drop its model.
    pub fn contents(&self) -> Result<Contents, Error> {
        let (files, mut by_name) = (self.folder.list("")?, HashMap::new());
        for listed in files.iter().filter(|file| file.ends_with(RECORD)) {
            match read(&self.folder, listed)? {
                Found::Nothing => {}
                Found::Damage(error) => tracing::error!("skipped: {error}"),
                // A copy that an operator or a sync tool left must not hide the file that the server writes.
                Found::Record(record) => {
                    if !by_name.contains_key(&record.name) || *listed == file(&record.name, RECORD) {
                        by_name.insert(record.name.clone(), *record);
                    }
                }
            }
        }
        let mut records: Vec<_> = by_name.into_values().collect();
        records.sort_by(|a, b| (a.rank, &a.name).cmp(&(b.rank, &b.name)));
        Ok(Contents { records, files: files.into_iter().collect() })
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
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let Header { version } = serde_json::from_slice(json)?;
        if version != u64::from(VERSION) {
            return Err(format!("its format version is {version}, and this release reads {VERSION}").into());
        }
        let record: Self = serde_json::from_slice(json)?;
        // The replica that wrote the record may allow more filters than this one does.
        record.options.validate(&record.name, &Limits { filters: usize::MAX, ..Limits::default() })?;
        Ok(record)
    }
}

fn read(folder: &Folder, file: &str) -> Result<Found, Error> {
    let path = folder.path(file);
    let is_lasting = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::FileTooLarge)
            || path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file())
    };
    let record = match folder.read(file) {
        Ok(None) => return Ok(Found::Nothing),
        Ok(Some(json)) => Record::parse(&json),
        Err(error) if is_lasting(&error) => Err(error.into()),
        Err(error) => return Err(io_error("read", &path)(error)),
    };
    Ok(match record {
        Ok(record) => Found::Record(Box::new(record)),
        Err(cause) => Found::Damage(Error::internal(format!(
            "cannot read {}: {cause:.500}",
            path.display(),
            cause = cause.to_string()
        ))),
    })
}

pub(super) fn write(writer: &Writer, record: &Record) -> Result<(), Error> {
    let mut json = serde_json::to_vec_pretty(record).map_err(Error::internal)?;
    // Indentation can multiply the size of deeply nested parameters.
    if json.len() as u64 > MAX_FILE_BYTES {
        json = serde_json::to_vec(record).map_err(Error::internal)?;
    }
    // A record nests deeper than its options, so options that could be parsed may still be too deep for it.
    Record::parse(&json).map_err(|cause| Error::invalid("options", format!("cannot be stored: {cause}")))?;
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
    // A copy of the record under another file name would bring the model back.
    for file in writer.folder().list("")?.iter().filter(|file| file.ends_with(RECORD)) {
        if matches!(read(writer.folder(), file)?, Found::Record(record) if record.name == name) {
            writer.remove(file)?;
        }
    }
    Ok(())
}

/// Brings back a configured name that was removed.
pub(super) fn restore(writer: &Writer, name: &str) -> Result<(), Error> {
    bump_revision(writer)?;
    writer.remove(&file(name, REMOVED)).map(drop)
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

#[cfg(test)]
mod tests;
