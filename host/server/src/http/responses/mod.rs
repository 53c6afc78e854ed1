//! OpenAI's Responses API.

mod ids;
mod input;
mod output;
mod reply;
mod request;
mod shapes;
mod tools;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::response::Response;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::request::ResponsesRequest;
use self::shapes::ResponseObject;
use super::access::KeyId;
use super::app::State;
use super::body::JsonBody;
use super::caller::Role;
use super::common::refuse_unsupported;
use super::error::ApiError;
use super::observe::trace::Trace;

/// Answer a conversation, and by default store the response.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", operation_id = "create_response",
    request_body = ResponsesRequest,
    responses((status = OK, content((ResponseObject = "application/json"), (String = "text/event-stream")))))]
pub async fn create(
    app: State,
    Extension(role): Extension<Role>,
    Extension(key): Extension<KeyId>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    request::translate(body, &app, &trace, role, key)?.respond(&app, trace).await
}

#[derive(Deserialize)]
pub struct ShowQuery {
    #[serde(default)]
    stream: bool,
}

/// A response that was stored with the caller's key.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI", operation_id = "show_response",
    params(("id" = String, Path)), responses((status = OK, body = ResponseObject)))]
pub async fn show(
    app: State,
    Extension(key): Extension<KeyId>,
    id: Result<Path<String>, PathRejection>,
    query: Result<Query<ShowQuery>, QueryRejection>,
) -> Result<Json<Map<String, Value>>, ApiError> {
    let Path(id) = id?;
    refuse_unsupported(&[("stream", query?.stream, "a response's events are not stored")])?;
    let halves = ids::parse_response_id(&id).and_then(|id| app.store.response(key, id));
    Ok(Json(shapes::join(&halves.ok_or_else(|| ids::not_stored("id", &id))?)))
}

#[derive(Serialize, ToSchema)]
pub struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Forget a stored response. Its text stays for as long as a later response continues it.
#[utoipa::path(delete, path = "/v1/responses/{id}", tag = "OpenAI", operation_id = "delete_response",
    params(("id" = String, Path)), responses((status = OK, body = DeletedResponse)))]
pub async fn remove(
    app: State,
    Extension(key): Extension<KeyId>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<DeletedResponse>, ApiError> {
    let Path(id) = id?;
    if !ids::parse_response_id(&id).is_some_and(|id| app.store.remove(key, id)) {
        return Err(ids::not_stored("id", &id));
    }
    Ok(Json(DeletedResponse { id, object: "response", deleted: true }))
}
