//! A checkpoint on disk: checked first, then sized, and only then loaded.

mod catalog;
mod cost;
pub(crate) mod foreign;
mod gptq;
mod reader;
mod tensors;

use std::path::Path;
use std::sync::Arc;

use catalog::Catalog;
pub(crate) use catalog::{Entry, Kind, MAX_TENSORS, Place, shard_names};
pub(crate) use cost::Step;
pub(crate) use gptq::GptqSettings;
pub(crate) use reader::Reader;
pub(crate) use tensors::Band;
use tensors::Tensors;

use crate::backend::candle::{Candle, Device};
use crate::backend::cpu::Cpu;
use crate::backend::cuda::Cuda;
use crate::backend::unfused::Unfused;
use crate::decoder::Decoder;
use crate::families::{self, Design};
use crate::files::{CONFIG, Stamp};
use crate::gguf::Header;
use crate::model::Forward;
use crate::runtime::Compute;
use crate::whole::Whole;
use crate::{DType, Error, Model, Runtime, Token};

const MAX_STEP_TOKENS: usize = 1 << 16;

/// A folder or a GGUF file whose settings and tensors are known to make a model.
#[derive(Debug)]
pub struct Checkpoint {
    design: Design,
    tensors: Tensors,
    /// The files that say what the tensors are.
    settings: Vec<Stamp>,
}

/// How to load a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadOptions {
    /// What to round the matrices to. `None` keeps the checkpoint's.
    pub dtype: Option<DType>,
    /// Whether to hold the matrices in 8 bits instead. Neither option touches those that are quantized already.
    pub q8: bool,
    /// The most tokens in one pass.
    pub step_tokens: usize,
    /// The most sequences in one pass. A GPU keeps room for so many rows of logits, and takes more in turns.
    pub step_sequences: usize,
}

/// Upper bounds on a model's resident memory, while it loads and afterwards. On a GPU all but
/// `host_bytes` are in its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The weights.
    pub weights_bytes: u64,
    /// All that a load or a pass needs besides.
    pub workspace_bytes: u64,
    /// Each KV page that has been written.
    pub page_bytes: u64,
    /// The host memory that a model on a GPU needs besides. Otherwise it is 0.
    pub host_bytes: u64,
}

impl Checkpoint {
    /// Checks the settings, the files' lengths and every tensor's name, type and shape. It reads no weights.
    pub fn open(path: &Path) -> Result<Checkpoint, Error> {
        let (mut settings, design, catalog);
        if path.is_file() {
            settings = vec![Stamp::of(path)?];
            let header = Header::read(path)?;
            design = Design::from(header.describe()?);
            catalog = Catalog { files: settings.clone(), listing: header.path, entries: header.tensors };
        } else {
            settings = vec![Stamp::of(&path.join(CONFIG))?];
            catalog = Catalog::read(path)?;
            settings.push(Stamp::of(&catalog.listing)?);
            design = families::describe(&settings[0].path, &|name| catalog.has(name))?;
        }
        let tensors = Tensors::find(catalog, &design.architecture.weights, design.gptq)?;
        Ok(Self { design, tensors, settings })
    }

    /// The type that most of the weights are stored in, of those that are not quantized.
    pub fn dtype(&self) -> DType {
        self.tensors.dtype
    }

    /// For a model with an encoder, the token that follows its [input](crate::Chunk::input).
    pub fn start_token(&self) -> Option<Token> {
        self.design.architecture.encoder.as_ref().map(|encoder| encoder.start_token)
    }

    /// Whether a full page depends only on the tokens up to its end, and so serves any sequence that starts with them.
    pub fn shares_pages(&self) -> bool {
        self.design.whole.is_none() && self.start_token().is_none()
    }

    /// Whether [`LoadOptions::q8`] is allowed.
    pub fn can_quantize(&self) -> bool {
        self.design.whole.is_none()
    }

    /// Whether it can be loaded there. The CPU runs every model, and a GPU those that the paged decoder describes.
    pub fn runs_on(&self, runtime: &Runtime) -> bool {
        runtime.gpu().is_none() || self.design.whole.is_none() && Cuda::can_run(&self.design.architecture)
    }

