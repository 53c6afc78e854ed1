//! One model's KV pages: their reference counts, and the prefix cache.

use std::collections::{BTreeMap, HashMap};

/// The hash of a full page's tokens and of all the tokens before them. A collision would show one
/// caller another's prompt, so the hash is a cryptographic one.
pub(crate) type PrefixHash = [u8; 32];

/// Hands out small ids, and reuses those that were freed.
#[derive(Default)]
pub(crate) struct IdAllocator {
    next: u32,
    freed: Vec<u32>,
}

impl IdAllocator {
    pub fn allocate(&mut self) -> u32 {
        self.freed.pop().unwrap_or_else(|| {
            self.next += 1;
            self.next - 1
        })
    }

    pub fn free(&mut self, id: u32) {
        self.freed.push(id);
    }

    pub fn in_use(&self) -> usize {
        self.next as usize - self.freed.len()
    }
}

#[derive(Default)]
pub(crate) struct PagePool {
    ids: IdAllocator,
    /// Indexed by id.
    pages: Vec<Page>,
    by_hash: HashMap<PrefixHash, u32>,
    /// The pages that no sequence holds, in the order of their release.
    cached: BTreeMap<u64, u32>,
}

#[derive(Clone, Copy, Default)]
struct Page {
    ref_count: usize,
    hash: Option<PrefixHash>,
    release_order: u64,
}

/// What became of a page that a sequence has released.
pub(crate) enum Released {
    StillShared,
    Cached,
    Freed,
}

impl PagePool {
    pub fn allocate(&mut self) -> u32 {
        let id = self.ids.allocate();
        self.pages.resize(self.pages.len().max(id as usize + 1), Page::default());
        self.pages[id as usize].ref_count = 1;
        id
    }

    /// Lets other sequences find a page that is full, unless they can find an equal page already.
    pub fn register(&mut self, id: u32, hash: PrefixHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.pages[id as usize].hash = Some(hash);
        }
    }

    /// Takes a reference to the page with this hash. Also says whether no sequence held the page.
    pub fn share(&mut self, hash: &PrefixHash) -> Option<(u32, bool)> {
        let id = *self.by_hash.get(hash)?;
        let page = &mut self.pages[id as usize];
        page.ref_count += 1;
        Some((id, page.ref_count == 1 && self.cached.remove(&page.release_order).is_some()))
    }

    /// Drops a reference. `release_order` must rise from call to call.
    pub fn release(&mut self, id: u32, release_order: u64) -> Released {
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        if page.ref_count > 0 {
            Released::StillShared
        } else if page.hash.is_some() {
            page.release_order = release_order;
            self.cached.insert(release_order, id);
            Released::Cached
        } else {
            self.ids.free(id);
            Released::Freed
        }
    }

    pub fn cached_pages(&self) -> usize {
        self.cached.len()
    }

    /// The release order of the page that has been in the cache longest.
    pub fn oldest_cached(&self) -> Option<u64> {
        self.cached.keys().next().copied()
    }

    pub fn evict_oldest_cached(&mut self) -> Option<u32> {
        let (_, id) = self.cached.pop_first()?;
        self.by_hash.remove(&self.pages[id as usize].hash.take()?);
        self.ids.free(id);
        Some(id)
    }

    /// In the order of the pages' ids.
    pub fn ref_counts(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().map(|page| page.ref_count)
    }
}
