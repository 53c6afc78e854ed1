//! Text to tokens, in bounded memory and with control tokens only where they are allowed.
//!
//! The `tokenizers` crate supplies the parts. Its own `encode` needs hundreds of bytes for each
//! byte of text and cannot tell markup from text, so this crate drives those parts itself.

mod added;
mod encode;
mod file;
mod gguf;
mod manifest;
mod pipeline;
mod scan;
mod segment;
mod survey;
mod tokenizer;
mod vocabulary;
mod window;

pub use bulkhead_checkpoint::Error;
pub use encode::{ENCODE_SCRATCH_BYTES, Encoded, Overflow};
pub use manifest::Manifest;
pub use segment::{Segment, Token};
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
