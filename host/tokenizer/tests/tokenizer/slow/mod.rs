//! The tests that download a tokenizer.

mod gguf;
mod phi;
mod smollm2;
mod windows;
