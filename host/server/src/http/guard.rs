//! Who may call: keys and roles, and which web pages.

use std::fmt;
use std::net::IpAddr;

use axum::Extension;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::observe::REQUEST_ID;
use super::{ApiError, State, Trace};

pub struct Access {
    /// Digests, so that comparing takes the same time whatever a key's length.
    keys: Vec<([u8; 32], Role)>,
    /// Pages on these origins may call. `*` is any.
    origins: Vec<String>,
    /// Whether only this machine can connect.
    is_local: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    User,
    /// Also manages the plugins named `TEAM.*`.
    Team(String),
    Admin,
}

impl Access {
    pub fn new(origins: Vec<String>, is_local: bool) -> Self {
        Self { keys: Vec::new(), origins, is_local }
    }

    /// False if the key already has another role.
    pub fn add_key(&mut self, key: &str, role: Role) -> bool {
        let is_new = self.role_of(key.as_bytes()).is_none_or(|other| other == role);
        self.keys.push((Sha256::digest(key).into(), role));
        is_new
    }

    /// `None` if no key was sent. With no keys set, everyone is an admin.
    pub fn identify(&self, headers: &HeaderMap) -> Result<Option<Role>, ApiError> {
        let unknown = || ApiError::new(StatusCode::UNAUTHORIZED, "the key is not one of this server's");
        let credentials = headers.get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
        match credentials.and_then(|value| value.split_at_checked("bearer ".len())) {
            _ if self.keys.is_empty() => Ok(Some(Role::Admin)),
            Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => {
                self.role_of(key.trim_ascii()).map(Some).ok_or_else(unknown)
            }
            _ => Ok(None),
        }
    }

    fn role_of(&self, key: &[u8]) -> Option<Role> {
        let digest = Sha256::digest(key);
        // Every key is compared, so the time says nothing of which one matched.
        self.keys
            .iter()
            .fold(None, |found, (known, role)| if known.ct_eq(&digest).into() { Some(role) } else { found })
            .cloned()
    }

    fn allows_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin))
    }

    /// Why a page in a browser may not make this request, to a server that no key protects.
    fn objection(&self, headers: &HeaderMap) -> Option<String> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST).unwrap_or("localhost".into());
        let is_host =
            |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(&host));
        // A page can point a name of its own at this machine, and is then its own origin.
        if self.is_local
            && !cannot_be_rebound(&host)
            && !self.origins.iter().any(|origin| origin == "*" || is_host(origin))
        {
            return Some(format!(
                "this server is not known as {host:?}; use localhost, or set a key or --allow-origin"
            ));
        }
        let origin = text(header::ORIGIN).filter(|origin| !is_host(origin) && !self.allows_origin(origin))?;
        Some(format!(
            "pages on {origin:?} may not call this server; start it with --allow-origin to let them"
        ))
    }
}

fn cannot_be_rebound(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().to_ascii_lowercase();
        name == "localhost"
            || name.ends_with(".localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

impl Role {
    pub fn manages_plugin(&self, name: &str) -> bool {
        match self {
            Self::User => false,
            Self::Team(team) => name.strip_prefix(team).is_some_and(|rest| rest.starts_with('.')),
            Self::Admin => true,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User => f.write_str("user"),
            Self::Team(team) => write!(f, "team:{team}"),
            Self::Admin => f.write_str("admin"),
        }
    }
}

/// Gives the request a [`Role`].
pub async fn authenticate(
    app: State,
    Extension(trace): Extension<Trace>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let role = app.access.identify(request.headers())?.ok_or_else(|| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            "this server needs a key, sent as `Authorization: Bearer KEY`",
        )
    })?;
    trace.set_role(&role);
    request.extensions_mut().insert(role);
    Ok(next.run(request).await)
}

pub async fn admin_only(
    Extension(role): Extension<Role>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    match role {
        Role::Admin => Ok(next.run(request).await),
        _ => Err(ApiError::new(StatusCode::FORBIDDEN, "this route needs the key given as --admin-key")),
    }
}

/// Turns foreign pages away from a keyless server, and answers CORS for the allowed ones.
pub async fn check_origin(app: State, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Some(objection) = app.access.objection(headers).filter(|_| app.access.keys.is_empty()) {
        return ApiError::new(StatusCode::FORBIDDEN, objection).into_response();
    }
    let is_allowed =
        |origin: &&HeaderValue| origin.to_str().is_ok_and(|origin| app.access.allows_origin(origin));
    let Some(origin) = headers.get(header::ORIGIN).filter(is_allowed).cloned() else {
        return next.run(request).await;
    };

    let mut response = if request.method() == Method::OPTIONS {
        let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let permissions = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, PUT, DELETE")),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static("*"))),
        ];
        (StatusCode::NO_CONTENT, permissions).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, REQUEST_ID.into());
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    response
}
