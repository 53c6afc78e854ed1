//! GPT-2 and its descendants: layer norms, biases and a plain MLP.

use bulkhead_checkpoint::Layout;
use bulkhead_kernels::Heads;

use crate::families::base::with_ropes;
use crate::families::config::{MAX_COUNT, MAX_WIDTH, ModelConfig};
use crate::families::description::{Biases, Description, Sizes};
use crate::families::names::{MlpNames, ModuleNames, NAMES};
use crate::families::rope;

const BIASES: Biases = Biases { qkv: true, attention_output: true, mlp: true, output: false };

/// Phi-1, Phi-1.5 and Phi-2, where attention and the MLP read the same norm.
pub(super) fn phi(config: &ModelConfig<'_>) -> Result<Description, String> {
    config.refuse_flag("qk_layernorm", true)?;
    let mut sizes = config.sizes()?;
    // Phi-2 is known for scores too large for 16 bits.
    sizes.heads.f32_keys = true;
    let rope = rope::read(config, &mut sizes, Some(0.5))?;
    Ok(Description {
        names: ModuleNames {
            attention_output: "self_attn.dense",
            mlp_norm: "input_layernorm",
            mlp: MlpNames { up: &["mlp.fc1"], down: "mlp.fc2" },
            final_norm: "final_layernorm",
            ..NAMES
        },
        normalization: config.normalization("layer_norm_eps", 1e-5, true)?,
        activation: config.activation("hidden_act", "gelu_new")?,
        is_gated: false,
        has_parallel_residual: true,
        biases: Biases { output: true, ..BIASES },
        ..with_ropes(config, sizes, vec![rope])?
    })
}

pub(super) fn neox(config: &ModelConfig<'_>) -> Result<Description, String> {
    let (mut sizes, has_bias) = (config.sizes()?, config.flag("attention_bias", true)?);
    // Keys in f16 move Pythia's log-probabilities by up to 0.5.
    sizes.heads = Heads { kv: sizes.heads.queries, f32_keys: true, ..sizes.heads };
    let rope = rope::read(config, &mut sizes, Some(0.25))?;
    Ok(Description {
        names: ModuleNames {
            bases: &["gpt_neox.", ""],
            embedding: "embed_in",
            qkv: &["attention.query_key_value"],
            attention_output: "attention.dense",
            mlp: MlpNames { up: &["mlp.dense_h_to_4h"], down: "mlp.dense_4h_to_h" },
            final_norm: "final_layer_norm",
            outputs: &["embed_out", "lm_head"],
            ..NAMES
        },
        normalization: config.normalization("layer_norm_eps", 1e-5, true)?,
        activation: config.activation("hidden_act", "gelu")?,
        is_gated: false,
        has_parallel_residual: config.flag("use_parallel_residual", true)?,
        biases: Biases { qkv: has_bias, attention_output: has_bias, ..BIASES },
        qk_layout: Layout::Interleaved { parts: 3, run_rows: sizes.heads.dim },
        ..with_ropes(config, sizes, vec![rope])?
    })
}

pub(super) fn gpt2(config: &ModelConfig<'_>) -> Result<Description, String> {
    config.refuse_flag("add_cross_attention", true)?;
    let (hidden_width, count) =
        (config.even_size("n_embd", Some(768), MAX_WIDTH)?, config.size("n_head", Some(12), MAX_COUNT)?);
    if !hidden_width.is_multiple_of(2 * count) {
        return Err(format!("n_embd ({hidden_width}) must be an even multiple of n_head ({count})"));
    }
    let sizes = Sizes {
        hidden_width,
        mlp_width: config.even_size("n_inner", Some(4 * hidden_width), MAX_WIDTH)?,
        logits_len: config.size("vocab_size", Some(50_257), MAX_WIDTH)?,
        layers: config.size("n_layer", Some(12), MAX_COUNT)?,
        heads: Heads {
            queries: count,
            kv: count,
            dim: hidden_width / count,
            f32_keys: false,
            f32_values: false,
        },
        context_tokens: config.size("n_positions", Some(1024), MAX_WIDTH)?,
    };
    let mut model = Description {
        names: ModuleNames {
            bases: &["transformer.", ""],
            embedding: "wte",
            layers: "h",
            mixer_norm: "ln_1",
            qkv: &["attn.c_attn"],
            attention_output: "attn.c_proj",
            mlp_norm: "ln_2",
            mlp: MlpNames { up: &["mlp.c_fc"], down: "mlp.c_proj" },
            final_norm: "ln_f",
            ..NAMES
        },
        normalization: config.normalization("layer_norm_epsilon", 1e-5, true)?,
        activation: config.activation("activation_function", "gelu_new")?,
        is_gated: false,
        is_tied: config.flag("tie_word_embeddings", true)?,
        biases: BIASES,
        divides_scores_by_depth: config.flag("scale_attn_by_inverse_layer_idx", false)?,
        is_transposed: true,
        ..with_ropes(config, sizes, Vec::new())?
    };
    if !config.flag("scale_attn_weights", true)? {
        model.scoring.scale = 1.0;
    }
    Ok(model)
}
