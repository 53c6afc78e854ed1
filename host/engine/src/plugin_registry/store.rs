//! Uploaded plugins on disk.
//!
//! ```text
//! NAME.json       a `Record`: the name's kind, config and versions
//! code/HEX.wasm   an uploaded file, named by its SHA-256
//! ```
//!
//! The code is written before the record that names it, so the folder is consistent whenever the
//! process dies. Records are never cached, so servers that share the folder see each other's changes
//! at once.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bulkhead_sandbox::{Code, Kind, Limits, Plugin, PluginLimits, digest_of_stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::reference::{check_name, hex_part, unknown_version};
use crate::error::{Error, ErrorKind};
use crate::shared_folder::{Folder, Writer, io_error};

/// Raised only for a change that an older reader would misread. Unknown fields are ignored.
const FORMAT: u32 = 1;
const MAX_NAMES: usize = 512;
const MAX_VERSIONS: usize = 256;
const CODE: &str = "code";

/// One version of a plugin, and the digests of all the versions that its name has.
pub(crate) struct Registered {
    pub plugin: Plugin,
    /// Oldest first. The last is the current version.
    pub versions: Vec<String>,
}

pub(super) struct Store {
    folder: Folder,
    limits: Limits,
    /// Lets all the requests for a version share one file descriptor.
    in_use: Mutex<HashMap<String, Weak<Code>>>,
    _temporary: Option<TempDir>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    kind: Kind,
    config_json: String,
    /// Oldest first. The last is the current version.
    versions: Vec<Version>,
}

#[derive(Serialize, Deserialize)]
struct Version {
    digest: String,
    limits: PluginLimits,
}

/// The methods that take a name return `None` if no plugin has that name.
impl Store {
    /// Without a `dir`, uploads are kept in a temporary folder that lasts as long as the store.
    pub fn open(dir: Option<PathBuf>, limits: Limits) -> Result<Store, Error> {
        let (dir, _temporary) = match dir {
            Some(dir) => (dir, None),
            None => {
                let dir = TempDir::with_prefix("bulkhead-plugins-");
                let dir = dir.map_err(io_error("create a folder in", &std::env::temp_dir()))?;
                (dir.path().to_owned(), Some(dir))
            }
        };
        Folder::open(dir.join(CODE))?;
        let store = Store { folder: Folder::open(dir)?, limits, in_use: Mutex::default(), _temporary };
        store.folder.writer_if_free().inspect(|writer| store.collect_garbage(writer));
        Ok(store)
    }

    pub fn get(&self, name: &str, digest: Option<&str>) -> Result<Option<Registered>, Error> {
        let attempt = || self.read(name)?.map(|record| self.plugin(name, record, digest)).transpose();
        // Another writer may delete the code after the record has been read, so a failure is retried.
        attempt().or_else(|_| attempt())
    }

    /// The current version of every upload. A damaged record is logged and skipped.
    pub fn list(&self) -> Result<Vec<Registered>, Error> {
        let get = |name: String| self.get(&name, None).inspect_err(|error| tracing::warn!(%error)).ok()?;
        Ok(self.names()?.into_iter().filter_map(get).collect())
    }

    /// The uploads of one kind, in order of name. Each record is read only when the iterator reaches it.
    pub fn names_of_kind(&self, kind: Kind) -> impl Iterator<Item = String> {
        let names = self.names().unwrap_or_default().into_iter();
        names.filter(move |name| matches!(self.read(name), Ok(Some(record)) if record.kind == kind))
    }

