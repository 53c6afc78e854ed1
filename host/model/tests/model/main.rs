//! The crate's tests, in one binary because linking takes longer than most of them.

mod adapters;
mod bench;
mod checkpoints;
mod cuda;
mod families;
mod forward;
mod generation;
mod gguf;
mod gguf_families;
mod gpu;
mod layers;
mod pair;
mod pooling;
mod sampling;
mod slots;
mod slow;
mod split;
#[path = "../support/mod.rs"]
mod support;
mod tiny;
mod torch;

use bulkhead_model::LoadOptions;

const OPTIONS: LoadOptions = LoadOptions { dtype: None, q8: false, step_tokens: 192, step_sequences: 40 };
