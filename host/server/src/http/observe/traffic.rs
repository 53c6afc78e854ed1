//! Counts and latencies of requests. Their labels come from fixed lists and from registered names.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use bulkhead_engine::{Engine, Status};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

const WAIT_BUCKETS_SECONDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];
const TOKEN_BUCKETS_SECONDS: &[f64] =
    &[0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 5.0];

#[derive(Default)]
pub struct Traffic(Mutex<Counts>);

#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// By method, route and status.
    pub requests: BTreeMap<(&'static str, &'static str, u16), u64>,
    pub cancellations: u64,
    pub models: BTreeMap<String, ModelCounts>,
}

#[derive(Clone, Debug, Default)]
pub struct ModelCounts {
    /// By finish reason.
    pub generations: BTreeMap<&'static str, u64>,
    pub latencies: Latencies,
}

/// Clones share their histograms.
#[derive(Clone, Debug)]
pub struct Latencies {
    pub queue: Timer,
    pub first_token: Timer,
    pub between_tokens: Timer,
    pub total: Timer,
}

/// A histogram of durations.
#[derive(Clone, Debug)]
pub struct Timer(pub Histogram);

impl Traffic {
    pub fn count_request(&self, method: &'static str, route: &'static str, status: u16, is_cancelled: bool) {
        let mut counts = self.0.lock();
        *counts.requests.entry((method, route, status)).or_default() += 1;
        counts.cancellations += u64::from(is_cancelled);
    }

    /// `completed` is the request's duration, or `None` if it failed or was cancelled.
    pub fn count_generation(
        &self,
        model: &str,
        finish: &'static str,
        completed: Option<Duration>,
        engine: &Engine,
    ) {
        self.with_model(model, engine, |counts| {
            *counts.generations.entry(finish).or_default() += 1;
            completed.map(|time| counts.latencies.total.observe(time))
        });
    }

    pub fn latencies(&self, model: &str, engine: &Engine) -> Latencies {
        self.with_model(model, engine, |counts| counts.latencies.clone())
    }

    pub fn counts(&self, status: &Status) -> Counts {
        let mut counts = self.0.lock().clone();
        counts.forget_removed(status);
        counts
    }

    /// Seeing a new model drops the counts of removed models, which bounds the map. The lock is released
    /// while the engine is asked for its status, so that a scrape never waits for the engine.
    fn with_model<T>(&self, name: &str, engine: &Engine, work: impl FnOnce(&mut ModelCounts) -> T) -> T {
        let is_new = !self.0.lock().models.contains_key(name);
        if is_new && let Ok(status) = engine.status() {
            self.0.lock().forget_removed(&status);
        }
        work(self.0.lock().models.entry(name.into()).or_default())
    }
}

impl Counts {
    fn forget_removed(&mut self, status: &Status) {
        let names: HashSet<_> = status.models.iter().map(|model| &model.name).collect();
        self.models.retain(|name, _| names.contains(name));
    }
}

impl Default for Latencies {
    fn default() -> Self {
        Self {
            queue: Timer::default(),
            first_token: Timer::default(),
            between_tokens: Timer::new(TOKEN_BUCKETS_SECONDS),
            total: Timer::default(),
        }
    }
}

impl Default for Timer {
    fn default() -> Self {
        Self::new(WAIT_BUCKETS_SECONDS)
    }
}

impl Timer {
    fn new(buckets_seconds: &[f64]) -> Self {
        Self(Histogram::new(buckets_seconds.iter().copied()))
    }

    /// Adds a duration to the histogram, and returns the duration.
    pub fn observe(&self, time: Duration) -> Duration {
        self.0.observe(time.as_secs_f64());
        time
    }
}
