//! The arithmetic of a forward pass on a CPU, and the threads and memory that it runs on.
//!
//! Every kernel keeps one rule: a row's result depends on that row alone. Each sum runs in one
//! fixed order, whatever the batch, the tile or the thread that it falls in.
//!
//! Shapes are the caller's to get right. A wrong one panics, and is never undefined behaviour.

#![allow(unsafe_code, reason = "intrinsics, and tasks that share one output; the interface is safe")]

mod attention;
mod draw;
mod dtype;
mod integer;
mod isa;
mod linear;
mod matrix;
mod memory;
mod page;
mod peak;
mod pool;
mod quant;
mod rowwise;
mod simd;
mod softmax;
mod tile;
mod window;

pub use draw::{Draw, Edit, LOGIT_LIMIT, bounded};
pub use dtype::DType;
pub use isa::Isa;
pub use matrix::{Encoding, Matrix, PANEL_ROWS};
pub use memory::{Block, map_large_allocations, trim_heap};
pub use page::{Heads, PAGE_TOKENS};
pub use pool::{AwakeGuard, Pool};
pub use quant::{GROUP_COLUMNS, Group, Quant};
pub use rowwise::{Activation, Normalization};
pub use window::{Attention, AttentionWindow, Bias, Span};

/// An instruction set and the threads that run it. The kernels are its methods.
pub struct Kernels {
    /// The instruction set.
    pub isa: Isa,
    /// The threads.
    pub pool: Pool,
}
