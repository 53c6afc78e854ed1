//! Observability: health, status and metrics routes, the request log, and what is recorded for them.

pub mod history;
pub mod metrics;
pub mod middleware;
pub mod status;
pub mod trace;
pub mod traffic;
