//! From a model's name to its next token: downloads, checkpoints, tokenizers, forward passes and
//! sampling.
//!
//! Whatever is large says how large before it is allocated ([`Footprint`],
//! [`Manifest::tokenizer_bytes`], [`ENCODE_SCRATCH_BYTES`]), so that a caller can keep a budget.
//! What runs when, and whose pages are whose, is the caller's business.

mod backend;
pub mod bench;
mod checkpoint;
mod decoder;
mod error;
mod families;
mod files;
mod generation;
mod gguf;
mod hub;
mod logits;
mod manifest;
mod model;
mod runtime;
mod sampling;
mod tokenizer;
mod whole;

pub use bulkhead_cuda::{DeviceMemory, Kernel, KernelCheck};
pub use bulkhead_kernels::{DType, Isa, PAGE_TOKENS, map_large_allocations, trim_heap};
pub use checkpoint::{Checkpoint, Footprint, LoadOptions};
pub use error::Error;
pub use generation::Defaults;
pub use hub::{Files, Hub, Progress, fetch};
pub use logits::{Logits, LogitsBatch, LogitsRow};
pub use manifest::Manifest;
pub use model::{Chunk, Model};
pub use runtime::{BackendKind, MAX_THREADS, Runtime};
pub use sampling::{Choice, SampleRequest, Sampled, Sampling, Score, score};
pub use tokenizer::{ENCODE_SCRATCH_BYTES, Encoded, Overflow, Segment, Tokenizer, Vocabulary};

/// An index into a model's vocabulary.
pub type Token = u32;
