//! candle-transformers' own models, for the families that the paged decoder does not describe.
//!
//! Such a model keeps one sequence's keys and values inside itself. So each sequence gets a clone,
//! which shares the weights, and a pass runs them one at a time. Pages hold nothing: they are how
//! the clone's memory is charged, and the first one's id is its name.

use std::collections::HashMap;
use std::slice;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{gemma2, starcoder2};

use crate::backend::candle::{Candle, Device, Trim};
use crate::checkpoint::{Band, Reader};
use crate::decoder::{self, Architecture, lock};
use crate::model::{Forward, OnLogits};
use crate::{Chunk, Error, Footprint, PAGE_TOKENS, Token};

/// How many copies of one layer's scores, and of its keys and values, can be resident at once.
const LIVE_COPIES: usize = 4;

#[derive(Debug)]
pub(crate) enum Config {
    Gemma2(gemma2::Config),
    StarCoder2(starcoder2::Config),
}

#[derive(Clone)]
enum Network {
    Gemma2(gemma2::Model),
    StarCoder2(starcoder2::Model),
}

pub(crate) struct Whole {
    architecture: Architecture,
    step_tokens: usize,
    device: Arc<Device>,
    fresh: Network,
    sequences: Mutex<HashMap<u32, Sequence>>,
    _trim: Trim,
}

struct Sequence {
    network: Network,
    len: usize,
    _trim: Trim,
}

impl Whole {
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        let (heads, mut footprint) = (model.shape.heads, Candle::footprint(model, step_tokens, threads));
        // Attention is not tiled, and each query head gets a copy of its keys and values.
        let per_key_bytes = LIVE_COPIES * heads.queries * (step_tokens + 2 * heads.dim) * size_of::<f32>();
        footprint.workspace_bytes += (model.shape.context_tokens * per_key_bytes) as u64;
        // Each step replaces the keys with a longer copy, and the heap keeps some of the old ones.
        let kv_bytes = PAGE_TOKENS * model.shape.layers * 2 * heads.kv * heads.dim * size_of::<f32>();
        footprint.page_bytes += (3 * kv_bytes / 2) as u64;
        footprint
    }

    pub(crate) fn load(
        device: Arc<Device>,
        config: &Config,
        model: &Architecture,
        step_tokens: usize,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let mut tensors = HashMap::new();
        for band in reader.bands.iter().flatten() {
            for band in band.stack.apart().map(|stack| Band { stack, ..*band }) {
                tensors
                    .insert(band.stack.parts[0].name.clone(), device.matrix(slice::from_ref(&band), reader)?);
            }
        }
        for stack in model.weights.vectors.iter().flat_map(|vector| vector.stack.apart()) {
            tensors.insert(stack.parts[0].name.clone(), device.vector(reader.numbers(&stack)?)?);
        }
        let fresh = device.run(|device| {
            let tensors = VarBuilder::from_tensors(tensors, DType::F32, device);
            match config {
                Config::Gemma2(config) => gemma2::Model::new(false, config, tensors).map(Network::Gemma2),
                Config::StarCoder2(config) => {
                    starcoder2::Model::new(config, tensors).map(Network::StarCoder2)
                }
            }
        })?;
        Ok(Self {
            architecture: model.clone(),
            step_tokens,
            device,
            fresh,
            sequences: Mutex::default(),
            _trim: Trim,
        })
    }

    /// The logits after the last of `tokens`, which are the only ones that these models give.
    fn extend(&self, sequence: &mut Sequence, tokens: &[Token]) -> Result<Vec<f32>, Error> {
        sequence.len += tokens.len();
        self.device.run(|device| {
            let (position, tokens) =
                (sequence.len - tokens.len(), Tensor::new(tokens, device)?.unsqueeze(0)?);
            let logits = match &mut sequence.network {
                Network::Gemma2(model) => model.forward(&tokens, position),
                Network::StarCoder2(model) => model.forward(&tokens, position),
            };
            logits?.flatten_all()?.to_vec1()
        })
    }
}

impl Forward for Whole {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        decoder::check(chunks, &self.architecture, self.step_tokens)?;
        for (index, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| !chunk.tokens.is_empty()) {
            let held = lock(&self.sequences).remove(&chunk.pages[0]);
            let mut sequence = match held.filter(|sequence| sequence.len == chunk.position) {
                Some(sequence) => sequence,
                None if chunk.position == 0 => Sequence { network: self.fresh.clone(), len: 0, _trim: Trim },
                None => return Err(Error::Input(format!("chunk {index} does not continue its sequence"))),
            };
            let (together, singly) =
                chunk.tokens.split_at(chunk.tokens.len() - chunk.logits.saturating_sub(1));
            for tokens in [together].into_iter().chain(singly.chunks(1)) {
                let logits = self.extend(&mut sequence, tokens)?;
                if chunk.logits > 0 {
                    on_logits(index, sequence.len - 1, &logits);
                }
            }
            lock(&self.sequences).insert(chunk.pages[0], sequence);
        }
        Ok(())
    }

    fn free_page(&self, page: u32) {
        let sequence = lock(&self.sequences).remove(&page);
        drop(sequence);
    }
}
