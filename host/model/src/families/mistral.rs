//! Mistral, Ministral and Mixtral.

use serde_json::json;

use crate::families::base::base_description;
use crate::families::config::ModelConfig;
use crate::families::description::{DenseBesideExperts, Description};
use crate::families::names::{ExpertNames, STACKED_EXPERTS};
use crate::families::rope;

const MIXTRAL_EXPERTS: ExpertNames = ExpertNames::modules(
    "block_sparse_moe.gate",
    &["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"],
    "block_sparse_moe.experts.{}.w2",
);

pub(super) fn mistral(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({ "max_position_embeddings": 131_072, "sliding_window": 4096 }));
    let mut model = base_description(config)?;
    model.read_sliding_layers(config, |_| true)?;
    Ok(model)
}

pub(super) fn ministral3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": null,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16_384,
            "attention_factor": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }));
    let mut model = mistral(config)?;
    model.scoring.growth = rope::scale_growth(config)?;
    Ok(model)
}

pub(super) fn mixtral(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": null,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }));
    let mut model = mistral(config)?;
    model.names.experts = &[MIXTRAL_EXPERTS, STACKED_EXPERTS];
    model.read_experts(config, ["num_experts_per_tok", "intermediate_size"], DenseBesideExperts::Absent)?;
    Ok(model)
}
