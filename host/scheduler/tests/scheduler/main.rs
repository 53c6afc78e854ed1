//! The scheduler against a simulated machine on a virtual clock.

mod gpu;
mod growth;
mod machine;
mod policy;
mod simulation;
mod stages;
mod stall;
mod state_slots;
