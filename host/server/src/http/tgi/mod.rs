//! The routes of Text Generation Inference.

mod reply;
pub mod request;

use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bulkhead_engine::TokenSpan;
use futures::{TryFutureExt, TryStreamExt};
use serde::Serialize;
use utoipa::ToSchema;

use super::app::{App, State};
use super::body::JsonBody;
use super::caller::Role;
use super::common::Common;
use super::error::{ApiError, FieldNames};
use super::observe::trace::Trace;
use super::sampler_fields::SamplerFields;
use super::sse;
use reply::{GenerateReply, ReplyWriter, StreamEvent};
use request::GenerateFields;

const FIELD_NAMES: FieldNames = &[("input", "inputs"), ("logprobs", "top_n_tokens")];

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
pub struct GenerateRequest {
    #[serde(flatten)]
    fields: GenerateFields,
    #[serde(flatten)]
    common: Common,
    #[serde(flatten)]
    samplers: SamplerFields,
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

/// Generate a reply as a list with one element, or as events if `stream` is set.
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

/// `stream` is `None` for `POST /`, where the body decides whether to stream.
async fn respond(
    app: &App,
    role: Role,
    trace: Trace,
    body: JsonBody,
    stream: Option<bool>,
) -> Result<Response, ApiError> {
    let (request, options) = request::parse(&body, stream, app)?;
    let (reservation, streams) = (body.into_reservation(), options.stream);
    let started = async move {
        let generation =
            trace.generate(request).await.map_err(|error| ApiError::from(error).renamed(FIELD_NAMES))?;
        // An echoed prompt stays in memory, so it stays charged.
        let reservation = (!options.prefix.is_empty()).then_some(reservation);
        Ok::<_, ApiError>((ReplyWriter::new(options, generation.model(), role), generation, reservation))
    };
    if streams {
        let events = started.map_ok(|(mut writer, generation, reservation)| {
            generation.into_stream().err_into().map_ok(move |update| {
                let _reservation = &reservation;
                writer.events(update)
            })
        });
        return sse::respond(app, events.try_flatten_stream(), |error| sse::event(&error.body())).await;
    }
    let (writer, generation, _reservation) = started.await?;
    let reply = writer.complete(generation.collect().await?);
    Ok(if stream.is_none() { Json([reply]).into_response() } else { Json(reply).into_response() })
}

#[derive(Serialize, ToSchema)]
pub struct Piece {
    id: u32,
    text: String,
    /// The token's offset in `inputs`, in characters.
    start: usize,
    stop: usize,
}

/// Split `inputs` into tokens, without loading weights.
pub async fn tokenize(app: &App, trace: &Trace, body: JsonBody) -> Result<Vec<Piece>, ApiError> {
    let (text, model) = request::parse_inputs(&body, app)?;
    let _reservation = body.into_reservation();
    let tokens = trace.tokenize(model.as_deref(), &text).await;

    let (mut byte, mut char) = (0, 0);
    let piece = |token: TokenSpan| {
        // Tokens that share a character each cover all of it.
        let start = text.floor_char_boundary(token.span.start).max(byte);
        let piece = &text[start..text.ceil_char_boundary(token.span.end).max(start)];
        (byte, char) = (start, char + text[byte..start].chars().count());
        Piece { id: token.id, text: piece.into(), start: char, stop: char + piece.chars().count() }
    };
    Ok(tokens.map_err(|error| ApiError::from(error).renamed(FIELD_NAMES))?.into_iter().map(piece).collect())
}
