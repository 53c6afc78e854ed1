//! Uploaded plugins on disk.
//!
//! ```text
//! NAME.json       a `Record`: the name's kind, config and versions
//! code/HEX.wasm   an uploaded file, named by its SHA-256
//! ```
//!
//! Code appears before the record that names it, so the folder is whole whenever the process dies.
//! Readers remember no record, so servers that share the folder see each other's changes at once.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::digest::{digest_of_stream, hex_part};
use crate::plugin::{Code, Source};
use crate::{Error, Folder, Kind, Limits, Plugin, PluginLimits, Writer, lock};

/// Raised only for a change that an older reader would misread. Unknown fields are ignored.
const FORMAT: u32 = 1;
const MAX_NAME_BYTES: usize = 64;
const MAX_NAMES: usize = 512;
const MAX_VERSIONS: usize = 256;
const CODE: &str = "code";

pub(crate) struct Store {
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
    /// Oldest first. The last is current.
    versions: Vec<Version>,
}

#[derive(Serialize, Deserialize)]
struct Version {
    digest: String,
    limits: PluginLimits,
}

/// The methods that take a name give `None` where there is no such name.
impl Store {
    pub(crate) fn open(dir: Option<PathBuf>, limits: Limits) -> Result<Store, Error> {
        let (dir, _temporary) = match dir {
            Some(dir) => (dir, None),
            None => {
                let dir = TempDir::with_prefix("bulkhead-plugins-");
                let dir = dir.map_err(Error::io("create a folder in", &std::env::temp_dir()))?;
                (dir.path().to_owned(), Some(dir))
            }
        };
        Folder::open(dir.join(CODE))?;
        let store = Store { folder: Folder::open(dir)?, limits, in_use: Mutex::default(), _temporary };
        store.folder.writer_if_free().inspect(|writer| store.sweep(writer));
        Ok(store)
    }

    pub(crate) fn get(&self, name: &str, digest: Option<&str>) -> Result<Option<Plugin>, Error> {
        let attempt = || self.read(name)?.map(|record| self.plugin(name, record, digest)).transpose();
        // A deletion may fall between reading the record and opening the code.
        attempt().or_else(|_| attempt())
    }

    /// One damaged record does not hide the others.
    pub(crate) fn list(&self) -> Result<Vec<Plugin>, Error> {
        let get = |name: String| self.get(&name, None).inspect_err(|error| tracing::warn!(%error)).ok()?;
        Ok(self.names()?.into_iter().filter_map(get).collect())
    }

    pub(crate) fn put(
        &self,
        name: &str,
        kind: Kind,
        code: &Code,
        limits: PluginLimits,
    ) -> Result<Plugin, Error> {
        let writer = self.folder.writer()?;
        let mut record = match self.read(name)? {
            Some(record) => record,
            None if self.names()?.len() < MAX_NAMES => {
                Record { format: FORMAT, kind, config_json: "{}".into(), versions: Vec::new() }
            }
            None => {
                return Err(Error::Invalid(format!(
                    "the server holds {MAX_NAMES} plugins already; delete one"
                )));
            }
        };
        if record.kind != kind {
            return Err(Error::Invalid(format!(
                "plugin `{name}` is a {}, but this upload is a {kind}; delete it first or use another name",
                record.kind
            )));
        }
        record.versions.retain(|version| version.digest != code.digest);
        if record.versions.len() >= MAX_VERSIONS {
            return Err(Error::Invalid(format!(
                "plugin `{name}` has {MAX_VERSIONS} versions already; delete an old one as `{name}@sha256:DIGEST`"
            )));
        }
        record.versions.push(Version { digest: code.digest.clone(), limits });
        // Over NFS, replacing a sound file would take it from the replicas that have it open.
        let file = code_file(&code.digest);
        if !self.folder.open_file(&file).and_then(digest_of_stream).is_ok_and(|digest| digest == code.digest)
        {
            writer.write(&file, |file| code.write_to(file))?;
        }
        record.write(&writer, name)?;
        self.sweep(&writer);
        self.plugin(name, record, None)
    }

    pub(crate) fn configure(&self, name: &str, config_json: String) -> Result<Option<Plugin>, Error> {
        let writer = self.folder.writer()?;
        let Some(record) = self.read(name)? else { return Ok(None) };
        let record = Record { config_json, ..record };
        record.write(&writer, name)?;
        self.plugin(name, record, None).map(Some)
    }

