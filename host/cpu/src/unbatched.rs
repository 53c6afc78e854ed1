//! candle-transformers' own models, for the families that the paged decoder does not describe.
//!
//! Such a model keeps one sequence's keys and values inside itself. So each sequence's state slot holds a
//! clone of the network, which shares the weights, and a pass runs the sequences one at a time. KV pages hold
//! nothing. They only charge for the clone's keys and values as those grow.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::slice;
use std::sync::Arc;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_model::architecture::{Architecture, KvLayout, UnbatchedFamily};
use bulkhead_model::{
    Chunk, Error, Footprint, KvKind, LogitsBatch, LogitsRow, ModelRunner, OnLogits, PAGE_TOKENS,
    StateSlotSize, Token, check_chunks,
};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::starcoder2;
use parking_lot::Mutex;

use crate::candle::operations::CandleOps;
use crate::candle::threads::{CandleThreads, TrimHeapOnDrop};

/// How many copies of one layer's scores, and of its keys and values, can be resident at once.
const LIVE_COPIES: usize = 4;

/// Allows for a clone's handles to the tensors of one layer.
const LAYER_HANDLES_BYTES: usize = 4 << 10;

#[derive(Clone)]
enum Network {
    StarCoder2(starcoder2::Model),
}

pub(crate) struct UnbatchedModel {
    architecture: Architecture,
    step_tokens: usize,
    threads: Arc<CandleThreads>,
    empty_network: Network,
    /// The running sequences, by the id of their state slot.
    sequences: Mutex<HashMap<u32, Sequence>>,
    _trim: TrimHeapOnDrop,
}

struct Sequence {
    network: Network,
    len: usize,
    _trim: TrimHeapOnDrop,
}

impl UnbatchedModel {
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        let (heads, mut footprint) =
            (model.cache.full.heads, CandleOps::footprint(model, step_tokens, threads));
        // Attention is not tiled, and each query head gets a copy of its keys and values.
        let per_key_bytes = LIVE_COPIES * heads.queries * (step_tokens + 2 * heads.dim) * size_of::<f32>();
        footprint.workspace_bytes += (model.shape.context_tokens * per_key_bytes) as u64;
        // Each step replaces the keys and values with a longer copy, and the heap keeps some of the old copies.
        footprint.page_bytes += (3 * PAGE_TOKENS * kv_token_bytes(model) / 2) as u64;
        footprint.state_slot =
            Some(StateSlotSize::Fixed { bytes: (model.layers.len() * LAYER_HANDLES_BYTES) as u64 });
        footprint
    }

    pub(crate) fn load(
        threads: Arc<CandleThreads>,
        family: &UnbatchedFamily,
        model: &Architecture,
        step_tokens: usize,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let _trim = TrimHeapOnDrop;
        let mut tensors = HashMap::new();
        for submatrix in reader.submatrices.iter().flatten() {
            for submatrix in submatrix.fused.split().map(|fused| Submatrix { fused, ..*submatrix }) {
                tensors.insert(
                    submatrix.fused.parts[0].name.clone(),
                    threads.read_matrix(slice::from_ref(&submatrix), reader)?,
                );
            }
        }
        for fused in model.weights.vectors.iter().flat_map(|vector| vector.fused.split()) {
            tensors.insert(fused.parts[0].name.clone(), threads.vector(reader.read_f32(&fused)?)?);
        }
        let build = |device: &_| {
            let tensors = VarBuilder::from_tensors(tensors, DType::F32, device);
            match family {
                UnbatchedFamily::StarCoder2(settings) => {
                    let config =
                        serde_json::from_value(settings.clone()).map_err(candle_core::Error::wrap)?;
                    starcoder2::Model::new(&config, tensors).map(Network::StarCoder2)
                }
            }
        };
        let empty_network = threads.run(build)?;
        Ok(Self {
            architecture: model.clone(),
            step_tokens,
            threads,
            empty_network,
            sequences: Mutex::default(),
            _trim,
        })
    }

    /// Takes out of the table the sequence that a chunk at `position` continues, or starts a new sequence.
    fn take_sequence(&self, slot: u32, position: usize) -> Option<Sequence> {
        if position == 0 {
            drop(self.remove_state_slot(slot));
            return Some(Sequence { network: self.empty_network.clone(), len: 0, _trim: TrimHeapOnDrop });
        }
        match self.sequences.lock().entry(slot) {
            Entry::Occupied(held) if held.get().len == position => Some(held.remove()),
            _ => None,
        }
    }

    /// Appends tokens to a sequence, and gives the logits that follow the last token.
    fn run_tokens(&self, sequence: &mut Sequence, tokens: &[Token]) -> Result<Vec<f32>, Error> {
        sequence.len += tokens.len();
        self.threads.run(|device| {
            let (position, tokens) =
                (sequence.len - tokens.len(), Tensor::new(tokens, device)?.unsqueeze(0)?);
            let logits = match &mut sequence.network {
                Network::StarCoder2(model) => model.forward(&tokens, position),
            };
            logits?.flatten_all()?.to_vec1()
        })
    }
}

fn kv_token_bytes(model: &Architecture) -> usize {
    let KvLayout { heads, layers } = model.cache.full;
    layers * 2 * heads.kv * heads.dim * size_of::<f32>()
}

impl ModelRunner for UnbatchedModel {
    fn step(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        check_chunks(chunks, &self.architecture, self.step_tokens, true)?;
        for (index, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| !chunk.tokens.is_empty()) {
            let continued =
                chunk.state_slot.and_then(|slot| Some((slot, self.take_sequence(slot, chunk.position)?)));
            let (slot, mut sequence) = continued
                .ok_or_else(|| Error::Input(format!("chunk {index} does not continue its sequence")))?;
            // The network gives logits only for its last token, so each further row takes a pass of its own.
            let (in_one_pass, one_by_one) =
                chunk.tokens.split_at(chunk.tokens.len() - chunk.logits.saturating_sub(1));
            for tokens in [in_one_pass].into_iter().chain(one_by_one.chunks(1)) {
                let logits = self.run_tokens(&mut sequence, tokens)?;
                if chunk.logits > 0 {
                    let rows = [LogitsRow { chunk: index, position: sequence.len - 1 }];
                    on_logits(&mut LogitsBatch::on_host(&rows, logits.into(), None))?;
                }
            }
            self.sequences.lock().insert(slot, sequence);
        }
        Ok(())
    }

    fn remove_page(&self, _: KvKind, _: u32) -> Option<Box<dyn Send>> {
        None
    }

    fn remove_state_slot(&self, slot: u32) -> Option<Box<dyn Send>> {
        Some(Box::new(self.sequences.lock().remove(&slot)?))
    }
}
