//! `bulkhead plugin push`, `rollback`, `ls` and `rm`, which call a server.

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use reqwest::Method;
use reqwest::blocking::multipart::{Form, Part};
use serde_json::Value;

use super::build::{self, Built};
use super::files::read_config;
use crate::cli::remote::Remote;
use crate::cli::table::{self, Column, size, text};
use crate::units::parse_size;

#[derive(clap::Args)]
pub struct PushArgs {
    /// A crate's folder, which is built first, or a .wasm file
    #[arg(default_value = ".")]
    plugin: PathBuf,
    /// What requests will call it [default: the crate's name, or the file's]
    #[arg(long)]
    name: Option<String>,
    /// JSON for its `init` [default: what the name had before, or {}]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// An instance's memory beyond its snapshot, such as 8MiB [default: the server's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// CPU time of `start`, `plan`, `render` or `route` [default: the server's limit]
    #[arg(long, value_name = "MS")]
    start_ms: Option<u64>,
    /// CPU time of one `step`, `feed` or `finish` [default: the server's limit]
    #[arg(long, value_name = "MS")]
    step_ms: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

pub fn push(args: &PushArgs) -> anyhow::Result<()> {
    let PushArgs { plugin, remote, .. } = args;
    // The config is read first, so that a mistake in it is reported before a long build.
    let config = args.config.as_deref().map(read_config).transpose()?;
    let Built { name, wasm } = match plugin.is_dir() {
        true => build::run(plugin)?,
        false => Built {
            name: plugin.file_stem().unwrap_or_default().to_string_lossy().into(),
            wasm: plugin.clone(),
        },
    };
    let name = args.name.as_deref().unwrap_or(&name);
    let code = fs::read(&wasm).with_context(|| format!("cannot read {}", wasm.display()))?;

    let mut url = remote.url(&["plugins", name]);
    for (key, limit) in [("memory", args.memory), ("start_ms", args.start_ms), ("step_ms", args.step_ms)] {
        if let Some(limit) = limit {
            url.query_pairs_mut().append_pair(key, &limit.to_string());
        }
    }
    let stored = match config {
        Some(config) => {
            let form = Form::new().part("code", Part::bytes(code)).text("config", config.to_string());
            remote.send_form(Method::PUT, url, form)?
        }
        None => remote.send(Method::PUT, url, code)?,
    };
    Ok(writeln!(stdout(), "pushed {}", describe(&stored))?)
}

pub fn roll_back(remote: &Remote, name: &str) -> anyhow::Result<()> {
    let stored = remote.send(Method::POST, remote.url(&["plugins", name, "rollback"]), Vec::new())?;
    Ok(writeln!(stdout(), "rolled back to {}", describe(&stored))?)
}

fn describe(plugin: &Value) -> String {
    format!("{} {}@{}", text(&plugin["kind"]), text(&plugin["name"]), text(&plugin["digest"]))
}

pub fn list(remote: &Remote, json: bool) -> anyhow::Result<()> {
    let plugins = remote.get(&["plugins"])?;
    let columns: [Column; 5] = [
        ("NAME", |plugin| text(&plugin["name"])),
        ("KIND", |plugin| text(&plugin["kind"])),
        ("VERSIONS", |plugin| match plugin["builtin"] == true {
            true => "built in".into(),
            false => plugin["versions"].as_array().map_or(0, Vec::len).to_string(),
        }),
        ("MEMORY", |plugin| size(&plugin["limits"]["memory"])),
        ("DIGEST", |plugin| match &plugin["pending"] {
            Value::Null => text(&plugin["digest"]),
            _ => format!("{} (newer code waits for its config)", text(&plugin["digest"])),
        }),
    ];
    Ok(if json { table::print_json(&plugins) } else { table::print(&plugins, &columns) }?)
}

pub fn remove(remote: &Remote, name: &str) -> anyhow::Result<()> {
    remote.delete(&["plugins", name])?;
    Ok(writeln!(stdout(), "removed {name}")?)
}
