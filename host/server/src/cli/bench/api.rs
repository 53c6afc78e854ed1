//! A client for any OpenAI-compatible server, which notes when each piece of a stream arrives.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use crate::cli::table;

/// The limit on a whole reply, or on one line of a stream.
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_MESSAGE_CHARS: usize = 400;

#[derive(Clone)]
pub struct Api {
    client: Client,
    root: Url,
    key: Option<String>,
}

/// A response whose status is not a success.
#[derive(Debug)]
pub struct StatusError {
    pub status: StatusCode,
    message: String,
}

/// The timings and token counts of a stream that ended without an error.
#[derive(Default)]
pub struct StreamStats {
    /// When each event with text came, from the request's start.
    pub arrivals: Vec<Duration>,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    has_ended: bool,
}

impl Api {
    /// `url` may end in `/v1`, as it does for OpenAI's clients.
    pub fn new(mut url: Url, key: Option<String>) -> anyhow::Result<Self> {
        let path = url.path().trim_end_matches('/');
        url.set_path(&format!("{}/", path.strip_suffix("/v1").unwrap_or(path)));
        // Proxy settings are ignored, since a proxy's delay would be measured too.
        Ok(Self { client: Client::builder().no_proxy().build()?, root: url, key })
    }

    /// The same server and connections, with another key.
    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self.clone() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("{}{path}", self.root));
        match &self.key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.call(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        self.call(self.request(Method::POST, path).json(body)).await
    }

    pub async fn call(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        let body = read(self.send(request).await?).await?;
        serde_json::from_slice(&body).with_context(|| format!("the reply is not JSON: {}", message(&body)))
    }

    /// Reads a completion or a chat reply to its end.
    pub async fn stream(&self, path: &str, body: &Value) -> anyhow::Result<StreamStats> {
        let started = Instant::now();
        let mut response = self.send(self.request(Method::POST, path).json(body)).await?;
        let kind = response.headers().get("content-type");
        ensure!(
            kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")),
            "the reply is not a stream of events: {}",
            message(&read(response).await?)
        );
        let (mut stats, mut line) = (StreamStats::default(), Vec::new());
        while let Some(bytes) = response.chunk().await.context("the stream broke off")? {
            let arrival = started.elapsed();
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.extend(piece);
                ensure!(line.len() <= MAX_REPLY_BYTES, "a line of the stream does not end");
                if line.ends_with(b"\n") {
                    stats.read_line(&line, arrival)?;
                    line.clear();
                }
            }
        }
        ensure!(stats.has_ended, "the stream ended with neither a finish reason nor [DONE]");
        Ok(stats)
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| match error.is_connect() {
            true => anyhow!(error.without_url()).context(format!("no server answers at {}", self.root)),
            false => error.into(),
        })?;
        let status = response.status();
        if !status.is_success() {
            bail!(StatusError { status, message: message(&read(response).await.unwrap_or_default()) });
        }
        Ok(response)
    }
}

impl StreamStats {
    fn read_line(&mut self, line: &[u8], arrival: Duration) -> anyhow::Result<()> {
        let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else { return Ok(()) };
        if data == b"[DONE]" {
            self.has_ended = true;
            return Ok(());
        }
        let event: Value = serde_json::from_slice(data)
            .with_context(|| format!("an event is not JSON: {}", message(data)))?;
        ensure!(event["error"].is_null(), "the stream failed: {}", message(data));

        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        let delta = &choice["delta"];
        let texts = [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
        if texts.iter().filter_map(|text| text.as_str()).any(|text| !text.is_empty()) {
            self.arrivals.push(arrival);
        }
        self.has_ended |= choice["finish_reason"].is_string();
        // Some servers put zeros in every event but the last.
        let count = |key| usage[key].as_u64().filter(|&count| count > 0);
        self.prompt_tokens = count("prompt_tokens").or(self.prompt_tokens);
        self.output_tokens = count("completion_tokens").or(self.output_tokens);
        Ok(())
    }
}

impl StatusError {
    /// The HTTP status, if that is what `error` is about.
    pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
        error.downcast_ref::<Self>().map(|error| error.status)
    }
}

impl fmt::Display for StatusError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the server answered {}: {}", self.status, self.message)
    }
}

async fn read(mut response: Response) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.context("the reply broke off")? {
        body.extend(bytes);
        ensure!(body.len() <= MAX_REPLY_BYTES, "the reply does not end");
    }
    Ok(body)
}

/// What a body says went wrong, or else how it begins, in a form that is safe to print.
fn message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let whole = String::from_utf8_lossy(body);
    let text = json["error"].as_str().or(json["error"]["message"].as_str()).unwrap_or(whole.trim());
    table::text(&text.chars().take(MAX_MESSAGE_CHARS).collect::<String>().into())
}
