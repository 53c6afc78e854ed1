//! Keys, origins and host names. No message here may show a key.

use anyhow::{anyhow, ensure};

use super::Settings;
use crate::http::access::{Access, Role, host_name};

impl Settings {
    pub fn access(&self, is_local: bool) -> anyhow::Result<Access> {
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

        let mut keys = Vec::new();
        keys.extend(self.api_key.as_deref().map(|key| ("api_key", key, Role::User)));
        keys.extend(self.admin_key.as_deref().map(|key| ("admin_key", key, Role::Admin)));
        for pair in &self.plugin_key {
            // If a team's name could have a dot, team `a` would manage the plugins of team `a.b`.
            let pair =
                pair.trim().split_once('=').filter(|(team, _)| !team.is_empty() && !team.contains('.'));
            let (team, key) = pair.ok_or_else(|| {
                self.key_lines
                    .locate("plugin_key", anyhow!("--plugin-key takes TEAM=KEY, with no dot in TEAM"))
            })?;
            keys.push(("plugin_key", key, Role::Team(team.trim().into())));
        }
        for (setting, key, role) in keys {
            add_key(&mut access, key.trim(), role).map_err(|error| self.key_lines.locate(setting, error))?;
        }
        Ok(access)
    }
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
    ensure!(!key.is_empty(), "a key is empty; is its variable set?");
    ensure!(access.add_key(key, role), "the same key is given for two roles; give each its own");
    Ok(())
}
