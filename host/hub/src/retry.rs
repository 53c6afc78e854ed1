//! Which failed requests are made again, and after how long.

use std::cell::Cell;
use std::error::Error;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;

/// The pauses between attempts where the server names none. They are those of `huggingface_hub`.
const BACKOFF_SECONDS: [u64; 5] = [1, 2, 4, 8, 8];

/// The most that one fetch spends in pauses. It covers two of the Hub's five-minute rate limit windows.
const MAX_PAUSE_SECONDS: u64 = 600;

/// Why an attempt at a request failed.
pub(crate) enum Failure {
    /// Another attempt may succeed.
    Transient { cause: String, retry_after_seconds: Option<u64> },
    /// Another attempt would fail in the same way.
    Permanent(String),
}

impl Failure {
    pub(crate) fn transient(cause: impl Into<Box<dyn Error>>) -> Self {
        Self::Transient { cause: with_sources(&*cause.into()), retry_after_seconds: None }
    }

    pub(crate) fn permanent(cause: impl Into<Box<dyn Error>>) -> Self {
        Self::Permanent(with_sources(&*cause.into()))
    }

    /// The failure that an unexpected status stands for.
    pub(crate) fn from_response(response: &Response) -> Self {
        let status = response.status();
        let detail = header(response.headers(), "x-error-message").map(|message| format!(": {message}"));
        let cause = format!("the server answered {status}{}", detail.unwrap_or_default());
        if is_transient(status) {
            Self::Transient { cause, retry_after_seconds: retry_after_seconds(response) }
        } else {
            Self::Permanent(cause)
        }
    }

    pub(crate) fn into_cause(self) -> String {
        let (Self::Transient { cause, .. } | Self::Permanent(cause)) = self;
        cause
    }
}

pub(crate) fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

/// The retries of one fetch.
pub(crate) struct Retries {
    sleep: fn(Duration),
    seconds_left: Cell<u64>,
}

impl Retries {
    pub(crate) fn new(sleep: fn(Duration)) -> Self {
        Self { sleep, seconds_left: Cell::new(MAX_PAUSE_SECONDS) }
    }

    /// Repeats `attempt` while it fails transiently, and returns its value or the last cause.
    pub(crate) fn run<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, String> {
        for backoff_seconds in BACKOFF_SECONDS {
            let (cause, seconds) = match attempt() {
                Err(Failure::Transient { cause, retry_after_seconds }) => {
                    // Servers round the time down, so one more second makes sure that it has passed.
                    (cause, retry_after_seconds.map_or(backoff_seconds, |asked| asked.saturating_add(1)))
                }
                result => return result.map_err(Failure::into_cause),
            };
            let Some(seconds_left) = self.seconds_left.get().checked_sub(seconds) else {
                return Err(format!("{cause}; try again in {seconds} s"));
            };
            self.seconds_left.set(seconds_left);
            tracing::warn!(%cause, "asking the Hub again in {seconds} s");
            (self.sleep)(Duration::from_secs(seconds));
        }
        attempt().map_err(Failure::into_cause)
    }
}

/// The Hub sends `RateLimit: "resolvers";r=REMAINING;t=SECONDS`, and other servers send `Retry-After`.
fn retry_after_seconds(response: &Response) -> Option<u64> {
    let headers = response.headers();
    let rate_limit = |name: &str| {
        let mut parameters =
            header(headers, "ratelimit")?.split([';', ',']).filter_map(|p| p.split_once('='));
        parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
    };
    let is_used_up = response.status() == StatusCode::TOO_MANY_REQUESTS && rate_limit("r") == Some(0);
    rate_limit("t").filter(|_| is_used_up).or_else(|| header(headers, "retry-after")?.trim().parse().ok())
}

fn with_sources(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
