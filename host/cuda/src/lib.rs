//! The back end on an NVIDIA GPU: its kernels, and the memory and streams that they run on.
//!
//! The driver is opened at run time, and the kernels are embedded as PTX, so neither a build nor a
//! machine that runs it needs the CUDA toolkit. The kernels' source is in `kernels/`, and
//! `scripts/build-kernels` compiles it.
//!
//! The rule of the CPU's kernels holds here too: a row's result depends on that row alone.
//!
//! Shapes and addresses are the caller's to get right. A wrong one is a fault on the GPU, after which
//! every call on that GPU fails until the process ends.

mod activation;
mod adapter;
mod attention;
mod backend;
mod batch;
mod check;
mod driver;
mod error;
mod experts;
mod gpu;
mod low_rank;
mod matrix;
mod operand;
mod product;
mod recurrent;
mod rows;
mod runtime;
mod sampling;
mod staged;
#[cfg(test)]
mod tests;
mod tile;

pub use check::{Kernel, KernelCheck, skipped_kernels};
pub use error::Error;
pub use gpu::DeviceMemory;
pub use runtime::CudaRuntime;