    /// Makes `upload` the current version of its name.
    pub fn put(&self, upload: &Plugin, limits: PluginLimits) -> Result<Registered, Error> {
        let (name, kind, code) = (upload.name(), upload.kind(), upload.code());
        let writer = self.folder.writer()?;
        let mut record = match self.read(name)? {
            Some(record) => record,
            None if self.names()?.len() < MAX_NAMES => {
                Record { format: FORMAT, kind, config_json: "{}".into(), versions: Vec::new() }
            }
            None => {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!("the server holds {MAX_NAMES} plugins already; delete one"),
                ));
            }
        };
        if record.kind != kind {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!(
                    "plugin `{name}` is a {}, but this upload is a {kind}; delete it first or use another name",
                    record.kind
                ),
            ));
        }
        record.versions.retain(|version| version.digest != code.digest());
        if record.versions.len() >= MAX_VERSIONS {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!(
                    "plugin `{name}` has {MAX_VERSIONS} versions already; delete an old one as `{name}@sha256:DIGEST`"
                ),
            ));
        }
        record.versions.push(Version { digest: code.digest().to_owned(), limits });
        // An intact file is left alone, because over NFS replacing it breaks the replicas that have it open.
        let file = code_file(code.digest());
        if !self
            .folder
            .open_file(&file)
            .and_then(digest_of_stream)
            .is_ok_and(|digest| digest == code.digest())
        {
            writer.write(&file, |file| code.write_to(file))?;
        }
        record.write(&writer, name)?;
        self.collect_garbage(&writer);
        self.plugin(name, record, None)
    }

    pub fn configure(&self, name: &str, config_json: String) -> Result<Option<Registered>, Error> {
        let writer = self.folder.writer()?;
        let Some(record) = self.read(name)? else { return Ok(None) };
        let record = Record { config_json, ..record };
        record.write(&writer, name)?;
        self.plugin(name, record, None).map(Some)
    }

    pub fn remove(&self, name: &str, digest: Option<&str>) -> Result<Option<()>, Error> {
        let writer = self.folder.writer()?;
        if let Some(digest) = digest {
            let Some(mut record) = self.read(name)? else { return Ok(None) };
            let index = record.position(name, Some(digest))?;
            if index + 1 == record.versions.len() {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!(
                        "{digest} is the current version of plugin `{name}`; upload another first, or delete `{name}`"
                    ),
                ));
            }
            record.versions.remove(index);
            record.write(&writer, name)?;
        } else if !writer.remove(&record_file(name))? {
            return Ok(None);
        }
        self.collect_garbage(&writer);
        Ok(Some(()))
    }

    fn plugin(&self, name: &str, record: Record, digest: Option<&str>) -> Result<Registered, Error> {
        let version = &record.versions[record.position(name, digest)?];
        let code = self.code(&version.digest).map_err(|error| {
            let record = self.folder.path(&record_file(name));
            error.and_text(format!("; {} names it, so upload plugin `{name}` again", record.display()))
        })?;
        let limits = self.limits.lowered(version.limits);
        Ok(Registered {
            plugin: Plugin::new(name, record.kind, code, &record.config_json, limits),
            versions: record.versions.into_iter().map(|version| version.digest).collect(),
        })
    }

    fn code(&self, digest: &str) -> Result<Arc<Code>, Error> {
        let mut in_use = self.in_use.lock();
        // Over NFS, an open file becomes unreadable once it has been deleted, even if it is uploaded again.
        if let Some(code) =
            in_use.get(digest).and_then(Weak::upgrade).filter(|code| code.size_bytes().is_ok())
        {
            return Ok(code);
        }
        let file = code_file(digest);
        let file = self.folder.open_file(&file).map_err(io_error("open", &self.folder.path(&file)))?;
        let code = Arc::new(Code::from_file(digest, file));
        in_use.retain(|_, code| code.strong_count() > 0);
        in_use.insert(digest.to_owned(), Arc::downgrade(&code));
        Ok(code)
    }

    fn read(&self, name: &str) -> Result<Option<Record>, Error> {
        if check_name(name).is_err() {
            return Ok(None);
        }
        let file = record_file(name);
        let path = self.folder.path(&file);
        let Some(json) = self.folder.read(&file).map_err(io_error("read", &path))? else { return Ok(None) };
        Record::parse(&json).map(Some).map_err(|cause| {
            Error::internal(format!("cannot read {}: {cause}, or delete plugin `{name}`", path.display()))
        })
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let files = self.folder.list("")?;
        let mut names: Vec<_> =
            files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect();
        names.sort();
        Ok(names)
    }

    /// Deletes code that no record names, and the temporary files of killed writers.
    fn collect_garbage(&self, writer: &Writer) {
        writer.remove_temp_files("");
        writer.remove_temp_files(CODE);
        // A record that cannot be read might name any of the files, so in that case none is deleted.
        let records = self.names().and_then(|names| names.iter().map(|name| self.read(name)).collect());
        let Ok::<Vec<Option<Record>>, _>(records) = records else { return };
        let versions = records.iter().flatten().flat_map(|record| &record.versions);
        let named: HashSet<_> = versions.map(|version| code_file(&version.digest)).collect();
        let files = self.folder.list(CODE).unwrap_or_default();
        let stored: HashSet<_> = files.iter().map(|file| format!("{CODE}/{file}")).collect();
        // A record that names a missing file may have a damaged digest, and restoring it will need its code.
        if named.is_subset(&stored) {
            for file in stored.difference(&named).filter(|file| file.ends_with(".wasm")) {
                _ = writer.remove(file);
            }
        }
    }
}

impl Record {
    fn write(&self, writer: &Writer, name: &str) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(self).map_err(Error::internal)?;
        writer.write(&record_file(name), |file| file.write_all(&json))
    }

    fn parse(json: &[u8]) -> Result<Record, String> {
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
        let has_zero_limit = |Version { limits, .. }: &Version| {
            [limits.memory_bytes, limits.start_ms, limits.step_ms].contains(&Some(0))
        };
        let problem = if record.versions.is_empty() {
            "it lists no version"
        } else if record.versions.iter().any(|version| hex_part(&version.digest).is_none()) {
            "a version's digest is malformed"
        } else if record.versions.iter().any(has_zero_limit) {
            "a version has a limit of 0"
        } else if serde_json::from_str::<serde_json::Value>(&record.config_json).is_err() {
            "its config is not JSON"
        } else {
            return Ok(record);
        };
        Err(format!("{problem}; restore the file"))
    }

    fn position(&self, name: &str, digest: Option<&str>) -> Result<usize, Error> {
        let current = self.versions.len() - 1;
        let Some(digest) = digest else { return Ok(current) };
        let position = self.versions.iter().position(|version| version.digest == digest);
        position.ok_or_else(|| unknown_version(name, digest, &self.versions[current].digest))
    }
}

fn record_file(name: &str) -> String {
    format!("{name}.json")
}

fn code_file(digest: &str) -> String {
    format!("{CODE}/{}.wasm", hex_part(digest).unwrap_or_default())
}

#[cfg(test)]
mod tests;
