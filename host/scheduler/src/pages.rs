//! One model's pages: their reference counts, and the prefix cache.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Index, IndexMut};

use crate::kv_spec::PageKind;

/// The hash of a full page's tokens and of all the tokens before them. A collision would show one
/// caller another's prompt, so the hash is a cryptographic one. A copy of recurrent state has the
/// hash of the page after which it was made.
pub(crate) type PrefixHash = [u8; 32];

/// How much a page is worth to the prefix cache.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Retention {
    /// No later prompt is expected to need it, so it is evicted before all other pages.
    #[default]
    Expendable,
    Kept,
}

/// Cached pages are evicted in this order. The number rises with each page that is released.
pub(crate) type EvictionRank = (Retention, u64);

/// A pool for each kind of page.
#[derive(Default)]
pub(crate) struct PagePools([PagePool; PageKind::ALL.len()]);

#[derive(Default)]
pub(crate) struct PagePool {
    /// Indexed by id.
    pages: Vec<Page>,
    free_ids: Vec<u32>,
    by_hash: HashMap<PrefixHash, u32>,
    /// The pages that no sequence holds.
    cached: BTreeMap<EvictionRank, u32>,
}

#[derive(Clone, Copy, Default)]
struct Page {
    ref_count: usize,
    hash: Option<PrefixHash>,
    rank: EvictionRank,
}

/// What became of a page that a sequence has released.
pub(crate) enum Released {
    StillShared,
    Cached,
    Freed,
}

impl PagePool {
    pub fn allocate(&mut self) -> u32 {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.pages.len() as u32 - 1
        });
        self.pages[id as usize] = Page { ref_count: 1, ..Page::default() };
        id
    }

    /// Lets other sequences find a page that is full, unless they can find an equal page already.
    pub fn register(&mut self, id: u32, hash: PrefixHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.pages[id as usize].hash = Some(hash);
        }
    }

    /// Takes a page out of the prefix cache if the caller is its only holder, and says whether it is.
    pub fn make_private(&mut self, id: u32) -> bool {
        let page = &mut self.pages[id as usize];
        if let Some(hash) = page.hash.take_if(|_| page.ref_count == 1) {
            self.by_hash.remove(&hash);
        }
        page.ref_count == 1
    }

    pub fn contains(&self, hash: &PrefixHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    /// Takes a reference to the page with this hash. Also says whether no sequence held the page.
    pub fn share(&mut self, hash: &PrefixHash) -> Option<(u32, bool)> {
        let id = *self.by_hash.get(hash)?;
        let page = &mut self.pages[id as usize];
        page.ref_count += 1;
        Some((id, page.ref_count == 1 && self.cached.remove(&page.rank).is_some()))
    }

    /// Drops a reference. A page is expendable only if every sequence that has held it said so.
    pub fn release(&mut self, id: u32, (retention, order): EvictionRank) -> Released {
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        page.rank = (page.rank.0.max(retention), order);
        if page.ref_count > 0 {
            Released::StillShared
        } else if page.hash.is_some() {
            self.cached.insert(page.rank, id);
            Released::Cached
        } else {
            self.free_ids.push(id);
            Released::Freed
        }
    }

    pub fn cached_pages(&self) -> usize {
        self.cached.len()
    }

    /// The rank of the cached page that is to be evicted next.
    pub fn lowest_rank(&self) -> Option<EvictionRank> {
        self.cached.keys().next().copied()
    }

    pub fn evict_lowest_ranked(&mut self) -> Option<u32> {
        let (_, id) = self.cached.pop_first()?;
        self.by_hash.remove(&self.pages[id as usize].hash.take()?);
        self.free_ids.push(id);
        Some(id)
    }

    /// In the order of the pages' ids.
    pub fn ref_counts(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().map(|page| page.ref_count)
    }
}

impl Index<PageKind> for PagePools {
    type Output = PagePool;

    fn index(&self, kind: PageKind) -> &PagePool {
        &self.0[kind as usize]
    }
}

impl IndexMut<PageKind> for PagePools {
    fn index_mut(&mut self, kind: PageKind) -> &mut PagePool {
        &mut self.0[kind as usize]
    }
}
