//! The real binary, driven over HTTP and from the command line.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod authoring;
mod batching;
mod bench;
mod cancel;
mod chat;
mod cli;
mod completions;
mod config;
mod doctor;
mod families;
mod filters;
mod gpu;
mod limits;
mod observe;
mod reference;
mod registry;
mod replicas;
mod residency;
mod rogues;
mod routing;
mod tgi;
mod tools;
