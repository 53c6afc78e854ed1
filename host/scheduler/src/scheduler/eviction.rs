//! Frees the memory that no job is using: cached pages and idle residents.

use super::Scheduler;
use crate::action::UnloadReason;
use crate::device::DeviceBytes;
use crate::job::Job;
use crate::resident::{Resident, ResidentId, ResidentKind, ResidentSpec};

/// Which idle residents are evicted first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EvictionOrder {
    /// The usual order, because adapters are quick to load again.
    AdaptersFirst,
    /// To load an adapter. Otherwise adapters in constant use would evict each other for ever, beside a model
    /// that nobody uses.
    ByAge,
}

impl Scheduler {
    /// Evicts until `bytes` are free, or evicts nothing and returns false.
    pub(super) fn free_up(&mut self, bytes: DeviceBytes, reason: UnloadReason) -> bool {
        self.free_up_in(EvictionOrder::AdaptersFirst, bytes, reason)
    }

    pub(super) fn free_up_in(
        &mut self,
        order: EvictionOrder,
        bytes: DeviceBytes,
        reason: UnloadReason,
    ) -> bool {
        if bytes.fits(self.ledger.free()) {
            return true;
        }
        if !bytes.fits(self.spare_bytes()) {
            self.discard_drafts();
        }
        if !bytes.fits(self.reclaimable_bytes()) {
            return false;
        }
        // Evict a model only if dropping cached pages and idle plugins would not free enough. In that case
        // evict it first, because the cache may then fit after all.
        while let Some(device) = bytes.first_device_exceeding(self.spare_bytes()) {
            let helps =
                |spec: &ResidentSpec| spec.kind != ResidentKind::Image && spec.total_bytes()[device] > 0;
            let goes_first = |spec: &ResidentSpec| order == EvictionOrder::AdaptersFirst && spec.is_adapter();
            // A model on a GPU holds only a little of the host's memory, so the host's own go before it.
            let has_evicted = self.evict_least_recent(reason, |spec| helps(spec) && goes_first(spec))
                || self.evict_least_recent(reason, |spec| helps(spec) && spec.device() == device)
                || self.evict_least_recent(reason, helps);
            assert!(has_evicted, "reclaimable memory was miscounted");
        }
        while let Some(device) = bytes.first_device_exceeding(self.ledger.free()) {
            let has_freed = self.evict_cached_page(device)
                || self.evict_least_recent(reason, |spec| spec.kind == ResidentKind::Image);
            assert!(has_freed, "spare memory was miscounted");
        }
        true
    }

    /// Whether `job` would evict a model or a tokenizer for `bytes` only because short jobs are
    /// running. Waiting a few milliseconds for them to end costs far less than a reload.
    pub(super) fn should_wait_for_short_jobs(&self, job: &Job, bytes: DeviceBytes) -> bool {
        if bytes.fits(self.ledger.free()) {
            return false;
        }
        let short_jobs = self.admitted.iter().map(|id| &self.jobs[id]).filter(|other| other.is_short());
        let Some(held_bytes) = short_jobs.map(Job::own_bytes).reduce(|a, b| a + b) else { return false };
        // The job's own idle images are about to be leased, so they are not spare.
        let own_images = self.idle_images().filter(|image| job.needs(image.id));
        let bytes = bytes + own_images.map(ResidentSpec::total_bytes).sum();
        !bytes.fits(self.spare_bytes()) && (job.is_short() || bytes.fits(self.spare_bytes() + held_bytes))
    }

    pub(super) fn evict_for_model_limit(&mut self, model: ResidentId) {
        if self.would_exceed_model_limit(model) {
            let has_evicted =
                self.evict_least_recent(UnloadReason::ModelLimit(model), ResidentSpec::is_model);
            assert!(has_evicted, "a job was admitted over the limit on models");
        }
    }

    pub(super) fn would_exceed_model_limit(&self, model: ResidentId) -> bool {
        !self.residents.contains_key(&model) && self.models().count() >= self.config.max_loaded_models
    }

    /// What could be had without waiting for any job.
    pub(super) fn reclaimable_bytes(&self) -> DeviceBytes {
        self.free_or_cached_bytes() + self.evictable().map(|resident| resident.spec.total_bytes()).sum()
    }

    /// What could be had without evicting a model, an adapter or a tokenizer.
    pub(super) fn spare_bytes(&self) -> DeviceBytes {
        self.free_or_cached_bytes() + self.idle_images().map(ResidentSpec::total_bytes).sum()
    }

    pub(super) fn free_or_cached_bytes(&self) -> DeviceBytes {
        self.ledger.free() + self.ledger.each(|memory| memory.prefix_cache)
    }

    /// Evicts one idle resident of the `candidates`, and prefers one that no waiting job wants.
    /// False if there is none.
    fn evict_least_recent(
        &mut self,
        reason: UnloadReason,
        candidates: impl Fn(&ResidentSpec) -> bool,
    ) -> bool {
        let wanted = self.wanted_residents();
        // Of those that were last used together, the adapter goes first, then the model, and last the tokenizer.
        let rank = |Resident { spec, last_used, .. }: &Resident| {
            (wanted.contains(&spec.id), *last_used, !spec.is_adapter(), !spec.is_model(), spec.id)
        };
        let victim = self.evictable().filter(|resident| candidates(&resident.spec)).map(rank).min();
        victim.map(|(.., id)| self.evict(id, reason)).is_some()
    }

    fn idle_images(&self) -> impl Iterator<Item = &ResidentSpec> {
        self.evictable().map(|resident| &resident.spec).filter(|spec| spec.kind == ResidentKind::Image)
    }

    fn evictable(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().filter(|resident| resident.is_evictable())
    }
}
