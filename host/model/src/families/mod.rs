//! The families of models, each a function from its `config.json` to an [`Architecture`].

mod base;
mod bert;
mod buckets;
mod build;
mod config;
mod description;
mod gemma;
pub(crate) mod gguf;
mod gpt;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod multimodal;
mod names;
mod qwen;
mod rope;
pub(crate) mod spec;
mod t5;
mod unbatched;

use std::num::NonZeroU32;
use std::path::Path;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, Quantization, files, unsupported};
use serde::Deserialize;

use crate::architecture::{Architecture, Head, Pooling};
use crate::families::build::build;
use crate::families::config::{DEFAULT_CONTEXT_TOKENS, ModelConfig};
use crate::families::description::Description;
use crate::families::multimodal::MULTIMODAL;
use crate::families::spec::ModelSpec;
use crate::generation::GenerationConfig;
use crate::sentence_transformers::{PooledOutput, SentenceTransformer};

#[derive(Clone, Copy)]
enum Family {
    /// A decoder that a [`Description`] covers.
    Decoder(fn(&ModelConfig<'_>) -> Result<Description, String>),
    Other(fn(&ModelConfig<'_>) -> Result<ModelSpec, String>),
}

/// Each `model_type`, with the class that generates text.
const FAMILIES: &[(&str, &str, Family)] = &[
    ("gemma2", "Gemma2ForCausalLM", Family::Decoder(gemma::gemma2)),
    ("gemma3_text", "Gemma3ForCausalLM", Family::Decoder(gemma::gemma3)),
    ("gemma4_text", "Gemma4ForCausalLM", Family::Decoder(gemma::gemma4)),
    ("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Family::Decoder(gemma::gemma4_unified)),
    ("gpt2", "GPT2LMHeadModel", Family::Decoder(gpt::gpt2)),
    ("gpt_neox", "GPTNeoXForCausalLM", Family::Decoder(gpt::neox)),
    ("gpt_oss", "GptOssForCausalLM", Family::Decoder(gpt_oss::gpt_oss)),
    ("granite", "GraniteForCausalLM", Family::Decoder(granite::granite)),
    ("granitemoe", "GraniteMoeForCausalLM", Family::Decoder(granite::granite_moe)),
    ("granitemoehybrid", "GraniteMoeHybridForCausalLM", Family::Decoder(granite::granite4)),
    ("lfm2", "Lfm2ForCausalLM", Family::Decoder(lfm2::lfm2)),
    ("llama", "LlamaForCausalLM", Family::Decoder(llama::llama)),
    ("ministral", "MinistralForCausalLM", Family::Decoder(mistral::mistral)),
    ("ministral3", "Ministral3ForCausalLM", Family::Decoder(mistral::ministral3)),
    ("mistral", "MistralForCausalLM", Family::Decoder(mistral::mistral)),
    ("mixtral", "MixtralForCausalLM", Family::Decoder(mistral::mixtral)),
    ("phi", "PhiForCausalLM", Family::Decoder(gpt::phi)),
    ("phi3", "Phi3ForCausalLM", Family::Decoder(llama::phi3)),
    ("qwen2", "Qwen2ForCausalLM", Family::Decoder(qwen::qwen2)),
    ("qwen3", "Qwen3ForCausalLM", Family::Decoder(qwen::qwen3)),
    ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Family::Decoder(qwen::qwen3_5_moe)),
    ("qwen3_5_text", "Qwen3_5ForCausalLM", Family::Decoder(qwen::qwen3_5)),
    ("qwen3_moe", "Qwen3MoeForCausalLM", Family::Decoder(qwen::qwen3_moe)),
    ("qwen3_vl_text", "Qwen3ForCausalLM", Family::Decoder(qwen::qwen3_vl)),
    ("smollm3", "SmolLM3ForCausalLM", Family::Decoder(llama::smollm3)),
    ("starcoder2", "Starcoder2ForCausalLM", Family::Other(unbatched::starcoder2)),
    ("t5", "T5ForConditionalGeneration", Family::Other(|config| t5::t5(config).map(ModelSpec::from))),
];

/// Each `model_type` that is an encoder alone.
const ENCODERS: [(&str, &bert::Variant); 5] = [
    ("bert", &bert::BERT),
    ("camembert", &bert::ROBERTA),
    ("mpnet", &bert::MPNET),
    ("roberta", &bert::ROBERTA),
    ("xlm-roberta", &bert::ROBERTA),
];

/// Refuses a `config.json` that no family can run. It needs none of the weights, but reads the files of
/// sentence-transformers if they are beside it.
pub fn check_config(path: &Path) -> Result<(), Error> {
    describe(path, &|_| false).map(drop)
}

/// The context of a folder or a GGUF file that could not be opened as a [`Checkpoint`](crate::Checkpoint).
/// A folder needs no weights and no supported family, because a model that cannot run can still tokenize.
pub fn context_tokens(path: &Path) -> Result<usize, Error> {
    #[derive(Deserialize)]
    struct AnyFamily {
        max_position_embeddings: Option<NonZeroU32>,
        text_config: Option<Box<AnyFamily>>,
    }

    if path.is_file() {
        return Ok(gguf::describe(&Header::read(path)?)?.shape.context_tokens);
    }
    let path = path.join(files::CONFIG);
    if let Ok(spec) = describe(&path, &|_| false) {
        return Ok(spec.architecture.shape.context_tokens);
    }
    let AnyFamily { max_position_embeddings, text_config } = files::read_json(&path)?;
    let tokens = text_config.and_then(|text| text.max_position_embeddings).or(max_position_embeddings);
    Ok(tokens.map_or(DEFAULT_CONTEXT_TOKENS, |tokens| tokens.get() as usize))
}

/// Reads `config.json` as its family does. `has_tensor` settles what only the weights can tell,
/// such as whether their names have a prefix.
pub(crate) fn describe(path: &Path, has_tensor: &dyn Fn(&str) -> bool) -> Result<ModelSpec, Error> {
    let config = ModelConfig::new(files::read_json(path)?, has_tensor);
    let folder = path.with_file_name("");
    let sentences = SentenceTransformer::read(&folder)?;
    let mut spec =
        describe_config(&config, sentences.pooling).map_err(|cause| Error::in_file(path, cause))?;
    let Architecture { encoder, shape, head, .. } = &mut spec.architecture;
    if let Head::Pooled(_) = head {
        let embedding =
            PooledOutput::Embedding { width: shape.hidden_width, normalizes: sentences.normalizes() };
        let output = if spec.classifier.is_some() { PooledOutput::Score } else { embedding };
        let (pooling, max_tokens) = sentences.spec(output)?;
        shape.context_tokens = shape.context_tokens.min(max_tokens.unwrap_or(usize::MAX));
        spec.pooling = Some(pooling);
    } else if let Some(encoder) = encoder {
        encoder.start_token =
            GenerationConfig::read(&folder, shape.logits_len).start_token.or(encoder.start_token);
    }
    Ok(spec)
}

/// `pooling` is what sentence-transformers would do with the model's hidden states.
fn describe_config(config: &ModelConfig<'_>, pooling: Option<Pooling>) -> Result<ModelSpec, String> {
    let quantization = Quantization::read(config.settings())?;
    let model_type: String = config.require("model_type")?;
    let spec = if let Some((_, variant)) = ENCODERS.iter().find(|encoder| encoder.0 == model_type) {
        bert::describe(variant, config, pooling)?
    } else if let Some(multimodal) = MULTIMODAL.iter().find(|multimodal| multimodal.model_type == model_type)
    {
        check_class(config, multimodal.class, pooling)?;
        let text = multimodal.text_config(config)?;
        let spec = find_family(&text).and_then(|(_, family)| family.describe(&text, pooling));
        ModelSpec { is_multimodal: true, ..spec.map_err(|cause| format!("text_config: {cause}"))? }
    } else {
        let (class, family) = find_family(config)?;
        check_class(config, class, pooling)?;
        family.describe(config, pooling)?
    };
    Ok(ModelSpec { quantization, ..spec })
}

fn find_family(config: &ModelConfig<'_>) -> Result<(&'static str, Family), String> {
    let model_type: String = config.require("model_type")?;
    let found = FAMILIES.iter().find(|family| family.0 == model_type);
    found.map(|&(_, class, family)| (class, family)).ok_or_else(|| {
        let text_only = FAMILIES.iter().map(|family| family.0).filter(|name| !name.ends_with("_text"));
        let mut known: Vec<_> = text_only.chain(MULTIMODAL.map(|multimodal| multimodal.model_type)).collect();
        known.extend(ENCODERS.map(|encoder| encoder.0));
        known.sort_unstable();
        let refusal = unsupported("model_type", &model_type, known);
        let has_code = config.json.get("auto_map").is_some();
        if has_code { refusal + ", and a checkpoint's own code is never run" } else { refusal }
    })
}

/// Refuses a checkpoint that has another head on the same layers, such as a classifier.
///
/// Any known class that generates text will do, because `transformers` goes by `model_type` alone. A text model that
/// was cut out of a multimodal one often keeps the class of the whole, for example. A model that
/// pools uses no head, so its class does not matter.
fn check_class(
    config: &ModelConfig<'_>,
    class: &'static str,
    pooling: Option<Pooling>,
) -> Result<(), String> {
    let generates_text = |name: &String| {
        let known =
            FAMILIES.iter().map(|family| family.1).chain(MULTIMODAL.map(|multimodal| multimodal.class));
        // Old T5 checkpoints have the class under its former name.
        known.chain(["T5WithLMHeadModel"]).any(|known| name.eq_ignore_ascii_case(known))
    };
    match config.get::<Vec<String>>("architectures")?.as_deref() {
        Some([other, ..]) if pooling.is_none() && !generates_text(other) => {
            Err(unsupported("for this model_type, the architecture", other, [class]))
        }
        _ => Ok(()),
    }
}

impl Family {
    fn describe(self, config: &ModelConfig<'_>, pooling: Option<Pooling>) -> Result<ModelSpec, String> {
        match (self, pooling) {
            (Self::Decoder(describe), None | Some(Pooling::Last)) => {
                if pooling.is_some() {
                    config.refuse_flag("is_causal", false)?;
                }
                Ok(build(describe(config)?, config, pooling).into())
            }
            (Self::Decoder(_), _) => Err(format!(
                "a decoder can embed only by its last token, and {} pools otherwise",
                files::MODULES
            )),
            (Self::Other(describe), None) => describe(config),
            (Self::Other(_), Some(_)) => {
                Err(format!("this family cannot embed, which {} asks it to", files::MODULES))
            }
        }
    }
}
