//! The CUDA driver API, as objects that free themselves.
//!
//! Any thread may use any object. Each call first makes the object's context current, which costs
//! less than keeping track would.

#![allow(unsafe_code, reason = "the driver is a C library")]

mod address;
mod call;
mod context;
mod memory;
mod module;
mod stream;

pub use address::Address;
pub(crate) use context::{Context, device_count};
pub use memory::Buffer;
pub(crate) use memory::{MemoryPool, Pinned};
pub(crate) use module::{Function, Module};
pub use stream::Graph;
pub(crate) use stream::{Priority, Stream};
