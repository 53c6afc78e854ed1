//! OpenAI's gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer.

use bulkhead_checkpoint::Layout;
use bulkhead_kernels::Activation;
use serde_json::json;

use crate::families::base::{attention_biases, base_description};
use crate::families::config::ModelConfig;
use crate::families::description::{Biases, DenseBesideExperts, Description};
use crate::families::names::{ExpertNames, STACKED_EXPERTS};

const EXPERTS: ExpertNames = ExpertNames {
    router: "mlp.router",
    up_layout: Layout::Interleaved { parts: 2, run_rows: 1 },
    is_transposed: true,
    ..STACKED_EXPERTS
};

pub(super) fn gpt_oss(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "attention_bias": true,
        "sliding_window": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000,
        "rope_parameters": { "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 },
    }));
    let mut model = Description {
        biases: Biases { mlp: true, ..attention_biases(config)? },
        has_sinks: true,
        activation: Activation::ClampedSwiglu {
            alpha: config.positive("swiglu_alpha", Some(1.702))?,
            limit: config.positive("swiglu_limit", Some(7.0))?,
        },
        ..base_description(config)?
    };
    model.names.experts = &[EXPERTS];
    model.read_sliding_layers(config, |index| index.is_multiple_of(2))?;
    model.read_experts(config, ["num_experts_per_tok", "intermediate_size"], DenseBesideExperts::Absent)?;
    Ok(model)
}
