//! The scheduler against a simulated machine on a virtual clock.

mod adapters;
mod drafts;
mod fair_queue;
mod gpu;
mod growth;
mod kv;
mod long_rope;
mod machine;
mod policy;
mod recurrent;
mod simulation;
mod sliding;
mod stages;
mod stall;
mod state_slots;
mod teams;
