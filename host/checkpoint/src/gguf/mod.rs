//! GGUF files, which hold the settings, the tokenizer and the weights together, as llama.cpp writes them.

pub(crate) mod header;
pub mod names;
mod split;

pub use header::{Array, Header};
