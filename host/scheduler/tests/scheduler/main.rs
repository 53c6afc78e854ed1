//! The scheduler against a make-believe machine on a virtual clock.

mod gpu;
mod machine;
mod policy;
mod simulation;
