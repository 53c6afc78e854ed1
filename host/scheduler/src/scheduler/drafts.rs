//! Computes draft tokens after a sequence's own, and rolls back those that turn out to be wrong.
//!
//! A draft is not part of its sequence until it is accepted, so its pages are neither hashed nor shared. Its memory
//! is optional: it takes only what is free or cached, and gives that up before anything is evicted or preempted.
//!
//! Keys and values are rolled back by writing over them. Recurrent state cannot be, so a chunk with a draft works
//! on a copy of it. If any of the draft is rejected, the sequence returns to the original, and its next chunk
//! computes the accepted tokens again.

use super::Scheduler;
use crate::draft::{DraftToken, StepCost};
use crate::job::JobId;
use crate::kv_spec::PageKind;
use crate::pages::Retention;
use crate::sequence::Token;
use crate::step::{Chunk, Step};

impl Scheduler {
    /// Offers a guess at what follows the tokens that were last [appended](Self::append_tokens). The chunk that
    /// reaches the sequence's end computes as much of it as is worth the rows, which may be none.
    pub fn propose_draft(&mut self, id: JobId, draft: Vec<DraftToken>) {
        self.sequence_mut(id).proposed_draft = draft;
    }

    /// Settles the draft of a sequence's last step, given the `tokens` that really follow. Returns how many
    /// of them have been computed, and are now part of the sequence.
    ///
    /// [`append_tokens`](Self::append_tokens) does this itself. A sequence that has ended calls it only so that
    /// the prefix cache gets its last pages.
    pub fn accept_draft(&mut self, id: JobId, tokens: &[Token]) -> usize {
        let sequence = self.sequence_mut(id);
        let draft = std::mem::take(&mut sequence.draft);
        if draft.is_empty() {
            return 0;
        }
        let mut accepted = draft.iter().zip(tokens).take_while(|(guess, token)| guess == token).count();
        let mut unused_state = sequence.state_before_draft.take();
        if unused_state.is_some() && accepted < draft.len() {
            std::mem::swap(&mut unused_state, &mut sequence.state_slot);
            accepted = 0;
        }
        sequence.extend(&tokens[..accepted]);
        let (end, mut unused) = (sequence.tokens.len(), sequence.take_pages_past_the_end());
        unused.extend(unused_state.map(|slot| (PageKind::State, slot)));
        if !unused.is_empty() {
            self.reschedule_if_any_wait();
        }
        unused.into_iter().for_each(|(kind, page)| self.release_page(id, kind, page, Retention::Expendable));
        if accepted > 0 {
            self.advance_to(id, end);
        }
        accepted
    }

    /// Frees what the drafts hold whose steps have ended. Any of their tokens that are accepted later are
    /// computed again.
    pub(super) fn discard_drafts(&mut self) {
        for rank in 0..self.admitted.len() {
            let (id, job) = (self.admitted[rank], &self.jobs[&self.admitted[rank]]);
            if job.sequence.is_some() && !job.is_in_step {
                self.accept_draft(id, &[]);
            }
        }
    }

    /// Adds drafts to the chunks of a step, which has room for `spare_rows` more.
    pub(super) fn add_drafts(&mut self, step: &mut Step, cost: StepCost, spare_rows: usize) {
        let mut proposals = Vec::new();
        for chunk in &step.chunks {
            let sequence = self.sequence_mut(chunk.job);
            let mut proposal =
                if chunk.is_last { std::mem::take(&mut sequence.proposed_draft) } else { Vec::new() };
            proposal.truncate(sequence.max_draft_tokens(proposal.len()));
            proposals.push(proposal);
        }
        let shares = cost.share_rows(&Vec::from_iter(proposals.iter().map(Vec::as_slice)), spare_rows);
        for ((chunk, proposal), share) in step.chunks.iter_mut().zip(proposals).zip(shares) {
            if share > 0 && self.allocate_draft(chunk.job, &proposal[..share]) {
                *chunk = Chunk::new(chunk.job, self.sequence(chunk.job), chunk.tokens.len());
            }
        }
    }

    /// Gives a sequence as much of a draft as there is memory for. False if that is none.
    fn allocate_draft(&mut self, id: JobId, draft: &[DraftToken]) -> bool {
        let sequence = self.sequence_mut(id);
        sequence.draft = draft.iter().map(|guess| guess.token).collect();
        let is_recurrent = sequence.kv.recurrent_state_bytes.is_some();
        // The draft's copy of the state must not push out the two that the sequence keeps in the prefix cache.
        let state_bytes = sequence.page_bytes(PageKind::State) * if is_recurrent { 3 } else { 0 };
        let prompt_page = sequence.resume_points.prompt().checked_sub(1);
        while !(self.missing_kv_bytes(id).unwrap_or_default() + state_bytes).fits(self.free_or_cached_bytes())
        {
            let draft = &mut self.sequence_mut(id).draft;
            draft.pop();
            if draft.is_empty() {
                return false;
            }
        }
        if is_recurrent {
            prompt_page.into_iter().for_each(|index| self.refresh_resume_points(id, index));
            let sequence = self.sequence_mut(id);
            sequence.state_before_draft = sequence.state_slot.take();
        }
        assert!(self.allocate_kv(id), "cached memory was miscounted");
        true
    }
}
