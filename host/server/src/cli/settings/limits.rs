//! The file's `[limits]`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::key_lines::KeyLines;
use crate::http::app;
use crate::units::{read_duration, read_size};

/// serde_json refuses deeper nesting, both in the server and in plugins.
const MAX_JSON_DEPTH: usize = 128;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileLimits {
    #[serde(deserialize_with = "read_size")]
    body: Option<u64>,
    json_depth: Option<usize>,
    choices: Option<usize>,
    connections: Option<u32>,
    #[serde(deserialize_with = "read_duration")]
    keep_alive: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    intake: Option<u64>,
    waiting_requests: Option<usize>,
    filters: Option<usize>,
    stop_strings: Option<usize>,
    #[serde(deserialize_with = "read_duration")]
    stall: Option<Duration>,
    #[serde(deserialize_with = "read_duration")]
    progress: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_upload: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_instance: Option<u64>,
    #[serde(deserialize_with = "read_duration")]
    plugin_start: Option<Duration>,
    #[serde(deserialize_with = "read_duration")]
    plugin_step: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_value: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_log: Option<u64>,
    #[serde(deserialize_with = "read_size")]
    plugin_compile_memory: Option<u64>,
    #[serde(deserialize_with = "read_duration")]
    plugin_compile_time: Option<Duration>,
    #[serde(deserialize_with = "read_size")]
    plugin_cache: Option<u64>,
}

impl FileLimits {
    /// The values as they were parsed, so that two spellings of a size are equal.
    pub fn by_key(&self) -> BTreeMap<String, Value> {
        serde_json::from_value(json!(self)).unwrap_or_default()
    }

    pub fn engine(&self, key_lines: &KeyLines) -> anyhow::Result<bulkhead_engine::Limits> {
        let mut limits = bulkhead_engine::Limits::default();
        limits.intake_bytes = self.intake;
        limits.waiting_requests = self.waiting_requests.unwrap_or(limits.waiting_requests);
        limits.filters = self.filters.unwrap_or(limits.filters);
        limits.stop_strings = self.stop_strings.unwrap_or(limits.stop_strings);
        limits.stall = self.stall.unwrap_or(limits.stall);
        limits.progress = self.progress.unwrap_or(limits.progress);
        limits.plugin_upload_bytes = self.plugin_upload.unwrap_or(limits.plugin_upload_bytes);
        limits.plugin_instance_bytes = self.plugin_instance.unwrap_or(limits.plugin_instance_bytes);
        limits.plugin_start = self.plugin_start.unwrap_or(limits.plugin_start);
        limits.plugin_step = self.plugin_step.unwrap_or(limits.plugin_step);
        limits.plugin_value_bytes = self.plugin_value.unwrap_or(limits.plugin_value_bytes);
        limits.plugin_log_bytes = self.plugin_log.unwrap_or(limits.plugin_log_bytes);
        limits.plugin_compile_bytes = self.plugin_compile_memory.unwrap_or(limits.plugin_compile_bytes);
        limits.plugin_compile = self.plugin_compile_time.unwrap_or(limits.plugin_compile);
        limits.plugin_cache_bytes = self.plugin_cache.unwrap_or(limits.plugin_cache_bytes);
        refuse_zeros(
            key_lines,
            &[
                ("stall", limits.stall.is_zero()),
                ("progress", limits.progress.is_zero()),
                ("plugin_start", limits.plugin_start.is_zero()),
                ("plugin_step", limits.plugin_step.is_zero()),
                ("plugin_instance", limits.plugin_instance_bytes == 0),
                ("plugin_value", limits.plugin_value_bytes == 0),
                ("plugin_compile_memory", limits.plugin_compile_bytes == 0),
                ("plugin_compile_time", limits.plugin_compile.is_zero()),
            ],
        )?;
        Ok(limits)
    }

    pub fn http(&self, key_lines: &KeyLines) -> anyhow::Result<app::Limits> {
        let mut limits = app::Limits::default();
        limits.body_bytes = self.body.unwrap_or(limits.body_bytes);
        limits.json_depth = self.json_depth.unwrap_or(limits.json_depth);
        limits.choices = self.choices.unwrap_or(limits.choices);
        limits.connections = self.connections.unwrap_or(limits.connections);
        limits.keep_alive = self.keep_alive.unwrap_or(limits.keep_alive);
        refuse_zeros(
            key_lines,
            &[
                ("body", limits.body_bytes == 0),
                ("choices", limits.choices == 0),
                ("connections", limits.connections == 0),
                ("keep_alive", limits.keep_alive.is_zero()),
            ],
        )?;
        match limits.json_depth {
            1..=MAX_JSON_DEPTH => Ok(limits),
            depth => Err(key_lines.locate(
                "json_depth",
                anyhow!("`json_depth` must be from 1 to {MAX_JSON_DEPTH}, not {depth}"),
            )),
        }
    }
}

/// In other servers 0 often means no limit. Here a limit of 0 would start a server that fails its requests.
fn refuse_zeros(key_lines: &KeyLines, keys: &[(&str, bool)]) -> anyhow::Result<()> {
    match keys.iter().find(|(_, is_zero)| *is_zero) {
        Some((key, _)) => Err(key_lines.locate(key, anyhow!("`{key}` must be more than 0"))),
        None => Ok(()),
    }
}
