//! Uploaded plugins on disk.
//!
//! ```text
//! NAME.json          a `Record`: the name's kind, current config and versions
//! code/HEX.wasm      an uploaded file, named by its SHA-256
//! configs/HEX.json   the config of a version that is not current, named likewise
//! ```
//!
//! Code and configs are written before the record that names them, so the folder is consistent whenever
//! the process dies. Records are never cached, so servers that share the folder see each other's changes
//! at once.

mod change;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bulkhead_sandbox::{Code, Kind, Limits, Plugin};
use parking_lot::Mutex;
use tempfile::TempDir;

pub(crate) use self::change::{Change, Decision, Proposal};
use super::record::{Record, Version, config_digest};
use super::reference::{check_name, hex_part};
use crate::error::Error;
use crate::shared_folder::{Folder, Writer, io_error};

const CODE: &str = "code";
const CONFIGS: &str = "configs";

/// One version of a plugin, and the digests of the other versions that its name has.
pub(crate) struct Registered {
    pub plugin: Plugin,
    /// Oldest first. The last is the current version.
    pub versions: Vec<String>,
    /// The version that rolling back returns to.
    pub previous: Option<String>,
    /// The code that waits for a config.
    pub pending: Option<String>,
}

impl Registered {
    fn new(plugin: Plugin, record: &Record) -> Registered {
        let digest = |version: &Version| version.digest.clone();
        Registered {
            plugin,
            versions: record.versions.iter().map(digest).collect(),
            previous: record.previous().map(digest),
            pending: record.pending.as_ref().map(digest),
        }
    }
}

pub(super) struct Store {
    folder: Folder,
    limits: Limits,
    /// Lets all the requests for a version share one file descriptor.
    in_use: Mutex<HashMap<String, Weak<Code>>>,
    _temporary: Option<TempDir>,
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
        let attempt = || {
            let Some(record) = self.read(name)? else { return Ok(None) };
            let version = digest.map_or(Ok(record.current()), |digest| record.pinned(name, digest))?;
            Ok(Some(Registered::new(self.plugin(name, &record, version)?, &record)))
        };
        // Another writer may delete a file after the record has been read, so a failure is retried.
        attempt().or_else(|_: Error| attempt())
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

    pub fn remove(&self, name: &str, digest: Option<&str>) -> Result<Option<()>, Error> {
        let writer = self.folder.writer()?;
        let Some(digest) = digest else {
            return Ok(writer.remove(&record_file(name))?.then(|| self.collect_garbage(&writer)));
        };
        let Some(mut record) = self.read(name)? else { return Ok(None) };
        record.remove(name, digest)?;
        self.write(&writer, name, &record).map(Some)
    }

    fn plugin(&self, name: &str, record: &Record, version: &Version) -> Result<Plugin, Error> {
        let with_remedy = |error: Error| {
            let record = self.folder.path(&record_file(name));
            error.and_text(format!("; {} names it, so upload plugin `{name}` again", record.display()))
        };
        let code = self.code(&version.digest).map_err(with_remedy)?;
        let own_config = version.config.as_deref().map(|digest| self.config(digest)).transpose();
        let own_config = own_config.map_err(with_remedy)?;
        let config_json = own_config.as_ref().unwrap_or(&record.config_json);
        Ok(Plugin::new(name, record.kind, code, config_json, self.limits.lowered(version.limits)))
    }

    fn config(&self, digest: &str) -> Result<String, Error> {
        let file = config_file(digest);
        let path = self.folder.path(&file);
        let bytes = self.folder.read(&file).map_err(io_error("read", &path))?;
        match bytes.and_then(|bytes| String::from_utf8(bytes).ok()) {
            Some(json) if config_digest(&json)? == digest => Ok(json),
            _ => Err(Error::internal(format!("{} is missing or damaged", path.display()))),
        }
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

    /// Replaces a record, and deletes the files that only the old one named.
    fn write(&self, writer: &Writer, name: &str, record: &Record) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(record).map_err(Error::internal)?;
        writer.write(&record_file(name), |file| file.write_all(&json))?;
        self.collect_garbage(writer);
        Ok(())
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let files = self.folder.list("")?;
        let mut names: Vec<_> =
            files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect();
        names.sort();
        Ok(names)
    }

    /// Deletes the code and configs that no record names, and the temporary files of killed writers.
    fn collect_garbage(&self, writer: &Writer) {
        for subfolder in ["", CODE, CONFIGS] {
            writer.remove_temp_files(subfolder);
        }
        // A record that cannot be read might name any of the files, so in that case none is deleted.
        let records = self.names().and_then(|names| names.iter().map(|name| self.read(name)).collect());
        let Ok::<Vec<Option<Record>>, _>(records) = records else { return };
        let versions = || records.iter().flatten().flat_map(Record::all_versions);
        let code = versions().map(|version| code_file(&version.digest));
        self.remove_others(writer, CODE, ".wasm", code.collect());
        let configs = versions().filter_map(|version| version.config.as_deref().map(config_file));
        self.remove_others(writer, CONFIGS, ".json", configs.collect());
    }

    /// Deletes a subfolder's files with this extension, apart from those that are `named`.
    fn remove_others(&self, writer: &Writer, subfolder: &str, extension: &str, named: HashSet<String>) {
        let files = self.folder.list(subfolder).unwrap_or_default();
        let stored: HashSet<_> = files.iter().map(|file| format!("{subfolder}/{file}")).collect();
        // A record that names a missing file may have a damaged digest, and restoring it will need that file.
        if named.is_subset(&stored) {
            for file in stored.difference(&named).filter(|file| file.ends_with(extension)) {
                _ = writer.remove(file);
            }
        }
    }
}

fn record_file(name: &str) -> String {
    format!("{name}.json")
}

fn code_file(digest: &str) -> String {
    format!("{CODE}/{}.wasm", hex_part(digest).unwrap_or_default())
}

fn config_file(digest: &str) -> String {
    format!("{CONFIGS}/{}.json", hex_part(digest).unwrap_or_default())
}

#[cfg(test)]
mod tests;
