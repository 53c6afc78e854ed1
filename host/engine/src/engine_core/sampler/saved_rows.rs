//! The rows of logits that a step could not sample, because a mask was late or a plugin has to draw.
//!
//! They are the row after the sequence's last token and those after its draft tokens. The request's task uses them
//! up in order, for as long as the draft holds.

use std::ops::Range;

use bulkhead_model::{SampleRequest, SavedLogits, Shortlist};

use super::{RowUse, Sampler};
use crate::error::Error;

/// A step finds at most this many candidates for a sampler plugin, which costs about as much as sampling does. A plugin
/// that wants more has them sorted in its own request's time.
const MAX_CANDIDATES_IN_STEP: usize = 2048;

#[derive(Default)]
pub(super) struct SavedRows {
    /// One for the row after the last scheduled token, and one for each draft row. Each step reuses them.
    logits: Vec<SavedLogits>,
    /// The plugin's candidates for the first row, if the step has found them. It then saves that row's logits
    /// only for their log-probabilities.
    shortlist: Option<Shortlist>,
    /// The indices of the tokens whose rows have yet to be used.
    waiting: Range<usize>,
}

impl SavedRows {
    pub fn clear(&mut self) {
        (self.waiting, self.shortlist) = (0..0, None);
    }
}

impl Sampler {
    /// What to ask the back end for so that the plugin need not go through a row itself, with the count of candidates.
    /// `None` if the sequence has no plugin, or if the mask for the token at `index` is not known yet.
    pub fn shortlist_request(&self, index: usize) -> Option<(SampleRequest<'_>, usize)> {
        let count = self.spec.plugin_candidates.filter(|&count| count <= MAX_CANDIDATES_IN_STEP)?;
        let is_next = index == self.scheduled_tokens && index == self.tokens.len();
        Some((self.request(RowUse::Sample).filter(|_| is_next)?, count))
    }

    /// Where a step is to save the row that predicts the token at `index`.
    pub fn logits_to_fill(&mut self, index: usize) -> &mut SavedLogits {
        let row = index - self.scheduled_tokens;
        let logits = &mut self.saved.logits;
        logits.resize_with(logits.len().max(row + 1), || SavedLogits::new(self.spec.vocabulary_len));
        &mut logits[row]
    }

    /// Notes that the row for the token at `index` has been kept, whole or as a shortlist.
    pub fn record_saved_row(&mut self, index: usize, shortlist: Option<Shortlist>) {
        if self.saved.waiting.is_empty() {
            (self.saved.waiting.start, self.saved.shortlist) = (index, shortlist);
        }
        self.saved.waiting.end = index + 1;
    }

    /// Whether the task has a row to use before the sequence can go on.
    pub fn has_saved_logits(&self) -> bool {
        self.next_saved_row().is_some()
    }

    /// Whether the last step has left it to the task to draw with a plugin or to verify a draft.
    pub fn awaits_task(&self) -> bool {
        let is_draft_row = |index| index > self.scheduled_tokens;
        self.next_saved_row()
            .is_some_and(|index| self.spec.plugin_candidates.is_some() || is_draft_row(index))
    }

    /// Does with the saved rows what the step would have done if the filters had been on time. It stops after
    /// drawing a token, or at a row that a plugin is to draw from.
    pub fn use_saved_logits(&mut self) -> Result<(), Error> {
        while let Some(index) = self.next_saved_row() {
            let row_use = self.real_row_use(index);
            if row_use == RowUse::Save {
                break;
            }
            if let Some(SampleRequest { source, top_logprobs, .. }) = self.request(row_use) {
                let sampled = self.saved_logits().sample(source, top_logprobs)?;
                self.record(index, row_use, sampled);
            }
            self.finish_saved_row();
        }
        Ok(())
    }

    /// The draw that a plugin is to make from the next saved row, if there is one to make.
    pub fn plugin_request(&self) -> Option<SampleRequest<'_>> {
        self.request(RowUse::Sample).filter(|_| self.next_saved_row() == Some(self.tokens.len()))
    }

    /// The plugin's candidates for the next saved row, if the step has found them.
    pub fn take_shortlist(&mut self) -> Option<Shortlist> {
        self.saved.shortlist.take()
    }

    /// The logits of the next saved row.
    pub fn saved_logits(&self) -> &SavedLogits {
        &self.saved.logits[self.saved.waiting.start - self.scheduled_tokens]
    }

    /// Moves on from the next saved row.
    pub fn finish_saved_row(&mut self) {
        (self.saved.waiting.start, self.saved.shortlist) = (self.saved.waiting.start + 1, None);
    }

    fn next_saved_row(&self) -> Option<usize> {
        self.saved.waiting.clone().next().filter(|&index| self.is_row_valid(index))
    }
}
