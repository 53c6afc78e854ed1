//! Reads the configuration file, and remembers the line of each key for whoever finds it wrong.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::de::DeTable;

use super::Settings;

/// Where the file sets each key that is in force.
#[derive(Default)]
pub(super) struct Places {
    path: PathBuf,
    bytes: Vec<u8>,
    /// By the key's parts, such as `["limits", "stall"]`.
    offsets: BTreeMap<Vec<String>, usize>,
}

impl Settings {
    /// Fills what is not set from a file.
    pub fn over_file(mut self, path: &Path) -> anyhow::Result<Self> {
        let mut file = read(path)?;
        macro_rules! fill {
            ($is_unset:ident: $($field:ident)*) => { $(
                if self.$field.$is_unset() {
                    self.$field = file.$field;
                } else {
                    file.places.offsets.remove([stringify!($field).to_owned()].as_slice());
                }
            )* };
        }
        fill!(is_none: host port data_dir cache_dir memory plugin_memory device gpu_memory backend quantize);
        fill!(is_none: threads max_input_tokens max_total_tokens max_batch_size max_loaded_models);
        fill!(is_none: swap_wait shutdown_wait api_key admin_key insecure);
        fill!(is_empty: model plugin_key allow_origin);
        Ok(Self { models: file.models, limits: file.limits, places: file.places, ..self })
    }

    /// Puts the line before an error in a setting or limit, if its value came from the file.
    pub fn blame(&self, key: &str, error: impl Into<anyhow::Error>) -> anyhow::Error {
        self.places.annotate(&[&[key], &["limits", key]], error.into())
    }
}

fn read(path: &Path) -> anyhow::Result<Settings> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut places = Places { path: path.into(), bytes: bytes.clone(), offsets: BTreeMap::new() };
    let text = str::from_utf8(&bytes).map_err(|error| {
        anyhow!("this is not UTF-8; save the file in that encoding").context(places.line(error.valid_up_to()))
    })?;
    // toml's own report would quote the line, which may hold a key.
    let start = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let table = DeTable::parse(text)
        .map_err(|error| anyhow!("{}", error.message()).context(places.line(start(&error))))?;
    places.note(table.get_ref(), &[]);
    let settings = serde_path_to_error::deserialize(toml::Deserializer::from(table)).map_err(|error| {
        let key = error.path().to_string();
        let problem = match error.inner().message() {
            message if message.starts_with("unknown field") => anyhow!("{message}"),
            _ if ["api_key", "admin_key"].contains(&key.as_str()) => {
                anyhow!("`{key}` must be text in quotes")
            }
            message => anyhow!("{message} (in `{key}`)"),
        };
        problem.context(places.line(start(error.inner())))
    })?;
    Ok(Settings { places, ..settings })
}

impl Places {
    pub(super) fn offset(&self, key: &[&str]) -> Option<usize> {
        self.offsets.get(&key.iter().map(|&part| part.to_owned()).collect::<Vec<_>>()).copied()
    }

    /// With the line of the first of `keys` that the file sets.
    pub(super) fn annotate(&self, keys: &[&[&str]], error: anyhow::Error) -> anyhow::Error {
        match keys.iter().find_map(|key| self.offset(key)) {
            Some(offset) => error.context(self.line(offset)),
            None => error,
        }
    }

    fn line(&self, offset: usize) -> String {
        let line = 1 + self.bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    fn note(&mut self, table: &DeTable<'_>, parents: &[String]) {
        for (key, value) in table {
            let name = match key.get_ref().as_ref() {
                "max_input_length" if parents.is_empty() => "max_input_tokens",
                name => name,
            };
            let parts = [parents, &[name.to_owned()]].concat();
            if let Some(table) = value.get_ref().as_table() {
                self.note(table, &parts);
            }
            self.offsets.insert(parts, key.span().start);
        }
    }
}

/// For a flag that repeats.
pub(super) fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such")]
    enum Given {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Given::deserialize(from)? {
        Given::One(text) => vec![text],
        Given::Many(texts) => texts,
    })
}

pub(super) fn folder<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    match String::deserialize(from)?.as_str() {
        "" => Err(D::Error::custom("a folder's name cannot be empty")),
        path => Ok(Some(expand_home(path).into())),
    }
}

/// No shell has done this for a path in the file, or for one after `NAME=`.
pub(super) fn expand_home(path: &str) -> String {
    let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    match rest.zip(dirs::home_dir()) {
        Some((rest, home)) => format!("{}{rest}", home.display()),
        None => path.into(),
    }
}