    /// How many logits the model gives for a token. That may be more than its tokenizer has tokens.
    pub fn logits_len(&self) -> usize {
        self.design.architecture.shape.logits_len
    }

    /// Whether the files are still those that [`Checkpoint::open`] checked. It reads none of them.
    pub fn is_unchanged(&self) -> bool {
        self.check_unchanged().is_ok()
    }

    /// What [`Checkpoint::load`] will take.
    pub fn footprint(&self, runtime: &Runtime, options: LoadOptions) -> Footprint {
        let (model, bands) = (&self.design.architecture, self.bands(options));
        let options = LoadOptions { step_tokens: options.step_tokens.min(MAX_STEP_TOKENS), ..options };
        let (step_tokens, threads) = (options.step_tokens, runtime.threads());
        let mut footprint = match (&self.design.whole, &runtime.0) {
            (Some(_), _) => Whole::footprint(model, step_tokens, threads),
            (None, Compute::Cpu(_)) => Cpu::footprint(model, &bands, step_tokens),
            (None, Compute::Candle(_)) => Candle::footprint(model, step_tokens, threads),
            (None, Compute::Cuda { .. }) => Cuda::footprint(model, &bands, options),
        };
        let reader_bytes = Reader::scratch_bytes(&bands, runtime.load_threads());
        if runtime.gpu().is_some() {
            footprint.host_bytes += reader_bytes;
        } else {
            // The reader is gone before the workspace is touched.
            footprint.workspace_bytes = footprint.workspace_bytes.max(reader_bytes);
        }
        footprint
    }

    /// Reads the weights, on threads of its own. The model does not need the files afterwards.
    pub fn load(&self, runtime: &Runtime, options: LoadOptions) -> Result<Model, Error> {
        let (model, step_tokens) = (&self.design.architecture, options.step_tokens);
        if !(1..=MAX_STEP_TOKENS).contains(&step_tokens) {
            return Err(Error::Input(format!(
                "step_tokens must be from 1 to {MAX_STEP_TOKENS}, and is {step_tokens}"
            )));
        }
        if options.q8 && !self.can_quantize() {
            return Err(Error::Input("this family of models cannot be quantized".to_owned()));
        }
        if !self.runs_on(runtime) {
            return Err(Error::Input("this model runs only on the CPU; set its device to cpu".to_owned()));
        }
        self.check_unchanged()?;
        let bands = self.bands(options);
        let reader = Reader::open(&self.tensors, &bands, runtime.load_threads())?;
        // It is made first and so dropped last, which gives back what a failed load had allocated.
        let trim = runtime.trim_on_drop();
        let loaded: Box<dyn Forward> = match (&self.design.whole, runtime.0.clone()) {
            (Some(config), compute) => {
                let device = match compute {
                    Compute::Candle(device) => device,
                    _ => Arc::new(Device::new(runtime.threads())?),
                };
                Box::new(Whole::load(device, config, model, step_tokens, &reader)?)
            }
            (None, Compute::Cpu(kernels)) => {
                let operations = Cpu::load(kernels, model, step_tokens, &reader)?;
                Box::new(Decoder::new(Unfused::new(operations, model, step_tokens)?, model, step_tokens))
            }
            (None, Compute::Candle(device)) => {
                let operations = Candle::load(device, model, &reader)?;
                Box::new(Decoder::new(Unfused::new(operations, model, step_tokens)?, model, step_tokens))
            }
            (None, Compute::Cuda { gpu, .. }) => {
                Box::new(Decoder::new(Cuda::load(gpu, model, options, &reader)?, model, step_tokens))
            }
        };
        // A file that was written to meanwhile may have given half of one model and half of another.
        self.check_unchanged()?;
        Ok(Model::new(loaded, trim))
    }

    fn bands(&self, options: LoadOptions) -> Vec<Vec<Band>> {
        let (matrices, dtype) =
            (&self.design.architecture.weights.matrices, options.dtype.unwrap_or(self.dtype()));
        matrices.iter().map(|stack| self.tensors.bands(stack, dtype, options.q8)).collect()
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        match self.tensors.files.iter().chain(&self.settings).find(|stamp| !stamp.is_current()) {
            Some(stamp) => Err(Error::in_file(&stamp.path, "the file has changed since it was checked")),
            None => Ok(()),
        }
    }
}
