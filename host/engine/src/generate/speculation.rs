//! Decides whether a request speculates, and with how much memory.
//!
//! Speculation never changes a reply, so a request that has no room for it simply goes without.

use bulkhead_scheduler::{DeviceBytes, DeviceId};
use bulkhead_tokenizer::{Encoded, Overflow, Segment, Tokenizer};

use super::capacity::Capacity;
use super::prepare::PreparedRequest;
use super::route::RoutedRequest;
use crate::drafter::Drafter;
use crate::engine::Engine;
use crate::engine_core::{DraftSpec, JobGuard};
use crate::error::Error;
use crate::intake::Reservation;
use crate::model_options::Speculation;

/// The longest draft that a step verifies by itself.
const MAX_DRAFT_TOKENS: usize = 15;
/// The longest draft of a sequence with plugins, which keeps a row of logits for each token.
const MAX_SAVED_DRAFT_TOKENS: usize = 7;
/// Speculation takes at most the memory that its request could have, divided by this.
const SHARE_DIVISOR: u64 = 16;
/// Few texts have more bytes than this to a token, so a prediction is cut at this many for each of the context's.
const PREDICTION_BYTES_PER_TOKEN: usize = 8;

/// What a request that speculates needs for it.
pub(super) struct SpeculationPlan {
    prediction: Vec<u32>,
    max_draft_tokens: usize,
    /// Covers the prediction while the request waits.
    _reservation: Reservation,
}

impl Engine {
    /// Also returns the memory to charge for the plan. `None` if speculation is off for this model, or does not
    /// fit. The guard must hold the model's tokenizer.
    pub(super) async fn plan_speculation(
        &self,
        guard: &JobGuard,
        routed: &RoutedRequest<'_>,
        prepared: &PreparedRequest,
        capacity: &Capacity,
    ) -> Result<Option<(SpeculationPlan, DeviceBytes)>, Error> {
        let setting = routed.names().find_map(|entry| entry.options.speculation);
        let allows_drafts =
            prepared.model.weights.clone()?.on(prepared.device).resident.step_cost().max_rows > 0;
        if setting.unwrap_or(self.0.config.speculation) == Speculation::Off || !allows_drafts {
            return Ok(None);
        }
        let prediction = match &routed.request.prediction {
            Some(text) => self.tokenize_prediction(guard, text, prepared).await?,
            None => Vec::new(),
        };
        let Ok(_reservation) = self.0.intake.reserve(guard.share(), size_of_val(&*prediction)) else {
            return Ok(None);
        };
        let saves_rows = prepared.sampler.is_some() || prepared.has_filters(routed.request);
        let longest = longest_draft(prepared, prediction.len(), saves_rows, capacity);
        Ok(longest.map(|(max_draft_tokens, bytes)| {
            (SpeculationPlan { prediction, max_draft_tokens, _reservation }, bytes)
        }))
    }

    /// As many of a prediction's first tokens as the context holds, or none if the intake budget is full.
    async fn tokenize_prediction(
        &self,
        guard: &JobGuard,
        text: &str,
        prepared: &PreparedRequest,
    ) -> Result<Vec<u32>, Error> {
        let limit = prepared.model.context_tokens;
        let text = &text[..text.floor_char_boundary(limit.saturating_mul(PREDICTION_BYTES_PER_TOKEN))];
        // Each byte may become a token, in a vector that doubles as it grows.
        let Ok(reservation) = self.0.intake.reserve(guard.share(), text.len() * (1 + 2 * size_of::<u32>()))
        else {
            return Ok(Vec::new());
        };
        let (lease, starts_text) = (guard.lease_tokenizer(), prepared.starts_text);
        let (text, text_bytes) = (text.to_owned(), text.len());
        let encode = move || {
            let _reservation = reservation;
            let mut tokens = encode_as_reply(lease.tokenizer(), &text, starts_text);
            tokens.truncate(limit);
            tokens.shrink_to_fit();
            tokens
        };
        self.0.intake.tokenizing.run(guard.share(), text_bytes, encode).await
    }
}

/// The tokens with which a model would write `text`.
fn encode_as_reply(tokenizer: &Tokenizer, text: &str, starts_text: bool) -> Vec<u32> {
    if !(starts_text && tokenizer.strips_first_space()) {
        return tokenizer.encode_bytes(text.as_bytes());
    }
    // The model writes a space before the first word, as in a prompt. Such a tokenizer may also have no tokens for
    // some bytes, as T5's has none for a newline, and `encode_bytes` would stop at the first of those.
    match tokenizer.encode(&[Segment::Text(text)], false, Overflow::Refuse(usize::MAX)) {
        Ok(Encoded::Tokens(tokens)) => tokens,
        Ok(Encoded::TooLong { .. }) | Err(_) => Vec::new(),
    }
}

/// The longest draft whose memory fits beside the longest reply, and that memory. `saves_rows` says whether the
/// request's task verifies its drafts, from saved logits.
fn longest_draft(
    prepared: &PreparedRequest,
    prediction_tokens: usize,
    saves_rows: bool,
    capacity: &Capacity,
) -> Option<(usize, DeviceBytes)> {
    let PreparedRequest { max_new_tokens, vocabulary_len, device, .. } = *prepared;
    let max_tokens = prepared.prompt.len() + max_new_tokens;
    let drafter_bytes = Drafter::bytes(prediction_tokens, max_tokens);
    let (longest, fixed_bytes, row_bytes) = if saves_rows {
        (MAX_SAVED_DRAFT_TOKENS, drafter_bytes, device.bytes((vocabulary_len * size_of::<f32>()) as u64))
    } else {
        // A step makes a copy of the tokens with the draft, and may make a mask for each row.
        let mask_bytes = DeviceId::HOST.bytes(vocabulary_len.div_ceil(8) as u64);
        (MAX_DRAFT_TOKENS, drafter_bytes + max_tokens * size_of::<u32>(), mask_bytes)
    };
    let share = capacity.available_bytes.map(|bytes| bytes / SHARE_DIVISOR);
    let lengths = (1..=longest.min(max_new_tokens.saturating_sub(1))).rev();
    lengths
        .map(|tokens| (tokens, DeviceId::HOST.bytes(fixed_bytes as u64) + row_bytes * tokens))
        .find(|&(_, bytes)| bytes.fits(share) && capacity.without(bytes).holds_now(max_new_tokens))
}

impl SpeculationPlan {
    /// Indexes the prediction and the prompt, once their memory has been granted.
    pub fn start(self, prompt: &[u32], max_tokens: usize) -> DraftSpec {
        DraftSpec {
            drafter: Drafter::new(&self.prediction, prompt, max_tokens),
            max_tokens: self.max_draft_tokens,
        }
    }
}
