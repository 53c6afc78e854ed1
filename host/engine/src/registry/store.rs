//! Registrations on disk: one JSON file each in `models/`, written by rename.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, ModelOptions};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    pub name: String,
    pub options: ModelOptions,
    /// What the configuration said for this name when the record was written. The record stands
    /// only until that is edited, so the later of the two changes wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<ModelOptions>,
}

pub(super) struct Store {
    folder: PathBuf,
}

impl Store {
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        let folder = data_dir.join("models");
        fs::create_dir_all(&folder).map_err(|error| failed("create", &folder, error))?;
        Ok(Self { folder })
    }

    /// In order of name. A file that cannot be read is reported and left as it is.
    pub fn records(&self) -> Result<Vec<Record>, Error> {
        let files = fs::read_dir(&self.folder).map_err(|error| failed("read", &self.folder, error))?;
        let paths = files.flatten().map(|file| file.path());
        let mut records: Vec<_> = paths
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
            .filter_map(|path| {
                read(&path).inspect_err(|error| tracing::error!(?path, "skipped: {error}")).ok()
            })
            .collect();
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(records)
    }

    pub fn write(
        &self,
        name: &str,
        options: &ModelOptions,
        overrides: Option<&ModelOptions>,
    ) -> Result<(), Error> {
        let record = Record {
            version: VERSION,
            name: name.into(),
            options: options.clone(),
            overrides: overrides.cloned(),
        };
        let path = self.path(name);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec_pretty(&record)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            self.sync()
        };
        write().map_err(|error| failed("write", &path, error))
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name);
        match fs::remove_file(&path).and_then(|()| self.sync()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", &path, error)),
            _ => Ok(()),
        }
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.folder)?.sync_all()
    }

    /// By digest, since a name may hold slashes, or differ from another only in case.
    fn path(&self, name: &str) -> PathBuf {
        let digest: String = Sha256::digest(name)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(digest).with_extension("json")
    }
}

fn read(path: &Path) -> Result<Record, Box<dyn std::error::Error>> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
    if json["version"] != VERSION {
        return Err(
            format!("its format version is {}, and this release reads {VERSION}", json["version"]).into()
        );
    }
    Ok(serde_json::from_value(json)?)
}

fn failed(verb: &str, path: &Path, error: io::Error) -> Error {
    Error::internal(format!("cannot {verb} {}: {error}", path.display()))
}
