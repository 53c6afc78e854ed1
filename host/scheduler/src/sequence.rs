//! A job's tokens, and the KV memory that they need.

use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::config::Config;
use crate::device::{DeviceBytes, DeviceId};
use crate::draft::DraftToken;
use crate::kv_spec::{KvSpec, PageKind};
use crate::pages::PrefixHash;
use crate::resident::{ResidentId, ResidentSpec};
use crate::resume::ResumePoints;

/// A token's id.
pub type Token = u32;

/// With recurrent layers, a rejected draft takes the rest of its chunk with it. So a longer chunk gets no draft,
/// which also keeps one rejection after another from making the chunk ever longer.
const MAX_ROLLED_BACK_TOKENS: usize = 4;

/// The tokens of a job that runs a model.
#[derive(Clone, Debug, Default)]
pub struct SequenceSpec {
    /// At least one token. Those that an encoder reads come first.
    pub prompt: Vec<Token>,
    /// The most tokens that the sequence will ever hold, with the prompt.
    pub max_tokens: usize,
    /// Whether `max_tokens` is only a ceiling that the sequence is unlikely to reach. Memory is then
    /// reserved a few tokens ahead as it grows, and not all at its admission.
    pub is_open_ended: bool,
    /// What each token of output takes on the host until the job ends.
    pub output_token_bytes: u64,
    /// How many of the first tokens an encoder reads. They need a state slot, and take no pages.
    pub encoder_tokens: usize,
    /// The size of the sequence's state slot, if its model uses them. Only
    /// [recurrent state](KvSpec::recurrent_state_bytes) can be copied, so a sequence with any other kind of
    /// slot does not use the prefix cache.
    pub state_slot_bytes: Option<u64>,
    /// Only sequences with the same scope share pages and copies of state, or wait for each other to compute them.
    pub cache_scope: [u8; 32],
}

pub(crate) struct Sequence {
    pub model: ResidentId,
    pub kv: KvSpec,
    pub tokens: Vec<Token>,
    pub prompt_tokens: usize,
    pub encoder_tokens: usize,
    /// How many of `tokens` have been through the model since the sequence last lost its KV.
    pub computed_tokens: usize,
    /// The first position whose logits are wanted. While none are, the sequence does not run.
    pub logits_from: Option<usize>,
    /// A guess at what follows `tokens`, which no step has taken up yet.
    pub proposed_draft: Vec<DraftToken>,
    /// The part of that guess that a step computes, until it is accepted or rejected. Its pages are in the tables.
    pub draft: Vec<Token>,
    /// The slot with the recurrent state at `computed_tokens`, while `state_slot` has that after the draft.
    pub state_before_draft: Option<u32>,
    pub block_table: Vec<u32>,
    /// The sliding pages from the index `freed_sliding_pages` on.
    pub sliding_table: Vec<u32>,
    pub freed_sliding_pages: usize,
    pub state_slot: Option<u32>,
    /// The copy of recurrent state that its next chunk starts from.
    pub restore_state_from: Option<u32>,
    /// The copy that its running chunk writes.
    pub save_state_to: Option<u32>,
    /// One for each full page of `tokens`, unless the sequence cannot use the prefix cache.
    pub page_hashes: Vec<PrefixHash>,
    pub resume_points: ResumePoints,
    /// How many of the prompt's tokens the prefix cache supplied.
    pub cached_tokens: usize,
    /// Whether it has run to its end once. What it takes from the cache after that, it has computed itself.
    pub has_prefilled: bool,
    /// The length that admission has made sure the sequence can reach.
    pub reserved_tokens: usize,
    /// Whether it has been told to end with its next token.
    pub is_truncated: bool,
    pub page_tokens: usize,
    cache_scope: [u8; 32],
    device: DeviceId,
    state_slot_bytes: Option<u64>,
    max_tokens: usize,
    headroom_tokens: usize,
    output_token_bytes: u64,
}

