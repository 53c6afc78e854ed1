//! Loading and running the small random Llama.

#[path = "../../../../tests/writers/llama.rs"]
mod writer;

use bulkhead_model::{Checkpoint, Chunk, DType, LoadOptions, Model, Runtime, Token};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::OPTIONS;
use crate::support::HostForward;

pub use writer::{Tiny, VOCABULARY};

impl Tiny {
    pub fn load(&self, runtime: &dyn Runtime, dtype: Option<DType>) -> Model {
        Checkpoint::open(self.write().path())
            .unwrap()
            .load(runtime, LoadOptions { dtype, ..OPTIONS })
            .unwrap()
    }
}

pub fn random_tokens(seed: u64, len: usize) -> Vec<Token> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(0..VOCABULARY as Token)).collect()
}

/// The logits after each token of one sequence, run alone on the first pages.
pub fn logits(model: &Model, tokens: &[Token], chunk_tokens: usize) -> Vec<Vec<f32>> {
    logits_in_slot(model, None, tokens, chunk_tokens)
}

pub fn logits_in_slot(
    model: &Model,
    state_slot: Option<u32>,
    tokens: &[Token],
    chunk_tokens: usize,
) -> Vec<Vec<f32>> {
    let (pages, mut all): (Vec<u32>, _) = ((0..32).collect(), Vec::new());
    for (i, tokens) in tokens.chunks(chunk_tokens).enumerate() {
        let chunk = Chunk {
            tokens,
            position: i * chunk_tokens,
            block_table: &pages,
            sliding_table: &pages,
            logits: tokens.len(),
            state_slot,
            ..Chunk::default()
        };
        model.forward(&[chunk], &mut |_, _, logits| all.push(logits.to_vec())).unwrap();
    }
    assert_eq!(all.len(), tokens.len());
    all
}
