//! The speed of the forward pass alone, on the same work as `scripts/peer/llama_cpp_bench.py`.

use std::collections::HashMap;
use std::time::Instant;

use bulkhead_kernels::{DType, Encoding, PAGE_TOKENS, Quant};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub use crate::adapter::random::write_adapter;
use crate::checkpoint::Checkpoint;
use crate::chunk::Chunk;
use crate::cost::{StepSize, step_cost};
use crate::error::Error;
use crate::model::Model;
use crate::runtime::{LoadOptions, Peak, Runtime};
use crate::token::Token;

const PREFILL_TOKENS: usize = 512;
const CONTEXT_TOKENS: usize = 128;
const DECODE_STEPS: usize = 32;
const BATCH_SIZES: [usize; 3] = [1, 8, 32];
const ROUNDS: usize = 3;

/// Median tokens a second for `prefill_512` and for `decode_batch_1`, `_8` and `_32`, or for those of them
/// that `only` names if it is not empty.
pub fn engine(
    checkpoint: &Checkpoint,
    runtime: &dyn Runtime,
    options: LoadOptions,
    prefill_chunk_tokens: usize,
    only: &[String],
) -> Result<Vec<(String, f64)>, Error> {
    let mut works = steps(None);
    let names = Vec::from_iter(works.iter().map(|(name, _)| name.as_str()));
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(Error::Input(format!(
            "there is no work called {unknown:?}; there are {}",
            names.join(", ")
        )));
    }
    works.retain(|(name, _)| only.is_empty() || only.contains(name));
    let longest_tokens = |step: &StepSize| step.tokens.max(CONTEXT_TOKENS + DECODE_STEPS);
    let tokens = works.iter().map(|(_, step)| longest_tokens(step)).max().unwrap_or(0);
    if checkpoint.context_tokens() < tokens {
        let most_tokens = checkpoint.context_tokens().saturating_sub(DECODE_STEPS);
        return Err(Error::Input(format!(
            "the benchmark's sequences reach {tokens} tokens; give this model a context of at most {most_tokens}"
        )));
    }
    let mut bench = Bench::new(checkpoint, runtime, options, prefill_chunk_tokens)?;
    let (mut seconds, mut sequences) = (Vec::new(), Vec::new());
    for (_, step) in &works {
        if step.tokens == PREFILL_TOKENS {
            let prompt = bench.sequence(0, PREFILL_TOKENS);
            // A short prompt warms the workspace up.
            bench.prefill(&prompt, CONTEXT_TOKENS)?;
            let rounds = (0..ROUNDS).map(|_| bench.prefill(&prompt, PREFILL_TOKENS));
            seconds.push(median(rounds.collect::<Result<_, _>>()?));
            continue;
        }
        // Decoding does not change the prefilled pages, so each batch reuses the sequences of the smaller batch
        // before it. It does change a recurrent state.
        if bench.has_state_slots {
            sequences.clear();
        }
        while sequences.len() < step.sequences {
            let next = bench.sequence(sequences.len(), CONTEXT_TOKENS + DECODE_STEPS);
            bench.prefill(&next, CONTEXT_TOKENS)?;
            sequences.push(next);
        }
        seconds.push(bench.decode(&sequences, CONTEXT_TOKENS)?);
    }
    Ok(rates(works, seconds))
}

/// Tokens a second for one prompt of `tokens`, as `prefill_N`, and for decoding after it, as `decode_at_N`.
pub fn long_context(
    checkpoint: &Checkpoint,
    runtime: &dyn Runtime,
    options: LoadOptions,
    prefill_chunk_tokens: usize,
    tokens: usize,
) -> Result<Vec<(String, f64)>, Error> {
    check_benchmark(checkpoint, Some(tokens))?;
    let mut bench = Bench::new(checkpoint, runtime, options, prefill_chunk_tokens)?;
    let sequence = bench.sequence(0, tokens + DECODE_STEPS);
    bench.prefill(&sequence, tokens.min(CONTEXT_TOKENS))?;
    let prefill_seconds = bench.prefill(&sequence, tokens)?;
    Ok(rates(steps(Some(tokens)), vec![prefill_seconds, bench.decode(&[sequence], tokens)?]))
}

/// What the hardware can do, and the upper bound that this sets on each kind of work.
#[derive(Debug, Default)]
pub struct Roofline {
    /// `read_gb_per_second`, `float_gflops` and `int8_gops`.
    pub hardware: Vec<(String, f64)>,
    /// The tokens per second of a pass that takes only as long as the slower of its reading and its multiplying.
    pub limits: Vec<(String, f64)>,
}

/// Measures the hardware on the `cpu` back end's threads. The limits have the keys of [`engine`], or those of
/// [`long_context`] if `long_tokens` is set.
pub fn limits(
    checkpoint: &Checkpoint,
    runtime: &dyn Runtime,
    options: LoadOptions,
    long_tokens: Option<usize>,
) -> Result<Roofline, Error> {
    check_benchmark(checkpoint, long_tokens)?;
    let bytes_per_second = runtime.measure_peak(Peak::Bandwidth)?;
    let mut peaks = HashMap::new();
    let mut peak = |encoding| {
        let encoding =
            if let Encoding::Quantized(_) = encoding { Encoding::Quantized(Quant::Q8) } else { encoding };
        peaks.entry(encoding).or_insert_with(|| runtime.measure_peak(Peak::Arithmetic(encoding))).clone()
    };
    let hardware = vec![
        ("read_gb_per_second".to_owned(), bytes_per_second / 1e9),
        ("float_gflops".to_owned(), peak(Encoding::Float(DType::Bf16))? / 1e9),
        ("int8_gops".to_owned(), peak(Encoding::Quantized(Quant::Q8))? / 1e9),
    ];
    let (plan, mut seconds) = (checkpoint.plan(runtime, options), Vec::new());
    for (_, step) in steps(long_tokens) {
        let (read_bytes, operations) = step_cost(&plan, step);
        let multiplying = operations.into_iter().map(|(encoding, count)| Ok(count as f64 / peak(encoding)?));
        seconds.push(multiplying.sum::<Result<f64, Error>>()?.max(read_bytes as f64 / bytes_per_second));
    }
    Ok(Roofline { hardware, limits: rates(steps(long_tokens), seconds) })
}

