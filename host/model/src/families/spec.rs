//! What a checkpoint's settings ask for.

use bulkhead_checkpoint::GptqSettings;

use crate::architecture::{Architecture, UnbatchedFamily};

#[derive(Debug)]
pub(crate) struct ModelSpec {
    pub architecture: Architecture,
    /// The family, if candle-transformers runs the model. The architecture then gives only the sizes and the
    /// tensors.
    pub unbatched: Option<UnbatchedFamily>,
    pub gptq: Option<GptqSettings>,
}

impl From<Architecture> for ModelSpec {
    fn from(architecture: Architecture) -> Self {
        Self { architecture, unbatched: None, gptq: None }
    }
}
