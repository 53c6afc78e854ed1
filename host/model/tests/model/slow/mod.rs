//! The tests that download a model or take more than a few seconds.

mod bench;
mod cuda;
mod cuda_adapters;
mod cuda_layers;
mod device;
mod footprint;
mod gguf;
mod reference;
