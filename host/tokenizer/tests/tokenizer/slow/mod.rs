//! The tests that download a tokenizer.

mod gguf;
mod smollm2;
mod windows;
