//! Checked access to a model's settings. An error names the setting.

use std::ops::Deref;

use bulkhead_checkpoint::{Settings, unsupported};
use bulkhead_kernels::{Activation, Heads, Normalization};
use serde_json::Value;

use crate::architecture::Shape;

/// These limits are far above any real model's sizes, and low enough that no product of sizes overflows.
pub(super) const MAX_WIDTH: usize = 1 << 20;
pub(super) const MAX_COUNT: usize = 1 << 10;
pub(super) const MAX_TOKENS: usize = u32::MAX as usize;

const ACTIVATIONS: [(&str, Activation); 7] = [
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
];

/// A model's `config.json`. A setting that is absent or null takes the default that `transformers` gives it.
#[derive(Clone, Copy)]
pub(crate) struct ModelConfig<'a> {
    settings: Settings<'a>,
    pub has_tensor: &'a dyn Fn(&str) -> bool,
}

impl<'a> Deref for ModelConfig<'a> {
    type Target = Settings<'a>;

    fn deref(&self) -> &Settings<'a> {
        &self.settings
    }
}

impl<'a> ModelConfig<'a> {
    pub(super) fn new(json: &'a Value, has_tensor: &'a dyn Fn(&str) -> bool) -> Self {
        Self { settings: Settings { json }, has_tensor }
    }

    /// Fails if a flag has this value, which would ask for a variant that is not implemented. Ignoring the flag
    /// would give fluent text from the wrong model.
    pub(crate) fn refuse_flag(&self, name: &str, value: bool) -> Result<(), String> {
        match self.flag(name, !value)? == value {
            true => Err(format!("{name} is {value}, which is not supported for this family")),
            false => Ok(()),
        }
    }

    pub(super) fn size(&self, name: &str, default: Option<usize>, max: usize) -> Result<usize, String> {
        match self.get(name)?.or(default).ok_or_else(|| format!("{name} is missing"))? {
            size if (1..=max).contains(&size) => Ok(size),
            size => Err(format!("{name} must be from 1 to {max}, and is {size}")),
        }
    }

    pub(super) fn even_size(&self, name: &str, default: Option<usize>, max: usize) -> Result<usize, String> {
        match self.size(name, default, max)? {
            size if size.is_multiple_of(2) => Ok(size),
            size => Err(format!("{name} must be even, and is {size}")),
        }
    }

    pub(super) fn positive(&self, name: &str, default: Option<f32>) -> Result<f32, String> {
        match self.get(name)?.or(default).ok_or_else(|| format!("{name} is missing"))? {
            value if value > 0.0 && value.is_finite() => Ok(value),
            value => Err(format!("{name} must be positive, and is {value}")),
        }
    }

    pub(super) fn normalization(
        &self,
        epsilon: &str,
        default: f32,
        subtracts_mean: bool,
    ) -> Result<Normalization, String> {
        Ok(Normalization { subtracts_mean, epsilon: self.positive(epsilon, Some(default))? })
    }

    pub(super) fn activation(&self, name: &str, default: &str) -> Result<Activation, String> {
        let given = self.get(name)?.unwrap_or_else(|| default.to_owned());
        let found = ACTIVATIONS.iter().find(|(known, _)| *known == given);
        found
            .map(|(_, function)| *function)
            .ok_or_else(|| unsupported(name, &given, ACTIVATIONS.map(|known| known.0)))
    }

    /// Reads `sliding_window`. Unlike other settings, null switches the window off and does not mean the default.
    pub(super) fn sliding_window_tokens(&self, if_absent: Option<usize>) -> Result<Option<usize>, String> {
        match self.json.get("sliding_window") {
            None => Ok(if_absent),
            Some(Value::Null) => Ok(None),
            Some(_) => self.size("sliding_window", None, usize::MAX).map(Some),
        }
    }

    /// The sizes, under the names that most families give them.
    pub(super) fn shape(&self, head_dim: Option<usize>, context_tokens: usize) -> Result<Shape, String> {
        let hidden_width = self.even_size("hidden_size", None, MAX_WIDTH)?;
        let queries = self.size("num_attention_heads", None, MAX_COUNT)?;
        let kv = self.size("num_key_value_heads", Some(queries), MAX_COUNT)?;
        if !queries.is_multiple_of(kv) {
            return Err(format!("num_key_value_heads ({kv}) must divide num_attention_heads ({queries})"));
        }
        let dim = self.even_size("head_dim", head_dim.or(Some(hidden_width / queries)), MAX_COUNT)?;
        Ok(Shape {
            hidden_width,
            mlp_width: self.even_size("intermediate_size", None, MAX_WIDTH)?,
            logits_len: self.size("vocab_size", None, MAX_WIDTH)?,
            layers: self.size("num_hidden_layers", None, MAX_COUNT)?,
            heads: Heads { queries, kv, dim, f32_keys: false },
            context_tokens: self.size("max_position_embeddings", Some(context_tokens), MAX_TOKENS)?,
        })
    }
}
