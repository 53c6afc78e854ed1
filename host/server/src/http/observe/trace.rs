//! Follows a request to its end, and then counts it and writes its line in the log.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use bulkhead_engine::{Engine, Error, FinishReason, Generation, Update};
use futures::stream::{self, Stream};
use tokio::sync::watch;
use tracing::Level;

use super::lock;
use super::traffic::Latencies;
use crate::http::ending::on_end;
use crate::http::{ApiError, App, Role, State, openapi};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
/// More than any model's name has.
const MAX_ASKED_BYTES: usize = 256;
/// As nginx logs a client that left before it had a status.
const CLIENT_LEFT: u16 = 499;
/// Any other is counted as `other`, since a caller can make methods up.
const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"];

/// One request. The last clone to be dropped writes the line, so every exit does.
#[derive(Clone)]
pub struct Trace(Arc<Record>);

struct Record {
    app: Arc<App>,
    id: String,
    method: &'static str,
    route: &'static str,
    /// What stands for `{name}` in the route.
    name: Option<String>,
    began: Instant,
    facts: Mutex<Facts>,
    _sampling: Option<watch::Receiver<()>>,
}

#[derive(Default)]
struct Facts {
    role: Option<Role>,
    /// Only ever a registered name.
    model: Option<String>,
    /// Set if it generates: the name that it gave, which may be anything.
    asked: Option<Option<String>>,
    queued: Option<Duration>,
    first_token: Option<Duration>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    generated_tokens: Option<usize>,
    reason: Option<FinishReason>,
    error: Option<ApiError>,
    status: Option<u16>,
    is_delivered: bool,
}

/// Gives the request a [`Trace`], and the reply its id.
pub async fn follow(app: State, mut request: Request, next: Next) -> Response {
    let method = METHODS.iter().find(|&&known| known == request.method()).unwrap_or(&"other");
    let (route, name) = openapi::route_of(request.uri().path()).unwrap_or(("other", None));
    let trace = Trace(Arc::new(Record {
        id: given_id(request.headers()).unwrap_or_else(|| format!("{:016x}", rand::random::<u64>())),
        method,
        route,
        name: name.map(Into::into),
        began: Instant::now(),
        facts: Mutex::default(),
        _sampling: (!request.method().is_safe()).then(|| app.history.wake()),
        app: app.0,
    }));
    let is_head = request.method() == Method::HEAD;
    request.extensions_mut().insert(trace.clone());

    let mut response = next.run(request).await;
    response.headers_mut().extend(HeaderValue::from_str(&trace.0.id).map(|id| (REQUEST_ID, id)));
    trace.note(|facts| {
        facts.status = Some(response.status().as_u16());
        facts.error = response.extensions_mut().remove().or(facts.error.take());
    });
    on_end(response, move |is_whole| trace.note(|facts| facts.is_delivered = is_whole || is_head))
}

fn given_id(headers: &HeaderMap) -> Option<String> {
    let id = headers.get(REQUEST_ID)?.to_str().ok()?;
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=+/".contains(&byte));
    (is_plain && (1..=MAX_ID_BYTES).contains(&id.len())).then(|| id.into())
}

fn registered_name(engine: &Engine, asked: Option<&str>) -> Option<String> {
    let model = match asked {
        Some(name) => engine.model(name).ok(),
        None => engine.status().ok()?.models.into_iter().next(),
    };
    model.map(|model| model.name)
}

impl Trace {
    /// Starts one of the request's sequences.
    pub async fn generate(&self, request: bulkhead_engine::Request) -> Result<Traced, Error> {
        let Record { app, began, .. } = &*self.0;
        let asked =
            request.model.as_ref().map(|name| name[..name.floor_char_boundary(MAX_ASKED_BYTES)].into());
        self.note(|facts| facts.asked = Some(asked));
        let generation = app.engine.generate(request).await.inspect_err(|error| self.fail(error))?;
        let latencies = app.traffic.latencies(generation.model(), &app.engine);
        self.note(|facts| {
            facts.model = Some(generation.model().into());
            facts.queued.get_or_insert_with(|| latencies.queue.time(began.elapsed()));
        });
        Ok(Traced { generation, trace: self.clone(), latencies, last_token: None })
    }

    pub fn set_role(&self, role: &Role) {
        self.note(|facts| facts.role = Some(role.clone()));
    }

