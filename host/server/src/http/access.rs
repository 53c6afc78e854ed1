//! Who may call the server: keys with their roles and teams, and which web pages. A reload replaces all of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use bulkhead_engine::Team;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::caller::{Caller, Role, guards, plugin_name};
use super::error::ApiError;
use super::usage::account::Quota;

pub struct Access {
    /// Keys are kept as digests, so that a comparison takes the same time whatever a key's length.
    keys: Vec<(KeyId, Role)>,
    teams: BTreeMap<String, (Arc<Team>, Quota)>,
    /// Pages on these origins may call. `*` allows any origin.
    origins: Vec<String>,
    /// The server also answers to these host names. `*` allows any name.
    hosts: Vec<String>,
    /// Whether only this machine can connect.
    is_local: bool,
}

/// The digest of a caller's key. On a server with no keys, every caller has the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct KeyId([u8; 32]);

/// Where Anthropic's clients send the key.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

impl Access {
    pub fn new(origins: Vec<String>, hosts: Vec<String>, is_local: bool) -> Self {
        Self { keys: Vec::new(), teams: BTreeMap::new(), origins, hosts, is_local }
    }

    pub fn add_team(&mut self, team: Team, quota: Quota) {
        self.teams.insert(team.name.clone(), (Arc::new(team), quota));
    }

    /// Returns false if the key already has another role, unless both roles are of one team. Then the later
    /// role holds.
    pub fn add_key(&mut self, key: &str, role: Role) -> bool {
        let key = KeyId::of(key.as_bytes());
        let is_same_team = |other: &Role| role.team().is_some() && role.team() == other.team();
        let is_new = self.role_of(key).is_none_or(|other| other == role || is_same_team(&other));
        self.keys.push((key, role));
        is_new
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn teams(&self) -> impl Iterator<Item = &Team> {
        self.teams.values().map(|(team, _)| &**team)
    }

    pub fn quotas(&self) -> BTreeMap<&str, Quota> {
        self.teams.iter().map(|(name, (_, quota))| (name.as_str(), *quota)).collect()
    }

    /// Refuses to remove a plugin, or a version of one, that a team's requests cannot run without.
    pub fn check_removable(&self, reference: &str) -> Result<(), ApiError> {
        let is_removed = |guard: &str| guard == reference || plugin_name(guard) == reference;
        let Some(team) = self.teams().find(|team| guards(team).any(is_removed)) else { return Ok(()) };
        let team = &team.name;
        let message = format!(
            "plugin {reference:?} is in the `filters` or `parser` of team {team:?}; change those first"
        );
        Err(ApiError::new(StatusCode::CONFLICT, message))
    }

    /// Returns `None` if no key was sent. On a server with no keys, everyone is an admin.
    pub fn identify(&self, headers: &HeaderMap) -> Result<Option<Caller>, ApiError> {
        if self.keys.is_empty() {
            return Ok(Some(Caller { role: Role::Admin, key: KeyId::default(), team: None }));
        }
        let value = |name| headers.get(name).map(HeaderValue::as_bytes);
        let credentials =
            value(header::AUTHORIZATION).and_then(|value| value.split_at_checked("bearer ".len()));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        // A client may fill both headers, one of them with a key from its environment for another server.
        let sent = [bearer.map(|(_, key)| key), value(API_KEY)];
        let mut keys = sent.iter().flatten().map(|key| KeyId::of(key.trim_ascii()));
        match keys.find_map(|key| Some(self.caller(self.role_of(key)?, key))) {
            None if sent.iter().any(Option::is_some) => {
                Err(ApiError::new(StatusCode::UNAUTHORIZED, "the key is not one of this server's"))
            }
            caller => Ok(caller),
        }
    }

    fn caller(&self, role: Role, key: KeyId) -> Caller {
        let team = role.team().and_then(|name| self.teams.get(name)).map(|(team, _)| team.clone());
        let key = KeyId::of(&[&key.0, role.team().unwrap_or_default().as_bytes()].concat());
        Caller { role, key, team }
    }

    fn role_of(&self, key: KeyId) -> Option<Role> {
        // Every key is compared, so that the time taken does not reveal which key matched.
        self.keys
            .iter()
            .fold(None, |found, (known, role)| if known.0.ct_eq(&key.0).into() { Some(role) } else { found })
            .cloned()
    }

    /// Whether `--allow-origin` covers this origin.
    pub fn allows_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin))
    }

    /// Returns the reason to refuse a request that a foreign web page may have made, if there is a reason.
    /// A server with keys refuses nothing here, since such a page has no key.
    pub fn browser_refusal(&self, headers: &HeaderMap) -> Option<String> {
        if !self.keys.is_empty() {
            return None;
        }
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST).unwrap_or("localhost".into());
        let is_host =
            |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(&host));
        // In DNS rebinding, a page points its own host name at this machine, so its requests are same-origin.
        if self.is_local
            && !self.allows_host(&host)
            && !self.origins.iter().any(|origin| origin == "*" || is_host(origin))
        {
            let name = host_name(&host).unwrap_or("NAME".into());
            return Some(format!(
                "this server is not known as {host:?}; use localhost, or start it with --allow-host {name}"
            ));
        }
        let origin = text(header::ORIGIN).filter(|origin| !is_host(origin) && !self.allows_origin(origin))?;
        Some(format!(
            "pages on {origin:?} may not call this server; start it with --allow-origin to let them"
        ))
    }

    /// Whether a `Host` header has a name that no foreign page can have, or one that `--allow-host` covers.
    fn allows_host(&self, host: &str) -> bool {
        host_name(host).is_some_and(|name| {
            name == "localhost"
                || name.ends_with(".localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.hosts.iter().any(|allowed| allowed == "*" || *allowed == name)
        })
    }
}

/// The name in `NAME[:PORT]`, in lowercase and without the dot that ends a fully qualified name.
pub fn host_name(host: &str) -> Option<String> {
    Some(host.parse::<Authority>().ok()?.host().trim_end_matches('.').to_ascii_lowercase())
}

impl KeyId {
    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }
}
