//! A checkpoint on disk: checked first, then sized, and only then loaded.

mod llama;
mod reader;
mod tensors;

use std::path::Path;

pub(crate) use reader::Reader;
use serde::Deserialize;
use serde_json::Value;
use tensors::Tensors;
pub(crate) use tensors::shard_names;

use crate::backend::candle::Candle;
use crate::backend::cpu::Cpu;
use crate::decoder::{Architecture, Decoder};
use crate::files::{self, CONFIG, SETTINGS_LIMIT_BYTES, Stamp};
use crate::runtime::Compute;
use crate::{DType, Error, Model, Runtime};

const MAX_STEP_TOKENS: usize = 1 << 16;

/// A folder whose settings and tensors are known to make a model.
#[derive(Debug)]
pub struct Checkpoint {
    architecture: Architecture,
    tensors: Tensors,
    dtype: DType,
    config: Stamp,
}

/// How to load a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadOptions {
    /// What to round the matrices to. `None` keeps the checkpoint's.
    pub dtype: Option<DType>,
    /// The most tokens in one pass.
    pub step_tokens: usize,
}

/// Upper bounds on a model's resident memory, while it loads and afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The weights.
    pub weights_bytes: u64,
    /// All that a load or a pass needs besides.
    pub workspace_bytes: u64,
    /// Each KV page that has been written.
    pub page_bytes: u64,
}

impl Checkpoint {
    /// Checks the settings, the files' lengths and every tensor's name, type and shape. It reads no weights.
    pub fn open(folder: &Path) -> Result<Checkpoint, Error> {
        let config = Stamp::of(&folder.join(CONFIG))?;
        let architecture = describe(&config.path)?;
        let tensors = Tensors::open(folder, &architecture.weights)?;
        let dtype = tensors.main_dtype();
        Ok(Self { architecture, tensors, dtype, config })
    }

    /// The type that most of the weights are stored in.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many logits the model gives for a token. That may be more than its tokenizer has tokens.
    pub fn logits_len(&self) -> usize {
        self.architecture.logits_len
    }

    /// Whether the files are still those that [`Checkpoint::open`] checked. It reads none of them.
    pub fn is_unchanged(&self) -> bool {
        self.check_unchanged().is_ok()
    }

    /// What [`Checkpoint::load`] will take.
    pub fn footprint(&self, runtime: &Runtime, options: LoadOptions) -> Footprint {
        let (model, step_tokens) = (&self.architecture, options.step_tokens.min(MAX_STEP_TOKENS));
        let mut footprint = match runtime.0 {
            Compute::Cpu(_) => Cpu::footprint(model, options.dtype.unwrap_or(self.dtype), step_tokens),
            Compute::Candle(_) => Candle::footprint(model, step_tokens, runtime.threads()),
        };
        // The reader is gone before the workspace is touched.
        footprint.workspace_bytes =
            footprint.workspace_bytes.max(Reader::scratch_bytes(&model.weights, runtime.threads()));
        footprint
    }

    /// Reads the weights, on threads of its own. The model does not need the files afterwards.
    pub fn load(&self, runtime: &Runtime, options: LoadOptions) -> Result<Model, Error> {
        let (model, step_tokens) = (&self.architecture, options.step_tokens);
        if !(1..=MAX_STEP_TOKENS).contains(&step_tokens) {
            return Err(Error::Input(format!(
                "step_tokens must be from 1 to {MAX_STEP_TOKENS}, and is {step_tokens}"
            )));
        }
        self.check_unchanged()?;
        let reader = Reader::open(&self.tensors, options.dtype.unwrap_or(self.dtype), runtime.threads())?;
        let loaded = match runtime.0.clone() {
            Compute::Cpu(kernels) => {
                let backend = Cpu::load(kernels, model, step_tokens, &reader)?;
                Model(Box::new(Decoder::new(backend, model.clone(), step_tokens)?))
            }
            Compute::Candle(device) => {
                let backend = Candle::load(device, model, &reader)?;
                Model(Box::new(Decoder::new(backend, model.clone(), step_tokens)?))
            }
        };
        // A file that was written to meanwhile may have given half of one model and half of another.
        self.check_unchanged()?;
        Ok(loaded)
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        match self.tensors.stamps().chain([&self.config]).find(|stamp| !stamp.is_current()) {
            Some(stamp) => Err(Error::in_file(&stamp.path, "the file has changed since it was checked")),
            None => Ok(()),
        }
    }
}

/// Reads `config.json` as its family does.
pub(crate) fn describe(path: &Path) -> Result<Architecture, Error> {
    #[derive(Deserialize)]
    struct Family {
        model_type: String,
        architectures: Option<Vec<String>>,
        quantization_config: Option<Value>,
    }

    let json = files::read(path, SETTINGS_LIMIT_BYTES)?;
    let family: Family = files::parse_json(path, &json)?;
    let described = match (family.model_type.as_str(), family.quantization_config) {
        (_, Some(quantization)) => Err(format!(
            "quantization_config (method {}) is not supported; use a checkpoint in bf16, f16 or f32",
            quantization["quant_method"]
        )),
        ("llama", None) => match family.architectures.as_deref() {
            Some([class, ..]) if !class.eq_ignore_ascii_case("LlamaForCausalLM") => Err(format!(
                "the architecture {class} is not supported; the supported one is LlamaForCausalLM"
            )),
            _ => files::parse_json::<llama::Config>(path, &json)?.describe(),
        },
        (other, None) => {
            Err(format!("model_type {other:?} is not supported; the supported one is \"llama\""))
        }
    };
    described.map_err(|cause| Error::in_file(path, cause))
}