    /// `model` must be registered.
    pub fn set_model(&self, model: &str) {
        self.note(|facts| facts.model = Some(model.into()));
    }

    fn fail(&self, error: &Error) {
        self.note(|facts| _ = facts.error.get_or_insert_with(|| error.clone().into()));
    }

    fn note(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut lock(&self.0.facts));
    }
}

/// A sequence that reports to its request's [`Trace`] as it is read.
pub struct Traced {
    generation: Generation,
    trace: Trace,
    latencies: Latencies,
    last_token: Option<Instant>,
}

impl Deref for Traced {
    type Target = Generation;

    fn deref(&self) -> &Generation {
        &self.generation
    }
}

impl Traced {
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        let update = self.generation.next().await?;
        Some(update.inspect(|update| self.count(update)).inspect_err(|error| self.trace.fail(error)))
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Update, Error>> {
        stream::unfold(self, async |mut generation| Some((generation.next().await?, generation)))
    }

    pub async fn collect(mut self) -> Result<Update, Error> {
        let mut all = Update::default();
        while let Some(update) = self.next().await {
            all.append(update?);
        }
        Ok(all)
    }

    fn count(&mut self, update: &Update) {
        let (now, tokens) = (Instant::now(), update.tokens.len());
        // Tokens that filters forced come together, and share the wait for them.
        if let Some(last) = self.last_token.replace(now) {
            (0..tokens).for_each(|_| _ = self.latencies.between_tokens.time((now - last) / tokens as u32));
        }
        self.trace.note(|facts| {
            facts
                .first_token
                .get_or_insert_with(|| self.latencies.first_token.time(now - self.trace.0.began));
            *facts.generated_tokens.get_or_insert(0) += tokens;
            if let Some(finish) = &update.finish {
                *facts.prompt_tokens.get_or_insert(0) += finish.prompt_tokens;
                *facts.cached_tokens.get_or_insert(0) += finish.cached_tokens;
                facts.reason = Some(finish.reason);
            }
        });
    }
}

impl Facts {
    fn finish(&self) -> Option<&'static str> {
        Some(match self.reason {
            _ if self.error.is_some() => "error",
            _ if !self.is_delivered => "cancelled",
            Some(FinishReason::EndToken) => "end_token",
            Some(FinishReason::StopString) => "stop_string",
            Some(_) => "length",
            None => return None,
        })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (facts, total) = (std::mem::take(&mut *lock(&self.facts)), self.began.elapsed());
        let (status, finish) = (facts.status.unwrap_or(CLIENT_LEFT), facts.finish());
        let App { traffic, engine, .. } = &*self.app;
        traffic.count_request(self.method, self.route, status, finish == Some("cancelled"));
        let model = facts.model.or_else(|| registered_name(engine, facts.asked.as_ref()?.as_deref()));
        if let (Some(_), Some(model), Some(finish)) = (&facts.asked, &model, finish) {
            let completed = (facts.is_delivered && facts.error.is_none()).then_some(total);
            traffic.count_generation(model, finish, completed, engine);
        }

        // Any other message may quote the prompt.
        let cause = facts.error.as_ref().and_then(ApiError::own_fault);
        let ms = |time: Duration| (time.as_micros() / 100) as f64 / 10.0;
        macro_rules! line {
            ($level:expr) => {
                tracing::event!(
                    target: "bulkhead::request",
                    $level,
                    id = self.id,
                    method = self.method,
                    route = self.route,
                    // That of a refused request could be anything.
                    name = self.name.as_ref().filter(|_| status == 200),
                    status,
                    role = facts.role.as_ref().map(Role::to_string),
                    model,
                    prompt_tokens = facts.prompt_tokens,
                    cached_tokens = facts.cached_tokens,
                    generated_tokens = facts.generated_tokens,
                    queue_ms = facts.queued.map(ms),
                    first_token_ms = facts.first_token.map(ms),
                    total_ms = ms(total),
                    finish,
                    error = facts.error.as_ref().map(ApiError::error_type),
                    cause,
                    "request"
                )
            };
        }
        // Probes, scrapes and dashboards read all day. The first two do so even while they fail.
        let is_read = ["GET", "HEAD"].contains(&self.method) && facts.error.is_none();
        match cause {
            Some(_) => line!(Level::ERROR),
            None if is_read || ["/health", "/metrics"].contains(&self.route) => line!(Level::DEBUG),
            None => line!(Level::INFO),
        }
    }
}
