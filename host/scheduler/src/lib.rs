//! Decides what is in memory and what runs next.
//!
//! The [`Scheduler`] is a plain value with no I/O, threads or clock. Events and the time go in;
//! [`Action`]s and [`Step`]s come out, and the caller carries them out in order. Memory is charged
//! to the ledger before the action that allocates it is returned.
//!
//! A *resident* is shared and outlives requests: a model, an adapter, a tokenizer or a plugin's image.
//! A *job* is what one request holds: leases on some residents, and memory of its own. A job that generates
//! also has a *sequence*, which takes KV pages as it grows and, on some models, one state slot. Each job
//! belongs to a *team*, and teams that compete are served in proportion to their weights.
//!
//! Each device, which is the host or a GPU, has its own ledger and runs its own steps. A model's
//! weights, adapters, pages and state slots are all on one device, and everything else is on the host.
//!
//! This crate is internal to Bulkhead, and its API may change in any release.

mod action;
mod config;
mod device;
mod draft;
mod fair_queue;
mod holdings;
mod job;
mod kv_spec;
mod ledger;
mod pages;
mod prefill_turns;
mod projection;
mod resident;
mod resume;
mod scheduler;
mod sequence;
mod share;
mod snapshot;
mod step;
mod token_budget;

pub use action::{Action, Refusal, UnloadReason};
pub use config::{Config, DeviceConfig, Time};
pub use device::{DeviceBytes, DeviceId, MAX_GPUS};
pub use draft::{DraftToken, StepCost};
pub use fair_queue::{Entered, FairQueue, QueueFull, Ticket};
pub use job::{JobId, JobSpec};
pub use kv_spec::{KvSpec, PageKind, SlidingSpec};
pub use ledger::MemoryUsage;
pub use resident::{EvictionPolicy, Residency, ResidentId, ResidentKind, ResidentSpec};
pub use scheduler::Scheduler;
pub use sequence::{SequenceSpec, Token};
pub use share::{Share, TeamId};
pub use snapshot::{Counters, SequenceCounts, Snapshot};
pub use step::{Chunk, Step};
