//! Checks a request against one model, and works out all that it will need.

use std::sync::Arc;

use bulkhead_model::PAGE_TOKENS;
use bulkhead_sandbox::{Init, Kind};
use bulkhead_scheduler::{Bytes, DeviceId, SequenceSpec};

use super::filters::PlannedFilter;
use super::{Attempt, PluginUsage};
use crate::driver::{Demand, Recipe};
use crate::intake::Reservation;
use crate::registry::{Inspected, Weights};
use crate::setting::Setting;
use crate::units::size;
use crate::{Engine, Error, ErrorKind, Input, Request};

/// A token in the sequence, in the scheduler and in the reply, as a value and then as JSON.
const TOKEN_BYTES: usize = 256;
/// Each alternative that a token lists, likewise.
const ALTERNATIVE_BYTES: usize = 224;

/// A request that is known to fit.
pub(super) struct Plan {
    pub name: String,
    pub model: Arc<Inspected>,
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub has_encoder: bool,
    /// Whether the output is a text of its own, and does not continue the prompt.
    pub starts_text: bool,
    /// The ids that have both a spelling and a logit.
    pub vocabulary_len: usize,
    pub stop: Vec<String>,
    pub filters: Vec<PlannedFilter>,
    /// Of the plugins that have run already.
    pub usage: Vec<PluginUsage>,
    pub demand: Demand,
    _reservation: Reservation,
}

impl Engine {
    pub(super) async fn plan(&self, attempt: &Attempt<'_>, model: Arc<Inspected>) -> Result<Plan, Error> {
        let (request, weights) = (attempt.request, model.weights.clone()?);
        let placement = self.0.driver.place(weights.clone(), 0)?;
        let residents = vec![Recipe::Model(placement), Recipe::Tokenizer(model.clone())];
        let mut demand = Demand { arrival: attempt.arrival, residents, ..Demand::default() };
        // Before even its tokenizer is loaded, so that a model that cannot fit evicts nothing.
        self.0.driver.room(&demand)?;

        let start_token = weights.checkpoint.start_token();
        let has_encoder = start_token.is_some();
        if has_encoder && request.prompt_logprobs {
            return Err(Error::invalid(
                "input",
                "has no log-probabilities, as this model reads it with an encoder",
            ));
        }

        let mut draft = self.draft(attempt, &model).await?;
        let stop = [request.stop.clone(), std::mem::take(&mut draft.stop)].concat();
        let is_continued = matches!(&request.input, Input::Chat(chat) if !chat.add_generation_prompt);
        let starts_text = has_encoder || (draft.usage.is_some() && !is_continued);
        let usage = draft.usage.take().into_iter().collect();
        let longest = model.context_tokens - usize::from(request.max_new_tokens != Some(0) && !has_encoder);
        let limit = self.0.config.max_input_tokens.map_or(longest, |limit| limit.min(longest));
        let prompt = self.encode(attempt, &model, draft, limit).await?;
        let (filters, vocabulary_len) = self.prepare_filters(attempt, &model).await?;
        let vocabulary_len = vocabulary_len.min(weights.checkpoint.logits_len());
        check_tokens(request, &prompt, vocabulary_len)?;

        // Now that the length is known, a model that is not loaded yet may be better off on another GPU.
        demand.residents.retain(|recipe| !matches!(recipe, Recipe::Model(_)));
        let tokens = prompt.len().saturating_add(request.max_new_tokens.unwrap_or(1));
        let placement = self.0.driver.place(weights.clone(), tokens)?;
        let device = placement.need.device();
        demand.residents.push(Recipe::Model(placement));

        let filter_bytes: usize = filters.iter().map(|filter| filter.params_json.len()).sum();
        let _reservation = self.0.intake.reserve(2 * size_of_val(&*prompt) + filter_bytes)?;
        let per_token_bytes = TOKEN_BYTES + request.logprobs.unwrap_or(0) * ALTERNATIVE_BYTES;
        let prompt_bytes = prompt.len() * if request.prompt_logprobs { per_token_bytes } else { 16 };
        // The logits stay where the model is. Masks, biases and sampling take as much again.
        let logits_bytes = size_of::<f32>() * vocabulary_len;
        demand.other_bytes = device.bytes(logits_bytes as u64)
            + DeviceId::HOST.bytes((logits_bytes + prompt_bytes + filter_bytes) as u64);
        demand.plugins = filters.iter().map(|filter| filter.prepared.clone()).collect();

        let (bytes, taken_bytes) = (self.0.driver.room(&demand)?, self.0.driver.taken_bytes(device));
        let room = Room { bytes, device, taken_bytes, weights: &weights, per_token_bytes };
        let sequence_prompt = [&prompt[..], start_token.as_slice()].concat();
        // With an encoder, the output has a context of its own.
        let input_tokens = if has_encoder { prompt.len() } else { 0 };
        let context =
            (input_tokens + model.context_tokens).min(self.0.config.max_total_tokens.unwrap_or(usize::MAX));
        let mut max_new_tokens = output_limit(request.max_new_tokens, prompt.len(), context, &room)?;
        if let (None, Some(suggested)) = (request.max_new_tokens, model.defaults.max_new_tokens) {
            max_new_tokens = max_new_tokens.min(suggested);
        }
        demand.other_bytes += DeviceId::HOST.bytes((max_new_tokens * per_token_bytes) as u64);
        demand.sequence = Some(SequenceSpec {
            max_tokens: sequence_prompt.len() + max_new_tokens,
            prompt: sequence_prompt,
            input_tokens,
            is_private: weights.candidates[0].footprint.state_slot.is_some(),
        });
        let name = attempt.served.name.clone();
        Ok(Plan {
            name,
            model,
            prompt,
            max_new_tokens,
            has_encoder,
            starts_text,
            vocabulary_len,
            stop,
            filters,
            usage,
            demand,
            _reservation,
        })
    }

