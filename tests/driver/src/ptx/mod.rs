//! An interpreter of PTX that runs the 32 lanes of a warp at once.
//!
//! [`Module`] finds the kernels in a text. `decode` turns one into a list of closures, with the help
//! of `instructions` and `scalar`. `grid` runs a launch block by block, and `warp` runs one warp until
//! it ends or meets a barrier.

mod decode;
mod float;
mod grid;
mod instructions;
mod memory;
mod module;
mod opcode;
mod registers;
mod scalar;
mod syntax;
mod warp;

pub use grid::{Launch, Scratch};
pub use module::Module;