fn check_benchmark(checkpoint: &Checkpoint, long_tokens: Option<usize>) -> Result<(), Error> {
    let most_tokens = checkpoint.context_tokens().saturating_sub(DECODE_STEPS);
    match long_tokens {
        _ if !checkpoint.is_paged_decoder_only() => Err(Error::Input(
            "the benchmark is for models that generate text in the paged decoder, without an encoder".into(),
        )),
        Some(tokens) if !(1..=most_tokens).contains(&tokens) => Err(Error::Input(format!(
            "the context must be from 1 to {most_tokens} tokens for this model, and is {tokens}"
        ))),
        _ => Ok(()),
    }
}

/// The name of each figure, and the work that it times.
fn steps(long_tokens: Option<usize>) -> Vec<(String, StepSize)> {
    let prefill = |tokens| (format!("prefill_{tokens}"), StepSize { sequences: 1, tokens, position: 0 });
    let decode = |sequences, context_tokens| StepSize {
        sequences,
        tokens: 1,
        position: context_tokens + DECODE_STEPS / 2,
    };
    let batches = BATCH_SIZES.map(|size| (format!("decode_batch_{size}"), decode(size, CONTEXT_TOKENS)));
    match long_tokens {
        None => [prefill(PREFILL_TOKENS)].into_iter().chain(batches).collect(),
        Some(tokens) => vec![prefill(tokens), (format!("decode_at_{tokens}"), decode(1, tokens))],
    }
}

fn rates(works: Vec<(String, StepSize)>, seconds: Vec<f64>) -> Vec<(String, f64)> {
    let timed = works.into_iter().zip(seconds);
    timed.map(|((name, step), seconds)| (name, (step.sequences * step.tokens) as f64 / seconds)).collect()
}

struct Bench {
    model: Model,
    chunk_tokens: usize,
    logits_len: Token,
    has_state_slots: bool,
    random: StdRng,
}

struct Sequence {
    tokens: Vec<Token>,
    /// The ids of its pages of either kind.
    pages: Vec<u32>,
    state_slot: Option<u32>,
}

impl Bench {
    fn new(
        checkpoint: &Checkpoint,
        runtime: &dyn Runtime,
        options: LoadOptions,
        chunk_tokens: usize,
    ) -> Result<Self, Error> {
        check_benchmark(checkpoint, None)?;
        Ok(Self {
            model: checkpoint.load(runtime, options)?,
            chunk_tokens: chunk_tokens.clamp(1, options.step_tokens),
            logits_len: checkpoint.logits_len() as Token,
            has_state_slots: checkpoint.plan(runtime, options).architecture.has_state_slots(),
            random: StdRng::seed_from_u64(0),
        })
    }

    /// Makes a random sequence. Sequences of equal length share no pages if their indices differ.
    fn sequence(&mut self, index: usize, tokens: usize) -> Sequence {
        let pages = tokens.div_ceil(PAGE_TOKENS) as u32;
        Sequence {
            tokens: (0..tokens).map(|_| self.random.random_range(0..self.logits_len)).collect(),
            pages: (0..pages).map(|page| index as u32 * pages + page).collect(),
            state_slot: self.has_state_slots.then_some(index as u32),
        }
    }

    /// Times the prefill of the first `tokens` of a sequence, in seconds.
    fn prefill(&self, sequence: &Sequence, tokens: usize) -> Result<f64, Error> {
        let chunks = (0..tokens).step_by(self.chunk_tokens).map(|start| {
            let end = tokens.min(start + self.chunk_tokens);
            sequence.chunk(start, end, end == tokens)
        });
        chunks.map(|chunk| self.time_step(&[chunk])).sum()
    }

    /// The median seconds for a step of all the sequences.
    fn decode(&self, sequences: &[Sequence], context_tokens: usize) -> Result<f64, Error> {
        let steps = (context_tokens..context_tokens + DECODE_STEPS).map(|position| {
            let chunks: Vec<_> =
                sequences.iter().map(|sequence| sequence.chunk(position, position + 1, true)).collect();
            self.time_step(&chunks)
        });
        Ok(median(steps.collect::<Result<_, _>>()?))
    }

    fn time_step(&self, chunks: &[Chunk<'_>]) -> Result<f64, Error> {
        let start = Instant::now();
        self.model.step(chunks, &mut |_| Ok(()))?;
        Ok(start.elapsed().as_secs_f64())
    }
}

impl Sequence {
    fn chunk(&self, start: usize, end: usize, wants_logits: bool) -> Chunk<'_> {
        Chunk {
            tokens: &self.tokens[start..end],
            position: start,
            block_table: &self.pages,
            logits: wants_logits.into(),
            sliding_table: &self.pages,
            state_slot: self.state_slot,
            ..Chunk::default()
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