impl Sequence {
    pub fn new(spec: SequenceSpec, model: &ResidentSpec, config: &Config) -> Self {
        let first_reservation = spec.prompt.len() + config.headroom_tokens;
        Self {
            model: model.id,
            kv: model.kv(),
            resume_points: ResumePoints::new(spec.prompt.len(), config.page_tokens),
            prompt_tokens: spec.prompt.len(),
            tokens: spec.prompt,
            encoder_tokens: spec.encoder_tokens,
            computed_tokens: 0,
            logits_from: None,
            proposed_draft: Vec::new(),
            draft: Vec::new(),
            state_before_draft: None,
            block_table: Vec::new(),
            sliding_table: Vec::new(),
            freed_sliding_pages: 0,
            state_slot: None,
            restore_state_from: None,
            save_state_to: None,
            page_hashes: Vec::new(),
            cached_tokens: 0,
            has_prefilled: false,
            reserved_tokens: if spec.is_open_ended {
                first_reservation.min(spec.max_tokens)
            } else {
                spec.max_tokens
            },
            is_truncated: false,
            page_tokens: config.page_tokens,
            cache_scope: spec.cache_scope,
            device: model.device(),
            state_slot_bytes: model.kv().recurrent_state_bytes.or(spec.state_slot_bytes),
            max_tokens: spec.max_tokens,
            headroom_tokens: config.headroom_tokens,
            output_token_bytes: spec.output_token_bytes,
        }
    }

    pub fn append(&mut self, tokens: &[Token], logits_from: usize) {
        self.extend(tokens);
        assert!((self.computed_tokens..self.tokens.len()).contains(&logits_from), "there are no such logits");
        self.logits_from = Some(logits_from);
    }

    pub fn extend(&mut self, tokens: &[Token]) {
        if self.would_change_rope(tokens.len()) {
            self.page_hashes.clear();
        }
        self.tokens.extend_from_slice(tokens);
        assert!(self.tokens.len() <= self.max_tokens, "a sequence is longer than its limit");
        if self.state_slot_bytes.is_some() && self.kv.recurrent_state_bytes.is_none() {
            return;
        }
        // Short and long sequences have different keys for the same tokens, so their hashes must differ.
        let rotation = [u8::from(self.uses_long_rope())];
        for page in self.tokens.chunks_exact(self.page_tokens).skip(self.page_hashes.len()) {
            let mut hash = match self.page_hashes.last() {
                Some(previous) => Sha256::new_with_prefix(previous),
                None => Sha256::new_with_prefix(self.cache_scope).chain_update(rotation),
            };
            page.iter().for_each(|token| hash.update(token.to_le_bytes()));
            self.page_hashes.push(hash.finalize().into());
        }
    }

    pub fn uses_long_rope(&self) -> bool {
        self.kv.short_rope_tokens.is_some_and(|short| self.tokens.len() > short)
    }

    /// Whether so many more tokens would make it a long sequence, to which its KV so far is of no use.
    pub fn would_change_rope(&self, more_tokens: usize) -> bool {
        let length = self.tokens.len();
        self.kv.short_rope_tokens.is_some_and(|short| (length..length + more_tokens).contains(&short))
    }

    pub fn computed_pages(&self) -> usize {
        self.computed_tokens / self.page_tokens
    }