    /// The names' filters and then the request's, and the size of the vocabulary that they see.
    async fn prepare_filters(
        &self,
        attempt: &Attempt<'_>,
        model: &Arc<Inspected>,
    ) -> Result<(Vec<PlannedFilter>, usize), Error> {
        let router = Some(attempt.asked).filter(|asked| asked.options.router.is_some());
        let names = router.into_iter().chain([&**attempt.served]);
        let calls =
            names.flat_map(|entry| entry.options.filters.iter().map(|call| (call, Some(entry.name.clone()))));
        let calls = calls.chain(attempt.request.filters.iter().map(|call| (call, None)));
        let plugins = calls.map(|(call, owner)| Ok((call, owner, self.resolve(call, Kind::Filter)?)));
        let plugins = plugins.collect::<Result<Vec<_>, Error>>()?;

        let claim = self.claim_tokenizer(model, attempt.arrival).await?;
        let mut filters = Vec::new();
        for (call, owner, plugin) in plugins {
            let prepared =
                self.0.sandbox.prepare(&plugin, Init::Filter(claim.lexicon().for_plugins.clone())).await?;
            let (name, after) = (call.name.clone(), call.after.clone());
            filters.push(PlannedFilter { name, prepared, params_json: call.params_json(), after, owner });
        }
        Ok((filters, claim.lexicon().vocabulary().len()))
    }
}

fn check_tokens(request: &Request, prompt: &[u32], vocabulary_len: usize) -> Result<(), Error> {
    if prompt.is_empty() {
        return Err(Error::invalid("input", "has no tokens; the model needs at least one"));
    }
    let prompt = prompt.iter().map(|id| ("input", id));
    let mut ids = prompt.chain(request.sampling.logit_bias.keys().map(|id| ("logit_bias", id)));
    match ids.find(|&(_, &id)| id as usize >= vocabulary_len) {
        Some((field, id)) => {
            Err(Error::invalid(field, format!("has token {id}, but ids are below {vocabulary_len}")))
        }
        None => Ok(()),
    }
}

/// The most memory that a sequence's tokens could have.
struct Room<'a> {
    bytes: Bytes,
    /// Where the model is.
    device: DeviceId,
    /// What that device's budget lacks for now.
    taken_bytes: u64,
    weights: &'a Weights,
    per_token_bytes: usize,
}

impl Room<'_> {
    /// The longest sequence that fits in `eighths` of the room, and the device that sets that limit.
    /// Its pages are where the model is, and only its output needs `per_token_bytes`.
    fn tokens_in(&self, eighths: u64, prompt_tokens: usize) -> (usize, DeviceId) {
        let (device, page_bytes) = (self.device, self.weights.on(self.device).footprint.page_bytes);
        let bytes = |device| self.bytes[device] / 8 * eighths;
        let host_page_bytes =
            device.bytes(page_bytes)[DeviceId::HOST] + (PAGE_TOKENS * self.per_token_bytes) as u64;
        let host_bytes = bytes(DeviceId::HOST).saturating_add((prompt_tokens * self.per_token_bytes) as u64);
        let limits = [(bytes(device) / page_bytes, device), (host_bytes / host_page_bytes, DeviceId::HOST)];
        let (pages, device) = std::cmp::min_by_key(limits[0], limits[1], |&(pages, _)| pages);
        let start_tokens = self.weights.checkpoint.start_token().iter().len();
        ((pages as usize * PAGE_TOKENS).saturating_sub(start_tokens), device)
    }
}

fn output_limit(
    asked: Option<usize>,
    prompt: usize,
    context: usize,
    room: &Room<'_>,
) -> Result<usize, Error> {
    let (fits, device) = room.tokens_in(8, prompt);
    let total = prompt.saturating_add(asked.unwrap_or(1));
    let (limit, budget) = if total > context {
        (format!("the context holds {context}"), None)
    } else if total > fits {
        let whole = Room { bytes: room.bytes + room.device.bytes(room.taken_bytes), ..*room };
        if total <= whole.tokens_in(8, prompt).0 {
            let message = format!(
                "this needs room for {total} tokens, and only {fits} fit now; is another process using the GPU?"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        (
            format!("the {} that the budget has left for them hold {fits}", size(room.bytes[device])),
            Some(if device == DeviceId::HOST { Setting::MemoryBytes } else { Setting::GpuMemoryBytes }),
        )
    } else {
        // An open-ended request leaves an eighth, or no other could be admitted beside it.
        let share = room.tokens_in(7, prompt).0.max(total);
        return Ok(asked.unwrap_or(share.min(context) - prompt));
    };
    let (field, tokens) = match asked {
        Some(asked) => {
            ("max_new_tokens", format!("`input` has {prompt} tokens and `max_new_tokens` is {asked}"))
        }
        None => ("input", format!("`input` has {prompt} tokens and the reply needs one")),
    };
    let message = format!("{tokens}, which makes {total}, but {limit}; ask for fewer");
    let error = Error::new(ErrorKind::DoesNotFit, message).at(field);
    Err(match budget {
        Some(setting) => error.and_text(", or raise ").and_setting(setting),
        None => error,
    })
}
