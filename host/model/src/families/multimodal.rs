//! Checkpoints that hold a text model beside encoders for images or sound. Only the text model is loaded.

use serde_json::{Map, Value};

use crate::families::config::ModelConfig;

/// A kind of checkpoint whose text model, given text alone, gives the same results as the whole.
pub(super) struct Multimodal {
    pub model_type: &'static str,
    pub class: &'static str,
    /// The `model_type` of the text model, if its settings do not say.
    text_type: &'static str,
    is_tied_by_default: bool,
}

pub(super) const MULTIMODAL: [Multimodal; 8] = [
    Multimodal::new("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", true),
    Multimodal::new("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", true),
    Multimodal::new("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", true),
    Multimodal::new("lfm2_vl", "Lfm2VlForConditionalGeneration", "lfm2", true),
    Multimodal::new("mistral3", "Mistral3ForConditionalGeneration", "mistral", true),
    Multimodal::new("qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text", false),
    Multimodal::new("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", false),
    Multimodal::new("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", false),
];

impl Multimodal {
    const fn new(
        model_type: &'static str,
        class: &'static str,
        text_type: &'static str,
        is_tied_by_default: bool,
    ) -> Self {
        Self { model_type, class, text_type, is_tied_by_default }
    }

    /// The settings that the text model would have as a checkpoint of its own.
    pub(super) fn text_config<'a>(&self, config: &ModelConfig<'a>) -> Result<ModelConfig<'a>, String> {
        let mut settings: Map<String, Value> = config.require("text_config")?;
        settings.entry("model_type").or_insert(self.text_type.into());
        let mut text = ModelConfig::new(settings.into(), config.has_tensor);
        // Versions of `transformers` differ in which of the two places they say this in.
        let said = [config.get::<bool>("tie_word_embeddings")?, text.get("tie_word_embeddings")?];
        let is_tied = said.into_iter().flatten().max().unwrap_or(self.is_tied_by_default);
        text.json["tie_word_embeddings"] = is_tied.into();
        Ok(text)
    }
}
