//! A simulated model's pages and state slots, which checks all that a chunk reads.
//!
//! Real KV and state depend on the tokens up to their own and on how those are rotated. So here each is a
//! hash of that and of the cache scope. A sequence that reads what another computed from other tokens, or in
//! another scope, is found out.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use bulkhead_scheduler::*;

pub const PAGE_TOKENS: usize = 4;
/// What a failed step leaves behind, and what a page holds before it is written.
const GARBAGE: u64 = 0;

pub struct Kv {
    spec: KvSpec,
    pages: BTreeMap<(PageKind, u32), [u64; PAGE_TOKENS]>,
    state_slots: BTreeMap<u32, StateSlot>,
}

struct StateSlot {
    contents: u64,
    /// The contents before the latest chunk.
    previous: u64,
    bytes: u64,
}

impl Kv {
    pub fn new(spec: KvSpec) -> Self {
        Self { spec, pages: BTreeMap::new(), state_slots: BTreeMap::new() }
    }

    pub fn bytes(&self) -> u64 {
        let sliding_bytes = self.spec.sliding.map_or(0, |sliding| sliding.page_bytes);
        self.count(PageKind::Full) as u64 * self.spec.page_bytes
            + self.count(PageKind::Sliding) as u64 * sliding_bytes
            + self.state_slots.values().map(|slot| slot.bytes).sum::<u64>()
    }

    /// How many pages of a kind are allocated.
    pub fn count(&self, kind: PageKind) -> usize {
        match kind {
            PageKind::State => self.state_slots.len(),
            _ => self.pages.keys().filter(|(other, _)| *other == kind).count(),
        }
    }

    pub fn free(&mut self, kind: PageKind, page: u32) {
        match kind {
            PageKind::State => _ = self.state_slots.remove(&page),
            _ => _ = self.pages.remove(&(kind, page)),
        }
    }

    /// Runs a chunk of a sequence, of which the scheduler has been given `tokens`.
    pub fn compute(&mut self, chunk: &Chunk, tokens: &[Token], sequence: &SequenceSpec) {
        assert_eq!(chunk.encoder_input, tokens[..sequence.encoder_tokens]);
        let (own, draft) = chunk.tokens.split_at(chunk.tokens.len() - chunk.draft_tokens);
        assert_eq!(own, &tokens[chunk.position..chunk.end() - draft.len()]);
        assert!(draft.is_empty() || chunk.end() == tokens.len() + draft.len(), "a draft is not at the end");
        let tokens = [tokens, draft].concat();
        let is_long = self.spec.short_rope_tokens.is_some_and(|short| tokens.len() > short);
        assert_eq!(chunk.uses_long_rope, is_long, "the wrong rotation was used");

        let mut hash = DefaultHasher::new();
        let is_private = sequence.state_slot_bytes.is_some() && self.spec.recurrent_state_bytes.is_none();
        (is_long, sequence.cache_scope, is_private.then_some(chunk.job)).hash(&mut hash);
        let hashes = tokens[..chunk.end()].iter().map(|token| {
            token.hash(&mut hash);
            hash.finish()
        });
        let hashes: Vec<_> = hashes.collect();

        if let Some(SlidingSpec { window_tokens, chunk_tokens, .. }) = self.spec.sliding {
            let held_tokens = chunk.sliding_table.len() * PAGE_TOKENS;
            assert!(held_tokens < window_tokens + chunk_tokens + 3 * PAGE_TOKENS, "sliding pages were kept");
        }
        for (position, page, offset) in self.entries(chunk) {
            let kv = &mut self.pages.entry(page).or_insert([GARBAGE; PAGE_TOKENS])[offset];
            if position >= chunk.position {
                *kv = hashes[position];
            }
            assert_eq!(*kv, hashes[position], "read the wrong KV from {page:?}");
        }
        self.compute_state(chunk, &hashes, self.spec.recurrent_state_bytes.or(sequence.state_slot_bytes));
    }

    /// Leaves behind the worst that a failed step may.
    pub fn spoil(&mut self, chunk: &Chunk) {
        for (_, page, offset) in self.entries(chunk).into_iter().filter(|&(at, ..)| at >= chunk.position) {
            self.pages.get_mut(&page).unwrap()[offset] = GARBAGE;
        }
        for id in chunk.state_slot.iter().chain(&chunk.save_state_to) {
            let slot = self.state_slots.get_mut(id).unwrap();
            slot.contents = if self.spec.recurrent_state_bytes.is_some() { GARBAGE } else { slot.previous };
        }
    }

    fn compute_state(&mut self, chunk: &Chunk, hashes: &[u64], bytes: Option<u64>) {
        assert_eq!(chunk.state_slot.is_some(), bytes.is_some());
        let has_copies = chunk.restore_state_from.or(chunk.save_state_to).is_some();
        assert!(!has_copies || self.spec.recurrent_state_bytes.is_some(), "only recurrent state is copied");
        let (Some(own), Some(bytes)) = (chunk.state_slot, bytes) else { return };

        // An encoder's slot no longer changes once its input has been read, so drafts leave it alone.
        let state_after = |position: usize| match chunk.encoder_input.len() {
            0 => hashes[position],
            input_tokens => hashes[position.min(input_tokens - 1)],
        };
        let previous = chunk.position.checked_sub(1).map_or(GARBAGE, |last| {
            let source = &self.state_slots[&chunk.restore_state_from.unwrap_or(own)];
            assert_eq!(source.contents, state_after(last), "read the wrong state");
            source.contents
        });
        for id in [own].into_iter().chain(chunk.save_state_to) {
            self.state_slots
                .insert(id, StateSlot { contents: state_after(chunk.end() - 1), previous, bytes });
        }
    }

    /// Each position that a chunk reads or writes, with its page and its offset there.
    fn entries(&self, chunk: &Chunk) -> Vec<(usize, (PageKind, u32), usize)> {
        let encoder_tokens = chunk.encoder_input.len();
        let full = (encoder_tokens..chunk.end()).map(|position| {
            let index = position - encoder_tokens;
            (position, (PageKind::Full, chunk.block_table[index / PAGE_TOKENS]), index % PAGE_TOKENS)
        });
        let window =
            |sliding: SlidingSpec| (chunk.position + 1).saturating_sub(sliding.window_tokens)..chunk.end();
        let sliding = self.spec.sliding.into_iter().flat_map(window).map(|position| {
            let entry = (position / PAGE_TOKENS).checked_sub(chunk.freed_sliding_pages);
            let page = chunk.sliding_table[entry.expect("a page in the window was given back")];
            (position, (PageKind::Sliding, page), position % PAGE_TOKENS)
        });
        full.chain(sliding).collect()
    }
}

/// Whether a chunk reads or writes a page.
pub fn uses(chunk: &Chunk, kind: PageKind, page: u32) -> bool {
    match kind {
        PageKind::Full => chunk.block_table.contains(&page),
        PageKind::Sliding => chunk.sliding_table.contains(&page),
        PageKind::State => {
            [chunk.state_slot, chunk.restore_state_from, chunk.save_state_to].contains(&Some(page))
        }
    }
}
