//! Records what happens to a request, and at its end updates the metrics and writes a line in the log.

mod engine_calls;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use bulkhead_engine::{Engine, FinishReason, WaitTimes};
use parking_lot::Mutex;
use tracing::Level;

pub use self::engine_calls::Traced;
use crate::http::app::App;
use crate::http::caller::Caller;
use crate::http::error::ApiError;
use crate::http::usage::account::{Account, OpenRequest};

/// nginx's status for a client that hung up before the response began.
const CLIENT_LEFT: u16 = 499;

/// A handle to one request's record. Dropping the last clone writes the log line, so no way out skips it.
#[derive(Clone)]
pub struct Trace(Arc<RequestRecord>);

struct RequestRecord {
    app: Arc<App>,
    id: String,
    method: &'static str,
    route: &'static str,
    /// What stands for `{name}` in the route.
    name: Option<String>,
    began: Instant,
    caller: OnceLock<(Caller, Arc<Account>)>,
    fields: Mutex<Fields>,
}

#[derive(Default)]
struct Fields {
    open: Option<OpenRequest>,
    /// Always a registered name, since it becomes a metric label.
    model: Option<String>,
    /// Whether the request asked the engine to run a model.
    runs_model: bool,
    /// The model that such a request named, which may be any text.
    requested_model: Option<String>,
    /// Those of the request's first sequence, since the waits of its choices overlap.
    wait_times: Option<WaitTimes>,
    /// Whether a model has begun to serve the request.
    has_started: bool,
    first_token: Option<Duration>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    generated_tokens: Option<usize>,
    reason: Option<FinishReason>,
    error: Option<ApiError>,
    failed_plugin: Option<String>,
    status: Option<u16>,
    is_delivered: bool,
}

fn registered_name(engine: &Engine, caller: &Caller, requested: Option<&str>) -> Option<String> {
    let model = match requested {
        Some(name) => engine.model(name).ok(),
        None => caller.models(engine).ok()?.into_iter().next(),
    };
    model.map(|model| model.name)
}

impl Trace {
    pub fn new(
        app: Arc<App>,
        id: String,
        method: &'static str,
        route: &'static str,
        name: Option<&str>,
    ) -> Self {
        let (name, began) = (name.map(Into::into), Instant::now());
        let (caller, fields) = Default::default();
        Self(Arc::new(RequestRecord { app, id, method, route, name, began, caller, fields }))
    }

    pub fn set_caller(&self, caller: Caller) {
        let account = self.0.app.accounts.of(&caller.role);
        _ = self.0.caller.set((caller, account));
    }

    /// The account that the request is charged to.
    pub fn account(&self) -> &Arc<Account> {
        &self.authenticated().1
    }

    /// Counts the request against its team's `max_requests`, until its response has ended.
    pub fn open_request(&self) -> Result<(), ApiError> {
        let open = self.account().open_request()?;
        self.record(|fields| fields.open = Some(open));
        Ok(())
    }

    /// `model` must be a registered name.
    pub fn set_model(&self, model: &str) {
        self.record(|fields| fields.model = Some(model.into()));
    }

    pub fn set_response(&self, status: StatusCode, error: Option<ApiError>) {
        self.record(|fields| {
            fields.status = Some(status.as_u16());
            fields.error = error.or(fields.error.take());
        });
    }

    /// Records whether the connection took the whole response.
    pub fn set_delivered(&self, is_delivered: bool) {
        self.record(|fields| fields.is_delivered = is_delivered);
    }

    fn authenticated(&self) -> &(Caller, Arc<Account>) {
        self.0.caller.get().expect("only a route behind `authenticate` asks for the caller")
    }

    fn record(&self, change: impl FnOnce(&mut Fields)) {
        change(&mut self.0.fields.lock());
    }
}

impl Fields {
    fn finish(&self) -> Option<&'static str> {
        Some(match self.reason {
            _ if self.error.is_some() => "error",
            _ if !self.is_delivered => "cancelled",
            Some(FinishReason::EndToken) => "end_token",
            Some(FinishReason::StopString) => "stop_string",
            Some(_) => "length",
            None if self.prompt_tokens.is_some() => "pooled",
            None => return None,
        })
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let (fields, total) = (std::mem::take(&mut *self.fields.lock()), self.began.elapsed());
        let (status, finish) = (fields.status.unwrap_or(CLIENT_LEFT), fields.finish());
        drop(fields.open);
        let caller = self.caller.get().map(|(caller, _)| caller);
        let App { traffic, engine, .. } = &*self.app;
        traffic.count_request(self.method, self.route, status, finish == Some("cancelled"));
        let requested = || registered_name(engine, caller?, fields.requested_model.as_deref());
        let model = fields.model.or_else(|| fields.runs_model.then(requested)?);
        if let (true, Some(model), Some(finish)) = (fields.runs_model, &model, finish) {
            let completed = (fields.is_delivered && fields.error.is_none()).then_some(total);
            traffic.count_generation(model, finish, completed, engine);
        }

        // Only the server's own failures are logged in full, since any other message may quote the prompt.
        let cause = fields.error.as_ref().and_then(ApiError::internal_message);
        let ms = |time: Duration| (time.as_micros() / 100) as f64 / 10.0;
        let waited_ms = |cause: fn(&WaitTimes) -> Duration| fields.wait_times.as_ref().map(cause).map(ms);
        macro_rules! line {
            ($level:expr) => {
                tracing::event!(
                    target: "bulkhead::request",
                    $level,
                    id = self.id,
                    method = self.method,
                    route = self.route,
                    // The name in a refused request could be any text.
                    name = self.name.as_ref().filter(|_| status == 200),
                    status,
                    role = caller.map(|caller| caller.role.to_string()),
                    team = caller.and_then(|caller| caller.role.team()),
                    model,
                    prompt_tokens = fields.prompt_tokens,
                    cached_tokens = fields.cached_tokens,
                    generated_tokens = fields.generated_tokens,
                    queue_ms = waited_ms(WaitTimes::queue),
                    load_ms = waited_ms(WaitTimes::load),
                    plugin_preparation_ms = waited_ms(WaitTimes::plugin_preparation),
                    first_token_ms = fields.first_token.map(ms),
                    total_ms = ms(total),
                    finish,
                    error = fields.error.as_ref().map(ApiError::error_type),
                    plugin = fields.failed_plugin,
                    cause,
                    "request"
                )
            };
        }
        // Probes, scrapes and dashboards poll constantly, so successful reads are logged only at debug level.
        // The same goes for failed probes and scrapes.
        let is_read = ["GET", "HEAD"].contains(&self.method) && fields.error.is_none();
        match cause {
            Some(_) => line!(Level::ERROR),
            None if is_read || ["/health", "/metrics"].contains(&self.route) => line!(Level::DEBUG),
            None => line!(Level::INFO),
        }
    }
}
