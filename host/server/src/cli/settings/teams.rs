//! The file's `[teams.NAME]`.

use std::num::NonZeroU64;

use anyhow::anyhow;
use bulkhead_engine::unstable::one_or_more_plugins;
use bulkhead_engine::{Engine, Limits, PluginCall, Team};
use serde::Deserialize;

use super::{Settings, values};
use crate::flags;
use crate::http::access::Access;
use crate::http::usage::account::Quota;

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TeamTable {
    #[serde(deserialize_with = "values::one_or_many")]
    pub keys: Vec<String>,
    #[serde(deserialize_with = "values::some_one_or_many")]
    models: Option<Vec<String>>,
    weight: Option<u32>,
    max_requests: Option<u64>,
    tokens_per_minute: Option<u64>,
    #[serde(deserialize_with = "one_or_more_plugins")]
    filters: Vec<PluginCall>,
    #[serde(deserialize_with = "one_or_more_plugins")]
    parser: Vec<PluginCall>,
}

/// If a team's name could have a dot, team `a` would manage the plugins of team `a.b`.
pub fn is_team_name(name: &str) -> bool {
    !name.is_empty() && !name.contains('.') && name == name.trim()
}

impl Settings {
    pub(super) fn team(
        &self,
        name: &str,
        table: &TeamTable,
        limits: &Limits,
    ) -> anyhow::Result<(Team, Quota)> {
        let fail = |key, error| self.locate_team_error(name, key, error);
        if !is_team_name(name) {
            return Err(fail(
                None,
                anyhow!("the name must not be empty, have a dot, or start or end in a space"),
            ));
        }
        let mut team = Team::new(name);
        team.weight = table.weight.unwrap_or(team.weight);
        team.models = table.models.clone();
        (team.filters, team.parsers) = (table.filters.clone(), table.parser.clone());
        team.validate(limits)
            .map_err(|error| self.locate_team_error(name, error.field(), error.clone().into()))?;

        // In other servers 0 often means no limit.
        let limit = |key, value: Option<u64>| {
            let zero = |_| fail(Some(key), anyhow!("`{key}` must be more than 0; leave it out for no limit"));
            value.map(NonZeroU64::try_from).transpose().map_err(zero)
        };
        let quota = Quota {
            max_requests: limit("max_requests", table.max_requests)?,
            tokens_per_minute: limit("tokens_per_minute", table.tokens_per_minute)?,
        };
        Ok((team, quota))
    }

    /// The teams whose `filters` or `parser` name a plugin that is absent or of another kind. Their requests
    /// fail until that is put right.
    pub fn teams_with_missing_plugins(
        &self,
        access: &Access,
        engine: &Engine,
    ) -> Vec<(String, anyhow::Error)> {
        let fault = |team: &Team| {
            let error = engine.check_team(team).err()?;
            Some((team.name.clone(), self.locate_team_error(&team.name, error.field(), error.clone().into())))
        };
        access.teams().filter_map(fault).collect()
    }

    /// A warning for each entry of a team's `models` that matches no name, which is probably misspelt. It is not
    /// an error, since the model may be added later.
    pub fn unmatched_team_models(&self, engine: &Engine) -> Vec<String> {
        let served = engine.status().map(|status| status.models).unwrap_or_default();
        let mut warnings = Vec::new();
        for (name, table) in &self.teams {
            for pattern in table.models.iter().flatten() {
                let mut team = Team::new(name);
                team.models = Some(vec![pattern.clone()]);
                if !served.iter().any(|model| team.may_use(&model.name)) {
                    let problem = anyhow!("{pattern:?} in `models` matches no model");
                    warnings.push(flags::message_with_causes(&self.locate_team_error(
                        name,
                        Some("models"),
                        problem,
                    )));
                }
            }
        }
        warnings
    }

    /// Whether a team has the same `filters` and `parser` in both settings.
    pub fn has_same_plugins(&self, other: &Self, team: &str) -> bool {
        let tables = self.teams.get(team).zip(other.teams.get(team));
        tables.is_some_and(|(one, other)| one.filters == other.filters && one.parser == other.parser)
    }

    /// Prefixes an error with the team's name, and with the line of its `key` or else of its table.
    pub(super) fn locate_team_error(
        &self,
        team: &str,
        key: Option<&str>,
        error: anyhow::Error,
    ) -> anyhow::Error {
        let places: [&[&str]; 2] = [&["teams", team, key.unwrap_or_default()], &["teams", team]];
        self.key_lines.locate_first(&places, error.context(format!("team {team:?}")))
    }
}
