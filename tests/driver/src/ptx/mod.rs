//! An interpreter of PTX that runs the 32 lanes of a warp at once.
//!
//! [`Module`] finds the kernels in a text. `decode` reads a kernel's statements, and `instructions`
//! and `scalar` turn each instruction into a closure, which `decoder` collects. `grid` runs a launch
//! block by block, and `warp` runs one warp until the warp ends or meets a barrier.

mod decode;
mod decoder;
mod float;
mod grid;
mod instructions;
mod kernel;
mod memory;
mod module;
mod module_variables;
mod opcode;
mod pending_copies;
mod registers;
mod scalar;
mod syntax;
mod warp;

pub use grid::{Launch, Scratch};
pub use module::Module;
