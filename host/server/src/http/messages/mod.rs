//! Anthropic's Messages API.

mod blocks;
mod reply;
mod request;

use axum::response::Response;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use self::reply::{MessageReply, MessageWriter};
use self::request::{MessagesRequest, Translated};
use super::app::State;
use super::body::JsonBody;
use super::caller::Role;
use super::error::ApiError;
use super::observe::trace::Trace;
use super::single_reply::{SingleReply, renamed};

/// Answer a conversation, or continue its last message if that is the assistant's.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", operation_id = "create_message",
    request_body = MessagesRequest,
    responses((status = OK, content((MessageReply = "application/json"), (String = "text/event-stream")))))]
pub async fn create(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let Translated { request, options, shown } = request::translate(&body, &app)?;
    let writer = MessageWriter::new(&request, shown, role);
    SingleReply { request, reservation: body.into_reservation(), options, writer }.respond(&app, trace).await
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// The length of the prompt that a request would run, without loading weights.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesRequest,
    responses((status = OK, body = TokenCount)))]
pub async fn count_tokens(
    app: State,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Json<TokenCount>, ApiError> {
    let Translated { request, .. } = request::translate(&body, &app)?;
    let _reservation = body.into_reservation();
    let prompt = trace.render(request).await.map_err(|error| renamed::<MessageWriter>(error, None))?;
    Ok(Json(TokenCount { input_tokens: prompt.tokens.len() }))
}
