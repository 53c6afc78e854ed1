//! Names a layer's tensors and adds them to the list of weights.

use bulkhead_checkpoint::TensorPart;

use crate::architecture::{CacheLayout, KvLayout};
use crate::families::config::ModelConfig;
use crate::families::description::Description;
use crate::weights::{Conversion, Linear, Norm, VectorId, Weights};

pub(super) struct Builder<'a> {
    pub description: &'a Description,
    pub config: &'a ModelConfig<'a>,
    pub weights: Weights,
    pub cache: CacheLayout,
    /// The layer that is being built, which the methods below name modules of.
    pub layer_index: usize,
    base: &'static str,
}

impl<'a> Builder<'a> {
    pub(super) fn new(description: &'a Description, config: &'a ModelConfig<'a>) -> Self {
        let (names, heads) = (description.names, description.sizes.heads);
        let has_base = |base: &&&str| config.has_module(&format!("{base}{}", names.final_norm));
        let cache = CacheLayout {
            sliding: KvLayout { heads: description.sliding_heads.unwrap_or(heads), layers: 0 },
            window_tokens: description
                .window_tokens
                .unwrap_or(usize::MAX)
                .min(description.sizes.context_tokens),
            ..CacheLayout::full_attention(heads, 0)
        };
        let base = names.bases.iter().find(has_base).unwrap_or(&names.bases[0]);
        Self { description, config, weights: Weights::default(), cache, layer_index: 0, base }
    }

    /// The full name of a module that belongs to no layer.
    pub(super) fn model_name(&self, module: &str) -> String {
        format!("{}{module}", self.base)
    }

    pub(super) fn name(&self, module: &str) -> String {
        format!("{}{}.{}.{module}", self.base, self.description.names.layers, self.layer_index)
    }

    pub(super) fn part(&self, module: &str, rows: usize) -> TensorPart {
        TensorPart {
            is_transposed: self.description.is_transposed,
            ..TensorPart::new(self.name(module), rows)
        }
    }

    pub(super) fn linear(&mut self, module: &str, [rows, columns]: [usize; 2], has_bias: bool) -> Linear {
        self.weights.linear(&[self.part(module, rows)], columns, has_bias)
    }

    /// A norm over the hidden state.
    pub(super) fn norm(&mut self, module: &str) -> Norm {
        let Description { sizes, normalization, norm_offset: offset, .. } = *self.description;
        let conversion = Conversion::Affine { scale: 1.0, offset };
        self.weights.norm(self.name(module), sizes.hidden_width, normalization.subtracts_mean, conversion)
    }

    /// A vector whose name is complete.
    pub(super) fn tensor(&mut self, name: &str, len: usize, conversion: Conversion) -> VectorId {
        self.weights.vector(&[TensorPart::new(self.name(name), len)], "", 1, conversion)
    }
}
