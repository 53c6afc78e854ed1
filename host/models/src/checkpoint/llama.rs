//! The Llama family's `config.json` and tensor names.

use bulkhead_kernels::Heads;
use serde::Deserialize;

use crate::decoder::{Architecture, Layer, Weights};

/// Far above any real model's, and low enough that no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 10;

/// Absent fields take the defaults of `transformers`.
#[derive(Deserialize)]
pub(super) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    rope_interleaved: Option<bool>,
    /// The settings of rope are here from `transformers` 5 on; before, at the top and in `rope_scaling`.
    rope_parameters: Option<Rope>,
    rope_scaling: Option<Rope>,
    #[serde(flatten)]
    top_level_rope: Rope,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_rope_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
}

impl Config {
    pub(super) fn describe(&self) -> Result<Architecture, String> {
        self.refuse_variants()?;
        let hidden = even("hidden_size", self.hidden_size, MAX_WIDTH)?;
        let mlp = even("intermediate_size", self.intermediate_size, MAX_WIDTH)?;
        let vocabulary = within("vocab_size", self.vocab_size, MAX_WIDTH)?;
        let heads = self.heads()?;
        let (q, kv) = (heads.queries * heads.dim, heads.kv * heads.dim);

        let mut weights = Weights::default();
        let embedding = weights.matrix([("model.embed_tokens.weight".to_owned(), vocabulary)], hidden);
        let layers = (0..within("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?).map(|layer| {
            let name = |name: &str| format!("model.layers.{layer}.{name}.weight");
            let part = |tensor, rows| (name(tensor), rows);
            Layer {
                attention_norm: weights.vector(name("input_layernorm"), hidden),
                qkv: weights.matrix(
                    [part("self_attn.q_proj", q), part("self_attn.k_proj", kv), part("self_attn.v_proj", kv)],
                    hidden,
                ),
                attention_output: weights.matrix([part("self_attn.o_proj", hidden)], q),
                mlp_norm: weights.vector(name("post_attention_layernorm"), hidden),
                gate_up: weights.matrix([part("mlp.gate_proj", mlp), part("mlp.up_proj", mlp)], hidden),
                down: weights.matrix([part("mlp.down_proj", hidden)], mlp),
            }
        });
        let layers = layers.collect();
        let final_norm = weights.vector("model.norm.weight".to_owned(), hidden);
        let output = match self.tie_word_embeddings {
            Some(true) => embedding,
            _ => weights.matrix([("lm_head.weight".to_owned(), vocabulary)], hidden),
        };

        let theta =
            positive("rope_theta", self.ropes().find_map(|rope| rope.rope_theta).unwrap_or(10_000.0))?;
        Ok(Architecture {
            hidden_width: hidden,
            mlp_width: mlp,
            logits_len: vocabulary,
            heads,
            norm_epsilon: positive("rms_norm_eps", self.rms_norm_eps.unwrap_or(1e-6))?,
            rope_frequencies: (0..heads.dim)
                .step_by(2)
                .map(|i| theta.powf(i as f32 / heads.dim as f32).recip())
                .collect(),
            embedding,
            layers,
            final_norm,
            output,
            weights,
        })
    }

    fn heads(&self) -> Result<Heads, String> {
        let queries = within("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = within("num_key_value_heads", self.num_key_value_heads.unwrap_or(queries), MAX_COUNT)?;
        if !queries.is_multiple_of(kv) {
            return Err(format!("num_key_value_heads ({kv}) must divide num_attention_heads ({queries})"));
        }
        Ok(Heads {
            queries,
            kv,
            dim: even("head_dim", self.head_dim.unwrap_or(self.hidden_size / queries), MAX_COUNT)?,
        })
    }

    /// Ignoring any of these would give fluent text from the wrong model.
    fn refuse_variants(&self) -> Result<(), String> {
        let switches = [
            ("attention_bias", self.attention_bias),
            ("mlp_bias", self.mlp_bias),
            ("rope_interleaved", self.rope_interleaved),
        ];
        if let Some((name, _)) = switches.iter().find(|(_, value)| *value == Some(true)) {
            return Err(format!("{name} is not supported"));
        }
        if let Some(activation) = self.hidden_act.as_deref().filter(|&name| name != "silu" && name != "swish")
        {
            return Err(format!("hidden_act {activation:?} is not supported; the supported one is \"silu\""));
        }
        for rope in self.ropes() {
            if let Some(kind) =
                rope.rope_type.as_ref().or(rope.older_rope_type.as_ref()).filter(|&kind| kind != "default")
            {
                return Err(format!(
                    "rope scaling of type {kind:?} is not supported; the supported one is \"default\""
                ));
            }
            if let Some(factor) = rope.partial_rotary_factor.filter(|&factor| factor != 1.0) {
                return Err(format!("partial_rotary_factor {factor} is not supported"));
            }
        }
        Ok(())
    }

    fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.rope_parameters.iter().chain(&self.rope_scaling).chain([&self.top_level_rope])
    }
}

fn within(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if (1..=max).contains(&value) {
        Ok(value)
    } else {
        Err(format!("{name} must be from 1 to {max}, and is {value}"))
    }
}

fn even(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if value.is_multiple_of(2) {
        within(name, value, max)
    } else {
        Err(format!("{name} must be even, and is {value}"))
    }
}

fn positive(name: &str, value: f32) -> Result<f32, String> {
    if value > 0.0 && value.is_finite() {
        Ok(value)
    } else {
        Err(format!("{name} must be positive, and is {value}"))
    }
}
