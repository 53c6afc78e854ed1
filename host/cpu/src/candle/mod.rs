//! The back end on candle's tensors, in `f32` on the CPU. It is the plain twin of the other back ends.

pub(crate) mod adapter;
mod footprint;
pub(crate) mod operations;
mod pages;
mod recurrent;
pub(crate) mod threads;
