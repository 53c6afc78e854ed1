//! The middleware that checks keys and origins.

use axum::Extension;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower::{Layer, ServiceExt};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::app::State;
use super::caller::Role;
use super::error::ApiError;
use super::observe::middleware::REQUEST_ID;
use super::observe::trace::Trace;

/// Checks the request's key, and adds its `Caller`, [`Role`] and `KeyId` to the request's extensions.
pub async fn authenticate(
    app: State,
    Extension(trace): Extension<Trace>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let caller = app.access().identify(request.headers())?.ok_or_else(|| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            "this server needs a key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        )
    })?;
    request.extensions_mut().insert(caller.role.clone());
    request.extensions_mut().insert(caller.key);
    request.extensions_mut().insert(caller.clone());
    trace.set_caller(caller);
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

/// Refuses foreign web pages on a server with no keys, and answers CORS for the allowed origins.
pub async fn check_origin(app: State, request: Request, next: Next) -> Response {
    let access = app.access();
    if let Some(reason) = access.browser_refusal(request.headers()) {
        return ApiError::new(StatusCode::FORBIDDEN, reason).into_response();
    }
    // The layer answers every OPTIONS request and adds headers to every response, so other requests bypass
    // it.
    let origin = request.headers().get(header::ORIGIN).and_then(|origin| origin.to_str().ok());
    if !origin.is_some_and(|origin| access.allows_origin(origin)) {
        return next.run(request).await;
    }

    let is_preflight = request.method() == Method::OPTIONS;
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::PUT, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, header::RETRY_AFTER])
        .vary([header::ORIGIN]);
    let Ok(mut response) = cors.layer(next).oneshot(request).await;
    if is_preflight {
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    response
}
