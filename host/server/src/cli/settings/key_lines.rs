//! Remembers where the configuration file sets each key, so that an error can give the line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::de::DeTable;

/// The position of each key that the file sets and that no flag or variable overrides.
#[derive(Clone, Default)]
pub struct KeyLines {
    path: PathBuf,
    bytes: Vec<u8>,
    /// Byte offsets, by the key's path, such as `["limits", "stall"]`.
    offsets: BTreeMap<Vec<String>, usize>,
    overridden: Vec<String>,
}

impl KeyLines {
    pub fn new(path: &Path, bytes: Vec<u8>) -> Self {
        Self { path: path.into(), bytes, ..Self::default() }
    }

    /// Forgets a top-level key, because its value came from somewhere other than the file.
    pub fn remove(&mut self, key: &str) {
        if self.offsets.remove([key.to_owned()].as_slice()).is_some() {
            self.overridden.push(key.into());
        }
    }

    /// The keys that the file sets in vain.
    pub fn overridden(&self) -> &[String] {
        &self.overridden
    }

    /// Prefixes an error about a setting or a limit with its line, if its value came from the file.
    pub fn locate(&self, key: &str, error: impl Into<anyhow::Error>) -> anyhow::Error {
        self.locate_first(&[&[key], &["limits", key]], error.into())
    }

    pub fn offset(&self, key: &[&str]) -> Option<usize> {
        self.offsets.get(&key.iter().map(|&part| part.to_owned()).collect::<Vec<_>>()).copied()
    }

    /// Prefixes an error with the line of the first of `keys` that the file sets.
    pub fn locate_first(&self, keys: &[&[&str]], error: anyhow::Error) -> anyhow::Error {
        match keys.iter().find_map(|key| self.offset(key)) {
            Some(offset) => error.context(self.line(offset)),
            None => error,
        }
    }

    /// Names the file and the line that a byte offset is on.
    pub fn line(&self, offset: usize) -> String {
        let line = 1 + self.bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    /// Records the keys of a table and of the tables inside it.
    pub fn add_table(&mut self, table: &DeTable<'_>, parents: &[String]) {
        for (key, value) in table {
            let name = match key.get_ref().as_ref() {
                "max_input_length" if parents.is_empty() => "max_input_tokens",
                name => name,
            };
            let parts = [parents, &[name.to_owned()]].concat();
            if let Some(table) = value.get_ref().as_table() {
                self.add_table(table, &parts);
            }
            self.offsets.insert(parts, key.span().start);
        }
    }
}
