//! IBM's Granite, which is Llama with four constant multipliers, and its mixture of experts.

use serde_json::json;

use crate::families::config::ModelConfig;
use crate::families::description::{DenseBesideExperts, Description};
use crate::families::llama::llama;
use crate::families::names::ExpertNames;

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
    model.read_experts(config, ["num_experts_per_tok", "intermediate_size"], DenseBesideExperts::Absent)?;
    Ok(model)
}
