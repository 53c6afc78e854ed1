//! From a model's name to local files, by way of the Hugging Face Hub and its standard cache.
//!
//! Files are fetched here and not by `hf-hub`, whose downloads cannot resume or time out.

mod cache;
mod error;
mod fetch;
mod hub;
mod remote;

pub use error::Error;
pub use fetch::Files;
pub use hub::Hub;
pub use remote::Progress;
