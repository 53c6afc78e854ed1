//! The file's `[limits]`.

use std::time::Duration;

use anyhow::anyhow;
use serde::Deserialize;

use super::{Settings, set};
use crate::http;
use crate::units::{read_duration, read_size};

/// As deep as serde_json reads, here and in plugins.
const MAX_JSON_DEPTH: usize = 128;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Limits {
    #[serde(deserialize_with = "read_size")]
    body: Option<u64>,
    json_depth: Option<usize>,
    choices: Option<usize>,
    connections: Option<u32>,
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

impl Settings {
    pub(super) fn engine_limits(&self) -> anyhow::Result<bulkhead_engine::Limits> {
        let (mut limits, given) = (bulkhead_engine::Limits::default(), &self.limits);
        limits.intake_bytes = given.intake;
        set(&mut limits.waiting_requests, given.waiting_requests);
        set(&mut limits.filters, given.filters);
        set(&mut limits.stop_strings, given.stop_strings);
        set(&mut limits.stall, given.stall);
        set(&mut limits.progress, given.progress);
        set(&mut limits.plugin_upload_bytes, given.plugin_upload);
        set(&mut limits.plugin_instance_bytes, given.plugin_instance);
        set(&mut limits.plugin_start, given.plugin_start);
        set(&mut limits.plugin_step, given.plugin_step);
        set(&mut limits.plugin_value_bytes, given.plugin_value);
        set(&mut limits.plugin_log_bytes, given.plugin_log);
        set(&mut limits.plugin_compile_bytes, given.plugin_compile_memory);
        set(&mut limits.plugin_compile, given.plugin_compile_time);
        set(&mut limits.plugin_cache_bytes, given.plugin_cache);
        self.refuse_zeros(&[
            ("stall", limits.stall.is_zero()),
            ("progress", limits.progress.is_zero()),
            ("plugin_start", limits.plugin_start.is_zero()),
            ("plugin_step", limits.plugin_step.is_zero()),
            ("plugin_instance", limits.plugin_instance_bytes == 0),
            ("plugin_value", limits.plugin_value_bytes == 0),
            ("plugin_compile_memory", limits.plugin_compile_bytes == 0),
            ("plugin_compile_time", limits.plugin_compile.is_zero()),
        ])?;
        Ok(limits)
    }

    pub fn http_limits(&self) -> anyhow::Result<http::Limits> {
        let mut limits = http::Limits::default();
        set(&mut limits.body_bytes, self.limits.body);
        set(&mut limits.json_depth, self.limits.json_depth);
        set(&mut limits.choices, self.limits.choices);
        set(&mut limits.connections, self.limits.connections);
        self.refuse_zeros(&[
            ("body", limits.body_bytes == 0),
            ("choices", limits.choices == 0),
            ("connections", limits.connections == 0),
        ])?;
        match limits.json_depth {
            1..=MAX_JSON_DEPTH => Ok(limits),
            depth => Err(self.blame(
                "json_depth",
                anyhow!("`json_depth` must be from 1 to {MAX_JSON_DEPTH}, not {depth}"),
            )),
        }
    }

    /// Elsewhere 0 often means no limit. Here it would start a server that fails its requests.
    fn refuse_zeros(&self, keys: &[(&str, bool)]) -> anyhow::Result<()> {
        match keys.iter().find(|(_, is_zero)| *is_zero) {
            Some((key, _)) => Err(self.blame(key, anyhow!("`{key}` must be more than 0"))),
            None => Ok(()),
        }
    }
}
