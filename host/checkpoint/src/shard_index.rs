//! The index of a sharded checkpoint, which gives the file of each tensor.
//!
//! With experts an index lists hundreds of thousands of tensors, far more than a settings file may hold. Only the
//! files' names matter, so the tensors' names are dropped as they are parsed.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::error::Error;
use crate::files;
use crate::json::{self, Document};

const LIMIT_BYTES: u64 = 64 << 20;
const MAX_SHARDS: usize = 1 << 10;

/// A derived parser would skip the other settings without a limit on their nesting.
struct Index(Option<FileNames>);

struct FileNames(BTreeSet<String>);

/// The names of the files, as the index spells them.
pub(crate) fn file_names(path: &Path) -> Result<BTreeSet<String>, Error> {
    match json::parse(&files::read(path, LIMIT_BYTES)?) {
        Ok(Index(Some(FileNames(names)))) => Ok(names),
        Ok(Index(None)) => Err(Error::in_file(path, "weight_map is missing")),
        Err(cause) => Err(Error::in_file(path, cause)),
    }
}

impl<'de> Deserialize<'de> for Index {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(None))
    }
}

impl<'de> Visitor<'de> for Index {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match key.as_str() {
                "weight_map" => self.0 = Some(entries.next_value()?),
                _ => _ = entries.next_value::<Document>()?,
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for FileNames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeSet::new()))
    }
}

impl<'de> Visitor<'de> for FileNames {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object as weight_map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((_, name)) = entries.next_entry::<String, _>()? {
            self.0.insert(name);
            if self.0.len() > MAX_SHARDS {
                return Err(de::Error::custom(format_args!("it names more than {MAX_SHARDS} files")));
            }
        }
        Ok(self)
    }
}
