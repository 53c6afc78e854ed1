//! Runs a step's forward pass, outside the lock, and hands each row of its output to that row's sequence.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bulkhead_model::{Adapter, LogitsBatch, LogitsRow, Model, OnLogits, Sampled, Shortlist};
use bulkhead_scheduler::Step;

use super::handoff::Outbox;
use super::load::Failure;
use super::pooling::Pooler;
use super::sampler::{DraftDraws, RowUse, Sampler};
use crate::error::Error;

/// One for each chunk of a step. They are boxed because they move at every step.
pub(super) type Samplers = Vec<Box<Sampler>>;

/// All the weights that a step reads.
pub(super) struct StepWeights {
    pub model: Arc<Model>,
    /// One for each chunk.
    pub adapters: Vec<Option<Arc<Adapter>>>,
}

/// What takes the model's output for each chunk of a step.
pub(super) enum Readers {
    Samplers(Samplers),
    Poolers(Vec<Pooler>),
}

/// A row of logits, and what it is for.
#[derive(Clone, Copy)]
struct Row {
    /// Its index in its `LogitsBatch`.
    in_batch: usize,
    chunk: usize,
    /// The index of the token that it predicts.
    token_index: usize,
    row_use: RowUse,
}

/// What became of a row of logits.
enum RowOutcome {
    Sampled(Sampled),
    Saved(Option<Shortlist>),
}

impl Readers {
    /// Takes the weights by value, so that the step has let go of them by the time that they can be unloaded.
    pub fn run_pass(
        &mut self,
        weights: StepWeights,
        step: &Step,
        outbox: &mut Outbox,
    ) -> Result<(), Failure> {
        match self {
            Self::Samplers(samplers) => forward_and_sample(&weights, step, samplers, outbox),
            Self::Poolers(poolers) => forward_and_pool(&weights, step, poolers, outbox),
        }
    }
}

fn forward(
    model: &Model,
    chunks: &[bulkhead_model::Chunk<'_>],
    on_logits: OnLogits<'_>,
) -> Result<(), Failure> {
    let pass = AssertUnwindSafe(|| model.step(chunks, on_logits));
    Ok(catch_unwind(pass).map_err(|_| Error::internal("the forward pass panicked"))??)
}

fn model_chunks<'a>(
    weights: &'a StepWeights,
    step: &'a Step,
) -> impl Iterator<Item = bulkhead_model::Chunk<'a>> {
    step.chunks.iter().zip(&weights.adapters).map(|(chunk, adapter)| bulkhead_model::Chunk {
        tokens: &chunk.tokens,
        position: chunk.position,
        block_table: &chunk.block_table,
        sliding_table: &chunk.sliding_table,
        freed_sliding_pages: chunk.freed_sliding_pages,
        state_slot: chunk.state_slot,
        restore_state_from: chunk.restore_state_from,
        save_state_to: chunk.save_state_to,
        uses_long_rope: chunk.uses_long_rope,
        logits: chunk.logits,
        encoder_input: &chunk.encoder_input,
        second_text_position: None,
        adapter: adapter.as_deref(),
    })
}

fn forward_and_pool(
    weights: &StepWeights,
    step: &Step,
    poolers: &mut [Pooler],
    outbox: &mut Outbox,
) -> Result<(), Failure> {
    outbox.flush();
    let chunks = model_chunks(weights, step).zip(&*poolers).map(|(chunk, pooler)| bulkhead_model::Chunk {
        second_text_position: pooler.second_text_position,
        ..chunk
    });
    forward(&weights.model, &Vec::from_iter(chunks), &mut |batch| Pooler::keep_rows(poolers, batch))
}

