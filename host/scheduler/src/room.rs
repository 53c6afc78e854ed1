//! Makes room from what no job is using: cached pages and idle residents.

use crate::residency::Resident;
use crate::{Bytes, DeviceId, Key, Kind, Need, Reason, Scheduler};

impl Scheduler {
    /// The models that would have to go for this one to load now.
    pub fn would_evict(&self, model: Need) -> Vec<Key> {
        if self.residents.contains_key(&model.key) {
            return Vec::new();
        }
        let mut room = self.ledger.free() + self.cheap_bytes();
        let mut loaded = self.models().count();
        let mut candidates = self.eviction_order();
        candidates.retain(|resident| {
            let goes = model.total_bytes().exceeds(room) == Some(resident.need.device())
                || loaded >= self.config.max_loaded_models;
            if goes {
                room += resident.need.total_bytes();
                loaded -= 1;
            }
            goes
        });
        candidates.into_iter().map(|resident| resident.need.key).collect()
    }

    /// The models that could make way for another: the idle ones first, and the least recently used of those.
    pub(crate) fn eviction_order(&self) -> Vec<&Resident> {
        let mut models: Vec<_> = self.models().filter(|resident| !resident.pinned).collect();
        models.sort_by_key(|resident| (resident.leases > 0, resident.last_used));
        models
    }

    /// The share that sequences hold, from 0 to 1, of all the room on a device that they could have.
    pub fn kv_usage(&self, device: DeviceId) -> f64 {
        let held_bytes = self.memory(device).kv;
        held_bytes as f64 / (held_bytes + self.reclaimable()[device]).max(1) as f64
    }

    /// Frees `bytes`, or frees nothing and returns false.
    pub(crate) fn make_room(&mut self, bytes: Bytes, reason: Reason) -> bool {
        if bytes.fits(self.ledger.free()) {
            return true;
        }
        if !bytes.fits(self.reclaimable()) {
            return false;
        }
        // Evict a model only if dropping cached pages and idle plugins would not free enough. In that case
        // evict it first, because the cache may then fit after all.
        while let Some(device) = bytes.exceeds(self.ledger.free() + self.cheap_bytes()) {
            self.evict_oldest(reason, |need| match need.kind {
                Kind::Image => None,
                // A model on a GPU holds a little of the host's memory too.
                _ => (need.total_bytes()[device] > 0).then_some(need.device() != device),
            });
        }
        while let Some(device) = bytes.exceeds(self.ledger.free()) {
            if !self.drop_oldest_cached_page(device) {
                self.evict_oldest(reason, |need| (need.kind == Kind::Image).then_some(false));
            }
        }
        true
    }

    pub(crate) fn make_model_slot(&mut self, model: Key) {
        if self.lacks_slot_for(model) {
            self.evict_oldest(Reason::ModelLimit(model), |need| need.is_model().then_some(false));
        }
    }

    pub(crate) fn lacks_slot_for(&self, model: Key) -> bool {
        !self.residents.contains_key(&model) && self.models().count() >= self.config.max_loaded_models
    }

    /// What is free, or could be at once.
    pub(crate) fn reclaimable(&self) -> Bytes {
        self.ledger.free() + self.cached_bytes() + self.evictable().map(|r| r.need.total_bytes()).sum()
    }

    /// Cached pages and idle images.
    fn cheap_bytes(&self) -> Bytes {
        let images = self.evictable().filter(|resident| resident.need.kind == Kind::Image);
        self.cached_bytes() + images.map(|image| image.need.total_bytes()).sum()
    }

    fn cached_bytes(&self) -> Bytes {
        self.ledger.each(|memory| memory.prefix_cache)
    }

    /// `candidate` says whether a resident may go, and if so whether only as a last resort.
    fn evict_oldest(&mut self, reason: Reason, candidate: impl Fn(&Need) -> Option<bool>) {
        let wanted = self.wanted();
        // A model goes before the tokenizer that was last used with it.
        let rank = |Resident { need, last_used, .. }: &Resident| {
            Some((candidate(need)?, wanted.contains(&need.key), *last_used, !need.is_model(), need.key))
        };
        let (.., key) = self.evictable().filter_map(rank).min().expect("the caller counted what can go");
        self.evict(key, reason);
    }

    fn evictable(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().filter(|resident| resident.is_evictable())
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().filter(|resident| resident.need.is_model())
    }
}