    pub(crate) fn remove(&self, name: &str, digest: Option<&str>) -> Result<Option<()>, Error> {
        let writer = self.folder.writer()?;
        if let Some(digest) = digest {
            let Some(mut record) = self.read(name)? else { return Ok(None) };
            let index = record.position(name, Some(digest))?;
            if index + 1 == record.versions.len() {
                return Err(Error::Invalid(format!(
                    "{digest} is the current version of plugin `{name}`; upload another first, or delete `{name}`"
                )));
            }
            record.versions.remove(index);
            record.write(&writer, name)?;
        } else if !writer.remove(&record_file(name))? {
            return Ok(None);
        }
        self.sweep(&writer);
        Ok(Some(()))
    }

    fn plugin(&self, name: &str, record: Record, digest: Option<&str>) -> Result<Plugin, Error> {
        let version = &record.versions[record.position(name, digest)?];
        Ok(Plugin {
            name: name.to_owned(),
            kind: record.kind,
            code: self.code(&version.digest)?,
            limits: self.limits.lowered(version.limits),
            config_json: record.config_json.into(),
            versions: record.versions.into_iter().map(|version| version.digest).collect(),
        })
    }

    fn code(&self, digest: &str) -> Result<Arc<Code>, Error> {
        let mut in_use = lock(&self.in_use);
        // Over NFS, one that was deleted and uploaded again can no longer be read.
        if let Some(code) =
            in_use.get(digest).and_then(Weak::upgrade).filter(|code| code.size_bytes().is_ok())
        {
            return Ok(code);
        }
        let file = code_file(digest);
        let source =
            Source::File(self.folder.open_file(&file).map_err(Error::io("open", &self.folder.path(&file)))?);
        let code = Arc::new(Code { digest: digest.to_owned(), source });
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
        let Some(json) = self.folder.read(&file).map_err(Error::io("read", &path))? else { return Ok(None) };
        Record::parse(&json).map(Some).map_err(|cause| {
            Error::Internal(format!("cannot read {}: {cause}, or delete plugin `{name}`", path.display()))
        })
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let files = self.folder.list("")?;
        let mut names: Vec<_> =
            files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect();
        names.sort();
        Ok(names)
    }

    /// Deletes code that no record names, and what a killed writer left.
    fn sweep(&self, writer: &Writer) {
        writer.sweep("");
        writer.sweep(CODE);
        // A record that cannot be read may name any file, so then all stay.
        let records = self.names().and_then(|names| names.iter().map(|name| self.read(name)).collect());
        let Ok::<Vec<Option<Record>>, _>(records) = records else { return };
        let versions = records.iter().flatten().flat_map(|record| &record.versions);
        let named: HashSet<_> = versions.map(|version| code_file(&version.digest)).collect();
        for file in self.folder.list(CODE).unwrap_or_default().iter().map(|file| format!("{CODE}/{file}")) {
            if file.ends_with(".wasm") && !named.contains(&file) {
                _ = writer.remove(&file);
            }
        }
    }
}

impl Record {
    fn write(&self, writer: &Writer, name: &str) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(self).map_err(|error| Error::Internal(error.to_string()))?;
        writer.write(&record_file(name), |file| file.write_all(&json))
    }

    fn parse(json: &[u8]) -> Result<Record, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |error: serde_json::Error| format!("{error}; restore the file");
        match serde_json::from_slice(json).map_err(damaged)? {
            Header { format: FORMAT } => {}
            Header { format } => {
                return Err(format!("it has format {format}, not {FORMAT}; upgrade Bulkhead"));
            }
        }
        let record: Record = serde_json::from_slice(json).map_err(damaged)?;
        if record.versions.is_empty() {
            Err("it lists no version; restore the file".into())
        } else {
            Ok(record)
        }
    }

    fn position(&self, name: &str, digest: Option<&str>) -> Result<usize, Error> {
        let current = self.versions.len() - 1;
        let Some(digest) = digest else { return Ok(current) };
        let position = self.versions.iter().position(|version| version.digest == digest);
        position.ok_or_else(|| unknown_version(name, digest, &self.versions[current].digest))
    }
}

pub(crate) fn unknown_version(name: &str, digest: &str, current: &str) -> Error {
    Error::Unknown(format!("plugin `{name}` has no version {digest}; its current one is {current}"))
}

/// A name becomes a file's name, so it must not be a path.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain
        && name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "`{name:.80}` cannot be a plugin's name; use up to {MAX_NAME_BYTES} ASCII letters, digits, `.`, `_` \
         and `-`, starting with a letter or digit"
    )))
}

fn record_file(name: &str) -> String {
    format!("{name}.json")
}

fn code_file(digest: &str) -> String {
    format!("{CODE}/{}.wasm", hex_part(digest).unwrap_or_default())
}
