//! What one team has used, and whether it may start another request.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use super::token_bucket::TokenBucket;
use crate::http::error::ApiError;
use crate::http::observe::traffic::Timer;

/// The limits of a team that count HTTP requests. The engine enforces the rest of the team's settings.
#[derive(Clone, Copy, Default)]
pub struct Quota {
    pub max_requests: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
}

/// Totals since the server started.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
#[schema(as = TeamUsage)]
pub struct Usage {
    /// Requests that a model began to serve, however they ended.
    pub requests: u64,
    /// With those that came from the prefix cache.
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub usage: Usage,
    pub cached_tokens: u64,
    /// Requests that are running or waiting.
    pub open_requests: u64,
    pub over_max_requests: u64,
    pub over_tokens_per_minute: u64,
}

#[derive(Debug, Default)]
pub struct Account {
    state: Mutex<State>,
    pub first_token: Timer,
}

#[derive(Debug, Default)]
struct State {
    totals: Totals,
    max_requests: Option<NonZeroU64>,
    bucket: Option<TokenBucket>,
}

/// Counts against the team's `max_requests` until it is dropped.
pub struct OpenRequest(Arc<Account>);

impl Account {
    pub fn set_quota(&self, quota: Quota) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.max_requests = quota.max_requests;
        state.bucket = quota.tokens_per_minute.map(|limit| match state.bucket {
            Some(bucket) => bucket.with_limit(limit, now),
            None => TokenBucket::full(limit, now),
        });
    }

    /// Refuses a request while the team has no tokens left.
    pub fn check_tokens(&self) -> Result<(), ApiError> {
        let mut state = self.state.lock();
        let Some(bucket) = state.bucket else { return Ok(()) };
        let wait = bucket.wait(Instant::now());
        if wait.is_zero() {
            return Ok(());
        }
        state.totals.over_tokens_per_minute += 1;
        let (limit, seconds) = (bucket.tokens_per_minute(), wait.as_secs_f64().ceil() as u64);
        let message =
            format!("the team has used its `tokens_per_minute` of {limit}; try again in {seconds} s");
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(seconds))
    }

    pub fn open_request(self: &Arc<Self>) -> Result<OpenRequest, ApiError> {
        let mut state = self.state.lock();
        if let Some(limit) = state.max_requests.filter(|limit| state.totals.open_requests >= limit.get()) {
            state.totals.over_max_requests += 1;
            let message =
                format!("the team is at its `max_requests` of {limit}; try again when a request has ended");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        state.totals.open_requests += 1;
        Ok(OpenRequest(self.clone()))
    }

    pub fn charge(&self, usage: Usage, cached_tokens: u64) {
        let State { totals, bucket, .. } = &mut *self.state.lock();
        totals.usage.requests += usage.requests;
        totals.usage.prompt_tokens += usage.prompt_tokens;
        totals.usage.completion_tokens += usage.completion_tokens;
        totals.cached_tokens += cached_tokens;
        if let Some(bucket) = bucket {
            bucket.spend(usage.prompt_tokens + usage.completion_tokens, Instant::now());
        }
    }

    pub fn totals(&self) -> Totals {
        self.state.lock().totals
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.state.lock().totals.open_requests -= 1;
    }
}
