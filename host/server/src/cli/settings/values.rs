//! Readers for the values that TOML has no type for.

use std::path::PathBuf;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// Reads a string or a list of strings, for a key whose flag may be repeated.
pub fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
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

/// Like [`one_or_many`], for a key where an empty list differs from no list.
pub fn some_one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    one_or_many(from).map(Some)
}

pub fn folder<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    match String::deserialize(from)?.as_str() {
        "" => Err(D::Error::custom("a folder's name cannot be empty")),
        path => Ok(Some(expand_home(path).into())),
    }
}

/// Expands a leading `~`. No shell has done that for a path in the file, or for a path after `NAME=`.
pub fn expand_home(path: &str) -> String {
    let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    match rest.zip(dirs::home_dir()) {
        Some((rest, home)) => format!("{}{rest}", home.display()),
        None => path.into(),
    }
}
