//! The configuration file of the server under test, which holds its teams, its adapters and its router.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rand::Rng;
use serde_json::{Value, json};

use super::models::Models;
use crate::cli::bench::api::Api;

pub const TEAMS: [&str; 3] = ["red", "green", "blue"];
pub const ROUTER: &str = "model-any";

pub struct ConfigFile {
    pub team_keys: [String; TEAMS.len()],
    path: PathBuf,
    /// The text of the user's own `--config`, to which the soak's tables are appended.
    preamble: String,
}

impl ConfigFile {
    /// Writes a file in `folder`, and names it in `flags` in place of any `--config` that they had.
    pub fn create(folder: &Path, flags: &mut Vec<String>) -> anyhow::Result<Self> {
        let read = |path: String| fs::read_to_string(&path).with_context(|| format!("cannot read {path}"));
        let preamble = take_config_flag(flags).map(read).transpose()?.unwrap_or_default();
        let path = folder.join("bulkhead.toml");
        fs::write(&path, &preamble)?;
        flags.push(format!("--config={}", path.display()));
        Ok(Self { team_keys: TEAMS.map(|_| random_key()), path, preamble })
    }

    /// Writes the file with new weights for the teams and a new choice of router, and has the server read it.
    pub async fn reload(&self, admin: &Api, models: &Models, random: &mut impl Rng) -> anyhow::Result<()> {
        let team = |(name, key)| {
            // The limits are never reached, but the server has to keep count for them.
            let table = json!({
                "keys": [key], "weight": random.random_range(1..=4), "models": ["model-*"],
                "max_requests": 10_000, "tokens_per_minute": 1_000_000_000,
            });
            (name, table)
        };
        let teams: Value = TEAMS.into_iter().zip(&self.team_keys).map(team).collect();

        let bases = || models.bases().iter().map(|model| model.name.as_str());
        let router = match random.random() {
            true => json!({ "name": "warm-first", "params": { "models": Value::from_iter(bases()) } }),
            false => {
                json!({ "name": "split", "params": { "weights": Value::from_iter(bases().map(|name| (name, 1))) } })
            }
        };
        let adapters = models
            .adapters()
            .iter()
            .map(|model| (model.name.as_str(), json!({ "source": model.source, "adapter": model.adapter })));
        let models: Value = adapters.chain([(ROUTER, json!({ "router": router }))]).collect();

        let tables = toml::to_string(&json!({ "teams": teams, "models": models }))?;
        fs::write(&self.path, format!("{}\n{tables}", self.preamble))?;
        admin.post("reload", &json!({})).await.map(drop)
    }
}

/// Other users of the machine can reach the server, so its keys must not be known beforehand.
pub fn random_key() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Removes `--config FILE` or `--config=FILE`, and returns the file.
fn take_config_flag(flags: &mut Vec<String>) -> Option<String> {
    let index = flags.iter().position(|flag| flag == "--config" || flag.starts_with("--config="))?;
    match flags[index].strip_prefix("--config=").map(str::to_owned) {
        Some(path) => {
            flags.remove(index);
            Some(path)
        }
        None if index + 1 < flags.len() => flags.drain(index..=index + 1).next_back(),
        None => None,
    }
}
