//! Typed access to a JSON object of settings. An error names the setting.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::json::NON_FINITE;

/// An object such as `config.json`. A setting that is null counts as absent.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// The object.
    pub json: &'a Value,
}

impl Settings<'_> {
    /// Reads a setting that may be absent.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let value = &self.json[name];
        serde::Deserialize::deserialize(value).map_err(|cause| match value.as_str() {
            Some(number) if NON_FINITE.contains(&number) => format!("{name} cannot be {number}"),
            _ => format!("{name}: {cause}"),
        })
    }

    /// Reads a setting that must be there.
    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, String> {
        self.get(name)?.ok_or_else(|| format!("{name} is missing"))
    }

    /// Reads a boolean setting.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool, String> {
        Ok(self.get(name)?.unwrap_or(default))
    }
}
