//! The server under test. It is a process of its own, so that its memory is only its own.

use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::cli::bench::api::Api;

const STATUS_PATIENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub api: Api,
    process: Child,
    panic: Arc<OnceLock<String>>,
    _folder: TempDir,
}

impl Server {
    /// With none of the user's settings, models or plugins. Once it listens, its log shows only downloads.
    pub async fn start(flags: impl Iterator<Item = String>) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"BULKHEAD_") {
                command.env_remove(name);
            }
        }
        command.env("BULKHEAD_DATA_DIR", folder.path().join("data"));
        command.env("BULKHEAD_CACHE_DIR", folder.path().join("cache"));
        command.args(["serve", "--port=0"]).args(flags);
        let mut process = command.stderr(Stdio::piped()).kill_on_drop(true).spawn()?;

        let mut log = BufReader::new(process.stderr.take().expect("it is piped")).lines();
        let url = loop {
            let Some(line) = log.next_line().await? else { bail!("the server did not start") };
            eprintln!("{line}");
            if let Some(url) = line.split_once("listening on ").and_then(|(_, rest)| rest.split(' ').next()) {
                break url.parse()?;
            }
        };
        let panic = Arc::new(OnceLock::new());
        let first_panic = panic.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                if line.starts_with("thread '") && line.contains(" panicked at ") {
                    let reason = log.next_line().await.ok().flatten().unwrap_or_default();
                    _ = first_panic.set(format!("{line} {reason}"));
                } else if line.contains(" downloading ") {
                    eprintln!("{line}");
                }
            }
        });
        let server = Self { api: Api::new(url, None)?, process, panic, _folder: folder };
        server.resident_and_peak_bytes()?;
        Ok(server)
    }

    pub async fn status(&self) -> anyhow::Result<Value> {
        tokio::time::timeout(STATUS_PATIENCE, self.api.get("status")).await.ok().context("/status hung")?
    }

    /// The kernel keeps the peak, so none falls between two samples.
    pub fn resident_and_peak_bytes(&self) -> anyhow::Result<(u64, u64)> {
        let path = format!("/proc/{}/status", self.process.id().unwrap_or_default());
        let account = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {path}; the soak runs only on Linux"))?;
        let bytes = |key| {
            let kib = account.lines().find_map(|line| line.strip_prefix(key))?.trim().strip_suffix(" kB")?;
            Some(kib.parse::<u64>().ok()? << 10)
        };
        bytes("VmRSS:").zip(bytes("VmHWM:")).context("the process has ended")
    }

    /// The first in its log.
    pub fn panic(&self) -> Option<String> {
        self.panic.get().cloned()
    }
}
