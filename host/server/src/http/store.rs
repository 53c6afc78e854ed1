//! The responses that callers have stored, within a fixed number of bytes.
//!
//! Each key has a shelf of its own. On it, a conversation is a chain of links, and a link is found by the
//! digest of its text and of the link before it, as a page of the prefix cache is. So the turns of a
//! conversation share their history, whether the client names the last response or sends everything again.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::access::KeyId;

/// Allows for the place of a link or a response in the tables, which may be three quarters empty.
const ENTRY_BYTES: usize = 512;

pub type ResponseId = u128;
type LinkId = [u8; 32];

/// What is kept of one response. The store does not look into the texts.
pub struct Record {
    /// The part of the response that repeats its request, and that the next turn is likely to have too.
    pub settings: Arc<str>,
    /// The rest of the response.
    pub outcome: Arc<str>,
    /// The items of the whole conversation, which end with the response's output.
    pub items: Vec<Arc<str>>,
    pub output_items: usize,
}

#[derive(Clone)]
pub struct Store {
    capacity_bytes: usize,
    shelves: Arc<Mutex<HashMap<KeyId, Shelf>>>,
}

#[derive(Default)]
struct Shelf {
    responses: HashMap<ResponseId, Stored>,
    links: HashMap<LinkId, Link>,
    /// The least recently used is first.
    by_last_use: BTreeMap<u64, ResponseId>,
    clock: u64,
    bytes: usize,
}

struct Stored {
    settings: Option<LinkId>,
    outcome: Arc<str>,
    last_item: Option<LinkId>,
    output_items: usize,
    last_use: u64,
}

struct Link {
    previous: Option<LinkId>,
    text: Arc<str>,
    /// How many responses and later links point to this one.
    references: usize,
}

impl Store {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, shelves: Arc::default() }
    }

    /// Room is made on the fullest shelf, so a busy key cannot push out the few responses of a quiet one.
    /// Returns false, and evicts nothing, if that could not make room for the record.
    pub fn insert(&self, key: KeyId, id: ResponseId, record: Record) -> bool {
        let Record { settings, outcome, items, output_items } = record;
        let record_bytes: usize = items.iter().chain([&settings, &outcome]).map(charged_bytes).sum();
        let (settings, items) = (chain(vec![settings]), chain(items));
        let mut shelves = self.shelves.lock();
        let others = shelves.iter().filter(|(other, _)| **other != key);
        let kept_by_others: usize = others.map(|(_, shelf)| shelf.bytes.min(record_bytes)).sum();
        if record_bytes + kept_by_others > self.capacity_bytes {
            return false;
        }
        let shelf = shelves.entry(key).or_default();
        let (settings, last_item) = (shelf.hold(settings), shelf.hold(items));
        shelf.bytes += charged_bytes(&outcome);
        shelf.responses.insert(id, Stored { settings, outcome, last_item, output_items, last_use: 0 });
        shelf.touch(id);
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.capacity_bytes {
            let Some(fullest) = shelves.values_mut().max_by_key(|shelf| shelf.bytes) else { break };
            let Some((_, &oldest)) = fullest.by_last_use.first_key_value() else { break };
            fullest.remove(oldest);
        }
        // Keys come and go with reloads.
        shelves.retain(|_, shelf| shelf.bytes > 0);
        true
    }

    /// The settings and the outcome of a response.
    pub fn response(&self, key: KeyId, id: ResponseId) -> Option<[Arc<str>; 2]> {
        self.read(key, id, |shelf, stored| {
            Some([shelf.texts_back_from(stored.settings).next()?, stored.outcome.clone()])
        })
    }

    /// Every item up to the end of a response.
    pub fn conversation(&self, key: KeyId, id: ResponseId) -> Option<Vec<Arc<str>>> {
        let mut items: Vec<_> =
            self.read(key, id, |shelf, stored| Some(shelf.texts_back_from(stored.last_item).collect()))?;
        items.reverse();
        Some(items)
    }

    pub fn output_item(&self, key: KeyId, id: ResponseId, index: usize) -> Option<Arc<str>> {
        self.read(key, id, |shelf, stored| {
            let later_items = stored.output_items.checked_sub(index)?.checked_sub(1)?;
            shelf.texts_back_from(stored.last_item).nth(later_items)
        })
    }

    /// Returns whether the response was there. Items stay for as long as a later response continues them.
    pub fn remove(&self, key: KeyId, id: ResponseId) -> bool {
        self.shelves.lock().get_mut(&key).is_some_and(|shelf| shelf.remove(id))
    }

    fn read<T>(
        &self,
        key: KeyId,
        id: ResponseId,
        read: impl FnOnce(&Shelf, &Stored) -> Option<T>,
    ) -> Option<T> {
        let mut shelves = self.shelves.lock();
        let shelf = shelves.get_mut(&key)?;
        shelf.touch(id);
        read(shelf, shelf.responses.get(&id)?)
    }
}

