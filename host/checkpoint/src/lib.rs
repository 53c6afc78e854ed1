//! Files in, named tensors out: safetensors, GGUF and GPTQ, and the files of settings beside them.
//!
//! A [`Catalog`] lists what the files hold. [`Tensors`] are those that a caller asked for, checked by name,
//! type and shape. A [`Reader`] then copies their numbers. Nothing here knows a model's architecture, and no
//! file is trusted.

mod catalog;
mod entry;
mod error;
pub mod files;
pub mod foreign;
mod fused;
pub mod gguf;
mod gptq;
mod reader;
mod settings;
mod tensors;

pub use catalog::{Catalog, shard_names};
pub use error::{Error, unsupported};
pub use fused::{FusedTensor, Layout, TensorPart};
pub use gptq::GptqSettings;
pub use reader::Reader;
pub use settings::Settings;
pub use tensors::{Submatrix, Tensors};
