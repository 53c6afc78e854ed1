//! The middleware that gives each request its id and its [`Trace`].

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;

use super::trace::Trace;
use crate::http::app::State;
use crate::http::body_end::on_body_end;
use crate::http::openapi;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
/// Any other method is counted as `other`, since a caller could invent methods without bound.
const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"];

/// Adds a [`Trace`] to the request's extensions, and the request's id to the response's headers.
pub async fn trace_request(app: State, mut request: Request, next: Next) -> Response {
    let id = callers_id(request.headers()).unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
    let id_header = HeaderValue::from_str(&id).map(|id| (REQUEST_ID, id));
    let method = METHODS.iter().find(|&&known| known == request.method()).unwrap_or(&"other");
    let (route, name) = openapi::route_of(request.uri().path()).unwrap_or(("other", None));
    let sampling = (!request.method().is_safe()).then(|| app.history.wake());
    let trace = Trace::new(app.0, id, method, route, name);
    let is_head = request.method() == Method::HEAD;
    request.extensions_mut().insert(trace.clone());

    let mut response = next.run(request).await;
    response.headers_mut().extend(id_header);
    trace.set_response(response.status(), response.extensions_mut().remove());
    on_body_end(response, move |is_complete| {
        trace.set_delivered(is_complete || is_head);
        drop(sampling);
    })
}

/// The id that the caller sent, if it is safe to log.
fn callers_id(headers: &HeaderMap) -> Option<String> {
    let id = headers.get(REQUEST_ID)?.to_str().ok()?;
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=+/".contains(&byte));
    (is_plain && (1..=MAX_ID_BYTES).contains(&id.len())).then(|| id.into())
}
