//! Proposes a sequence's drafts, and verifies them by sampling.
//!
//! The row after each draft token is sampled just as it would have been in a step of its own, and counts only if
//! the tokens before it have turned out to be the draft's. So a draft decides how much is computed, and never
//! what is generated.

use bulkhead_model::{SampleRequest, Token};
use bulkhead_scheduler::{Chunk, DraftToken};

use super::{DrawRules, Sampler};
use crate::drafter::Drafter;

/// What a sequence that speculates has for it.
pub(crate) struct DraftSpec {
    pub drafter: Drafter,
    /// The longest draft.
    pub max_tokens: usize,
}

/// A sequence's draft tokens so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct DraftCounts {
    pub computed: usize,
    pub accepted: usize,
}

/// The draws after each token of a chunk's draft, as they would be if the draft were right up to there.
pub(in crate::engine_core) struct DraftDraws {
    /// The sequence with the draft.
    tokens: Vec<Token>,
    rules: Vec<DrawRules>,
}

impl Sampler {
    /// A guess at what follows the last token. The scheduler decides how much of it is computed.
    pub fn propose_draft(&self) -> Vec<DraftToken> {
        let Some(DraftSpec { drafter, max_tokens }) = &self.spec.drafts else { return Vec::new() };
        if self.scheduled_tokens < self.tokens.len() || self.is_finished() {
            return Vec::new();
        }
        // Nothing follows an end token, and a prediction may have tokens that the model lacks.
        let has_successor = |guess: &DraftToken| {
            (guess.token as usize) < self.spec.vocabulary_len && !self.spec.end_tokens.contains(&guess.token)
        };
        drafter.guesses(&self.tokens).take(*max_tokens).take_while(has_successor).collect()
    }

    /// Prepares to sample a chunk's draft rows all at once. `None` if it has none, or if plugins must first see
    /// each token, in which case the rows are saved.
    pub fn draft_draws(&self, chunk: &Chunk) -> Option<DraftDraws> {
        (chunk.draft_tokens > 0 && !self.has_plugins()).then(|| {
            let tokens = [&self.tokens, chunk.draft()].concat();
            let ends = self.tokens.len() + 1..=tokens.len();
            DraftDraws { rules: ends.map(|end| self.draw_rules(&tokens[..end], None)).collect(), tokens }
        })
    }

    /// What to ask the back end to do with the draft row that predicts the token at `index`.
    pub fn draft_request<'a>(&'a self, draws: &'a DraftDraws, index: usize) -> SampleRequest<'a> {
        self.draw_request(&draws.tokens[..index], &draws.rules[index - self.tokens.len() - 1], None)
    }

    /// Notes the draft of a chunk that has been computed, before any of its rows is recorded.
    pub fn record_draft(&mut self, chunk: &Chunk) {
        self.draft.extend(chunk.draft());
        self.draft_counts.computed += chunk.draft_tokens;
    }

    /// The tokens that may be those of the last step's draft. The last token is left out, as it has no row yet.
    pub fn tokens_since_draft(&self) -> &[Token] {
        self.tokens[self.scheduled_tokens..].split_last().map_or(&[], |(_, earlier)| earlier)
    }

    /// Whether the last step's row for the token at `index` was computed from the tokens that really precede it.
    pub(super) fn is_row_valid(&self, index: usize) -> bool {
        index <= self.scheduled_tokens + self.accepted_draft_tokens()
    }

    /// The counts up to the last token.
    pub(super) fn draft_counts(&self) -> DraftCounts {
        DraftCounts {
            accepted: self.draft_counts.accepted + self.accepted_draft_tokens(),
            ..self.draft_counts
        }
    }

    /// Ends the verification of the last step's draft.
    pub(super) fn close_draft(&mut self) {
        self.draft_counts = self.draft_counts();
        self.draft.clear();
    }

    fn accepted_draft_tokens(&self) -> usize {
        let pairs = self.draft.iter().zip(&self.tokens[self.scheduled_tokens..]);
        pairs.take_while(|(guess, token)| guess == token).count()
    }
}