impl Shelf {
    fn touch(&mut self, id: ResponseId) {
        if let Some(stored) = self.responses.get_mut(&id) {
            self.clock += 1;
            self.by_last_use.remove(&std::mem::replace(&mut stored.last_use, self.clock));
            self.by_last_use.insert(self.clock, id);
        }
    }

    fn texts_back_from(&self, last: Option<LinkId>) -> impl Iterator<Item = Arc<str>> {
        let link = |id: Option<LinkId>| self.links.get(&id?);
        std::iter::successors(link(last), move |later| link(later.previous)).map(|link| link.text.clone())
    }

    /// Takes a reference to the last link of a chain, and adds the links that the shelf lacks.
    fn hold(&mut self, chain: Vec<(LinkId, Link)>) -> Option<LinkId> {
        let last = chain.last().map(|(id, _)| *id);
        for (id, link) in chain.into_iter().rev() {
            if let Some(shared) = self.links.get_mut(&id) {
                shared.references += 1;
                break;
            }
            self.bytes += charged_bytes(&link.text);
            self.links.insert(id, link);
        }
        last
    }

    /// Gives back a reference from [`Self::hold`].
    fn release(&mut self, mut next: Option<LinkId>) {
        while let Some(Entry::Occupied(mut entry)) = next.take().map(|id| self.links.entry(id)) {
            entry.get_mut().references -= 1;
            if entry.get().references == 0 {
                let link = entry.remove();
                self.bytes -= charged_bytes(&link.text);
                next = link.previous;
            }
        }
    }

    fn remove(&mut self, id: ResponseId) -> bool {
        let Some(stored) = self.responses.remove(&id) else { return false };
        self.by_last_use.remove(&stored.last_use);
        self.bytes -= charged_bytes(&stored.outcome);
        self.release(stored.settings);
        self.release(stored.last_item);
        // A table would otherwise keep the size that it had when this key was at its busiest.
        self.links.shrink_to(self.links.len() * 2);
        self.responses.shrink_to(self.responses.len() * 2);
        true
    }
}

fn chain(texts: Vec<Arc<str>>) -> Vec<(LinkId, Link)> {
    let mut last: Option<LinkId> = None;
    let link = |text: Arc<str>| {
        let id = Sha256::new().chain_update(last.unwrap_or_default()).chain_update(&*text).finalize().into();
        (id, Link { previous: last.replace(id), text, references: 1 })
    };
    texts.into_iter().map(link).collect()
}

fn charged_bytes(text: &Arc<str>) -> usize {
    text.len() + ENTRY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each text is charged 1,000 bytes.
    fn record(items: std::ops::Range<u128>) -> Record {
        let text = |number: u128| format!("{number:0width$}", width = 1000 - ENTRY_BYTES).into();
        Record { settings: text(9999), outcome: text(0), items: items.map(text).collect(), output_items: 1 }
    }

    fn bytes(store: &Store) -> usize {
        store.shelves.lock().values().map(|shelf| shelf.bytes).sum()
    }

    #[test]
    fn turns_share_their_history_and_give_it_all_back() {
        let (store, key) = (Store::new(1 << 20), KeyId::default());
        (1..=100).for_each(|turn| assert!(store.insert(key, turn, record(0..turn))));
        assert_eq!(bytes(&store), (1 + 2 * 100) * 1000);
        (1..100).for_each(|turn| assert!(store.remove(key, turn)));
        assert_eq!(store.conversation(key, 100), Some(record(0..100).items));
        assert_eq!(store.output_item(key, 100, 0), record(0..100).items.pop());
        assert_eq!(store.output_item(key, 100, 1), None);
        assert!(store.remove(key, 100));
        assert!(bytes(&store) == 0 && store.shelves.lock()[&key].links.is_empty());
    }

    #[test]
    fn the_fullest_shelf_loses_its_least_recently_used() {
        let (store, quiet, busy) = (Store::new(12_000), KeyId::of(b"quiet"), KeyId::of(b"busy"));
        assert!(store.insert(quiet, 0, record(0..1)));
        for id in 1..50 {
            assert!(store.insert(busy, id, record(id..id + 1)) && bytes(&store) <= 12_000);
            assert!(store.response(busy, 1).is_some());
        }
        assert!(!store.insert(busy, 50, record(0..8)));
        let kept = |key| (0..=50).filter(|&id| store.response(key, id).is_some()).collect::<Vec<_>>();
        assert_eq!((kept(quiet), kept(busy)), (vec![0], vec![1, 47, 48, 49]));
    }
}
