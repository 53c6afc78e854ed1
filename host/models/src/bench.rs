//! The speed of the forward pass alone, on the same work as `scripts/peer/llama_cpp_bench.py`.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{Checkpoint, Chunk, Error, LoadOptions, Model, PAGE_TOKENS, Runtime, Token};

const PREFILL_TOKENS: usize = 512;
const CONTEXT_TOKENS: usize = 128;
const DECODE_STEPS: usize = 32;
const BATCH_SIZES: [usize; 3] = [1, 8, 32];
const ROUNDS: usize = 3;

/// Median tokens a second for `prefill_512` and for `decode_batch_1`, `_8` and `_32`.
pub fn engine(
    checkpoint: &Checkpoint,
    runtime: &Runtime,
    options: LoadOptions,
    prefill_chunk_tokens: usize,
) -> Result<Vec<(String, f64)>, Error> {
    if !checkpoint.shares_pages() {
        return Err(Error::Input(
            "the benchmark is for models that the paged decoder runs without an encoder".into(),
        ));
    }
    let model = checkpoint.load(runtime, options)?;
    let mut random = StdRng::seed_from_u64(0);
    let mut sequence = |index: usize, tokens: usize| {
        let pages = tokens.div_ceil(PAGE_TOKENS) as u32;
        Sequence {
            tokens: (0..tokens).map(|_| random.random_range(0..checkpoint.logits_len() as Token)).collect(),
            pages: (0..pages).map(|page| index as u32 * pages + page).collect(),
        }
    };

    let prefill = |sequence: &Sequence, tokens: usize| -> Result<f64, Error> {
        let chunk_tokens = prefill_chunk_tokens.clamp(1, options.step_tokens);
        let chunks = (0..tokens).step_by(chunk_tokens).map(|start| {
            let end = tokens.min(start + chunk_tokens);
            sequence.chunk(start, end, end == tokens)
        });
        chunks.map(|chunk| seconds(&model, &[chunk])).sum()
    };
    // The first round warms the workspace up.
    let rounds = (0..=ROUNDS).map(|_| prefill(&sequence(0, PREFILL_TOKENS), PREFILL_TOKENS));
    let rounds = rounds.collect::<Result<Vec<_>, _>>()?.split_off(1);
    let mut rates = vec![(format!("prefill_{PREFILL_TOKENS}"), PREFILL_TOKENS as f64 / median(rounds))];

    let mut sequences = Vec::new();
    for size in BATCH_SIZES {
        // Decoding leaves the context as it was, so a batch keeps the sequences of the one before.
        while sequences.len() < size {
            let next = sequence(sequences.len(), CONTEXT_TOKENS + DECODE_STEPS);
            prefill(&next, CONTEXT_TOKENS)?;
            sequences.push(next);
        }
        let steps = (CONTEXT_TOKENS..CONTEXT_TOKENS + DECODE_STEPS).map(|position| {
            let chunks: Vec<_> =
                sequences.iter().map(|sequence| sequence.chunk(position, position + 1, true)).collect();
            seconds(&model, &chunks)
        });
        rates.push((format!("decode_batch_{size}"), size as f64 / median(steps.collect::<Result<_, _>>()?)));
    }
    Ok(rates)
}

struct Sequence {
    tokens: Vec<Token>,
    pages: Vec<u32>,
}

impl Sequence {
    fn chunk(&self, start: usize, end: usize, wants_logits: bool) -> Chunk<'_> {
        Chunk {
            tokens: &self.tokens[start..end],
            position: start,
            pages: &self.pages,
            logits: wants_logits.into(),
            input: &[],
        }
    }
}

fn seconds(model: &Model, chunks: &[Chunk<'_>]) -> Result<f64, Error> {
    let start = Instant::now();
    model.forward(chunks, &mut |_, _, _| {})?;
    Ok(start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
