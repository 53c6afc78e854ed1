//! Llama and its nearest relatives.

use serde_json::json;

use crate::families::base::{attention_biases, base_description, with_ropes};
use crate::families::config::{MAX_COUNT, ModelConfig};
use crate::families::description::{Biases, Description};
use crate::families::names::{MlpNames, ModuleNames, NAMES};
use crate::families::rope;

pub(super) fn llama(config: &ModelConfig<'_>) -> Result<Description, String> {
    let biases = Biases { mlp: config.flag("mlp_bias", false)?, ..attention_biases(config)? };
    Ok(Description { biases, ..base_description(config)? })
}

/// Llama with no rope in every fourth layer.
pub(super) fn smollm3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    }));
    let mut model = llama(config)?;
    let interval = config.size("no_rope_layer_interval", Some(4), MAX_COUNT)?;
    // Despite its name, this list has a 1 for each layer that has rope.
    let listed = config.per_layer::<u8>("no_rope_layers", model.layers.len())?;
    let lacks_rope =
        |index: usize| listed.as_ref().map_or((index + 1).is_multiple_of(interval), |list| list[index] == 0);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.rope.take_if(|_| lacks_rope(index));
    }
    model.read_sliding_layers(config, lacks_rope)?;
    if !config.flag("use_sliding_window", false)? {
        model.window_tokens = None;
    }
    Ok(model)
}

pub(super) fn phi3(config: &ModelConfig<'_>) -> Result<Description, String> {
    let config = &config.with_defaults(json!({ "max_position_embeddings": 4096, "rms_norm_eps": 1e-5 }));
    let mut sizes = config.sizes()?;
    let rope = rope::read(config, &mut sizes, Some(1.0))?;
    let mut model = with_ropes(config, sizes, vec![rope])?;
    let mlp = MlpNames { up: &["mlp.gate_up_proj"], ..NAMES.mlp };
    model.names = ModuleNames { qkv: &["self_attn.qkv_proj"], mlp, ..NAMES };
    model.read_sliding_layers(config, |_| true)?;
    Ok(model)
}
