//! The real binary, driven over HTTP and from the command line.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod authoring;
mod batching;
mod cancel;
mod chat;
mod cli;
mod completions;
mod families;
mod filters;
mod limits;
mod reference;
mod registry;
mod residency;
mod rogues;
mod routing;
mod tgi;
mod tools;
