//! The quantized matrices of safetensors files: GPTQ, AWQ, FP8, compressed-tensors and MXFP4.
//!
//! They all come down to `(code - zero point) * scale`, with a scale and perhaps a zero point for each block of the
//! matrix. They differ in what they name these tensors, and in how they pack and transpose them.

mod find;
mod matrix;
mod settings;

pub(crate) use matrix::ScaledMatrix;
pub use settings::Quantization;
