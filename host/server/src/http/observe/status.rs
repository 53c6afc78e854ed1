//! The routes that say how the server is doing.

use std::sync::atomic::Ordering;

use axum::http::StatusCode;
use axum::{Extension, Json};
use bulkhead_engine::Status;
use serde::Serialize;
use utoipa::ToSchema;

use super::history::Sample;
use crate::flags;
use crate::http::app::{App, State};
use crate::http::caller::Caller;
use crate::http::error::ApiError;
use crate::http::openai::completions::MAX_PROMPTS;

/// TGI's description of a server. The model's figures are those of the caller's default model.
#[derive(Serialize, ToSchema)]
pub struct Info {
    model_id: Option<String>,
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    max_concurrent_requests: usize,
    max_batch_size: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    /// Null if the default model is a router.
    max_input_tokens: Option<usize>,
    /// The same as `max_input_tokens`, for clients of older versions of TGI.
    max_input_length: Option<usize>,
    max_total_tokens: Option<usize>,
    /// How many prompts can be tokenized at once.
    validation_workers: usize,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
    /// Always null, since the build does not record its commit.
    sha: Option<&'static str>,
    /// Always null, since the build does not record its image.
    docker_label: Option<&'static str>,
}

/// 200 while the engine makes progress and the server is not stopping. Needs no key.
#[utoipa::path(get, path = "/health", tag = "Server", security(()), responses((status = OK)))]
pub async fn health(app: State) -> Result<(), ApiError> {
    check_health(&app)
}

pub fn check_health(app: &App) -> Result<(), ApiError> {
    if *app.stopping.borrow() {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
    }
    let health = app.engine.health().map_err(|error| flags::message(&error));
    // Health probes are not logged by default, so log each change of health.
    match (&health, app.was_healthy.swap(health.is_ok(), Ordering::Relaxed)) {
        (Err(error), true) => tracing::error!("unhealthy: {error}"),
        (Ok(()), false) => tracing::info!("healthy again"),
        _ => {}
    }
    health.map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))
}

/// Memory, requests and models.
#[utoipa::path(get, path = "/status", tag = "Server", responses((status = OK, body = Status)))]
pub async fn status(app: State) -> Result<Json<Status>, ApiError> {
    Ok(Json(app.engine.status()?))
}

/// The last 900 samples of the status, oldest first. There is a sample each second, except while nothing
/// changes.
#[utoipa::path(get, path = "/status/history", tag = "Server", responses((status = OK, body = [Sample])))]
pub async fn status_history(app: State) -> Json<Vec<Sample>> {
    Json(app.history.samples())
}

/// The default model and the limits, in TGI's shape.
#[utoipa::path(get, path = "/info", tag = "TGI", responses((status = OK, body = Info)))]
pub async fn info(app: State, Extension(caller): Extension<Caller>) -> Result<Json<Info>, ApiError> {
    let model = caller.models(&app.engine)?.into_iter().next();
    let context_tokens = model.as_ref().and_then(|model| model.context_tokens);
    let config = &app.config;
    let longest_prompt = |context: usize| config.max_input_tokens.unwrap_or(context).min(context - 1);
    Ok(Json(Info {
        model_sha: model.as_ref().and_then(|model| model.options.revision.clone()),
        model_id: model.map(|model| model.name),
        model_pipeline_tag: "text-generation",
        max_concurrent_requests: config.limits.waiting_requests + config.max_batch_size,
        max_batch_size: config.max_batch_size,
        max_best_of: 1,
        max_stop_sequences: config.limits.stop_strings,
        max_input_tokens: context_tokens.map(longest_prompt),
        max_input_length: context_tokens.map(longest_prompt),
        max_total_tokens: context_tokens,
        validation_workers: bulkhead_engine::unstable::TOKENIZING_THREADS,
        max_client_batch_size: MAX_PROMPTS,
        router: "bulkhead",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    }))
}
