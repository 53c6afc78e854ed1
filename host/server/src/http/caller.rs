//! Who a request comes from, and what that caller may use and manage.

use std::fmt;
use std::sync::Arc;

use axum::http::StatusCode;
use bulkhead_engine::{Engine, Error, ModelStatus, Team};

use super::access::KeyId;
use super::error::ApiError;

/// What a key stands for. A request keeps the caller that it arrived with, whatever a reload changes.
#[derive(Clone)]
pub struct Caller {
    pub role: Role,
    /// Differs by team too, so that a key which moves to another team leaves its stored responses behind.
    pub key: KeyId,
    pub team: Option<Arc<Team>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    User,
    /// A `--plugin-key`. It may generate like a user, and also manages the plugins named `TEAM.*`.
    Team(String),
    /// One of a team's `keys`. It differs from a `--plugin-key` only in that it does not manage `guards`,
    /// the plugins that the operator has put on all of the team's requests.
    Member {
        team: String,
        guards: Vec<String>,
    },
    Admin,
}

impl Caller {
    pub fn may_use(&self, model: &str) -> bool {
        self.team.as_ref().is_none_or(|team| team.may_use(model))
    }

    /// The models that the caller may name. The first is its default.
    pub fn models(&self, engine: &Engine) -> Result<Vec<ModelStatus>, Error> {
        let mut models = engine.status()?.models;
        models.retain(|model| self.may_use(&model.name));
        Ok(models)
    }
}

impl Role {
    pub fn team(&self) -> Option<&str> {
        match self {
            Self::Team(team) | Self::Member { team, .. } => Some(team),
            Self::User | Self::Admin => None,
        }
    }

    /// `reference` is a plugin's name, with or without a digest.
    pub fn manages_plugin(&self, reference: &str) -> bool {
        self.check_manages_plugin(reference).is_ok()
    }

    pub fn check_manages_plugin(&self, reference: &str) -> Result<(), ApiError> {
        let name = plugin_name(reference);
        let reason = match (self, self.team()) {
            (Self::Admin, _) => return Ok(()),
            (_, None) => "managing plugins needs the key given as --admin-key, or a team's key".into(),
            (_, Some(team)) if !name.strip_prefix(team).is_some_and(|rest| rest.starts_with('.')) => {
                format!("this key manages only the plugins named `{team}.*`")
            }
            (Self::Member { guards, .. }, _) if guards.iter().any(|guard| guard == name) => format!(
                "`{name}` runs on all of the team's requests, so managing it needs the key given as \
                 --admin-key, or the team's --plugin-key"
            ),
            _ => return Ok(()),
        };
        Err(ApiError::new(StatusCode::FORBIDDEN, reason))
    }
}

/// The name in `NAME` or `NAME@sha256:DIGEST`.
pub fn plugin_name(reference: &str) -> &str {
    reference.split_once('@').map_or(reference, |(name, _)| name)
}

/// The references to the plugins that run on all of a team's requests.
pub fn guards(team: &Team) -> impl Iterator<Item = &str> {
    team.filters.iter().chain(&team.parsers).map(|call| call.name.as_str())
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User => f.write_str("user"),
            Self::Team(team) | Self::Member { team, .. } => write!(f, "team:{team}"),
            Self::Admin => f.write_str("admin"),
        }
    }
}
