//! The things that are loaded on demand, and how each is loaded.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use bulkhead_model::{Model, Token};
use bulkhead_sandbox::{Image, Prepared};
use bulkhead_scheduler::{Key, Kind, Need};
use bulkhead_tokenizer::{Manifest, Tokenizer, Vocabulary};

use super::{Failure, Placement};
use crate::registry::Inspected;
use crate::units::size;
use crate::{Device, Error};

/// Enough to know a resident's cost, and to load it.
#[derive(Clone)]
pub(crate) enum Recipe {
    Model(Placement),
    Tokenizer(Arc<Inspected>),
    Image(Prepared),
}

#[derive(Clone)]
pub(super) enum Loaded {
    Model(Arc<Model>),
    Tokenizer(Lexicon),
    Image(Image),
}

/// A tokenizer, as the host uses it and as plugins see it.
#[derive(Clone)]
pub(crate) struct Lexicon {
    pub tokenizer: Arc<Tokenizer>,
    pub for_plugins: bulkhead_sandbox::Tokenizer,
}

impl Recipe {
    pub fn need(&self) -> Need {
        match self {
            Self::Model(placement) => *placement.need,
            Self::Tokenizer(model) => {
                // Plugins' copy of the vocabulary is far smaller than the tokenizer's tables.
                let bytes = model.manifest.tokenizer_bytes + model.manifest.tokenizer_bytes / 16;
                Need { key: model.tokenizer_key, kind: Kind::Tokenizer, bytes }
            }
            Self::Image(plugin) => {
                Need { key: Key(plugin.key()), kind: Kind::Image, bytes: plugin.image_bytes() }
            }
        }
    }

    pub(super) fn load(&self) -> Result<Loaded, Failure> {
        let load = || match self {
            Self::Model(Placement { weights, need }) => {
                let (started, candidate) = (Instant::now(), weights.on(need.device()));
                if let (Device::Cpu, [gpu, _, ..]) = (candidate.device, &weights.candidates[..]) {
                    tracing::warn!(
                        model = weights.source,
                        "the model goes to the CPU, since no GPU's budget has {} beside the pinned models; \
                         quantize it, unpin one or raise the GPU memory budget",
                        size(weights.least_bytes(gpu))
                    );
                }
                let model = weights.checkpoint.load(&*candidate.runtime, candidate.options)?;
                let ms = started.elapsed().as_millis() as u64;
                tracing::info!(model = weights.source, device = %candidate.device, ms, "loaded");
                Ok(Loaded::Model(Arc::new(model)))
            }
            Self::Tokenizer(model) => Ok(Loaded::Tokenizer(Lexicon::load(&model.manifest)?)),
            Self::Image(plugin) => Ok(Loaded::Image(plugin.map().map_err(Error::from)?)),
        };
        catch_unwind(AssertUnwindSafe(load))
            .unwrap_or_else(|_| Err(Error::internal("a load panicked").into()))
    }
}

impl Loaded {
    /// The model, if nothing else holds it. Dropping a model may wait for its device.
    pub fn retire(self) -> Option<impl Send + 'static> {
        let Self::Model(model) = self else { return None };
        Arc::into_inner(model)
    }
}

impl Lexicon {
    fn load(manifest: &Manifest) -> Result<Self, Failure> {
        let tokenizer = Arc::new(manifest.load_tokenizer().map_err(Error::from)?);
        let Vocabulary { bytes, offsets, special, .. } = &**tokenizer.vocabulary();
        let end = manifest.end_tokens.clone();
        let vocabulary =
            Arc::new(bulkhead_sandbox::Vocabulary::new(bytes.clone(), offsets.clone(), special.clone(), end));
        let encoder = Arc::new(Encoder(tokenizer.clone()));
        Ok(Self { tokenizer, for_plugins: bulkhead_sandbox::Tokenizer { vocabulary, encoder } })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        self.tokenizer.vocabulary()
    }
}

struct Encoder(Arc<Tokenizer>);

impl bulkhead_sandbox::Encoder for Encoder {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        self.0.encode_bytes(bytes)
    }
}
