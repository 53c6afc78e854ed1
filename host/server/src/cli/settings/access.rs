//! Keys and origins. No message here may show a key.

use anyhow::{anyhow, ensure};

use super::Settings;
use crate::http::access::{Access, Role};

impl Settings {
    pub fn access(&self, is_local: bool) -> anyhow::Result<Access> {
        if !(is_local || self.admin_key.is_some() || self.insecure == Some(true)) {
            let advice = "set --admin-key, or pass --insecure to do without";
            return Err(self
                .key_lines
                .locate("host", anyhow!("other machines can reach this --host, so {advice}")));
        }
        let origins = self.allow_origin.iter().map(|text| origin(text)).collect::<anyhow::Result<_>>();
        let mut access =
            Access::new(origins.map_err(|error| self.key_lines.locate("allow_origin", error))?, is_local);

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

fn origin(text: &str) -> anyhow::Result<String> {
    let origin = text.trim();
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
