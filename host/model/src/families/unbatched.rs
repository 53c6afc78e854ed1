//! The families that candle-transformers runs, as far as its code matches that of `transformers`.

use bulkhead_kernels::Activation;
use serde_json::{Value, json};

use crate::architecture::UnbatchedFamily;
use crate::families::config::ModelConfig;
use crate::families::description::{Biases, Description, ModuleNames};
use crate::families::llama::{self, attention_biases, base_description};
use crate::families::rope;
use crate::families::spec::ModelSpec;

/// candle computes a table of rotations for the whole context, whatever the checkpoint's size.
const MAX_CONTEXT_TOKENS: usize = 1 << 15;

pub(super) fn gemma2(config: &ModelConfig<'_>) -> Result<ModelSpec, String> {
    config.refuse_flag("use_bidirectional_attention", true)?;
    let mut description = Description {
        activation: config.activation("hidden_activation", "gelu_pytorch_tanh")?,
        biases: attention_biases(config)?,
        ..base_description(config, config.shape(Some(256), 8192)?, None)?
    };
    let (shape, scalar) = (description.shape, config.get("query_pre_attn_scalar")?.unwrap_or(256));
    if scalar != shape.heads.dim {
        return Err(format!("query_pre_attn_scalar ({scalar}) is supported only where it equals head_dim"));
    }
    let mut settings = candle_settings(config, &mut description, Some(4096))?;
    settings["query_pre_attn_scalar"] = scalar.into();
    for (name, default) in [("final_logit_softcapping", 30.0), ("attn_logit_softcapping", 50.0)] {
        if config.json.get(name) != Some(&Value::Null) {
            settings[name] = config.positive(name, Some(default))?.into();
        }
    }

    let mut architecture = description.build(config);
    for layer in 0..shape.layers {
        for norm in ["pre_feedforward_layernorm", "post_feedforward_layernorm"] {
            architecture.weights.norm(format!("model.layers.{layer}.{norm}"), shape.hidden_width, false);
        }
    }
    Ok(ModelSpec { unbatched: Some(UnbatchedFamily::Gemma2(settings)), ..architecture.into() })
}

pub(super) fn starcoder2(config: &ModelConfig<'_>) -> Result<ModelSpec, String> {
    let has_bias = config.flag("use_bias", true)?;
    let mut description = Description {
        names: ModuleNames { up: &["mlp.c_fc"], down: "mlp.c_proj", ..llama::NAMES },
        normalization: config.normalization("norm_epsilon", 1e-5, true)?,
        activation: config.activation("hidden_act", "gelu_pytorch_tanh")?,
        is_gated: false,
        biases: Biases { qkv: has_bias, attention_output: has_bias, mlp: has_bias, output: false },
        ..base_description(config, config.shape(None, 4096)?, None)?
    };
    let settings = candle_settings(config, &mut description, None)?;
    Ok(ModelSpec {
        unbatched: Some(UnbatchedFamily::StarCoder2(settings)),
        ..description.build(config).into()
    })
}

/// The checked settings, under the names that candle's models read. Those models always tie the output layer, know
/// only plain rope, and do not slide a window as `transformers` does. So the context ends where the window would
/// begin to matter.
fn candle_settings(
    config: &ModelConfig<'_>,
    description: &mut Description,
    default_window_tokens: Option<usize>,
) -> Result<Value, String> {
    config.refuse_flag("tie_word_embeddings", false)?;
    description.is_tied = true;
    let shape = &mut description.shape;
    let window_tokens = config.sliding_window_tokens(default_window_tokens)?.unwrap_or(usize::MAX);
    shape.context_tokens = shape.context_tokens.min(window_tokens).min(MAX_CONTEXT_TOKENS);
    let activation = match description.activation {
        Activation::Silu => "silu",
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_pytorch_tanh",
        Activation::Relu => "relu",
    };
    Ok(json!({
        "vocab_size": shape.logits_len,
        "hidden_size": shape.hidden_width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads.queries,
        "num_key_value_heads": shape.heads.kv,
        "head_dim": shape.heads.dim,
        "max_position_embeddings": shape.context_tokens,
        "rope_theta": rope::plain_theta(config)?,
        "hidden_act": activation,
        "hidden_activation": activation,
        "rms_norm_eps": description.normalization.epsilon,
        "norm_epsilon": description.normalization.epsilon,
        "attention_bias": description.biases.qkv,
        "use_bias": description.biases.qkv,
    }))
}
