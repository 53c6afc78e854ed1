//! Reads named tensors from safetensors, PyTorch and GGUF files, quantized or not, and the JSON settings beside them.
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
mod json;
mod minifloat;
mod modules;
mod reader;
mod safetensors_header;
mod scaled;
mod settings;
mod shard_index;
mod source;
mod stored;
mod strides;
mod tensor_info;
mod tensors;
mod torch;

pub use catalog::{Catalog, shard_names};
pub use error::{Error, unsupported};
pub use fused::{FusedTensor, Layout, Stack, TensorPart};
pub use modules::Module;
pub use reader::{Reader, restore_column_order};
pub use scaled::Quantization;
pub use settings::Settings;
pub use tensors::{Precision, Submatrix, Tensors};