    pub fn uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.computed_tokens
    }

    /// Whether it holds any pages or a state slot.
    pub fn holds_kv(&self) -> bool {
        !self.block_table.is_empty() || self.state_slot.is_some()
    }

    /// Whether it must be computed in one step.
    pub fn is_indivisible(&self) -> bool {
        self.tokens.len() <= self.kv.whole_input_tokens
    }

    /// The most tokens that its next chunk may have.
    pub fn max_chunk_tokens(&self) -> usize {
        let end = self.next_state_copy().map_or(usize::MAX, |point| point * self.page_tokens);
        end.min(self.sliding_end()) - self.computed_tokens
    }

    /// How many of `wanted` draft tokens may follow a chunk that reaches its end.
    pub fn max_draft_tokens(&self, wanted: usize) -> usize {
        if wanted == 0 || self.is_truncated {
            return 0;
        }
        // The draft's last row gives one more token. See `needs_to_grow` for the token that is left after that.
        let mut end =
            self.reserved_tokens.saturating_sub(1 + usize::from(self.reserved_tokens < self.max_tokens));
        if let Some(short) = self.kv.short_rope_tokens.filter(|_| !self.uses_long_rope()) {
            end = end.min(short);
        }
        if let Some(sliding) = self.kv.sliding {
            end = end.min(self.computed_tokens + sliding.chunk_tokens);
        }
        let length = self.tokens.len();
        end = end.min(length + wanted);
        if self.kv.recurrent_state_bytes.is_some() {
            let holds_state = self.computed_tokens > 0 && self.restore_state_from.is_none();
            if !holds_state || self.uncomputed_tokens() > MAX_ROLLED_BACK_TOKENS {
                return 0;
            }
            // The prefix cache's copies are made at the end of a chunk, so a draft stops short of where one is due.
            let is_due = |&point: &usize| self.resume_points.next_copy(point - 1, point).is_some();
            if let Some(point) = (length.div_ceil(self.page_tokens)..=end / self.page_tokens).find(is_due) {
                end = point * self.page_tokens - 1;
            }
        }
        end.saturating_sub(length)
    }

    /// Takes out of its tables the pages that only a rejected draft has reached.
    pub fn take_pages_past_the_end(&mut self) -> Vec<(PageKind, u32)> {
        let pages = self.pages(self.tokens.len());
        let sliding_pages = (pages - self.freed_sliding_pages).min(self.sliding_table.len());
        let full = self.block_table.drain(pages..).map(|page| (PageKind::Full, page));
        full.chain(self.sliding_table.drain(sliding_pages..).map(|page| (PageKind::Sliding, page))).collect()
    }

    pub fn page_bytes(&self, kind: PageKind) -> DeviceBytes {
        self.device.bytes(match kind {
            PageKind::State => self.state_slot_bytes.unwrap_or(0),
            _ => self.kv.bytes(kind),
        })
    }

    /// The most that its pages and its state slot take at this length, even if it must be computed afresh.
    pub fn kv_bytes(&self, tokens: usize) -> DeviceBytes {
        let pages_bytes = self.kv.peak_bytes(tokens - self.encoder_tokens, self.page_tokens);
        self.device.bytes(pages_bytes) + self.page_bytes(PageKind::State)
    }

    /// At least what it holds now, and what it needs to compute the rest of the tokens that it has.
    pub fn current_kv_bytes(&self) -> DeviceBytes {
        let (paged_tokens, uncomputed_tokens) =
            (self.draft_end() - self.encoder_tokens, self.draft_end() - self.computed_tokens);
        let pages_bytes = self.kv.bytes_to_compute(paged_tokens, uncomputed_tokens, self.page_tokens);
        let states = 1 + self.state_copies().count();
        self.device.bytes(pages_bytes) + self.page_bytes(PageKind::State) * states
    }

    /// How many pages of each kind it lacks to run. It takes full pages for all its tokens at once, and
    /// sliding pages a chunk at a time.
    pub fn missing_pages(&self) -> [(PageKind, usize); 3] {
        let sliding_pages = self.kv.sliding.map_or(0, |_| self.pages(self.sliding_end()));
        [
            (PageKind::Full, self.pages(self.draft_end()) - self.block_table.len()),
            (PageKind::Sliding, sliding_pages - self.freed_sliding_pages - self.sliding_table.len()),
            (PageKind::State, usize::from(self.state_slot_bytes.is_some() && self.state_slot.is_none())),
        ]
    }

    /// Each page that it holds a reference to.
    pub fn held_pages(&self) -> impl Iterator<Item = (PageKind, u32)> {
        let full = self.block_table.iter().map(|&page| (PageKind::Full, page));
        let sliding = self.sliding_table.iter().map(|&page| (PageKind::Sliding, page));
        let slots = self.state_slot.into_iter().chain(self.state_copies());
        full.chain(sliding).chain(slots.map(|slot| (PageKind::State, slot)))
    }

    /// What its output takes when the sequence has this length.
    pub fn output_bytes(&self, tokens: usize) -> DeviceBytes {
        DeviceId::HOST.bytes(self.output_token_bytes) * (tokens - self.prompt_tokens)
    }

    /// Whether it must reserve more before it runs again.
    ///
    /// It asks while one token of its reservation is left, so that if there is no more memory the
    /// reply can still end on a last token like any other.
    pub fn needs_to_grow(&self) -> bool {
        let needed_tokens = self.tokens.len() + if self.is_truncated { 1 } else { 2 };
        needed_tokens.min(self.max_tokens) > self.reserved_tokens
    }

    /// What `reserved_tokens` becomes when the sequence is next admitted or allowed to grow.
    pub fn wanted_tokens(&self) -> usize {
        let headroom_tokens = if self.is_truncated { 1 } else { self.headroom_tokens };
        if self.needs_to_grow() {
            (self.tokens.len() + headroom_tokens).min(self.max_tokens)
        } else {
            self.reserved_tokens
        }
    }

    /// What reserving [`wanted_tokens`](Self::wanted_tokens) adds to the charge for its output.
    pub fn growth_bytes(&self) -> DeviceBytes {
        DeviceId::HOST.bytes(self.output_token_bytes) * (self.wanted_tokens() - self.reserved_tokens)
    }

    /// The indices of the pages that it has yet to compute, and could take from another sequence instead. A
    /// page that has logits to give must be computed.
    pub fn shareable_pages(&self) -> Range<usize> {
        let end = self.logits_from.map_or(0, |from| from / self.page_tokens);
        self.computed_pages()..end.min(self.page_hashes.len())
    }

    /// The boundary up to which `other` has the same tokens, and this sequence could share its pages.
    pub fn pages_in_common(&self, other: &Self) -> usize {
        // A hash covers all the pages before it too, so the equal ones come first.
        let (mut low, mut high) = (0, self.shareable_pages().end.min(other.page_hashes.len()));
        while low < high {
            let middle = low.midpoint(high);
            if self.page_hashes[middle] == other.page_hashes[middle] {
                low = middle + 1
            } else {
                high = middle
            }
        }
        low
    }

    /// Whether `older` is about to compute something that would let this sequence skip ahead.
    pub fn should_wait_for(&self, older: &Self) -> bool {
        let shareable = self.shareable_pages();
        let index = match self.kv.recurrent_state_bytes {
            Some(_) => older.next_state_copy().map(|point| point - 1),
            None => Some(shareable.start).filter(|&index| index >= older.computed_pages()),
        };
        index.is_some_and(|index| {
            shareable.contains(&index) && older.page_hashes.get(index) == Some(&self.page_hashes[index])
        })
    }

    /// Whether it needs more than full pages to go on from a boundary.
    pub fn needs_resume_points(&self) -> bool {
        self.kv.sliding.is_some() || self.kv.recurrent_state_bytes.is_some()
    }

    /// Whether a resume point needs the sliding page at `index`, or the copy of the state after that page.
    pub fn is_needed_to_resume(&self, kind: PageKind, index: usize) -> bool {
        let pages = match kind {
            PageKind::Full => usize::MAX,
            PageKind::Sliding => self.window_pages(),
            PageKind::State => usize::from(self.kv.recurrent_state_bytes.is_some()),
        };
        self.resume_points.is_within(pages, index)
    }

    /// The boundary at which its recurrent state is to be copied next.
    pub fn next_state_copy(&self) -> Option<usize> {
        self.kv.recurrent_state_bytes?;
        self.resume_points.next_copy(self.computed_pages(), self.page_hashes.len())
    }

    /// The index of the first sliding page that the tokens after a boundary read.
    pub fn window_start(&self, boundary: usize) -> usize {
        boundary.saturating_sub(self.window_pages())
    }

    fn window_pages(&self) -> usize {
        self.kv.sliding.map_or(0, |sliding| sliding.window_pages(self.page_tokens))
    }

    /// The position up to which it takes sliding pages for its next chunk.
    fn sliding_end(&self) -> usize {
        let chunk_tokens = self.kv.sliding.map_or(usize::MAX, |sliding| sliding.chunk_tokens);
        self.draft_end().min(self.computed_tokens.saturating_add(chunk_tokens))
    }

    /// Its length with its draft.
    fn draft_end(&self) -> usize {
        self.tokens.len() + self.draft.len()
    }

    /// The slots that it holds beside its own.
    fn state_copies(&self) -> impl Iterator<Item = u32> {
        [self.restore_state_from, self.save_state_to, self.state_before_draft].into_iter().flatten()
    }

    fn pages(&self, tokens: usize) -> usize {
        (tokens - self.encoder_tokens).div_ceil(self.page_tokens)
    }
}
