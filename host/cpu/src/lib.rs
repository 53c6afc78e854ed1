//! The back ends on the CPU.
//!
//! - `cpu` runs on Bulkhead's own SIMD kernels.
//! - `candle` does the same with plain tensor operations. It is the twin that the others are tested against.
//! - The module `unfused` implements `Backend` once for both. Each supplies only its `Operations`.
//! - The families that the paged decoder cannot describe run unbatched, on candle-transformers.

mod candle;
mod kernel_ops;
mod packed_adapter;
mod runtime;
mod unbatched;
mod unfused;

pub use bulkhead_kernels::{Isa, map_large_allocations, trim_heap};
pub use runtime::{BackendKind, CpuRuntime, MAX_THREADS};
