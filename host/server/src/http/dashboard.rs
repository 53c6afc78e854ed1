//! The dashboard's files. They need no key, since the page asks the API for all the data that it shows.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::error::ApiError;

/// The content security policy lets only this server's own files run, and lets no string become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../dashboard/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "style.css",
    "icon.svg",
    "actions.js",
    "api.js",
    "chart.js",
    "dom.js",
    "format.js",
    "main.js",
    "models.js",
    "notes.js",
    "overview.js",
    "playground.js",
    "plugins.js",
    "usage.js",
];

/// The dashboard.
#[utoipa::path(get, path = "/", tag = "Server", operation_id = "dashboard", security(()),
    responses((status = OK, body = String, content_type = "text/html")))]
pub async fn page() -> Result<Response, ApiError> {
    serve("index.html")
}

/// One of the dashboard's files. Their names may change with any release.
#[utoipa::path(get, path = "/dashboard/{name}", tag = "Server", operation_id = "dashboard_file", security(()),
    params(("name" = String, Path)), responses((status = OK, body = String, content_type = "*/*")))]
pub async fn file(name: Result<Path<String>, PathRejection>) -> Result<Response, ApiError> {
    serve(&name?)
}

fn serve(name: &str) -> Result<Response, ApiError> {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return Err(ApiError::new(StatusCode::NOT_FOUND, format!("the dashboard has no file {name:?}")));
    };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // An upgrade must not leave a browser with a mix of old and new files.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, *text).into_response())
}
