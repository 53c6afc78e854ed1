//! Makes room from what no job is using: cached pages and idle residents.

use crate::residency::Resident;
use crate::{Bytes, Key, Kind, Need, Place, Reason, Scheduler};

impl Scheduler {
    /// The models that would have to go for this one to load now.
    pub fn would_evict(&self, model: Need) -> Vec<Key> {
        if self.residents.contains_key(&model.key) {
            return Vec::new();
        }
        let mut room = self.ledger.free() + self.cheap_bytes();
        let mut loaded = self.models().count();
        let mut candidates: Vec<_> = self.models().filter(|resident| !resident.pinned).collect();
        candidates.sort_by_key(|resident| (resident.leases > 0, resident.last_used));
        candidates.retain(|resident| {
            let goes = model.total_bytes().exceeds(room) == Some(resident.need.place())
                || loaded >= self.config.max_loaded_models;
            if goes {
                room += resident.need.total_bytes();
                loaded -= 1;
            }
            goes
        });
        candidates.into_iter().map(|resident| resident.need.key).collect()
    }

    /// The share that sequences hold, from 0 to 1, of all the room in a place that they could have.
    pub fn kv_usage(&self, place: Place) -> f64 {
        let held_bytes = self.memory(place).kv;
        held_bytes as f64 / (held_bytes + self.reclaimable()[place]).max(1) as f64
    }

    /// Frees `bytes`, or frees nothing and returns false.
    pub(crate) fn make_room(&mut self, bytes: Bytes, reason: Reason) -> bool {
        if bytes.fits(self.ledger.free()) {
            return true;
        }
        if !bytes.fits(self.reclaimable()) {
            return false;
        }
        // What is dear goes only if the cheap things are not enough, but then it goes first,
        // since it may leave room for them to stay.
        while let Some(place) = bytes.exceeds(self.ledger.free() + self.cheap_bytes()) {
            self.evict_oldest(reason, |need| match need.kind {
                Kind::Image => None,
                // A model on the GPU holds a little of the host's memory too.
                _ => (need.total_bytes()[place] > 0).then_some(need.place() != place),
            });
        }
        while let Some(place) = bytes.exceeds(self.ledger.free()) {
            if !self.drop_oldest_cached_page(place) {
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
        Bytes::each(|place| self.memory(place).prefix_cache)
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
