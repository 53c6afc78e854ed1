//! IBM's Granite, which is Llama with four constant multipliers, and its mixture of experts.

use bulkhead_kernels::Heads;
use serde_json::json;

use crate::families::config::{MAX_WIDTH, ModelConfig};
use crate::families::description::{DenseBesideExperts, Description, MixerKind};
use crate::families::llama::llama;
use crate::families::names::{ExpertNames, MlpNames};

const EXPERTS: [ExpertNames; 2] = [
    ExpertNames::modules(
        "block_sparse_moe.router.layer",
        &["block_sparse_moe.input_linear"],
        "block_sparse_moe.output_linear",
    ),
    ExpertNames::tensors(
        "block_sparse_moe.router",
        &["block_sparse_moe.experts.gate_up_proj"],
        "block_sparse_moe.experts.down_proj",
    ),
];

pub(super) fn granite(config: &ModelConfig<'_>) -> Result<Description, String> {
    let multiplier = |name| config.positive(name, Some(1.0));
    let mut model = llama(config)?;
    model.scoring.scale = multiplier("attention_multiplier")?;
    model.logits_scale = multiplier("logits_scaling")?.recip();
    // Granite multiplies all that a layer adds to the hidden state. Holding that state divided by the same number
    // costs nothing, and gives the same results, because only norms read it.
    let residual = multiplier("residual_multiplier")?;
    model.embedding_scale = multiplier("embedding_multiplier")? / residual;
    model.normalization.epsilon /= residual * residual;
    Ok(model)
}

pub(super) fn granite_moe(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({ "num_experts": 8, "num_experts_per_tok": 2 }));
    let mut model = granite(config)?;
    model.names.experts = &EXPERTS;
    // Its routers often nearly tie. Keys or values in f16 tip some of those choices, which moves log-probabilities by
    // up to 0.24.
    model.sizes.heads = Heads { f32_keys: true, f32_values: true, ..model.sizes.heads };
    model.read_experts(config, ["num_experts_per_tok", "intermediate_size"], DenseBesideExperts::Absent)?;
    Ok(model)
}

/// Granite 4 has one `model_type` for all its models. These are the ones with neither Mamba layers nor experts.
pub(super) fn granite4(config: &ModelConfig<'_>) -> Result<Description, String> {
    let mut config = config.with_defaults(json!({ "shared_intermediate_size": 1024 }));
    config.json["intermediate_size"] = config.even_size("shared_intermediate_size", None, MAX_WIDTH)?.into();
    let mut model = granite(&config)?;
    model.names.mlp = MlpNames { up: &["shared_mlp.input_linear"], down: "shared_mlp.output_linear" };
    // Without this list, every layer would be a Mamba layer.
    config.require::<Vec<String>>("layer_types")?;
    model.read_layer_types(&config, ("attention", MixerKind::FULL), |_| false)?;
    if config.json["num_local_experts"] != 0 {
        return Err("num_local_experts is supported for this family only where it is 0".to_owned());
    }
    if config.json["position_embedding_type"] != "rope" {
        return Err("position_embedding_type is supported only where it is rope".to_owned());
    }
    Ok(model)
}
