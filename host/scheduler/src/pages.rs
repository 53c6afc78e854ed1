//! KV pages: who holds which, and the prefix cache of those that nobody holds.

use std::collections::{BTreeMap, HashMap};

use sha2::{Digest, Sha256};

use crate::ledger::Account;
use crate::{Action, Bytes, DeviceId, JobId, Key, Reason, Scheduler, SequenceSpec, Token};

/// Stands for a full page's tokens and all before them. A collision would show one caller
/// another's prompt, so the hash is a cryptographic one.
pub(crate) type Prefix = [u8; 32];

pub(crate) struct Sequence {
    pub tokens: Vec<Token>,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    pub input_tokens: usize,
    /// Tokens whose KV is in `block_table`.
    pub computed: usize,
    /// The first position whose logits are owed. With none owed, the sequence does not run.
    pub logits_from: Option<usize>,
    pub block_table: Vec<u32>,
    /// One for each full page of `tokens`, unless the sequence is private.
    pub prefixes: Vec<Prefix>,
    /// Tokens that the prefix cache saved before the first logits.
    pub cached_tokens: usize,
    is_private: bool,
    page_tokens: usize,
    page_bytes: Bytes,
}

impl Sequence {
    pub fn new(spec: SequenceSpec, page_tokens: usize, page_bytes: Bytes) -> Self {
        Self {
            prompt_tokens: spec.prompt.len(),
            tokens: spec.prompt,
            max_tokens: spec.max_tokens,
            input_tokens: spec.input_tokens,
            is_private: spec.is_private,
            computed: 0,
            logits_from: None,
            block_table: Vec::new(),
            prefixes: Vec::new(),
            cached_tokens: 0,
            page_tokens,
            page_bytes,
        }
    }

    pub fn extend(&mut self, tokens: &[Token]) {
        self.tokens.extend_from_slice(tokens);
        if self.is_private {
            return;
        }
        for page in self.tokens.chunks_exact(self.page_tokens).skip(self.prefixes.len()) {
            let mut hash = Sha256::new_with_prefix(self.prefixes.last().unwrap_or(&[0; 32]));
            page.iter().for_each(|token| hash.update(token.to_le_bytes()));
            self.prefixes.push(hash.finalize().into());
        }
    }

    pub fn kv_bytes(&self) -> Bytes {
        self.page_bytes * self.tokens.len().div_ceil(self.page_tokens)
    }

    pub fn full_kv_bytes(&self) -> Bytes {
        self.page_bytes * self.max_tokens.div_ceil(self.page_tokens)
    }

    pub fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(self.page_tokens) - self.block_table.len()
    }

    /// Whether it has yet to compute the page at this index.
    pub fn owes(&self, index: usize) -> bool {
        self.computed < (index + 1) * self.page_tokens
    }

    /// The next page to compute, if another sequence's copy would do. One with logits owed would not.
    pub fn next_shareable(&self) -> Option<(usize, Prefix)> {
        let index = self.computed / self.page_tokens;
        ((index + 1) * self.page_tokens <= self.logits_from?).then_some((index, *self.prefixes.get(index)?))
    }
}

/// One model's pages.
#[derive(Default)]
pub(crate) struct Pool {
    pub pages: Vec<Page>,
    /// Ids with no memory behind them.
    vacant: Vec<u32>,
    by_prefix: HashMap<Prefix, u32>,
    /// Pages that nobody holds, by when they were let go.
    cached: BTreeMap<u64, u32>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Page {
    pub holders: usize,
    prefix: Option<Prefix>,
    released_at: u64,
}

impl Pool {
    pub fn cached_pages(&self) -> usize {
        self.cached.len()
    }

    fn take(&mut self) -> u32 {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.pages.len() as u32 - 1
        });
        self.pages[id as usize].holders = 1;
        id
    }

    /// Offers a full page to others, unless an equal one is on offer already.
    pub fn publish(&mut self, id: u32, prefix: Prefix) {
        if *self.by_prefix.entry(prefix).or_insert(id) == id {
            self.pages[id as usize].prefix = Some(prefix);
        }
    }

    fn vacate(&mut self, id: u32) {
        if let Some(prefix) = std::mem::take(&mut self.pages[id as usize]).prefix {
            self.by_prefix.remove(&prefix);
        }
        self.vacant.push(id);
    }
}

