//! A model as data, the one forward pass that runs it, and sampling.
//!
//! A [`Checkpoint`] is checked first, then sized ([`Footprint`]), and only then loaded on a [`Runtime`],
//! which gives a [`Model`]. What runs when, and whose pages are whose, is the caller's business. An
//! [`AdapterCheckpoint`] gives an [`Adapter`] in the same three steps.
//!
//! The back ends are other crates. They implement [`Runtime`] and the traits in [`backend`].

pub mod adapter;
pub mod architecture;
pub mod backend;
pub mod bench;
mod checkpoint;
mod chunk;
mod classifier;
mod cost;
mod decoder;
mod error;
mod families;
mod footprint;
mod generation;
mod logits;
mod model;
mod runtime;
mod sampling;
mod sentence_transformers;
mod token;
mod token_rules;
pub mod weights;

pub use adapter::{Adapter, AdapterCheckpoint, AdapterFootprint, adapter_base_name};
pub use bulkhead_kernels::{Candidates, DType, KvKind, LogitSummary, PAGE_TOKENS};
pub use checkpoint::Checkpoint;
pub use chunk::{Chunk, check_chunks};
pub use decoder::Decoder;
pub use error::Error;
pub use families::{check_config, context_tokens};
pub use footprint::{Footprint, SlidingPages, StateSlotSize};
pub use generation::{Defaults, GenerationConfig};
pub use logits::{LogitsBatch, LogitsBuffer, LogitsRow, SavedLogits, SavedLogitsBuffer, ShortlistRequest};
pub use model::{Model, ModelRunner, OnLogits};
pub use runtime::{LoadOptions, LoadPlan, Peak, Runtime};
pub use sampling::{Logprobs, SampleRequest, Sampled, Sampling, Shortlist, TokenSource, logprobs};
pub use sentence_transformers::{PooledOutput, PoolingSpec};
pub use token::Token;
pub use token_rules::{DrawContext, TokenRules};
