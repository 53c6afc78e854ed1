//! Every route, the key that it needs, and the middleware around it.

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post, put};

use super::app::App;
use super::error::{self, ApiError};
use super::tokenize::tokenize;
use super::{
    adapters, auth, dashboard, messages, models, observe, openai, openapi, plugins, reload, responses,
    retrieval, tgi, transfers, usage,
};

pub fn router(app: Arc<App>) -> Router {
    let runs_model = Router::new()
        .route("/", post(tgi::generate_or_stream))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/v1/chat/completions", post(openai::chat::complete))
        .route("/v1/completions", post(openai::completions::complete))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(messages::create))
        .route("/v1/embeddings", post(retrieval::embeddings::create))
        .route("/v1/rerank", post(retrieval::rerank::rerank))
        .route("/v2/rerank", post(retrieval::rerank::rerank_v2))
        .route("/rerank", post(retrieval::rerank::rerank_unversioned))
        .route_layer(from_fn(usage::limit_tokens));
    let queues = runs_model
        .route("/tokenize", post(tokenize))
        .route("/apply-template", post(openai::chat::apply_template))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route_layer(from_fn(usage::limit_requests));
    let any_key = queues
        .route("/v1/responses/{id}", get(responses::show).delete(responses::remove))
        .route("/v1/models", get(openai::models::list))
        .route("/v1/models/{*name}", get(openai::models::show))
        .route("/info", get(observe::status::info))
        .route("/usage", get(usage::report))
        .route("/openapi.json", get(openapi::document));
    // Each of these handlers checks that the caller's team owns the plugin.
    let team_key = Router::new()
        .route("/plugins", get(plugins::list))
        .route("/plugins/{name}", put(plugins::upload).get(plugins::show).delete(plugins::remove))
        .route("/plugins/{name}/config", put(plugins::configure))
        .route("/plugins/{name}/rollback", post(plugins::roll_back));
    let admin_key = Router::new()
        .route("/status", get(observe::status::status))
        .route("/status/history", get(observe::status::status_history))
        .route("/reload", post(reload::reload))
        .route("/models", get(models::list))
        .route("/models/load", post(models::load).put(models::reserved))
        .route("/models/unload", post(models::unload).put(models::reserved))
        .route("/models/{*name}", put(models::add).get(models::show).delete(models::remove))
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/v1/unload_lora_adapter", post(adapters::unload))
        .route_layer(from_fn(auth::admin_only));

    any_key
        .merge(team_key)
        .merge(admin_key)
        .route_layer(from_fn_with_state(app.clone(), auth::authenticate))
        .route("/health", get(observe::status::health))
        .route("/metrics", get(observe::metrics::scrape))
        .route("/", get(dashboard::page))
        .route("/dashboard/{name}", get(dashboard::file))
        .fallback(async |uri: Uri| {
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no route {}; see /openapi.json", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        // A request passes through these layers from the last to the first.
        .layer(from_fn_with_state(app.clone(), auth::check_origin))
        .layer(from_fn(error::use_shape_of_api))
        .layer(from_fn_with_state(app.transfers.clone(), transfers::meter_reply))
        .layer(from_fn_with_state(app.clone(), observe::middleware::trace_request))
        .with_state(app)
}
