//! Reads named tensors from safetensors, GGUF and GPTQ files, and the JSON settings beside them.
//!
//! A [`Catalog`] lists every tensor in the files. [`Tensors`] holds those that a model needs, checked by name,
//! type and shape, and a [`Reader`] copies their weights into memory. This crate knows no model architecture,
//! and trusts no file.

mod catalog;
mod error;
pub mod files;
pub mod foreign;
mod fused;
mod ggml_blocks;
pub mod gguf;
mod gptq;
mod json;
mod reader;
mod settings;
mod shard_index;
mod source;
mod stored;
mod tensor_info;
mod tensors;

pub use catalog::{Catalog, shard_names};
pub use error::{Error, unsupported};
pub use fused::{FusedTensor, Layout, Stack, TensorPart};
pub use gptq::Quantization;
pub use reader::Reader;
pub use settings::Settings;
pub use tensors::{Submatrix, Tensors};
