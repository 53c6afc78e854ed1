//! Downloads models from the Hugging Face Hub into the cache that `huggingface_hub` also uses.
//!
//! The `hf-hub` crate is not used, because its downloads cannot resume or time out.

mod adapter;
mod cache;
mod client;
mod error;
mod fetch;
mod folder;
mod gguf;
mod hub;
mod listing;
mod repository;
mod retry;
mod snapshot;
mod source;
mod tags;

pub use error::Error;
pub use folder::Files;
pub use hub::Hub;
pub use repository::Progress;
