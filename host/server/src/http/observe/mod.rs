//! Observability: health, status and metrics routes, the request log, and what is recorded for them.

pub mod history;
pub mod metrics;
pub mod middleware;
pub mod status;
mod team_metrics;
pub mod trace;
pub mod traffic;
