//! A checkpoint on disk: checked first, then sized, and only then loaded.

use std::path::Path;
use std::sync::Arc;

use bulkhead_checkpoint::files::{CONFIG, FileStamp};
use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Catalog, Precision, Reader, Tensors};
use bulkhead_kernels::DType;

use crate::adapter;
use crate::error::Error;
use crate::families;
use crate::families::spec::ModelSpec;
use crate::footprint::Footprint;
use crate::model::Model;
use crate::runtime::{LoadOptions, LoadPlan, Runtime};
use crate::sentence_transformers::PoolingSpec;
use crate::token::Token;

const MAX_STEP_TOKENS: usize = 1 << 16;

/// A folder or a GGUF file whose settings and tensors are known to make a model.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) spec: ModelSpec,
    pub(crate) tensors: Arc<Tensors>,
    /// The files of settings, as they were when they were checked.
    settings: Vec<FileStamp>,
}

impl Checkpoint {
    /// Checks the settings, the files' lengths and every tensor's name, type and shape. It reads no weights.
    pub fn open(path: &Path) -> Result<Checkpoint, Error> {
        let (mut settings, spec, catalog);
        if path.is_file() {
            settings = Vec::new();
            let header = Header::read(path)?;
            spec = ModelSpec::from(families::gguf::describe(&header)?);
            catalog = Catalog::of_gguf(header);
        } else {
            adapter::refuse_as_model(path)?;
            settings = vec![FileStamp::of(&path.join(CONFIG))?];
            catalog = Catalog::read(path)?;
            settings.push(FileStamp::of(&catalog.index_path)?);
            // A state dict lists a tied output layer too, and the model should not hold those weights twice.
            let is_tied_output = |name: &str| name.ends_with("lm_head.weight") && catalog.is_alias(name);
            spec = families::describe(&settings[0].path, &|name| {
                catalog.has_weights(name) && !is_tied_output(name)
            })?;
        }
        let weights = &spec.architecture.weights;
        let of_classifier = spec.classifier.iter().flat_map(|classifier| &classifier.weights.vectors);
        let vectors = weights.vectors.iter().chain(of_classifier).map(|vector| &vector.fused);
        let tensors = Tensors::find(catalog, &weights.matrices, vectors, spec.quantization.as_ref())?;
        Ok(Self { spec, tensors: Arc::new(tensors), settings })
    }

    /// The most common type among the weights that are not quantized.
    pub fn dtype(&self) -> DType {
        self.tensors.dtype
    }

    /// How to use a model that embeds or reranks. It is `None` for a model that generates text.
    pub fn pooling(&self) -> Option<&PoolingSpec> {
        self.spec.pooling.as_ref()
    }

    /// Whether the model is an encoder without a decoder.
    pub fn only_encodes(&self) -> bool {
        self.spec.architecture.only_encodes()
    }

    /// For a model with an encoder and a decoder, the token that follows its [input](crate::Chunk::encoder_input).
    pub fn start_token(&self) -> Option<Token> {
        self.spec.architecture.encoder.as_ref()?.start_token
    }

    /// Whether the model generates text, has no encoder and is not an unbatched family.
    pub(crate) fn is_paged_decoder_only(&self) -> bool {
        self.spec.unbatched.is_none()
            && self.spec.architecture.encoder.is_none()
            && self.spec.pooling.is_none()
    }

    /// Whether [`LoadOptions::q8`] is allowed.
    pub fn can_quantize(&self) -> bool {
        self.spec.unbatched.is_none()
    }

    /// Whether the model can be loaded on a runtime. The CPU runs every model, and a GPU runs all but the unbatched
    /// families and a few rare layouts. No option of a load changes the answer.
    pub fn runs_on(&self, runtime: &dyn Runtime) -> bool {
        runtime.supports(
            &self.plan(runtime, LoadOptions { dtype: None, q8: false, step_tokens: 1, step_sequences: 1 }),
        )
    }

    /// Whether a row's logits on a runtime are the same to the bit, whatever other rows its pass has.
    pub fn is_batch_invariant_on(&self, runtime: &dyn Runtime) -> bool {
        self.spec.unbatched.is_none() && runtime.is_batch_invariant()
    }

    /// Whether any layer is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.spec.architecture.layers.iter().any(|layer| layer.feed_forward.experts().is_some())
    }

    /// The longest sequence that the model can run. With an encoder, the longest input and the longest output.
    pub fn context_tokens(&self) -> usize {
        self.spec.architecture.shape.context_tokens
    }

    /// For a model with LongRoPE, the length past which a sequence [is rotated differently](crate::Chunk::uses_long_rope).
    pub fn short_rope_tokens(&self) -> Option<usize> {
        let mut ropes = self.spec.architecture.positions.ropes().iter();
        ropes.find_map(|rope| Some(rope.long.as_ref()?.short_tokens))
    }

    /// How many logits the model gives for a token. That may be more than its tokenizer has tokens.
    pub fn logits_len(&self) -> usize {
        self.spec.architecture.shape.logits_len
    }

    /// Whether the files are still those that [`Checkpoint::open`] checked. It reads none of them.
    pub fn is_unchanged(&self) -> bool {
        self.check_unchanged().is_ok()
    }

    /// The memory that [`Checkpoint::load`] and the loaded model will take.
    pub fn footprint(&self, runtime: &dyn Runtime, options: LoadOptions) -> Footprint {
        let options = LoadOptions { step_tokens: options.step_tokens.min(MAX_STEP_TOKENS), ..options };
        let mut footprint = runtime.footprint(&self.plan(runtime, options));
        if let Some(classifier) = &self.spec.classifier {
            // A vector is held twice while it is read.
            footprint.host_bytes += 2 * classifier.weights.vectors_bytes() as u64;
        }
        footprint
    }

    /// Reads the weights, on threads of its own. The model does not need the files afterwards.
    pub fn load(&self, runtime: &dyn Runtime, options: LoadOptions) -> Result<Model, Error> {
        let step_tokens = options.step_tokens;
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
        let plan = self.plan(runtime, options);
        let reader = Reader::open(&self.tensors, &plan.submatrices, runtime.load_threads())?;
        let mut model = runtime.load(&plan, &reader)?;
        if let Some(classifier) = &self.spec.classifier {
            model = classifier.load_behind(model, &reader)?;
        }
        // If a file was written to during the load, the weights may be a mix of two models.
        self.check_unchanged()?;
        Ok(model)
    }

    pub(crate) fn plan(&self, runtime: &dyn Runtime, options: LoadOptions) -> LoadPlan<'_> {
        let (architecture, dtype) = (&self.spec.architecture, options.dtype.unwrap_or(self.dtype()));
        let precision = Precision { dtype, q8: options.q8, keeps_super_blocks: runtime.keeps_super_blocks() };
        let matrices = architecture.weights.matrices.iter();
        let submatrices = matrices.map(|matrix| self.tensors.submatrices(matrix, precision)).collect();
        LoadPlan { architecture, unbatched: self.spec.unbatched.as_ref(), submatrices, options }
    }

    /// Whether it is a GGUF file, which holds its own settings.
    pub(crate) fn is_gguf(&self) -> bool {
        self.settings.is_empty()
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        check_unchanged(self.tensors.files.iter().chain(&self.settings))
    }
}

pub(crate) fn check_unchanged<'a>(stamps: impl IntoIterator<Item = &'a FileStamp>) -> Result<(), Error> {
    match stamps.into_iter().find(|stamp| !stamp.is_current()) {
        Some(stamp) => Err(Error::in_file(&stamp.path, "the file has changed since it was checked")),
        None => Ok(()),
    }
}