impl Scheduler {
    /// Skips as much of a sequence as others have computed.
    pub(crate) fn adopt_pages(&mut self, id: JobId, model: Key) {
        while let Some((index, prefix)) = self.sequence_mut(id).next_shareable() {
            let resident = self.resident_mut(model);
            let Some(&page_id) = resident.pool.by_prefix.get(&prefix) else { break };
            let page = &mut resident.pool.pages[page_id as usize];
            page.holders += 1;
            if page.holders == 1 {
                resident.pool.cached.remove(&page.released_at);
                let bytes = resident.need.page_bytes();
                self.ledger.transfer(Account::PrefixCache, Account::Kv, bytes);
            }
            let sequence = self.sequence_mut(id);
            let end = (index + 1) * sequence.page_tokens;
            let is_prompt = sequence.logits_from < Some(sequence.prompt_tokens);
            let saved_tokens = if is_prompt { end - sequence.computed } else { 0 };
            sequence.cached_tokens += saved_tokens;
            sequence.computed = end;
            match sequence.block_table.get_mut(index).map(|own| std::mem::replace(own, page_id)) {
                Some(own) => self.release_page(model, own),
                None => sequence.block_table.push(page_id),
            }
            self.counters.cached_tokens += saved_tokens as u64;
        }
    }

    /// Gives a sequence pages for all its tokens, or none if there is no room.
    pub(crate) fn take_pages(&mut self, id: JobId, model: Key) -> bool {
        let sequence = self.sequence_mut(id);
        let count = sequence.missing_pages();
        if count == 0 {
            return true;
        }
        let bytes = sequence.page_bytes * count;
        if !self.make_room(bytes, Reason::Memory(None)) {
            return false;
        }
        self.ledger.charge(Account::Kv, bytes);
        for _ in 0..count {
            let page = self.resident_mut(model).pool.take();
            self.sequence_mut(id).block_table.push(page);
        }
        true
    }

    /// Takes a sequence's pages away, to be computed again.
    pub(crate) fn preempt(&mut self, id: JobId) {
        self.counters.preemptions += u64::from(self.jobs[&id].has_pages());
        self.release_pages(id);
    }

    pub(crate) fn release_pages(&mut self, id: JobId) {
        let job = self.job_mut(id);
        let (Some(model), Some(sequence)) = (job.model(), &mut job.sequence) else { return };
        sequence.computed = 0;
        if sequence.logits_from.is_some_and(|from| from < sequence.prompt_tokens) {
            sequence.cached_tokens = 0;
        }
        // The tail goes first, as a page is of no use without those before it.
        for page in std::mem::take(&mut sequence.block_table).into_iter().rev() {
            self.release_page(model, page);
        }
    }

    fn release_page(&mut self, model: Key, id: u32) {
        self.page_clock += 1;
        let released_at = self.page_clock;
        let resident = self.resident_mut(model);
        let bytes = resident.need.page_bytes();
        let page = &mut resident.pool.pages[id as usize];
        page.holders -= 1;
        if page.holders == 0 && page.prefix.is_some() {
            page.released_at = released_at;
            resident.pool.cached.insert(released_at, id);
            self.ledger.transfer(Account::Kv, Account::PrefixCache, bytes);
        } else if page.holders == 0 {
            resident.pool.vacate(id);
            self.ledger.credit(Account::Kv, bytes);
            self.actions.push(Action::FreePage(model, id));
        }
    }

    pub(crate) fn drop_oldest_cached_page(&mut self, device: DeviceId) -> bool {
        let with_cache =
            self.residents.values_mut().filter(|r| r.need.device() == device && r.pool.cached_pages() > 0);
        let Some(model) = with_cache.min_by_key(|r| r.pool.cached.keys().next().copied()) else {
            return false;
        };
        let Some((_, id)) = model.pool.cached.pop_first() else { return false };
        model.pool.vacate(id);
        self.ledger.credit(Account::PrefixCache, model.need.page_bytes());
        self.actions.push(Action::FreePage(model.need.key, id));
        true
    }

    pub(crate) fn sequence_mut(&mut self, id: JobId) -> &mut Sequence {
        self.job_mut(id).sequence.as_mut().expect("only jobs with a sequence take pages")
    }
}
