//! The families of models, each a function from its `config.json` to an [`Architecture`].

mod config;
mod description;
pub(crate) mod gguf;
mod gpt;
mod llama;
mod rope;
pub(crate) mod spec;
mod t5;
mod unbatched;

use std::num::NonZeroU32;
use std::path::Path;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, Quantization, files, unsupported};
use serde::Deserialize;
use serde_json::Value;

use crate::architecture::Architecture;
use crate::families::config::ModelConfig;
use crate::families::spec::ModelSpec;

/// What `transformers` assumes when a config does not say.
const DEFAULT_CONTEXT_TOKENS: usize = 2048;

type Describe = fn(&ModelConfig<'_>) -> Result<ModelSpec, String>;

/// Each `model_type`, with the class that generates text.
const FAMILIES: [(&str, &str, Describe); 11] = [
    ("llama", "LlamaForCausalLM", |config| Ok(llama::llama(config)?.build(config).into())),
    ("mistral", "MistralForCausalLM", |config| Ok(llama::mistral(config)?.build(config).into())),
    ("qwen2", "Qwen2ForCausalLM", |config| Ok(llama::qwen2(config)?.build(config).into())),
    ("qwen3", "Qwen3ForCausalLM", |config| Ok(llama::qwen3(config)?.build(config).into())),
    ("phi3", "Phi3ForCausalLM", |config| Ok(llama::phi3(config)?.build(config).into())),
    ("phi", "PhiForCausalLM", |config| Ok(gpt::phi(config)?.build(config).into())),
    ("gpt_neox", "GPTNeoXForCausalLM", |config| Ok(gpt::neox(config)?.build(config).into())),
    ("gpt2", "GPT2LMHeadModel", |config| Ok(gpt::gpt2(config)?.build(config).into())),
    ("t5", "T5ForConditionalGeneration", |config| Ok(t5::t5(config)?.into())),
    ("gemma2", "Gemma2ForCausalLM", unbatched::gemma2),
    ("starcoder2", "Starcoder2ForCausalLM", unbatched::starcoder2),
];

/// Refuses a `config.json` that no family can run. It needs none of the weights.
pub fn check_config(path: &Path) -> Result<(), Error> {
    describe(path, &|_| false).map(drop)
}

/// The context of a folder or a GGUF file that could not be opened as a [`Checkpoint`](crate::Checkpoint).
/// A folder needs no weights and no supported family, because a model that cannot run can still tokenize.
pub fn context_tokens(path: &Path) -> Result<usize, Error> {
    #[derive(Deserialize)]
    struct AnyFamily {
        max_position_embeddings: Option<NonZeroU32>,
    }

    if path.is_file() {
        return Ok(gguf::describe(&Header::read(path)?)?.shape.context_tokens);
    }
    let path = path.join(files::CONFIG);
    if let Ok(spec) = describe(&path, &|_| false) {
        return Ok(spec.architecture.shape.context_tokens);
    }
    let AnyFamily { max_position_embeddings } = files::read_json(&path)?;
    Ok(max_position_embeddings.map_or(DEFAULT_CONTEXT_TOKENS, |tokens| tokens.get() as usize))
}

/// Reads `config.json` as its family does. `has_tensor` settles what only the weights can tell,
/// such as whether their names have a prefix.
pub(crate) fn describe(path: &Path, has_tensor: &dyn Fn(&str) -> bool) -> Result<ModelSpec, Error> {
    let json: Value = files::read_json(path)?;
    let mut spec =
        describe_config(&ModelConfig::new(&json, has_tensor)).map_err(|cause| Error::in_file(path, cause))?;
    let Architecture { encoder, shape, .. } = &mut spec.architecture;
    if let Some(encoder) = encoder {
        let path = path.with_file_name(files::GENERATION_CONFIG);
        let json = files::read_optional_json(&path)?;
        let token = t5::start_token(&ModelConfig::new(&json, has_tensor), shape.logits_len);
        encoder.start_token =
            token.map_err(|cause| Error::in_file(&path, cause))?.unwrap_or(encoder.start_token);
    }
    Ok(spec)
}

fn describe_config(config: &ModelConfig<'_>) -> Result<ModelSpec, String> {
    let quantization = Quantization::read(**config)?;
    let model_type: String = config.require("model_type")?;
    let Some((_, class, describe)) = FAMILIES.iter().find(|family| family.0 == model_type) else {
        let refusal = unsupported("model_type", &model_type, FAMILIES.map(|family| family.0));
        let has_code = config.json.get("auto_map").is_some();
        return Err(if has_code { refusal + ", and a checkpoint's own code is never run" } else { refusal });
    };
    // Old T5 checkpoints have the class under its former name.
    let is_class = |name: &String| name.eq_ignore_ascii_case(class) || name == "T5WithLMHeadModel";
    match config.get::<Vec<String>>("architectures")?.as_deref() {
        Some([other, ..]) if !is_class(other) => {
            Err(unsupported("the architecture", other, FAMILIES.map(|family| family.1)))
        }
        _ => Ok(ModelSpec { quantization, ..describe(config)? }),
    }
}
