//! The arithmetic of a forward pass on a CPU, and the threads and memory that it runs on.
//!
//! Every kernel keeps one rule: a row's result depends on that row alone. Each sum runs in one
//! fixed order, whatever the batch, the tile or the thread that it falls in.
//!
//! The caller must pass the right shapes. A wrong shape panics, and never causes undefined behaviour.

#![allow(unsafe_code, reason = "intrinsics, and tasks that share one output; the interface is safe")]

mod attention;
mod bias_table;
mod candidates;
mod dtype;
mod finite;
mod isa;
mod linear;
mod low_rank;
mod matrix;
mod memory;
mod page;
mod peak;
mod pool;
mod quant;
mod quant_block;
mod quant_input;
mod quant_product;
mod recurrent;
mod rowwise;
mod sampling;
mod self_check;
mod simd;
mod softmax;
mod tile;
mod window;

pub use candidates::{Candidates, LogitSummary};
pub use dtype::DType;
pub use isa::Isa;
pub use low_rank::{LowRank, LowRankInput, LowRankShape, MAX_RANK};
pub use matrix::{Encoding, Matrix, PANEL_ROWS};
pub use memory::{Mapping, map_large_allocations, trim_heap};
pub use page::{Heads, PAGE_TOKENS};
pub use pool::{AwakeGuard, ThreadPool};
pub use quant::{GROUP_COLUMNS, Group, Quant, SUPER_BLOCK_GROUPS, SuperBlock};
pub use recurrent::{ConvShape, Decay, DeltaHeads, L2_EPSILON, States};
pub use rowwise::{Activation, HeadColumns, Normalization};
pub use sampling::{LOGIT_LIMIT, LogitEdit, SamplingParams, clamp_logit};
pub use window::{Attention, AttentionWindow, Bias, KvKind, KvLayer, ScaleGrowth, Scoring, Span};

/// An instruction set and the threads that run it. The kernels are methods of this type.
pub struct Kernels {
    /// The instruction set.
    pub isa: Isa,
    /// The threads.
    pub pool: ThreadPool,
}
