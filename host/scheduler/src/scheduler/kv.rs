//! Gives sequences their KV pages and state slots, and takes them back.

use super::Scheduler;
use crate::action::{Action, UnloadReason};
use crate::device::{DeviceBytes, DeviceId};
use crate::job::JobId;
use crate::ledger::Account;
use crate::pages::Released;
use crate::resident::ResidentId;

impl Scheduler {
    /// Skips as much of a sequence as other sequences have computed, by sharing their pages.
    pub(super) fn share_cached_prefix(&mut self, id: JobId, model: ResidentId) {
        while let Some((index, hash)) = self.sequence_mut(id).next_shareable_page()
            && let Some((page, was_cached)) = self.resident_mut(model).pages.share(&hash)
        {
            if was_cached {
                self.ledger.transfer(
                    Account::PrefixCache,
                    Account::Kv,
                    self.residents[&model].spec.page_bytes(),
                );
            }
            let sequence = self.sequence_mut(id);
            let end = (index + 1) * sequence.page_tokens;
            let is_prompt = sequence.logits_from < Some(sequence.prompt_tokens);
            let saved_tokens = if is_prompt { end - sequence.computed_tokens } else { 0 };
            sequence.cached_tokens += saved_tokens;
            sequence.computed_tokens = end;
            match sequence.block_table.get_mut(index).map(|own| std::mem::replace(own, page)) {
                Some(own) => self.release_page(model, own),
                None => sequence.block_table.push(page),
            }
            self.counters.cached_tokens += saved_tokens as u64;
        }
    }

    /// What a sequence lacks to hold all its tokens. `None` if it lacks nothing.
    pub(super) fn missing_kv_bytes(&self, id: JobId) -> Option<DeviceBytes> {
        let sequence = self.jobs[&id].sequence.as_ref()?;
        match (sequence.missing_pages(), sequence.missing_state_slot()) {
            (0, None) => None,
            (pages, slot_bytes) => Some(sequence.page_bytes * pages + slot_bytes.unwrap_or_default()),
        }
    }

    /// Gives a sequence all the KV that it lacks, or nothing if that much cannot be freed.
    pub(super) fn allocate_kv(&mut self, id: JobId, model: ResidentId) -> bool {
        let Some(bytes) = self.missing_kv_bytes(id) else { return true };
        if !self.free_up(bytes, UnloadReason::Memory(None)) {
            return false;
        }
        self.ledger.charge(Account::Kv, bytes);
        for _ in 0..self.sequence_mut(id).missing_pages() {
            let page = self.resident_mut(model).pages.allocate();
            self.sequence_mut(id).block_table.push(page);
        }
        if self.sequence_mut(id).missing_state_slot().is_some() {
            let slot = self.resident_mut(model).state_slots.allocate();
            self.sequence_mut(id).state_slot = Some(slot);
        }
        true
    }

    /// Takes a sequence's KV away. It is computed again later, unless the prefix cache still has it.
    pub(super) fn preempt(&mut self, id: JobId) {
        self.counters.preemptions += u64::from(self.jobs[&id].holds_kv());
        self.release_kv(id);
    }

    pub(super) fn release_kv(&mut self, id: JobId) {
        let job = self.job_mut(id);
        let (Some(model), Some(sequence)) = (job.model(), &mut job.sequence) else { return };
        sequence.computed_tokens = 0;
        if sequence.logits_from.is_some_and(|from| from < sequence.prompt_tokens) {
            sequence.cached_tokens = 0;
        }
        let pages = std::mem::take(&mut sequence.block_table);
        if let Some((slot, bytes)) = sequence.state_slot.take().zip(sequence.state_slot_bytes) {
            self.resident_mut(model).state_slots.free(slot);
            self.ledger.credit(Account::Kv, bytes);
            self.actions.push(Action::FreeStateSlot(model, slot));
        }
        // The cache must evict the last pages first, since a page is of no use without those before it.
        pages.into_iter().rev().for_each(|page| self.release_page(model, page));
    }

    fn release_page(&mut self, model: ResidentId, page: u32) {
        self.released_pages += 1;
        let release_order = self.released_pages;
        let resident = self.resident_mut(model);
        let bytes = resident.spec.page_bytes();
        match resident.pages.release(page, release_order) {
            Released::StillShared => {}
            Released::Cached => self.ledger.transfer(Account::Kv, Account::PrefixCache, bytes),
            Released::Freed => {
                self.ledger.credit(Account::Kv, bytes);
                self.actions.push(Action::FreePage(model, page));
            }
        }
    }

    /// False if the device has no cached page.
    pub(super) fn evict_oldest_cached_page(&mut self, device: DeviceId) -> bool {
        let models = self.residents.values_mut().filter(|model| model.spec.device() == device);
        let oldest = models
            .filter_map(|model| Some((model.pages.oldest_cached()?, model)))
            .min_by_key(|(order, _)| *order);
        let Some((_, model)) = oldest else { return false };
        let Some(page) = model.pages.evict_oldest_cached() else { return false };
        self.ledger.credit(Account::PrefixCache, model.spec.page_bytes());
        self.actions.push(Action::FreePage(model.spec.id, page));
        true
    }
}
