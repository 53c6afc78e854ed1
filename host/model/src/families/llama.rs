//! Llama and its near relatives: RMS norms, rope and a gated MLP.

use bulkhead_checkpoint::{Layout, unsupported};

use crate::architecture::Shape;
use crate::families::config::ModelConfig;
use crate::families::description::{Biases, Description, ModuleNames};
use crate::families::rope;

pub(super) const NAMES: ModuleNames = ModuleNames {
    base: "model.",
    embedding: "embed_tokens",
    layers: "layers",
    attention_norm: "input_layernorm",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    final_norm: "norm",
    output: "lm_head",
};

pub(crate) fn llama(config: &ModelConfig<'_>) -> Result<Description, String> {
    let biases = Biases { mlp: config.flag("mlp_bias", false)?, ..attention_biases(config)? };
    Ok(Description { biases, ..base_description(config, config.shape(None, 2048)?, None)? })
}

pub(super) fn mistral(config: &ModelConfig<'_>) -> Result<Description, String> {
    let shape = config.shape(None, 131_072)?;
    Ok(Description {
        sliding_windows: sliding_windows(config, shape, config.sliding_window_tokens(Some(4096))?, 0)?,
        ..base_description(config, shape, None)?
    })
}

pub(crate) fn qwen2(config: &ModelConfig<'_>) -> Result<Description, String> {
    Ok(Description { biases: Biases { qkv: true, ..Biases::default() }, ..qwen(config, None)? })
}

pub(crate) fn qwen3(config: &ModelConfig<'_>) -> Result<Description, String> {
    Ok(Description { has_head_norms: true, biases: attention_biases(config)?, ..qwen(config, Some(128))? })
}

pub(super) fn phi3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let shape = config.shape(None, 4096)?;
    Ok(Description {
        names: ModuleNames { qkv: &["self_attn.qkv_proj"], up: &["mlp.gate_up_proj"], ..NAMES },
        normalization: config.normalization("rms_norm_eps", 1e-5, false)?,
        sliding_windows: sliding_windows(config, shape, config.sliding_window_tokens(None)?, 0)?,
        ..base_description(config, shape, Some(1.0))?
    })
}

/// Llama with no option switched on, which the other families start from. If a family lets rope rotate only part of
/// each head, `default_rotary_fraction` is the part that it rotates by default.
pub(super) fn base_description(
    config: &ModelConfig<'_>,
    mut shape: Shape,
    default_rotary_fraction: Option<f32>,
) -> Result<Description, String> {
    Ok(Description {
        names: NAMES,
        rope: Some(rope::read(config, &mut shape, default_rotary_fraction)?),
        shape,
        normalization: config.normalization("rms_norm_eps", 1e-6, false)?,
        activation: config.activation("hidden_act", "silu")?,
        is_gated: true,
        has_parallel_residual: false,
        is_tied: config.flag("tie_word_embeddings", false)?,
        has_head_norms: false,
        biases: Biases::default(),
        sliding_windows: Vec::new(),
        score_scale: |dim, _| dim.sqrt().recip(),
        qk_layout: Layout::Plain,
        is_transposed: false,
    })
}

pub(super) fn attention_biases(config: &ModelConfig<'_>) -> Result<Biases, String> {
    let has_bias = config.flag("attention_bias", false)?;
    Ok(Biases { qkv: has_bias, attention_output: has_bias, ..Biases::default() })
}

fn qwen(config: &ModelConfig<'_>, head_dim: Option<usize>) -> Result<Description, String> {
    if !config.json["dual_chunk_attention_config"].is_null() {
        return Err("dual_chunk_attention_config is not supported".to_owned());
    }
    let shape = config.shape(head_dim, 32_768)?;
    let window_tokens = if config.flag("use_sliding_window", false)? {
        config.sliding_window_tokens(Some(4096))?
    } else {
        None
    };
    let sliding_windows =
        sliding_windows(config, shape, window_tokens, config.get("max_window_layers")?.unwrap_or(28))?;
    Ok(Description { sliding_windows, ..base_description(config, shape, None)? })
}

/// Gives each layer's window. The sliding layers are those that `layer_types` names, or else all from
/// `first_sliding` on.
fn sliding_windows(
    config: &ModelConfig<'_>,
    shape: Shape,
    window_tokens: Option<usize>,
    first_sliding: usize,
) -> Result<Vec<Option<usize>>, String> {
    const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
    let by_index =
        || (0..shape.layers).map(|layer| KINDS[usize::from(layer >= first_sliding)].to_owned()).collect();
    let kinds: Vec<String> = config.get("layer_types")?.unwrap_or_else(by_index);
    if kinds.len() != shape.layers {
        return Err(format!("layer_types has {} entries for {} layers", kinds.len(), shape.layers));
    }
    let window = |kind: &String| match KINDS.iter().position(|known| known == kind) {
        Some(index) => Ok([None, window_tokens][index]),
        None => Err(unsupported("the layer type", kind, KINDS)),
    };
    kinds.iter().map(window).collect()
}
