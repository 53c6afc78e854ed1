//! The crate's tests, in one binary because linking takes longer than most of them.

mod decoding;
mod gguf;
#[path = "../../../../tests/writers/gguf.rs"]
mod gguf_writer;
mod legacy;
mod manifest;
mod slow;
