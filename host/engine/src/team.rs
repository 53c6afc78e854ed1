//! A group of callers that shares an engine with other groups.

use bulkhead_sandbox::Kind;
use bulkhead_scheduler::{Share, TeamId};
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::limits::Limits;
use crate::request::{PluginCall, at_most, check_calls};

const MAX_WEIGHT: u32 = 1000;

/// Whose request it is. The program that embeds the engine vouches for this, so plugins may rely on it.
///
/// Teams get fair shares of a busy engine, and never share cached prefixes. A team needs no registration: it
/// is known by its name, and each request brings the rest. The requests without a team count as one more team.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Team {
    /// Routers and filters are told this name.
    pub name: String,
    /// From 1 to 1,000. Teams that compete are served in proportion to their weights.
    pub weight: u32,
    /// The names that it may ask for, in which `*` stands for any text. A router may still choose any model.
    /// `None` allows every name.
    pub models: Option<Vec<String>>,
    /// Filter plugins that apply to every reply.
    pub filters: Vec<PluginCall>,
    /// Parser plugins that run on every reply, after those of the request and of the model.
    pub parsers: Vec<PluginCall>,
}

impl Team {
    /// A team of weight 1 that may use every model.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), weight: 1, models: None, filters: Vec::new(), parsers: Vec::new() }
    }

    /// Whether it may ask for the model of this name.
    pub fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| matches(pattern, model)))
    }

    /// Checks what the engine checks at each of the team's requests. No plugin is looked up.
    pub fn validate(&self, limits: &Limits) -> Result<(), Error> {
        if !(1..=MAX_WEIGHT).contains(&self.weight) {
            let problem = format!("must be from 1 to {MAX_WEIGHT}, not {}", self.weight);
            return Err(Error::invalid("weight", problem));
        }
        at_most("filters", self.filters.len(), limits.filters)?;
        at_most("parser", self.parsers.len(), limits.filters)?;
        check_calls(&self.filters, &self.parsers)
    }

    /// The plugins that it names, each with the kind that it must be.
    pub(crate) fn plugins(&self) -> impl Iterator<Item = (&PluginCall, Kind)> {
        let filters = self.filters.iter().map(|call| (call, Kind::Filter));
        filters.chain(self.parsers.iter().map(|call| (call, Kind::Parser)))
    }
}

/// How the scheduler knows a team, or the callers who have none.
pub(crate) fn share_of(team: Option<&Team>) -> Share {
    team.map_or_else(Share::default, |team| Share { team: id_of(&team.name), weight: team.weight })
}

fn id_of(name: &str) -> TeamId {
    TeamId(Sha256::digest(name)[..16].iter().fold(0, |id, &byte| id << 8 | u128::from(byte)))
}

/// A plugin named `TEAM.*` belongs to that team, and other teams are not told of it.
pub(crate) fn may_learn_of_plugin(share: Share, plugin: &str) -> bool {
    let is_owner = |(owner, _)| id_of(owner) == share.team;
    share.team == Share::default().team || plugin.split_once('.').is_none_or(is_owner)
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    // Taking the earliest place for each part leaves the most for the later ones.
    parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_is_special() {
        for (pattern, name, expected) in [
            ("small", "small", true),
            ("small", "smaller", false),
            ("legal-*", "legal-", true),
            ("legal-*", "legal-eu/v2", true),
            ("legal-*", "paralegal-eu", false),
            ("*", "org/model", true),
            ("*-v*-q8", "legal-v2-q8", true),
            ("ab*ba", "aba", false),
            ("a*b*b", "ab", false),
            ("a.?[c]", "abcc", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} against {name}");
        }
    }
}
