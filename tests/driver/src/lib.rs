//! A stand-in for NVIDIA's `libcuda`, so that the shipped binary can be tested with no GPU.
//!
//! The crate is built twice. As a shared library it exports the part of the driver API that
//! Bulkhead calls, and runs the very PTX that it is given on the CPU. As a Rust library it lets a
//! test set up devices, read what the program did to them, and make them fail.
//!
//! ```no_run
//! use stand_in_driver::{Device, StandIn};
//!
//! let stand_in = StandIn::new(&[Device::with_memory(1 << 30)]);
//! let gpu = stand_in.gpu(0);
//! let before = gpu.counts();
//! std::process::Command::new("bulkhead").envs(stand_in.env()).status().unwrap();
//! assert_eq!((gpu.counts() - before).allocations, 0);
//! assert_eq!(stand_in.violations(), [""; 0]);
//! ```
//!
//! Without a [`StandIn`] the library offers one default [`Device`]. To use it that way, link it as
//! `libcuda.so` and `libcuda.so.1` in a folder and name the folder in `LD_LIBRARY_PATH`.
//!
//! # How it makes bugs show
//!
//! Where CUDA leaves something open, the stand-in takes the least forgiving choice.
//!
//! - A stream's work runs only when the stream is synchronised. A missing sync, or a pinned buffer
//!   that is reused too early, gives wrong data every time.
//! - `cp.async` lands only at the `wait_group` that covers it, and its target is poison until then.
//! - A warp runs as far ahead of the others as barriers allow, and blocks alternate between running
//!   their first and their last warp first.
//! - Fresh device, shared and local memory is all ones, which is a NaN in every float format.
//! - Device addresses are made up, with wide gaps between allocations. An access that is misaligned,
//!   out of bounds, to freed memory or to another device is a fault, and a fault is sticky.
//! - Each shared variable has bounds of its own, and no more alignment than it declares.
//! - Freeing memory never waits for the work that is queued on it.
//!
//! Each broken rule is printed to stderr and kept in [`StandIn::violations`]. Running out of memory
//! and [`Gpu::lose`] are not violations, since a correct program meets them too.
//!
//! # What it does not model
//!
//! It knows nothing of time, occupancy, register limits, bank conflicts or weak memory ordering.
//! The blocks of a grid run one after another, so races between them stay hidden. The `.approx`
//! instructions are more exact than a GPU's, and `mma` rounds after each product where tensor cores
//! do not, so results agree with a GPU's only within rounding. It checks only as much of the PTX as
//! it needs to run it: `ptxas` is the judge of whether a module is valid.
//!
//! An instruction that it does not know is a violation that names the instruction. Among those are
//! `call`, arithmetic with a carry, and all that needs compute capability 9. Lanes that wait for each
//! other must do so at the same instruction, and a warp that spins on another warp never ends. The
//! default stream is an ordinary stream, which waits for no other.

mod address_space;
mod control;
mod device;
mod driver;
mod error;
mod exports;
mod harness;
mod ptx;

pub use device::Device;
pub use harness::{Counts, Gpu, StandIn};
