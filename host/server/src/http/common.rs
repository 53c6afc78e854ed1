//! What the generating routes of every API share.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_engine::unstable::one_or_more_plugins;
use bulkhead_engine::{Input, PluginCall, PluginUsage, Request};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::app::App;
use super::caller::Role;
use super::error::ApiError;
use super::prediction::Prediction;

/// The fields that every generating route takes.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
pub struct Common {
    /// The name of a registered model. The default is the first that was registered.
    model: Option<String>,
    /// Filter plugins to apply after the model's own filters.
    filters: Vec<PluginCall>,
    /// The template plugin that renders a chat, or a plain prompt as one user message.
    template: Option<PluginCall>,
    /// A parser plugin, or a list that runs in order. A chat also gets the built-in for its model's format,
    /// unless one of these reads the format.
    #[serde(deserialize_with = "one_or_more_plugins")]
    #[schema(value_type = Option<Plugins>)]
    parser: Vec<PluginCall>,
    /// The sampler plugin that reshapes each token's distribution, in place of the model's own.
    sampler: Option<PluginCall>,
    /// After this many tokens of reasoning, the marker that ends it is forced. A negative number sets no limit.
    thinking_token_budget: Option<i64>,
    /// Text that the reply will probably repeat. It can make the reply faster, and never changes it.
    prediction: Option<Prediction>,
    /// Requests share cached prefixes only if their salts are equal. Teams never share any.
    cache_salt: Option<String>,
    /// Who is asking. It is passed to routers, and is not authenticated.
    user: Option<String>,
    /// Free-form data that is passed to routers. It is not authenticated.
    metadata: BTreeMap<String, Option<String>>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "documents what `one_or_more_plugins` reads")]
enum Plugins {
    One(PluginCall),
    Many(Vec<PluginCall>),
}

impl Common {
    pub fn request(self, input: Input, app: &App) -> Request {
        // Hugging Face's clients send these names when they were given a URL and no model.
        let is_placeholder =
            |name: &String| ["dummy", "tgi"].contains(&name.as_str()) && app.engine.model(name).is_err();
        let mut request = Request::new(input);
        request.model = self.model.filter(|name| !is_placeholder(name));
        request.filters = self.filters;
        request.template = self.template;
        request.parsers = self.parser;
        request.sampler = self.sampler;
        request.thinking_token_budget = self.thinking_token_budget.and_then(|tokens| tokens.try_into().ok());
        request.prediction = self.prediction.and_then(Prediction::into_text).map(Arc::from);
        request.cache_salt = self.cache_salt;
        request.user = self.user;
        request.metadata = self.metadata.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        request
    }
}

/// What one plugin cost.
#[derive(Serialize, ToSchema)]
pub struct PluginReport {
    name: String,
    digest: String,
    cpu_ms: f64,
    peak_bytes: u64,
    /// Only for callers who may manage the plugin.
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<Vec<String>>,
}

pub fn reports(usage: Vec<PluginUsage>, role: &Role) -> Vec<PluginReport> {
    let report = |usage: PluginUsage| PluginReport {
        log: role.manages_plugin(&usage.name).then_some(usage.log),
        name: usage.name,
        digest: usage.digest,
        cpu_ms: usage.cpu.as_micros() as f64 / 1000.0,
        peak_bytes: usage.peak_bytes,
    };
    usage.into_iter().map(report).collect()
}

/// One string or several.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    pub fn list(strings: Option<Self>) -> Vec<String> {
        match strings {
            None => Vec::new(),
            Some(Self::One(string)) => vec![string],
            Some(Self::Many(strings)) => strings,
        }
    }
}

/// The built-in filter for a JSON schema.
pub fn schema_filter(schema: Value) -> PluginCall {
    PluginCall::new("grammar", json!({ "json_schema": schema }))
}

/// Like [`schema_filter`], but objects get no undeclared keys.
pub fn strict_schema_filter(schema: Value) -> PluginCall {
    PluginCall::new("grammar", json!({ "json_schema": schema, "strict": true }))
}

/// Refuses the first of these fields that is set, since ignoring the field would silently change the result.
/// Each entry is a name, whether the field is set, and a remedy.
pub fn refuse_unsupported(fields: &[(&str, bool, &str)]) -> Result<(), ApiError> {
    match fields.iter().find(|(_, is_set, _)| *is_set) {
        Some((field, _, remedy)) => Err(ApiError::invalid(field, format!("is not supported; {remedy}"))),
        None => Ok(()),
    }
}
