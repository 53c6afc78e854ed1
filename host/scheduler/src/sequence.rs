//! A job's tokens, and the KV memory that they need.

use sha2::{Digest, Sha256};

use crate::config::Config;
use crate::device::{DeviceBytes, DeviceId};
use crate::pages::PrefixHash;
use crate::resident::ResidentSpec;

/// A token's id.
pub type Token = u32;

/// The tokens of a job that generates.
#[derive(Clone, Debug, Default)]
pub struct SequenceSpec {
    /// At least one token, after those of the encoder.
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
    /// The size of the sequence's state slot, if its model uses them. The slot's contents cannot be
    /// cut back to an earlier token, so such a sequence does not use the prefix cache.
    pub state_slot_bytes: Option<u64>,
}

pub(crate) struct Sequence {
    pub tokens: Vec<Token>,
    pub prompt_tokens: usize,
    pub encoder_tokens: usize,
    /// How many of `tokens` have been through the model since the sequence last lost its KV.
    pub computed_tokens: usize,
    /// The first position whose logits are wanted. While none are, the sequence does not run.
    pub logits_from: Option<usize>,
    pub block_table: Vec<u32>,
    pub state_slot: Option<u32>,
    /// One for each full page of `tokens`, unless the sequence needs a state slot.
    pub page_hashes: Vec<PrefixHash>,
    /// How many of the prompt's tokens the prefix cache supplied.
    pub cached_tokens: usize,
    /// The length that admission has made sure the sequence can reach.
    pub reserved_tokens: usize,
    /// Whether it has been told to end with its next token.
    pub is_truncated: bool,
    pub page_tokens: usize,
    pub page_bytes: DeviceBytes,
    pub state_slot_bytes: Option<DeviceBytes>,
    max_tokens: usize,
    headroom_tokens: usize,
    output_token_bytes: u64,
}

impl Sequence {
    pub fn new(spec: SequenceSpec, model: &ResidentSpec, config: &Config) -> Self {
        let first_reservation = spec.prompt.len() + config.headroom_tokens;
        Self {
            prompt_tokens: spec.prompt.len(),
            tokens: spec.prompt,
            encoder_tokens: spec.encoder_tokens,
            computed_tokens: 0,
            logits_from: None,
            block_table: Vec::new(),
            state_slot: None,
            page_hashes: Vec::new(),
            cached_tokens: 0,
            reserved_tokens: if spec.is_open_ended {
                first_reservation.min(spec.max_tokens)
            } else {
                spec.max_tokens
            },
            is_truncated: false,
            page_tokens: config.page_tokens,
            page_bytes: model.page_bytes(),
            state_slot_bytes: spec.state_slot_bytes.map(|bytes| model.device().bytes(bytes)),
            max_tokens: spec.max_tokens,
            headroom_tokens: config.headroom_tokens,
            output_token_bytes: spec.output_token_bytes,
        }
    }

    pub fn append(&mut self, tokens: &[Token], logits_from: usize) {
        self.tokens.extend_from_slice(tokens);
        assert!(self.tokens.len() <= self.max_tokens, "a sequence is longer than its limit");
        assert!((self.computed_tokens..self.tokens.len()).contains(&logits_from), "there are no such logits");
        self.logits_from = Some(logits_from);
        if self.state_slot_bytes.is_some() {
            return;
        }
        for page in self.tokens.chunks_exact(self.page_tokens).skip(self.page_hashes.len()) {
            let mut hash = Sha256::new_with_prefix(self.page_hashes.last().unwrap_or(&[0; 32]));
            page.iter().for_each(|token| hash.update(token.to_le_bytes()));
            self.page_hashes.push(hash.finalize().into());
        }
    }

    pub fn uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.computed_tokens
    }

    /// Whether it holds any pages or a state slot.
    pub fn holds_kv(&self) -> bool {
        !self.block_table.is_empty() || self.state_slot.is_some()
    }

    /// The pages and the state slot that the sequence needs at this length.
    pub fn kv_bytes(&self, tokens: usize) -> DeviceBytes {
        self.page_bytes * self.pages(tokens) + self.state_slot_bytes.unwrap_or_default()
    }

    pub fn missing_pages(&self) -> usize {
        self.pages(self.tokens.len()) - self.block_table.len()
    }

    /// The size of the state slot, if the sequence needs one and has none.
    pub fn missing_state_slot(&self) -> Option<DeviceBytes> {
        self.state_slot_bytes.filter(|_| self.state_slot.is_none())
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

    /// Whether it has yet to compute the page at this index, and that page will have this hash.
    pub fn will_compute(&self, index: usize, hash: &PrefixHash) -> bool {
        self.page_hashes.get(index) == Some(hash) && self.computed_tokens < (index + 1) * self.page_tokens
    }

    /// The index and hash of the next page to compute, if another sequence's copy could take its
    /// place. A page that has logits to give must be computed.
    pub fn next_shareable_page(&self) -> Option<(usize, PrefixHash)> {
        let index = self.computed_tokens / self.page_tokens;
        ((index + 1) * self.page_tokens <= self.logits_from?)
            .then_some((index, *self.page_hashes.get(index)?))
    }

    fn pages(&self, tokens: usize) -> usize {
        (tokens - self.encoder_tokens).div_ceil(self.page_tokens)
    }
}
