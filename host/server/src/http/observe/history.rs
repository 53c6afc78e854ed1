//! Recent samples of the status, so that a dashboard has something to show when it opens.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bulkhead_engine::{Engine, MemoryStatus, ModelState, ModelStatus, RequestCounts, TokenCounts};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use utoipa::ToSchema;

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 900;

#[derive(Default)]
pub struct History {
    samples: Mutex<VecDeque<(Instant, Sample)>>,
    /// Has a receiver for each request that may change the status.
    work: watch::Sender<()>,
}

/// Part of the status at an earlier time.
#[derive(Clone, Serialize, ToSchema)]
pub struct Sample {
    seconds_ago: f64,
    memory: MemoryStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_memory: Option<MemoryStatus>,
    requests: RequestCounts,
    tokens: TokenCounts,
}

impl History {
    /// Takes a sample every second and never returns. It sleeps while the status cannot change.
    pub async fn run(&self, engine: &Engine) {
        loop {
            let mut began = self.work.subscribe();
            let is_working = self.work.receiver_count() > 1;
            if !self.sample(engine).await && !is_working {
                _ = began.changed().await;
                self.sample(engine).await;
            }
            drop(began);
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Wakes the sampling loop, and keeps it awake for as long as the result is held.
    pub fn wake(&self) -> watch::Receiver<()> {
        let work = self.work.subscribe();
        self.work.send_replace(());
        work
    }

    /// The samples, oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        let aged = |(taken, sample): &(Instant, Sample)| Sample {
            seconds_ago: taken.elapsed().as_millis() as f64 / 1000.0,
            ..sample.clone()
        };
        self.samples.lock().iter().map(aged).collect()
    }

    /// Takes a sample, and returns whether the status may change even if no new request arrives.
    async fn sample(&self, engine: &Engine) -> bool {
        let status = engine.recent_status().await;
        let (memory, gpu_memory, requests, tokens) =
            (status.memory, status.gpu_memory, status.requests, status.tokens);
        let mut samples = self.samples.lock();
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples
            .push_back((Instant::now(), Sample { seconds_ago: 0.0, memory, gpu_memory, requests, tokens }));
        requests.running + requests.waiting > 0 || status.models.iter().any(may_change_state)
    }
}

fn may_change_state(model: &ModelStatus) -> bool {
    match model.state {
        ModelState::Unloaded => false,
        ModelState::Loaded => model.options.idle_timeout.is_some() && !model.options.pinned,
        _ => true,
    }
}
