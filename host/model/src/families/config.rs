//! Checked access to a model's settings. An error names the setting.

use bulkhead_checkpoint::{Settings, unsupported};
use bulkhead_kernels::{Activation, Heads, Normalization};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::families::description::Sizes;

/// These limits are far above any real model's sizes, and low enough that no product of sizes overflows.
pub(super) const MAX_WIDTH: usize = 1 << 20;
pub(super) const MAX_COUNT: usize = 1 << 10;
pub(super) const MAX_TOKENS: usize = u32::MAX as usize;

/// What `transformers` assumes for Llama when a config does not say.
pub(super) const DEFAULT_CONTEXT_TOKENS: usize = 2048;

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
pub(crate) struct ModelConfig<'a> {
    pub json: Value,
    pub has_tensor: &'a dyn Fn(&str) -> bool,
}

impl<'a> ModelConfig<'a> {
    pub(super) fn new(json: Value, has_tensor: &'a dyn Fn(&str) -> bool) -> Self {
        Self { json, has_tensor }
    }

    /// Fills in the settings that are absent. One that is null stays so, which often switches a feature off.
    pub(super) fn with_defaults(&self, mut defaults: Value) -> Self {
        // `rope_scaling` is the former name of `rope_parameters`.
        if !self.json["rope_scaling"].is_null() {
            defaults["rope_parameters"] = Value::Null;
        }
        for (name, value) in self.json.as_object().into_iter().flatten() {
            defaults[name] = value.clone();
        }
        Self::new(defaults, self.has_tensor)
    }

    pub(super) fn settings(&self) -> Settings<'_> {
        Settings { json: &self.json }
    }

    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        self.settings().get(name)
    }

    pub(super) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, String> {
        self.settings().require(name)
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> Result<bool, String> {
        self.settings().flag(name, default)
    }

    /// Whether the checkpoint has a module's weight, or a tensor of just this name.
    pub(super) fn has_module(&self, module: &str) -> bool {
        (self.has_tensor)(&format!("{module}.weight")) || (self.has_tensor)(module)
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

    pub(super) fn optional_positive(&self, name: &str) -> Result<Option<f32>, String> {
        self.get::<f32>(name)?.map(|_| self.positive(name, None)).transpose()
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

    /// Reads `sliding_window`, which is null, 0 or absent in a model without one.
    pub(super) fn window_tokens(&self) -> Result<Option<usize>, String> {
        Ok(self.get("sliding_window")?.filter(|&tokens| tokens > 0))
    }

    /// Reads a list that has an entry for each layer.
    pub(super) fn per_layer<T: DeserializeOwned>(
        &self,
        name: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>, String> {
        match self.get::<Vec<T>>(name)? {
            Some(list) if list.len() != layers => {
                Err(format!("{name} has {} entries for {layers} layers", list.len()))
            }
            list => Ok(list),
        }
    }

    /// The sizes, under the names that most families give them.
    pub(super) fn sizes(&self) -> Result<Sizes, String> {
        let hidden_width = self.even_size("hidden_size", None, MAX_WIDTH)?;
        let queries = self.size("num_attention_heads", None, MAX_COUNT)?;
        let kv = self.size("num_key_value_heads", Some(queries), MAX_COUNT)?;
        if !queries.is_multiple_of(kv) {
            return Err(format!("num_key_value_heads ({kv}) must divide num_attention_heads ({queries})"));
        }
        let dim = self.even_size("head_dim", Some(hidden_width / queries), MAX_COUNT)?;
        Ok(Sizes {
            hidden_width,
            mlp_width: self.even_size("intermediate_size", None, MAX_WIDTH)?,
            logits_len: self.size("vocab_size", None, MAX_WIDTH)?,
            layers: self.size("num_hidden_layers", None, MAX_COUNT)?,
            heads: Heads { queries, kv, dim, f32_keys: false, f32_values: false },
            context_tokens: self.size("max_position_embeddings", Some(DEFAULT_CONTEXT_TOKENS), MAX_TOKENS)?,
        })
    }
}
