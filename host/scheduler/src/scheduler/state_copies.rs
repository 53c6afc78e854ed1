//! Keeps copies of recurrent state in the prefix cache.
//!
//! Recurrent state cannot be cut back to an earlier token, so a sequence can skip only to a boundary at
//! which another has saved a copy. A copy is optional: it takes memory that is free or cached, and nothing
//! waits, is preempted or is unloaded for it. A sequence holds a copy only until the step that reads or
//! writes it has ended.

use super::Scheduler;
use crate::action::UnloadReason;
use crate::job::JobId;
use crate::kv_spec::PageKind::State;
use crate::ledger::Account;
use crate::pages::Retention;

impl Scheduler {
    /// A slot for a copy of a sequence's state at the position `end`, if one is due there and fits.
    pub(super) fn allocate_state_copy(&mut self, id: JobId, end: usize) -> Option<u32> {
        let (sequence, pools) = self.sequence_and_pools(id);
        let point = sequence.next_state_copy().filter(|point| point * sequence.page_tokens == end)?;
        if pools[State].contains(&sequence.page_hashes[point - 1]) {
            return None;
        }
        // A rolling copy must not push out the prompt's, which may be all that the next turn can use.
        let prompt_page = sequence.resume_points.prompt().checked_sub(1).filter(|&index| {
            sequence.resume_points.is_rolling(point) && pools[State].contains(&sequence.page_hashes[index])
        });
        let bytes = sequence.page_bytes(State);
        if !(bytes * (1 + usize::from(prompt_page.is_some()))).fits(self.free_or_cached_bytes()) {
            return None;
        }
        if let Some(replaced) = self.sequence_mut(id).resume_points.note_copy(point) {
            self.discard_state_copy(id, replaced);
        }
        prompt_page.into_iter().for_each(|index| self.refresh_resume_points(id, index));
        assert!(self.free_up(bytes, UnloadReason::Memory(None)), "cached memory was miscounted");
        self.ledger.charge(Account::Kv, bytes);
        let (sequence, pools) = self.sequence_and_pools(id);
        sequence.save_state_to = Some(pools[State].allocate());
        sequence.save_state_to
    }

    /// Shows other sequences the copy that a step has just written.
    pub(super) fn publish_state_copy(&mut self, id: JobId, copy: u32) {
        let (sequence, pools) = self.sequence_and_pools(id);
        pools[State].register(copy, sequence.page_hashes[sequence.computed_pages() - 1]);
    }

    /// A reservation counts one state, so a sequence may have no room for a slot beside the copy that it
    /// starts from. It then takes the copy out of the cache, and uses it as its slot.
    pub(super) fn adopt_state_copy_if_short(&mut self, id: JobId) {
        let sequence = self.sequence(id);
        let (Some(copy), None) = (sequence.restore_state_from, sequence.state_slot) else { return };
        let bytes = self.missing_kv_bytes(id).unwrap_or_default();
        if bytes.fits(self.spare_bytes())
            || !bytes.fits(self.reclaimable_bytes() + sequence.page_bytes(State))
        {
            return;
        }
        let (sequence, pools) = self.sequence_and_pools(id);
        if pools[State].make_private(copy) {
            sequence.state_slot = sequence.restore_state_from.take();
        }
    }

    /// Releases a sequence's state slot, and any copies that it holds.
    pub(super) fn release_state(&mut self, id: JobId) {
        let sequence = self.sequence_mut(id);
        for slot in [sequence.state_slot.take(), sequence.state_before_draft.take()].into_iter().flatten() {
            self.release_page(id, State, slot, Retention::Expendable);
        }
        self.release_state_copies(id);
    }

    pub(super) fn release_state_copies(&mut self, id: JobId) {
        let sequence = self.sequence_mut(id);
        for copy in [sequence.restore_state_from.take(), sequence.save_state_to.take()].into_iter().flatten()
        {
            self.release_page(id, State, copy, Retention::Kept);
        }
    }

    /// Frees the copy at a sequence's `point`, unless some sequence is about to start from it.
    fn discard_state_copy(&mut self, id: JobId, point: usize) {
        if let Some(copy) = self.share_page(id, State, point - 1) {
            self.sequence_and_pools(id).1[State].make_private(copy);
            self.release_page(id, State, copy, Retention::Kept);
        }
    }
}
