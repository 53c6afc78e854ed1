//! Uploaded plugins on disk.
//!
//! ```text
//! NAME.json       a `Record`: the name's kind, config and versions
//! code/HEX.wasm   an uploaded file, named by its SHA-256
//! .lock           held while writing
//! ```
//!
//! Every file appears by rename, and code appears before the record that names it, so the folder
//! is whole whenever the process dies. Readers take no lock and remember no record, so servers
//! that share the folder see each other's changes at once.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::digest::hex_part;
use crate::plugin::{Code, Source};
use crate::{Error, Kind, Limits, Plugin, PluginLimits, lock};

/// Raised only for a change that an older reader would misread. Unknown fields are ignored.
const FORMAT: u32 = 1;
const MAX_NAME_BYTES: usize = 64;
const MAX_NAMES: usize = 512;
const MAX_VERSIONS: usize = 256;
const TEMP_PREFIX: &str = ".tmp";

pub(crate) struct Store {
    dir: PathBuf,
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
        fs::create_dir_all(dir.join("code")).map_err(Error::io("create", &dir))?;
        Ok(Store { dir, limits, in_use: Mutex::default(), _temporary })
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
        let _writing = self.lock_for_writing()?;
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
        write_whole(&self.code_path(&code.digest), |file| code.write_to(file))?;
        self.write(name, &record)?;
        self.sweep();
        self.plugin(name, record, None)
    }

    pub(crate) fn configure(&self, name: &str, config_json: String) -> Result<Option<Plugin>, Error> {
        let _writing = self.lock_for_writing()?;
        let Some(record) = self.read(name)? else { return Ok(None) };
        let record = Record { config_json, ..record };
        self.write(name, &record)?;
        self.plugin(name, record, None).map(Some)
    }

    pub(crate) fn remove(&self, name: &str, digest: Option<&str>) -> Result<Option<()>, Error> {
        let _writing = self.lock_for_writing()?;
        if let Some(digest) = digest {
            let Some(mut record) = self.read(name)? else { return Ok(None) };
            let index = record.position(name, Some(digest))?;
            if index + 1 == record.versions.len() {
                return Err(Error::Invalid(format!(
                    "{digest} is the current version of plugin `{name}`; upload another first, or delete `{name}`"
                )));
            }
            record.versions.remove(index);
            self.write(name, &record)?;
        } else {
            let path = self.record_path(name);
            match fs::remove_file(&path).and_then(|()| File::open(&self.dir)?.sync_all()) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                outcome => outcome.map_err(Error::io("delete", &path))?,
            }
        }
        self.sweep();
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
        if let Some(code) = in_use.get(digest).and_then(Weak::upgrade) {
            return Ok(code);
        }
        let path = self.code_path(digest);
        let source = Source::File(File::open(&path).map_err(Error::io("open", &path))?);
        let code = Arc::new(Code { digest: digest.to_owned(), source });
        in_use.retain(|_, code| code.strong_count() > 0);
        in_use.insert(digest.to_owned(), Arc::downgrade(&code));
        Ok(code)
    }

    fn read(&self, name: &str) -> Result<Option<Record>, Error> {
        if check_name(name).is_err() {
            return Ok(None);
        }
        let path = self.record_path(name);
        let json = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            json => json.map_err(Error::io("read", &path))?,
        };
        Record::parse(&json).map(Some).map_err(|cause| {
            Error::Internal(format!("cannot read {}: {cause}, or delete plugin `{name}`", path.display()))
        })
    }

    fn write(&self, name: &str, record: &Record) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(record).map_err(|error| Error::Internal(error.to_string()))?;
        write_whole(&self.record_path(name), |file| io::Write::write_all(file, &json))
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let files = file_names(&self.dir).map_err(Error::io("list", &self.dir))?;
        let mut names: Vec<_> =
            files.iter().filter_map(|file| file.strip_suffix(".json")).map(str::to_owned).collect();
        names.sort();
        Ok(names)
    }

    /// Deletes code that no record names, and what a killed writer left. Needs the write lock.
    fn sweep(&self) {
        // A record that cannot be read may name any file, so then all stay.
        let records = self.names().and_then(|names| names.iter().map(|name| self.read(name)).collect());
        let Ok::<Vec<Option<Record>>, _>(records) = records else { return };
        let versions = records.iter().flatten().flat_map(|record| &record.versions);
        let named: HashSet<_> = versions.map(|version| self.code_path(&version.digest)).collect();
        for dir in [self.dir.clone(), self.dir.join("code")] {
            for file in file_names(&dir).unwrap_or_default() {
                let path = dir.join(&file);
                let is_orphan = dir != self.dir && file.ends_with(".wasm") && !named.contains(&path);
                if is_orphan || file.starts_with(TEMP_PREFIX) {
                    _ = fs::remove_file(path);
                }
            }
        }
    }

    fn lock_for_writing(&self) -> Result<File, Error> {
        let path = self.dir.join(".lock");
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::io("lock", &path))
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.json"))
    }

    fn code_path(&self, digest: &str) -> PathBuf {
        self.dir.join(format!("code/{}.wasm", hex_part(digest).unwrap_or_default()))
    }
}

impl Record {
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

/// Replaces a file in one step that also survives a power cut.
fn write_whole(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
    let write = || {
        let dir = path.parent().ok_or(ErrorKind::InvalidInput)?;
        // The umask decides who may read, as for any file, so that replicas can share a group.
        let permissions = fs::Permissions::from_mode(0o666);
        let mut file =
            tempfile::Builder::new().prefix(TEMP_PREFIX).permissions(permissions).tempfile_in(dir)?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().map_err(Error::io("write", path))
}

fn file_names(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
