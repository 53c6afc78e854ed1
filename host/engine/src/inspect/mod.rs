//! Finds a model's files and learns what they would cost in memory, without loading anything.

mod adapter;
mod fingerprint;
mod inspector;
mod model;
mod weights;

pub(crate) use adapter::AdapterInfo;
pub(crate) use inspector::Inspector;
pub(crate) use model::ModelInfo;
pub(crate) use weights::{Candidate, WeightsInfo};
