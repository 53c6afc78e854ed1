//! The routes of Text Generation Inference.

mod reply;
mod request;

use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures::{StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

pub use request::Grammar;

use super::body::JsonBody;
use super::common::{Common, event, event_stream};
use super::error::FieldNames;
use super::observe::Traced;
use super::{ApiError, App, Role, State, Trace};
use reply::{GenerateReply, StreamEvent, Writer};
use request::GenerateFields;

const FIELD_NAMES: FieldNames = &[("input", "inputs"), ("logprobs", "top_n_tokens")];

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
struct GenerateRequest {
    #[serde(flatten)]
    fields: GenerateFields,
    #[serde(flatten)]
    common: Common,
}

/// Generate a reply.
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateRequest,
    responses((status = OK, body = GenerateReply)))]
pub async fn generate(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(&app, role, trace, body, Some(false)).await
}

/// Generate a reply, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest,
    responses((status = OK, body = StreamEvent, content_type = "text/event-stream")))]
pub async fn generate_stream(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(&app, role, trace, body, Some(true)).await
}

/// Generate a reply as a list of one, or as events if `stream` is set.
#[utoipa::path(post, path = "/", tag = "TGI", request_body = GenerateRequest,
    responses((status = OK, content(([GenerateReply] = "application/json"), (StreamEvent = "text/event-stream")))))]
pub async fn generate_or_stream(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(&app, role, trace, body, None).await
}

async fn respond(
    app: &App,
    role: Role,
    trace: Trace,
    body: JsonBody,
    stream: Option<bool>,
) -> Result<Response, ApiError> {
    let (request, shape) = request::parse(&body, stream, app)?;
    let reservation = body.into_reservation();
    let generation =
        trace.generate(request).await.map_err(|error| ApiError::from(error).renamed(FIELD_NAMES))?;
    // An echoed prompt stays in memory, so it stays charged.
    let reservation = (!shape.prefix.is_empty()).then_some(reservation);

    let (streams, writer) = (shape.stream, Writer::new(shape, generation.model(), role));
    if streams {
        return stream_events(generation, writer, reservation).await;
    }
    let reply = writer.whole(generation.collect().await?);
    Ok(if stream.is_none() { Json([reply]).into_response() } else { Json(reply).into_response() })
}

/// The status waits for the first token, so that whatever fails before it gets one.
async fn stream_events(
    mut generation: Traced,
    mut writer: Writer,
    held: impl Send + 'static,
) -> Result<Response, ApiError> {
    let first = generation.next().await.transpose()?;
    let rest = stream::unfold((generation, held), async |(mut generation, held)| {
        Some((generation.next().await?, (generation, held)))
    });
    Ok(event_stream(stream::iter(first.map(Ok)).chain(rest).map(move |update| match update {
        Ok(update) => writer.events(update),
        Err(error) => event(&ApiError::from(error).body()),
    })))
}

#[derive(Serialize, ToSchema)]
pub struct Piece {
    id: u32,
    text: String,
    /// In characters.
    start: usize,
    stop: usize,
}

/// Split `inputs` into tokens, without loading weights.
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = GenerateRequest,
    responses((status = OK, body = [Piece])))]
pub async fn tokenize(app: State, body: JsonBody) -> Result<Json<Vec<Piece>>, ApiError> {
    let text = body.parse::<GenerateFields>()?.inputs;
    let request = body.parse::<Common>()?.request("".into(), &app);
    let _reservation = body.into_reservation();
    let tokens = app.engine.tokenize(request.model.as_deref(), &text).await;

    let (mut byte, mut char) = (0, 0);
    let piece = |token: bulkhead_engine::TokenSpan| {
        // Tokens that share a character each cover all of it.
        let start = text.floor_char_boundary(token.span.start).max(byte);
        let piece = &text[start..text.ceil_char_boundary(token.span.end).max(start)];
        (byte, char) = (start, char + text[byte..start].chars().count());
        Piece { id: token.id, text: piece.into(), start: char, stop: char + piece.chars().count() }
    };
    Ok(Json(
        tokens.map_err(|error| ApiError::from(error).renamed(FIELD_NAMES))?.into_iter().map(piece).collect(),
    ))
}
