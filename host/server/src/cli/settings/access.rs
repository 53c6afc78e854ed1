//! Keys, teams, origins and host names. No message here may show a key.

use anyhow::{Context, anyhow, ensure};
use bulkhead_engine::{Limits, Team};

use super::Settings;
use super::teams::is_team_name;
use crate::http::access::{Access, host_name};
use crate::http::caller::{Role, guards, plugin_name};
use crate::http::usage::account::Quota;

impl Settings {
    pub fn access(&self, is_local: bool, limits: &Limits) -> anyhow::Result<Access> {
        if !(is_local || self.admin_key.is_some() || self.insecure == Some(true)) {
            let advice = "set --admin-key, or pass --insecure to do without";
            return Err(self
                .key_lines
                .locate("host", anyhow!("other machines can reach this --host, so {advice}")));
        }
        let read_all = |key, texts: &[String], read: fn(&str) -> anyhow::Result<String>| {
            // A list in a variable may have spaces after its commas, and a comma at its end.
            let texts = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty());
            texts.map(read).collect::<Result<_, _>>().map_err(|error| self.key_lines.locate(key, error))
        };
        let origins = read_all("allow_origin", &self.allow_origin, origin)?;
        let mut access = Access::new(origins, read_all("allow_host", &self.allow_host, host)?, is_local);

        for key in &self.api_key {
            add_key(&mut access, key, Role::User).map_err(|error| self.key_lines.locate("api_key", error))?;
        }
        if let Some(key) = &self.admin_key {
            add_key(&mut access, key, Role::Admin)
                .map_err(|error| self.key_lines.locate("admin_key", error))?;
        }
        for (name, table) in &self.teams {
            let (team, quota) = self.team(name, table, limits)?;
            let guards = guards(&team).map(|guard| plugin_name(guard).into()).collect();
            let role = Role::Member { team: name.clone(), guards };
            access.add_team(team, quota);
            for key in &table.keys {
                add_key(&mut access, key, role.clone())
                    .map_err(|error| self.locate_team_error(name, Some("keys"), error))?;
            }
        }
        for pair in &self.plugin_key {
            add_plugin_key(&mut access, pair).map_err(|error| self.key_lines.locate("plugin_key", error))?;
        }
        Ok(access)
    }
}

fn add_plugin_key(access: &mut Access, pair: &str) -> anyhow::Result<()> {
    let pair =
        pair.split_once('=').map(|(team, key)| (team.trim(), key)).filter(|(team, _)| is_team_name(team));
    let (team, key) = pair.context("--plugin-key takes TEAM=KEY, with no dot in TEAM")?;
    if access.teams().all(|known| known.name != team) {
        access.add_team(Team::new(team), Quota::default());
    }
    add_key(access, key, Role::Team(team.into()))
}

fn host(host: &str) -> anyhow::Result<String> {
    // A pattern such as `*.example.com` or `.example.com` would be accepted here and then match nothing.
    let is_pattern = |name: &str| name != "*" && (name.contains('*') || name.starts_with('.'));
    host_name(host).filter(|name| !name.is_empty() && !is_pattern(name)).ok_or_else(|| {
        anyhow!("--allow-host takes a whole name such as host.docker.internal, or *, but not {host:?}")
    })
}

fn origin(origin: &str) -> anyhow::Result<String> {
    ensure!(
        origin == "*" || origin.contains("://"),
        "--allow-origin takes a URL such as http://{origin}, or *"
    );
    Ok(origin.trim_end_matches('/').to_owned())
}

fn add_key(access: &mut Access, key: &str, role: Role) -> anyhow::Result<()> {
    let key = key.trim();
    ensure!(!key.is_empty(), "a key is empty; is its variable set?");
    ensure!(access.add_key(key, role), "the same key is given for two roles or teams; give each its own");
    Ok(())
}
