//! How a request or a model names a plugin.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::checks::check_marker;
use crate::error::Error;

/// A plugin and its parameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PluginCall {
    /// `NAME`, `NAME@sha256:DIGEST` or `builtin:NAME`.
    pub name: String,
    /// The plugin's parameters. Null stands for `{}`.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub params: Value,
    /// Only for a filter. The filter starts at the first token after this text has been generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
}

/// Who named a plugin.
#[derive(Clone)]
pub(crate) enum Origin {
    Request,
    /// The options of the model or router of this name.
    Model(String),
    Team(String),
}

impl PluginCall {
    /// A use of the named plugin with these parameters.
    pub fn new(name: impl Into<String>, params: Value) -> Self {
        Self { name: name.into(), params, after: None }
    }

    pub(crate) fn with_variables(&self, variables: &Map<String, Value>) -> Self {
        let mut call = self.clone();
        if !variables.is_empty() && (call.params.is_null() || call.params.is_object()) {
            let mut merged = call.params["variables"].as_object().cloned().unwrap_or_default();
            merged.extend(variables.clone());
            call.params["variables"] = merged.into();
        }
        call
    }

    pub(crate) fn params_json(&self) -> String {
        if self.params.is_null() { "{}".into() } else { self.params.to_string() }
    }
}

/// Reads one plugin or a list of them, for a field with `#[serde(deserialize_with)]`.
pub fn one_or_more_plugins<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PluginCall>, D::Error> {
    // An untagged enum would lose the message that says which key is wrong.
    let calls = match Value::deserialize(from)? {
        Value::Null => Vec::new(),
        Value::Array(calls) => calls,
        call => vec![call],
    };
    calls.into_iter().map(|call| PluginCall::deserialize(call).map_err(serde::de::Error::custom)).collect()
}

pub(crate) fn check_calls<'a>(
    filters: &[PluginCall],
    others: impl IntoIterator<Item = &'a PluginCall>,
) -> Result<(), Error> {
    if others.into_iter().any(|call| call.after.is_some()) {
        return Err(Error::invalid("after", "applies only to filters"));
    }
    filters
        .iter()
        .filter_map(|call| call.after.as_deref())
        .try_for_each(|marker| check_marker("after", marker))
}
