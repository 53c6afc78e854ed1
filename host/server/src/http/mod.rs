//! The HTTP interface. Only this module knows a wire format.

mod body;
mod common;
mod dashboard;
mod ending;
mod error;
mod guard;
mod listen;
mod models;
mod observe;
mod openai;
mod openapi;
mod plugins;
mod tgi;
mod transfers;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post, put};
use bulkhead_engine::{Config, Engine};
use tokio::sync::{Semaphore, watch};

pub use guard::{Access, Role};
pub use listen::serve;

use error::ApiError;
use observe::{History, Trace, Traffic};
use transfers::Transfers;

/// What every handler can reach.
pub struct App {
    engine: Engine,
    config: Config,
    limits: Limits,
    access: Access,
    transfers: Transfers,
    uploads: Semaphore,
    traffic: Traffic,
    history: History,
    was_healthy: AtomicBool,
    /// Each connection holds a receiver.
    stopping: watch::Sender<bool>,
}

/// Each takes up to the `plugin_upload` limit on disk while it waits for the compiler.
const UPLOADS_AT_ONCE: usize = 16;

impl App {
    pub fn new(engine: Engine, config: Config, limits: Limits, access: Access) -> Self {
        let transfers = Transfers::new(engine.transfer_budget_bytes());
        Self {
            engine,
            config,
            limits,
            access,
            transfers,
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            traffic: Traffic::default(),
            history: History::default(),
            was_healthy: AtomicBool::new(true),
            stopping: watch::Sender::new(false),
        }
    }
}

/// Bounds that only HTTP has.
pub struct Limits {
    pub body_bytes: u64,
    pub json_depth: usize,
    /// `n` in a request.
    pub choices: usize,
    pub connections: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { body_bytes: 8 << 20, json_depth: 128, choices: 16, connections: 4096 }
    }
}

type State = axum::extract::State<Arc<App>>;

fn router(app: Arc<App>) -> Router {
    let any_key = Router::new()
        .route("/", post(tgi::generate_or_stream))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(tgi::tokenize))
        .route("/apply-template", post(openai::chat::apply_template))
        .route("/v1/chat/completions", post(openai::chat::complete))
        .route("/v1/completions", post(openai::completions::complete))
        .route("/v1/models", get(openai::models::list))
        .route("/v1/models/{*name}", get(openai::models::show))
        .route("/info", get(observe::info))
        .route("/openapi.json", get(openapi::document));
    // Each of these checks that the caller's team owns the plugin.
    let team_key = Router::new()
        .route("/plugins", get(plugins::list))
        .route("/plugins/{name}", put(plugins::upload).get(plugins::show).delete(plugins::remove))
        .route("/plugins/{name}/config", put(plugins::configure));
    let admin_key = Router::new()
        .route("/status", get(observe::status))
        .route("/status/history", get(observe::status_history))
        .route("/models", get(models::list))
        .route("/models/load", post(models::load).put(models::reserved))
        .route("/models/unload", post(models::unload).put(models::reserved))
        .route("/models/{*name}", put(models::add).get(models::show).delete(models::remove))
        .route_layer(from_fn(guard::admin_only));

    any_key
        .merge(team_key)
        .merge(admin_key)
        .route_layer(from_fn_with_state(app.clone(), guard::authenticate))
        .route("/health", get(observe::health))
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
        .layer(from_fn_with_state(app.clone(), guard::check_origin))
        .layer(from_fn(error::in_dialect))
        .layer(from_fn_with_state(app.clone(), transfers::meter_reply))
        .layer(from_fn_with_state(app.clone(), observe::follow))
        .with_state(app)
}
