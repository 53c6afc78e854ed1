//! The families that GGUF files come in, read from the header's settings.

use std::collections::HashSet;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, Layout, unsupported};
use serde_json::{Value, json};

use crate::architecture::Architecture;
use crate::families::build::build;
use crate::families::config::ModelConfig;
use crate::families::description::Description;
use crate::families::names::{self, MlpNames, ModuleNames};
use crate::families::{llama, qwen};

type Describe = fn(&ModelConfig<'_>) -> Result<Description, String>;

/// By `general.architecture`. Mistral's files call themselves `llama`.
const FAMILIES: [(&str, Describe); 3] =
    [("llama", llama::llama), ("qwen2", qwen::qwen2), ("qwen3", qwen::qwen3)];

const NAMES: ModuleNames = ModuleNames {
    bases: &[""],
    embedding: "token_embd",
    layers: "blk",
    mixer_norm: "attn_norm",
    qkv: &["attn_q", "attn_k", "attn_v"],
    head_norms: ["attn_q_norm", "attn_k_norm"],
    attention_output: "attn_output",
    mlp_norm: "ffn_norm",
    mlp: MlpNames { up: &["ffn_gate", "ffn_up"], down: "ffn_down" },
    final_norm: "output_norm",
    outputs: &["output"],
    ..names::NAMES
};

/// Llama 3's rope scaling, as a divisor for each frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

pub(crate) fn describe(header: &Header) -> Result<Architecture, Error> {
    architecture(header).map_err(|cause| Error::in_file(&header.path, cause))
}

fn architecture(header: &Header) -> Result<Architecture, String> {
    let name = header.settings["general.architecture"].as_str().ok_or("general.architecture is missing")?;
    let family = FAMILIES.iter().find(|family| family.0 == name);
    let (_, describe) =
        family.ok_or_else(|| unsupported("the GGUF architecture", name, FAMILIES.map(|family| family.0)))?;
    let setting = |key: &str| &header.settings[format!("{name}.{key}")];
    if setting("expert_count").as_u64() > Some(0) {
        return Err("a mixture of experts is not supported".to_owned());
    }
    let unread = [
        ("attention.sliding_window", json!(0)),
        ("attention.scale", json!(0.0)),
        ("attention.causal", json!(true)),
        ("rope.scaling.attn_factor", json!(1.0)),
    ];
    if let Some((key, off)) = unread.iter().find(|(key, off)| !setting(key).is_null() && setting(key) != off)
    {
        return Err(format!("{name}.{key} is supported only where it is {off}"));
    }
    let (json, has_tensor) = (as_config(header, setting), |name: &str| header.tensor_shape(name).is_some());
    let config = ModelConfig::new(json, &has_tensor);
    let mut description = Description { names: NAMES, ..describe(&config)? };

    let dim = description.sizes.heads.dim;
    for key in ["rope.dimension_count", "attention.value_length"] {
        if !setting(key).is_null() && setting(key) != dim {
            return Err(format!("{name}.{key} is supported only where it is the size of a head, {dim}"));
        }
    }
    if name == "llama" {
        description.qk_layout = Layout::InterleavedRope(dim);
    }
    if let Some(rope) = description.ropes.first_mut().filter(|_| header.tensor_shape(ROPE_DIVISORS).is_some())
    {
        rope.frequencies
            .iter_mut()
            .zip(rope_divisors(header, dim / 2)?)
            .for_each(|(frequency, by)| *frequency /= by);
    }
    let architecture = build(description, &config);
    check_all_are_used(header, &architecture).map(|()| architecture)
}

/// The `config.json` that the model would have as a folder.
fn as_config<'a>(header: &Header, setting: impl Fn(&str) -> &'a Value) -> Value {
    let (width, heads) = (setting("embedding_length"), setting("attention.head_count"));
    let head_dim = width.as_u64().zip(heads.as_u64()).and_then(|(width, heads)| width.checked_div(heads));
    let factor = setting("rope.scaling.factor")
        .as_f64()
        .or(setting("rope.scale_linear").as_f64())
        .filter(|&by| by != 0.0);
    let scaling =
        setting("rope.scaling.type").as_str().or(factor.map(|_| "linear")).filter(|&kind| kind != "none");
    json!({
        "vocab_size": header.tensor_shape("token_embd.weight").map(|shape| shape[0]),
        "hidden_size": width,
        "intermediate_size": setting("feed_forward_length"),
        "num_hidden_layers": setting("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("attention.head_count_kv"),
        "head_dim": setting("attention.key_length").as_u64().or(head_dim),
        "max_position_embeddings": setting("context_length"),
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"rope_theta": setting("rope.freq_base"), "rope_type": scaling, "factor": factor},
        "tie_word_embeddings": header.tensor_shape("output.weight").is_none(),
        "attention_bias": header.tensor_shape("blk.0.attn_output.bias").is_some(),
        "mlp_bias": header.tensor_shape("blk.0.ffn_down.bias").is_some(),
    })
}

fn rope_divisors(header: &Header, len: usize) -> Result<Vec<f32>, String> {
    let divisors = header.read_vector(ROPE_DIVISORS, len).map_err(|cause| cause.to_string())?;
    let positive = divisors.filter(|divisors| divisors.iter().all(|&divisor| divisor > 0.0));
    positive.ok_or_else(|| format!("the tensor {ROPE_DIVISORS} must be {len} positive numbers in F32"))
}

/// Converters write only the tensors that a model needs, so an unused tensor means a variant that is not
/// implemented.
fn check_all_are_used(header: &Header, architecture: &Architecture) -> Result<(), String> {
    let weights = &architecture.weights;
    let tensors = weights.matrices.iter().chain(weights.vectors.iter().map(|vector| &vector.fused));
    let used: HashSet<_> = tensors.flat_map(|fused| &fused.parts).map(|part| part.name.as_str()).collect();
    match header.tensor_names().filter(|name| *name != ROPE_DIVISORS && !used.contains(name)).min() {
        Some(name) => Err(format!("the tensor {name} is not supported in this architecture")),
        None => Ok(()),
    }
}
