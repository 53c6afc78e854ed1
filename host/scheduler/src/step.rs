//! One forward pass, and how its tokens are shared among the sequences.

use crate::job::JobId;
use crate::prefill_turns::Turn;
use crate::resident::{Resident, ResidentId};
use crate::sequence::{Sequence, Token};
use crate::share::Share;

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

/// A sequence that has all the memory for its next chunk.
pub(crate) struct Ready<'a> {
    pub job: JobId,
    pub share: Share,
    pub sequence: &'a Sequence,
}

impl Step {
    /// Each team's `ready` sequences come oldest first. Also returns what each team's prompts got.
    pub(crate) fn new(model: &Resident, ready: &[Ready]) -> (Self, Vec<Turn>) {
        let (counts, turns) = share_tokens(ready, model);
        let chunks = std::iter::zip(ready, counts)
            .filter(|&(_, count)| count > 0)
            .map(|(ready, count)| Chunk::new(ready.job, ready.sequence, count));
        (Self { model: model.spec.id, chunks: chunks.collect() }, turns)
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

/// How many tokens each sequence computes in this step, and what each team's prompts get.
///
/// Each decoding sequence gets its one token. The teams take turns at the token budget for their prompts.
fn share_tokens(ready: &[Ready], model: &Resident) -> (Vec<usize>, Vec<Turn>) {
    let mut counts: Vec<_> =
        ready.iter().map(|it| usize::from(it.sequence.uncomputed_tokens() == 1)).collect();
    let budget = &model.token_budget;
    let mut budget = if counts.contains(&1) { budget.beside_decoding() } else { budget.for_prompts_alone() };

    // A sequence whose next pages an older one is about to compute waits, and then shares those pages.
    let waits_for_older = |index: usize| {
        let sequence = ready[index].sequence;
        !sequence.shareable_pages().is_empty()
            && ready[..index].iter().any(|older| sequence.should_wait_for(older.sequence))
    };
    let mut prefills: Vec<_> =
        (0..ready.len()).filter(|&index| counts[index] == 0 && !waits_for_older(index)).collect();
    let team = |index: usize| ready[index].share.team;
    prefills.sort_by_key(|&index| model.prefill_turns.rank(team(index)));

    let mut turns = Vec::new();
    for indices in prefills.chunk_by(|&a, &b| team(a) == team(b)) {
        let prompts: Vec<_> = indices.iter().map(|&index| ready[index].sequence).collect();
        let team_counts = share_among_prompts(&prompts, budget, turns.is_empty());
        let tokens = team_counts.iter().sum();
        let wanted_more = tokens < prompts.iter().map(|prompt| prompt.max_chunk_tokens()).sum();
        turns.push(Turn { share: ready[indices[0]].share, tokens, wanted_more });
        budget = budget.saturating_sub(tokens);
        std::iter::zip(indices, team_counts).for_each(|(&index, count)| counts[index] = count);
    }
    (counts, turns)
}

/// Shares a budget among one team's prompts.
///
/// The oldest gets a quarter, so that it is sure to end, and the rest goes to the shortest first, so that a short
/// prompt is not stuck behind a long one. An indivisible sequence gets all its tokens or none. If it is the oldest
/// of the step's first team, it gets them whatever the budget.
fn share_among_prompts(prompts: &[&Sequence], mut budget: usize, is_first_team: bool) -> Vec<usize> {
    let mut counts = vec![0; prompts.len()];
    let oldest_tokens = prompts[0].max_chunk_tokens();
    if !prompts[0].is_indivisible() {
        counts[0] = oldest_tokens.min(budget / 4);
    } else if is_first_team || oldest_tokens <= budget {
        counts[0] = oldest_tokens;
    }
    budget = budget.saturating_sub(counts[0]);

    let mut shortest_first: Vec<_> = (0..prompts.len()).collect();
    shortest_first.sort_by_key(|&index| prompts[index].uncomputed_tokens());
    for index in shortest_first {
        let wanted = prompts[index].max_chunk_tokens() - counts[index];
        let more = if wanted > budget && prompts[index].is_indivisible() { 0 } else { wanted.min(budget) };
        counts[index] += more;
        budget -= more;
    }
    counts
}
