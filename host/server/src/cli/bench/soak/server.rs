//! The server under test. It runs in a separate process, so that the clients' memory is not counted as its
//! own.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::config_file::random_key;
use crate::cli::bench::api::Api;
use crate::process_memory::ProcessMemory;

const STATUS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Server {
    /// It has the admin key.
    pub api: Api,
    process: Child,
    panic: Arc<OnceLock<String>>,
}

impl Server {
    /// Starts a server with none of the user's settings, models or plugins. Its log is shown until it
    /// listens, and after that only the lines about downloads are.
    pub async fn start(folder: &Path, flags: impl Iterator<Item = String>) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"BULKHEAD_") {
                command.env_remove(name);
            }
        }
        command.env("BULKHEAD_DATA_DIR", folder.join("data"));
        command.env("BULKHEAD_CACHE_DIR", folder.join("cache"));
        let admin_key = random_key();
        command.env("BULKHEAD_ADMIN_KEY", &admin_key);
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
        let server = Self { api: Api::new(url, Some(admin_key))?, process, panic };
        server.memory()?;
        Ok(server)
    }

    pub async fn status(&self) -> anyhow::Result<Value> {
        tokio::time::timeout(STATUS_TIMEOUT, self.api.get("status")).await.ok().context("/status hung")?
    }

    pub fn memory(&self) -> anyhow::Result<ProcessMemory> {
        let memory = ProcessMemory::read(self.process.id().unwrap_or_default());
        memory.map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!(error).context("cannot read /proc; the soak runs only on Linux"),
            _ => error.into(),
        })
    }

    /// The first panic in the server's log.
    pub fn panic(&self) -> Option<String> {
        self.panic.get().cloned()
    }
}
