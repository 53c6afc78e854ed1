//! Reads the files that the plugin commands are given.

use std::path::Path;

use anyhow::Context;

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_config(path: &Path) -> anyhow::Result<serde_json::Value> {
    serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} must hold JSON", path.display()))
}
