//! The families of models, each a function from its `config.json` to an [`Architecture`].

mod config;
mod description;
mod gpt;
mod llama;
mod long_tail;
mod rope;
mod t5;

use std::path::Path;

pub(crate) use config::Config;
pub(crate) use description::{Description, Names};
pub(crate) use llama::{llama, qwen2, qwen3};
use serde_json::Value;

use crate::checkpoint::GptqSettings;
use crate::decoder::Architecture;
use crate::{Error, files, whole};

type Describe = fn(&Config<'_>) -> Result<Design, String>;

/// Each `model_type`, with the class that generates text.
const FAMILIES: [(&str, &str, Describe); 11] = [
    ("llama", "LlamaForCausalLM", |config| Ok(llama(config)?.build(config).into())),
    ("mistral", "MistralForCausalLM", |config| Ok(llama::mistral(config)?.build(config).into())),
    ("qwen2", "Qwen2ForCausalLM", |config| Ok(qwen2(config)?.build(config).into())),
    ("qwen3", "Qwen3ForCausalLM", |config| Ok(qwen3(config)?.build(config).into())),
    ("phi3", "Phi3ForCausalLM", |config| Ok(llama::phi3(config)?.build(config).into())),
    ("phi", "PhiForCausalLM", |config| Ok(gpt::phi(config)?.build(config).into())),
    ("gpt_neox", "GPTNeoXForCausalLM", |config| Ok(gpt::neox(config)?.build(config).into())),
    ("gpt2", "GPT2LMHeadModel", |config| Ok(gpt::gpt2(config)?.build(config).into())),
    ("t5", "T5ForConditionalGeneration", |config| Ok(t5::t5(config)?.into())),
    ("gemma2", "Gemma2ForCausalLM", long_tail::gemma2),
    ("starcoder2", "Starcoder2ForCausalLM", long_tail::starcoder2),
];

/// What a checkpoint's settings ask for.
#[derive(Debug)]
pub(crate) struct Design {
    pub architecture: Architecture,
    /// If candle-transformers runs it. The architecture then gives only its sizes and its tensors.
    pub whole: Option<whole::Config>,
    pub gptq: Option<GptqSettings>,
}

impl From<Architecture> for Design {
    fn from(architecture: Architecture) -> Self {
        Self { architecture, whole: None, gptq: None }
    }
}

/// Reads `config.json` as its family does. `has_tensor` settles what only the weights can tell,
/// such as whether their names have a prefix.
pub(crate) fn describe(path: &Path, has_tensor: &dyn Fn(&str) -> bool) -> Result<Design, Error> {
    let json: Value = files::read_json(path)?;
    let mut design =
        design(&Config { json: &json, has_tensor }).map_err(|cause| Error::in_file(path, cause))?;
    let Architecture { encoder, shape, .. } = &mut design.architecture;
    if let Some(encoder) = encoder {
        let path = path.with_file_name(files::GENERATION_CONFIG);
        let json = files::read_optional_json(&path)?;
        let token = t5::start_token(&Config { json: &json, has_tensor }, shape.logits_len);
        encoder.start_token =
            token.map_err(|cause| Error::in_file(&path, cause))?.unwrap_or(encoder.start_token);
    }
    Ok(design)
}

fn design(config: &Config<'_>) -> Result<Design, String> {
    let gptq = GptqSettings::read(config)?;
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
        _ => Ok(Design { gptq, ..describe(config)? }),
    }
}

/// The one wording of a refusal by name.
pub(crate) fn unsupported<'a>(
    what: &str,
    name: &str,
    supported: impl IntoIterator<Item = &'a str>,
) -> String {
    let supported = Vec::from_iter(supported).join(", ");
    format!(
        "{what} {:?} is not supported; the supported ones are {supported}",
        &name[..name.floor_char_boundary(100)]
    )
}
