//! Downloads models from the Hugging Face Hub into the cache that `huggingface_hub` also uses.
//!
//! The `hf-hub` crate is not used, because its downloads cannot resume or time out.

mod cache;
mod client;
mod error;
mod fetch;
mod hub;
mod repository;
mod retry;

pub use error::Error;
pub use fetch::Files;
pub use hub::Hub;
pub use repository::Progress;
