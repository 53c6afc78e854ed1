//! The kinds of request that the soak makes, and the count of how each went.

use std::time::Duration;

use serde::Serialize;

use crate::cli::bench::api::StatusError;

/// What a client does over and over, until the soak ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    Plain,
    Adapter,
    Team,
    Chat,
    Stream,
    Router,
    Sampler,
    Schema,
    LongPrompt,
    HugeBody,
    RoguePlugin,
    Upload,
    Unload,
    Reload,
    Disconnect,
}

impl Workload {
    pub const ALL: [Self; 15] = [
        Self::Plain,
        Self::Adapter,
        Self::Team,
        Self::Chat,
        Self::Stream,
        Self::Router,
        Self::Sampler,
        Self::Schema,
        Self::LongPrompt,
        Self::HugeBody,
        Self::RoguePlugin,
        Self::Upload,
        Self::Unload,
        Self::Reload,
        Self::Disconnect,
    ];

    /// Whether its requests are short and run no plugin, as most of a real server's are.
    pub fn is_light(self) -> bool {
        matches!(self, Self::Plain | Self::Adapter | Self::Team | Self::Stream)
    }

    /// The pause between rounds. Without it, the heavy workloads would leave the others no CPU or no model.
    pub fn pause(self) -> Duration {
        Duration::from_secs(match self {
            Self::LongPrompt | Self::Reload => 3,
            Self::HugeBody | Self::Unload => 15,
            Self::Upload => 30,
            _ => 0,
        })
    }
}

/// How one client's rounds went. Each round counts under exactly one outcome.
#[derive(Default, Serialize)]
pub struct WorkloadStats {
    passed: u64,
    failed: u64,
    server_errors: u64,
    hung: u64,
    slowest_ms: u64,
    pub first_fault: Option<String>,
}

impl WorkloadStats {
    /// A round that hung has no outcome.
    pub fn add(&mut self, outcome: Option<anyhow::Result<()>>, time: Duration) {
        self.slowest_ms = self.slowest_ms.max(time.as_millis() as u64);
        let is_5xx = |error| StatusError::status_of(error).is_some_and(|status| status.is_server_error());
        let (count, fault) = match &outcome {
            Some(Ok(())) => (&mut self.passed, None),
            Some(Err(error)) if is_5xx(error) => (&mut self.server_errors, Some(format!("{error:#}"))),
            Some(Err(error)) => (&mut self.failed, Some(format!("{error:#}"))),
            None => (&mut self.hung, Some("a request hung".into())),
        };
        *count += 1;
        self.first_fault = self.first_fault.take().or(fault);
    }
}
