//! The HTTP interface. Only this module knows a wire format.
//!
//! `listen` accepts connections and `routes` lists the routes and their middleware, so start there.

pub mod access;
mod adapters;
pub mod app;
mod auth;
mod body;
mod body_end;
pub mod caller;
mod common;
mod conversation;
mod dashboard;
mod error;
mod integers;
pub mod listen;
mod logprobs;
mod messages;
mod models;
mod node;
mod observe;
mod openai;
mod openapi;
mod plugins;
mod prediction;
pub mod reload;
mod responses;
mod retrieval;
mod routes;
mod sampler_fields;
mod single_reply;
mod sse;
mod store;
mod tgi;
mod tokenize;
mod transfers;
pub mod usage;
