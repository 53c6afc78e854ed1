//! Gives sequences their KV pages and state slots, and takes them back.

use super::Scheduler;
use crate::action::{Action, UnloadReason};
use crate::device::{DeviceBytes, DeviceId};
use crate::job::JobId;
use crate::kv_spec::PageKind;
use crate::ledger::Account;
use crate::pages::{PagePools, Released, Retention};
use crate::sequence::Sequence;

impl Scheduler {
    /// What a sequence lacks to run its next chunk. `None` if it lacks nothing.
    pub(super) fn missing_kv_bytes(&self, id: JobId) -> Option<DeviceBytes> {
        let sequence = self.sequence(id);
        let missing = sequence.missing_pages().into_iter().filter(|&(_, count)| count > 0);
        missing.map(|(kind, count)| sequence.page_bytes(kind) * count).reduce(|a, b| a + b)
    }

    /// Gives a sequence all the KV that it lacks, or nothing if that much cannot be freed.
    pub(super) fn allocate_kv(&mut self, id: JobId) -> bool {
        self.adopt_state_copy_if_short(id);
        let Some(bytes) = self.missing_kv_bytes(id) else { return true };
        if !self.free_up(bytes, UnloadReason::Memory(None)) {
            return false;
        }
        self.ledger.charge(Account::Kv, bytes);
        let (sequence, pools) = self.sequence_and_pools(id);
        for (kind, count) in sequence.missing_pages() {
            let mut pages = std::iter::repeat_with(|| pools[kind].allocate()).take(count);
            match kind {
                PageKind::Full => sequence.block_table.extend(pages),
                PageKind::Sliding => sequence.sliding_table.extend(pages),
                PageKind::State => sequence.state_slot = sequence.state_slot.or(pages.next()),
            }
        }
        true
    }

    /// Takes a sequence's KV away. It is computed again later, unless the prefix cache still has it.
    pub(super) fn preempt(&mut self, id: JobId) {
        self.counters.preemptions += u64::from(self.jobs[&id].holds_kv());
        self.release_kv(id);
    }

    pub(super) fn release_kv(&mut self, id: JobId) {
        let Some(sequence) = &mut self.job_mut(id).sequence else { return };
        sequence.computed_tokens = 0;
        sequence.draft.clear();
        sequence.freed_sliding_pages = 0;
        if !sequence.has_prefilled {
            sequence.cached_tokens = 0;
        }
        let pages = std::mem::take(&mut sequence.block_table);
        let sliding_pages = std::mem::take(&mut sequence.sliding_table);
        self.release_state(id);
        // The cache must evict the last pages first, since a page is of no use without those before it.
        for page in sliding_pages.into_iter().rev() {
            self.release_page(id, PageKind::Sliding, page, Retention::Kept);
        }
        for (index, page) in pages.into_iter().enumerate().rev() {
            self.refresh_resume_points(id, index);
            self.release_page(id, PageKind::Full, page, Retention::Kept);
        }
    }

    /// Gives back the sliding pages before the one at `first_kept`.
    pub(super) fn release_sliding_pages(&mut self, id: JobId, first_kept: usize) {
        let sequence = self.sequence_mut(id);
        let first = std::mem::replace(&mut sequence.freed_sliding_pages, first_kept);
        let count = (first_kept - first).min(sequence.sliding_table.len());
        let pages: Vec<_> = sequence.sliding_table.drain(..count).collect();
        for (index, page) in (first..).zip(pages) {
            let is_kept = self.sequence(id).is_needed_to_resume(PageKind::Sliding, index);
            let retention = if is_kept { Retention::Kept } else { Retention::Expendable };
            self.release_page(id, PageKind::Sliding, page, retention);
        }
    }

    /// Takes a reference to the prefix cache's page for the tokens of a sequence's page at `index`.
    pub(super) fn share_page(&mut self, id: JobId, kind: PageKind, index: usize) -> Option<u32> {
        let (sequence, pools) = self.sequence_and_pools(id);
        let (page, was_cached) = pools[kind].share(sequence.page_hashes.get(index)?)?;
        if was_cached {
            let bytes = sequence.page_bytes(kind);
            self.ledger.transfer(Account::PrefixCache, Account::Kv, bytes);
        }
        Some(page)
    }

    pub(super) fn release_page(&mut self, id: JobId, kind: PageKind, page: u32, retention: Retention) {
        self.released_pages += 1;
        let rank = (retention, self.released_pages);
        let (sequence, pools) = self.sequence_and_pools(id);
        let (model, bytes) = (sequence.model, sequence.page_bytes(kind));
        match pools[kind].release(page, rank) {
            Released::StillShared => {}
            Released::Cached => self.ledger.transfer(Account::Kv, Account::PrefixCache, bytes),
            Released::Freed => {
                self.ledger.credit(Account::Kv, bytes);
                self.actions.push(Action::FreePage(model, kind, page));
            }
        }
    }

    /// False if the device has no cached page.
    pub(super) fn evict_cached_page(&mut self, device: DeviceId) -> bool {
        let models = self.models().filter(|model| model.spec.device() == device);
        let pools = models.flat_map(|model| PageKind::ALL.map(|kind| (model, kind)));
        let ranks =
            pools.filter_map(|(model, kind)| Some((model.pools[kind].lowest_rank()?, model.spec.id, kind)));
        let Some((_, id, kind)) = ranks.min() else { return false };
        let model = self.resident_mut(id);
        let Some(page) = model.pools[kind].evict_lowest_ranked() else { return false };
        let bytes = model.spec.page_bytes(kind);
        self.ledger.credit(Account::PrefixCache, bytes);
        self.actions.push(Action::FreePage(id, kind, page));
        true
    }

    pub(super) fn sequence_and_pools(&mut self, id: JobId) -> (&mut Sequence, &mut PagePools) {
        let sequence = self.jobs.get_mut(&id).and_then(|job| job.sequence.as_mut());
        let sequence = sequence.expect("only a job with a sequence has pages");
        let model = self.residents.get_mut(&sequence.model).expect("a sequence with pages leases its model");
        (sequence, &mut model.pools)
    }
}
