//! One forward pass, and how its tokens are shared among the sequences.

use crate::job::JobId;
use crate::resident::ResidentId;
use crate::sequence::{Sequence, Token};
use crate::token_budget::TokenBudget;

/// One forward pass of one model.
#[derive(Debug)]
pub struct Step {
    /// The model to run.
    pub model: ResidentId,
    /// At most one for each sequence. They hold at most `max_batch_size` tokens of decoding, plus
    /// the largest of the device's `prefill_tokens` and the model's `whole_input_tokens`. Drafts stay
    /// within that.
    pub chunks: Vec<Chunk>,
}

/// One sequence's part of a [`Step`].
#[derive(Debug)]
pub struct Chunk {
    /// The job whose sequence it is.
    pub job: JobId,
    /// The tokens to compute.
    pub tokens: Vec<Token>,
    /// How many of the last of those tokens are a [draft](crate::Scheduler::propose_draft), and not yet part of
    /// the sequence.
    pub draft_tokens: usize,
    /// The position of the first of the tokens in the sequence.
    pub position: usize,
    /// All that the model's encoder reads, if it has one.
    pub encoder_input: Vec<Token>,
    /// The sequence's pages, in order. They hold the tokens after the encoder's.
    pub block_table: Vec<u32>,
    /// The sequence's sliding pages, from the window of the chunk's first token to the chunk's end at least.
    pub sliding_table: Vec<u32>,
    /// How many sliding pages the sequence has given back before those.
    pub freed_sliding_pages: usize,
    /// The sequence's state slot, if its model uses them.
    pub state_slot: Option<u32>,
    /// A slot whose recurrent state is to be copied to `state_slot` before the chunk runs.
    pub restore_state_from: Option<u32>,
    /// A slot that is to get a copy of the recurrent state after the chunk.
    pub save_state_to: Option<u32>,
    /// Whether the sequence is longer than its model's [`short_rope_tokens`](crate::KvSpec::short_rope_tokens).
    pub uses_long_rope: bool,
    /// Logits are wanted for this many of the last tokens, which include all of the draft.
    pub logits: usize,
    /// Whether the chunk reaches the end of the sequence, which then waits for more tokens.
    pub is_last: bool,
    /// Prompt tokens that the sequence took from the prefix cache.
    pub cached_tokens: usize,
}

impl Step {
    /// `sequences` are those of `model` that are ready to run, oldest first.
    pub(crate) fn new(model: ResidentId, sequences: &[(JobId, &Sequence)], budget: &TokenBudget) -> Self {
        let chunks = std::iter::zip(sequences, share_tokens(sequences, budget))
            .filter(|&(_, count)| count > 0)
            .map(|(&(job, sequence), count)| Chunk::new(job, sequence, count));
        Self { model, chunks: chunks.collect() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.tokens.len()).sum()
    }
}

impl Chunk {
    /// The position after its last token.
    pub fn end(&self) -> usize {
        self.position + self.tokens.len()
    }

    /// The draft that its tokens end with.
    pub fn draft(&self) -> &[Token] {
        &self.tokens[self.tokens.len() - self.draft_tokens..]
    }

    /// The next `count` of a sequence's tokens, and its draft if it has been given one.
    pub(crate) fn new(job: JobId, sequence: &Sequence, count: usize) -> Self {
        let (position, end) = (sequence.computed_tokens, sequence.computed_tokens + count);
        Self {
            job,
            tokens: [&sequence.tokens[position..end], &sequence.draft].concat(),
            draft_tokens: sequence.draft.len(),
            position,
            encoder_input: sequence.tokens[..sequence.encoder_tokens].to_vec(),
            block_table: sequence.block_table.clone(),
            sliding_table: sequence.sliding_table.clone(),
            freed_sliding_pages: sequence.freed_sliding_pages,
            state_slot: sequence.state_slot,
            restore_state_from: sequence.restore_state_from.or(sequence.state_before_draft),
            save_state_to: None,
            uses_long_rope: sequence.uses_long_rope(),
            logits: sequence.logits_from.map_or(0, |from| end.saturating_sub(from)) + sequence.draft.len(),
            is_last: end == sequence.tokens.len(),
            cached_tokens: sequence.cached_tokens,
        }
    }
}

/// How many tokens each sequence computes in this step.
///
/// Each decoding sequence gets its one token. The prompts share the token budget: the oldest gets a
/// quarter, so that it is sure to end, and the rest goes to the shortest first, so that a short
/// prompt is not stuck behind a long one. An indivisible sequence gets all its tokens or none, and if it is
/// the oldest it gets them whatever the budget.
fn share_tokens(sequences: &[(JobId, &Sequence)], budget: &TokenBudget) -> Vec<usize> {
    let remaining = |index: usize| sequences[index].1.uncomputed_tokens();
    let limit = |index: usize| sequences[index].1.max_chunk_tokens();
    let is_indivisible = |index: usize| sequences[index].1.is_indivisible();
    let mut shares: Vec<_> = (0..sequences.len()).map(|index| usize::from(remaining(index) == 1)).collect();
    let mut budget = if shares.contains(&1) { budget.beside_decoding() } else { budget.for_prompts_alone() };

    // A sequence whose next pages an older one is about to compute waits, and then shares those pages.
    let waits_for_older = |index: usize| {
        let sequence = sequences[index].1;
        !sequence.shareable_pages().is_empty()
            && sequences[..index].iter().any(|(_, older)| sequence.should_wait_for(older))
    };
    let mut prefills: Vec<_> =
        (0..sequences.len()).filter(|&index| remaining(index) > 1 && !waits_for_older(index)).collect();
    if let Some(&oldest) = prefills.first() {
        shares[oldest] = if is_indivisible(oldest) { limit(oldest) } else { limit(oldest).min(budget / 4) };
        budget = budget.saturating_sub(shares[oldest]);
    }
    prefills.sort_by_key(|&index| remaining(index));
    for index in prefills {
        let wanted = limit(index) - shares[index];
        let more = if wanted > budget && is_indivisible(index) { 0 } else { wanted.min(budget) };
        shares[index] += more;
        budget -= more;
    }
    shares
}
