//! What a checkpoint's settings ask for.

use bulkhead_checkpoint::Quantization;

use crate::architecture::{Architecture, UnbatchedFamily};
use crate::classifier::Classifier;
use crate::sentence_transformers::PoolingSpec;

#[derive(Debug)]
pub(crate) struct ModelSpec {
    pub architecture: Architecture,
    /// The family, if candle-transformers runs the model. The architecture then gives only the sizes and the
    /// tensors.
    pub unbatched: Option<UnbatchedFamily>,
    pub quantization: Option<Quantization>,
    /// How to use the model, if its head pools.
    pub pooling: Option<PoolingSpec>,
    /// What follows the pooling in a reranker.
    pub classifier: Option<Classifier>,
    /// Whether the checkpoint also has encoders for images or sound, which are not loaded.
    pub is_multimodal: bool,
}

impl From<Architecture> for ModelSpec {
    fn from(architecture: Architecture) -> Self {
        Self {
            architecture,
            unbatched: None,
            quantization: None,
            pooling: None,
            classifier: None,
            is_multimodal: false,
        }
    }
}
