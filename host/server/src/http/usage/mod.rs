//! Each team's usage: the accounts, the middleware that holds a team to its quota, and `/usage`.

pub mod account;
mod token_bucket;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use self::account::{Account, Quota, Usage};
use super::app::State;
use super::caller::Role;
use super::error::ApiError;
use super::observe::trace::Trace;

/// The accounts of teams that a reload has removed are kept until there are more accounts than this.
const MAX_KEPT_ACCOUNTS: usize = 1024;

/// The accounts are apart from the settings, so that they outlive a reload.
#[derive(Default)]
pub struct Accounts {
    teams: Mutex<BTreeMap<String, Arc<Account>>>,
    without_team: Arc<Account>,
}

impl Accounts {
    /// Gives each team an account, if it has none yet, and its quota.
    pub fn configure(&self, quotas: &BTreeMap<&str, Quota>) {
        let mut teams = self.teams.lock();
        for (&name, &quota) in quotas {
            teams.entry(name.into()).or_default().set_quota(quota);
        }
        if teams.len() > MAX_KEPT_ACCOUNTS {
            teams.retain(|name, _| quotas.contains_key(name.as_str()));
        }
    }

    pub fn of(&self, role: &Role) -> Arc<Account> {
        match role.team() {
            Some(team) => self.teams.lock().get(team).cloned().unwrap_or_default(),
            None => self.without_team.clone(),
        }
    }

    /// The teams whose usage a caller may see.
    pub fn visible_to(&self, role: &Role) -> BTreeMap<String, Arc<Account>> {
        let teams = self.teams.lock();
        let visible = teams.iter().filter(|(name, _)| *role == Role::Admin || role.team() == Some(name));
        visible.map(|(name, account)| (name.clone(), account.clone())).collect()
    }
}

/// Holds a team to its `max_requests`. This comes before the body is read, so a refusal costs little.
pub async fn limit_requests(
    Extension(trace): Extension<Trace>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    trace.open_request()?;
    Ok(next.run(request).await)
}

/// Holds a team to its `tokens_per_minute`.
pub async fn limit_tokens(
    Extension(trace): Extension<Trace>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    trace.account().check_tokens()?;
    Ok(next.run(request).await)
}

#[derive(Serialize, ToSchema)]
pub struct UsageReport {
    teams: BTreeMap<String, Usage>,
    /// Of the callers that belong to no team. Only they see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    without_team: Option<Usage>,
}

/// Requests and tokens by team, since the server started. A team sees itself, and an admin sees all.
#[utoipa::path(get, path = "/usage", tag = "Server", operation_id = "usage",
    responses((status = OK, body = UsageReport)))]
pub async fn report(app: State, Extension(role): Extension<Role>) -> Json<UsageReport> {
    let teams = app.accounts.visible_to(&role).into_iter();
    Json(UsageReport {
        teams: teams.map(|(name, account)| (name, account.totals().usage)).collect(),
        without_team: role.team().is_none().then(|| app.accounts.without_team.totals().usage),
    })
}