fn forward_and_sample(
    weights: &StepWeights,
    step: &Step,
    samplers: &mut [Box<Sampler>],
    outbox: &mut Outbox,
) -> Result<(), Failure> {
    let draft_draws: Vec<_> =
        step.chunks.iter().zip(&*samplers).map(|(chunk, sampler)| sampler.draft_draws(chunk)).collect();
    let mut outcomes = Vec::with_capacity(samplers.len());
    forward(&weights.model, &Vec::from_iter(model_chunks(weights, step)), &mut |batch| {
        outbox.flush();
        sample(batch, samplers, &draft_draws, &mut outcomes)
    })?;

    // A step that fails may be run again, so nothing is recorded until the whole of it has succeeded.
    for (chunk, sampler) in step.chunks.iter().zip(&mut *samplers) {
        sampler.cached_tokens = chunk.cached_tokens;
        sampler.record_draft(chunk);
    }
    outcomes.sort_by_key(|(row, _)| (row.chunk, row.token_index));
    for (Row { chunk, token_index, row_use, .. }, outcome) in outcomes {
        match outcome {
            RowOutcome::Sampled(sampled) => samplers[chunk].record(token_index, row_use, sampled),
            RowOutcome::Saved(shortlist) => samplers[chunk].record_saved_row(token_index, shortlist),
        }
    }
    Ok(())
}

/// Samples a batch of rows at once, and adds each row's outcome.
fn sample(
    batch: &mut LogitsBatch<'_>,
    samplers: &mut [Box<Sampler>],
    draft_draws: &[Option<DraftDraws>],
    outcomes: &mut Vec<(Row, RowOutcome)>,
) -> Result<(), bulkhead_model::Error> {
    // On a GPU the pass has only been queued, so filters that are late still have until it ends.
    if !batch.rows().iter().all(|row| samplers[row.chunk].poll_filters()) {
        batch.wait()?;
        batch.rows().iter().for_each(|row| _ = samplers[row.chunk].poll_filters());
    }
    let rows = batch.rows().iter().enumerate().map(|(in_batch, &LogitsRow { chunk, position })| {
        let token_index = samplers[chunk].index_predicted_at(position);
        Row { in_batch, chunk, token_index, row_use: samplers[chunk].row_use(token_index) }
    });
    let (saved, others): (Vec<_>, Vec<_>) = rows.partition(|row| row.row_use == RowUse::Save);
    save(batch, &saved, samplers, outcomes)?;

    let request = |row: Row| match (row.row_use, &draft_draws[row.chunk]) {
        (RowUse::Verify, Some(draws)) => Some(samplers[row.chunk].draft_request(draws, row.token_index)),
        _ => samplers[row.chunk].request(row.row_use),
    };
    let (sampled, requests): (Vec<_>, Vec<_>) =
        others.into_iter().filter_map(|row| Some((row, (row.in_batch, request(row)?)))).unzip();
    if !requests.is_empty() {
        outcomes
            .extend(sampled.into_iter().zip(batch.sample(&requests)?.into_iter().map(RowOutcome::Sampled)));
    }
    Ok(())
}

/// Keeps what the tasks need of some rows.
fn save(
    batch: &mut LogitsBatch<'_>,
    rows: &[Row],
    samplers: &mut [Box<Sampler>],
    outcomes: &mut Vec<(Row, RowOutcome)>,
) -> Result<(), bulkhead_model::Error> {
    let requests = rows.iter().filter_map(|row| {
        let (request, count) = samplers[row.chunk].shortlist_request(row.token_index)?;
        Some((row.in_batch, request, count))
    });
    let requests: Vec<_> = requests.collect();
    let shortlists = if requests.is_empty() { None } else { batch.shortlist(&requests)? };
    let mut shortlists: HashMap<_, _> =
        requests.iter().map(|(row, ..)| *row).zip(shortlists.unwrap_or_default()).collect();
    for &row in rows {
        let (sampler, shortlist) = (&mut samplers[row.chunk], shortlists.remove(&row.in_batch));
        if shortlist.is_none() || sampler.wants_logprobs() {
            batch.save(row.in_batch, sampler.logits_to_fill(row.token_index))?;
        }
        outcomes.push((row, RowOutcome::Saved(shortlist)));
    }
    Ok(())
}
