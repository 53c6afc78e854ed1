//! How long a reply can be, given the model's context and the memory budget.

use std::collections::BTreeSet;

use bulkhead_model::PAGE_TOKENS;
use bulkhead_scheduler::{DeviceBytes, DeviceId, KvSpec};

use crate::error::{Error, ErrorKind};
use crate::setting::Setting;
use crate::units::size;

/// What limits the length of one request's sequence. Lengths here count the prompt and the output.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub prompt_tokens: usize,
    /// The longest that the model and the settings allow.
    pub context_tokens: usize,
    /// Whether an encoder reads the prompt. The prompt then takes no pages, but a start token does.
    pub has_encoder: bool,
    /// Where the model is.
    pub device: DeviceId,
    /// The most memory that the sequence could have, with every unpinned model evicted.
    pub available_bytes: DeviceBytes,
    /// What the device's budget lacks for now, because another process has that memory.
    pub shortfall_bytes: u64,
    pub kv: KvSpec,
    pub state_slot_bytes: u64,
    /// What each token of output takes on the host.
    pub output_token_bytes: u64,
}

impl Capacity {
    /// Whether the context and the budget hold a reply of this length. Memory that another process has
    /// taken counts, because a reply should be asked for again rather than be cut short for that.
    pub fn holds(&self, new_tokens: usize) -> bool {
        let longest = self
            .longest_in(self.available_bytes + self.device.bytes(self.shortfall_bytes))
            .0
            .min(self.context_tokens);
        self.prompt_tokens.saturating_add(new_tokens) <= longest
    }

    /// Whether the memory that is available at present holds a reply of this length.
    pub fn holds_now(&self, new_tokens: usize) -> bool {
        self.prompt_tokens + new_tokens <= self.longest_in(self.available_bytes).0
    }

    /// The capacity once the request takes `bytes` more for something else.
    pub fn without(&self, bytes: DeviceBytes) -> Self {
        let left = |device| (device, self.available_bytes[device].saturating_sub(bytes[device]));
        let devices = BTreeSet::from([DeviceId::HOST, self.device]);
        Self { available_bytes: devices.into_iter().map(left).collect(), ..*self }
    }

    /// Returns `requested` if it fits, and an error if it does not. With `None`, returns the longest reply
    /// that fits the context and seven eighths of the available memory.
    pub fn max_new_tokens(&self, requested: Option<usize>) -> Result<usize, Error> {
        let prompt_tokens = self.prompt_tokens;
        let total = prompt_tokens.saturating_add(requested.unwrap_or(1));
        if total > self.context_tokens {
            return Err(self.too_long(requested, "the context holds", self.context_tokens));
        }
        let (fits, device) = self.longest_in(self.available_bytes);
        if total <= fits {
            // An open-ended reply leaves an eighth, so that other requests can run beside it to its end.
            let share = self.available_bytes.map(|bytes| bytes / 8 * 7);
            let longest = self.longest_in(share).0.clamp(total, self.context_tokens);
            return Ok(requested.unwrap_or(longest - prompt_tokens));
        }
        if total <= self.longest_in(self.available_bytes + self.device.bytes(self.shortfall_bytes)).0 {
            let message = format!(
                "this needs room for {total} tokens, and only {fits} fit now; is another process using the GPU?"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let holder =
            format!("the {} that the budget has left for them hold", size(self.available_bytes[device]));
        let budget = if device == DeviceId::HOST { Setting::MemoryBytes } else { Setting::GpuMemoryBytes };
        Err(self.too_long(requested, &holder, fits).and_text(", or raise ").and_setting(budget))
    }

    /// The longest sequence that fits in `bytes`, and the device that sets that limit.
    fn longest_in(&self, bytes: DeviceBytes) -> (usize, DeviceId) {
        let (prompt_tokens, page_tokens) = (self.prompt_tokens as u64, PAGE_TOKENS as u64);
        let least_bytes = self.state_slot_bytes + self.kv.page_bytes;
        if self.has_encoder && bytes[self.device] < least_bytes {
            // An encoder's state slot is about proportional to its input.
            return (
                (prompt_tokens as f64 * bytes[self.device] as f64 / least_bytes as f64) as usize,
                self.device,
            );
        }
        let (tokens_without_pages, paged_prompt_tokens) =
            if self.has_encoder { (prompt_tokens - 1, 1) } else { (0, prompt_tokens) };
        let pages_on = |device: DeviceId| {
            let on_device = |bytes: u64| if device == self.device { bytes } else { 0 };
            let token_bytes = if device == DeviceId::HOST { self.output_token_bytes } else { 0 };
            // The division below charges `token_bytes` for every token in a page. The prompt's tokens do not
            // cost that, so their share is added back first.
            let bytes = bytes[device]
                .saturating_sub(on_device(self.state_slot_bytes))
                .saturating_add(paged_prompt_tokens * token_bytes);
            let page_bytes = on_device(self.kv.page_bytes) + page_tokens * token_bytes;
            let Some(sliding) = self.kv.sliding else { return bytes / page_bytes };
            // A sequence has a sliding page for each of its pages only until it has the most that it ever holds.
            let sliding_bytes = on_device(sliding.page_bytes);
            let most_sliding_bytes = sliding_bytes.saturating_mul(sliding.max_pages(PAGE_TOKENS) as u64);
            (bytes / (page_bytes + sliding_bytes)).max(bytes.saturating_sub(most_sliding_bytes) / page_bytes)
        };
        let device = std::cmp::min_by_key(self.device, DeviceId::HOST, |&device| pages_on(device));
        (pages_on(device).saturating_mul(page_tokens).saturating_add(tokens_without_pages) as usize, device)
    }

    fn too_long(&self, requested: Option<usize>, holder: &str, limit: usize) -> Error {
        let (field, reply) = match requested {
            Some(tokens) => ("max_new_tokens", format!("`max_new_tokens` is {tokens}")),
            None => ("input", "the reply needs one".into()),
        };
        let (prompt, total) = (self.prompt_tokens, self.prompt_tokens.saturating_add(requested.unwrap_or(1)));
        let message = format!(
            "`input` has {prompt} tokens and {reply}, which makes {total}, but {holder} {limit}; ask for fewer"
        );
        let error = Error::new(ErrorKind::DoesNotFit, message).at(field);
        if prompt >= limit { error.exceeding_context(limit) } else { error }
    }
}
