//! One sequence's part of a forward pass.

use std::collections::HashSet;
use std::ops::Range;

use bulkhead_kernels::PAGE_TOKENS;

use crate::adapter::Adapter;
use crate::architecture::{Architecture, Positions};
use crate::error::Error;
use crate::token::Token;

/// The next tokens of one sequence: a piece of its prompt, or the token that it has just generated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk<'a> {
    /// The tokens to run.
    pub tokens: &'a [Token],
    /// The position of the first of those tokens in the sequence. It counts an encoder's input too.
    pub position: usize,
    /// The sequence's block table. It covers the tokens after the encoder's input, up to the end of this
    /// chunk at least, so it may be empty while only the encoder runs.
    pub block_table: &'a [u32],
    /// The pages of the model's sliding layers, if it [has any](crate::Footprint::sliding). They have ids of their
    /// own, and cover the positions from the window of the chunk's first token to the end of the chunk at least.
    pub sliding_table: &'a [u32],
    /// How many of the sequence's first sliding pages have been given back, and are not in `sliding_table`.
    pub freed_sliding_pages: usize,
    /// The sequence's state slot, if the model's sequences [have one](crate::Footprint::state_slot_bytes).
    /// Slots have ids of their own, apart from those of pages. A chunk at position 0 starts its slot afresh.
    pub state_slot: Option<u32>,
    /// For [recurrent layers](crate::StateSlotSize::Recurrent), a slot that holds their state at `position`. It is
    /// copied to `state_slot` before the chunk runs. Several chunks may start from the same slot.
    pub restore_state_from: Option<u32>,
    /// For recurrent layers, a slot that gets a copy of their state after the chunk's last token.
    pub save_state_to: Option<u32>,
    /// Whether the whole sequence is longer than [`Checkpoint::short_rope_tokens`](crate::Checkpoint::short_rope_tokens).
    /// Pages that were written with one value are of no use with the other.
    pub uses_long_rope: bool,
    /// Logits are wanted for this many of the last tokens. An encoder's input has no logits. For a model that
    /// [pools](crate::Checkpoint::pooling) it is 1 in the sequence's last chunk, and 0 in any other.
    pub logits: usize,
    /// All that the encoder reads, or nothing if the model has no encoder. The sequence consists of these
    /// tokens and then, if the model has a decoder, the [start token](crate::Checkpoint::start_token) and the output.
    pub encoder_input: &'a [Token],
    /// If that input is a pair of texts, the position from which its tokens have the second type.
    pub second_text_position: Option<usize>,
    /// The sequence's adapter, which must be for this model's checkpoint and on its device. Pages and state slots
    /// that were written with one adapter are of no use with another, or with none.
    pub adapter: Option<&'a Adapter>,
}

impl Chunk<'_> {
    /// The position after its last token.
    pub(crate) fn end(&self) -> usize {
        self.position.saturating_add(self.tokens.len())
    }

    /// The indices of the pages that its tokens read in a layer with this window.
    pub(crate) fn visible_pages(&self, window_tokens: usize) -> Range<usize> {
        self.position.saturating_sub(window_tokens - 1) / PAGE_TOKENS..self.end().div_ceil(PAGE_TOKENS)
    }

    fn has_sliding_pages(&self, window_tokens: usize) -> bool {
        let (needed, first) = (self.visible_pages(window_tokens), self.freed_sliding_pages);
        first <= needed.start && needed.end <= first + self.sliding_table.len()
    }

    /// The position of its first token that the decoder runs, or its end if the encoder takes them all.
    pub(crate) fn decoder_start(&self) -> usize {
        self.encoder_input.len().clamp(self.position, self.end())
    }
}

/// Refuses what no pass of this model could run.
pub fn check_chunks(
    chunks: &[Chunk<'_>],
    model: &Architecture,
    step_tokens: usize,
    has_state_slots: bool,
) -> Result<(), Error> {
    let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    if rows > step_tokens {
        return Err(Error::Input(format!("a pass has {rows} tokens, and the workspace holds {step_tokens}")));
    }
    let mut slots = HashSet::new();
    for (index, chunk) in chunks.iter().enumerate() {
        let result = match chunk.state_slot {
            None if has_state_slots => Err("this model's sequences need a state slot".to_owned()),
            Some(_) if !has_state_slots => Err("this model's sequences have no state slot".to_owned()),
            _ => {
                let mut written = [chunk.state_slot, chunk.save_state_to].into_iter().flatten();
                match written.find(|&slot| !slots.insert(slot)) {
                    Some(slot) => Err(format!("an earlier chunk has state slot {slot}")),
                    None => check_chunk(chunk, model),
                }
            }
        };
        result.map_err(|cause| Error::Input(format!("chunk {index}: {cause}")))?;
    }
    match chunks.iter().filter_map(|chunk| chunk.restore_state_from).find(|slot| slots.contains(slot)) {
        Some(slot) => Err(Error::Input(format!("state slot {slot} is both restored from and written to"))),
        None => Ok(()),
    }
}

fn check_chunk(chunk: &Chunk<'_>, model: &Architecture) -> Result<(), String> {
    let (tokens, pages, shape, end) = (chunk.tokens.len(), chunk.block_table.len(), model.shape, chunk.end());
    let decoded = end - chunk.decoder_start();
    let mut all_tokens = chunk.tokens.iter().chain(chunk.encoder_input);
    if let Some(token) = all_tokens.find(|&&token| token as usize >= shape.logits_len) {
        Err(format!("token {token} is outside the model's {}", shape.logits_len))
    } else if chunk.adapter.is_some_and(|adapter| !adapter.fits(model)) {
        Err("its adapter is for another model".to_owned())
    } else if chunk.encoder_input.is_empty() == model.encoder.is_some() {
        Err("`encoder_input` must be given if the model has an encoder, and empty if it has none".to_owned())
    } else if end.saturating_sub(chunk.encoder_input.len()).div_ceil(PAGE_TOKENS) > pages {
        Err(format!("{pages} pages do not hold {tokens} tokens from position {}", chunk.position))
    } else if model.cache.sliding.layers > 0 && !chunk.has_sliding_pages(model.cache.window_tokens) {
        Err(format!(
            "its sliding pages do not cover the window of {tokens} tokens from position {}",
            chunk.position
        ))
    } else if model.cache.state_len == 0 && chunk.restore_state_from.or(chunk.save_state_to).is_some() {
        Err("only the state of recurrent layers can be saved and restored".to_owned())
    } else if model.only_encodes() && (decoded > 0 || chunk.encoder_input.len() > shape.context_tokens) {
        Err(format!("it must lie within `encoder_input`, which may have {} tokens", shape.context_tokens))
    } else if model.only_encodes() && chunk.logits != usize::from(end == chunk.encoder_input.len()) {
        Err("the last chunk of an input gives one vector, and the others give none".to_owned())
    } else if !model.only_encodes() && chunk.logits > decoded {
        Err(format!("logits are wanted for {} tokens of {decoded}", chunk.logits))
    } else if matches!(model.positions, Positions::Learned(_)) && end > shape.context_tokens {
        Err(format!("it ends at position {end}, and the model has {}", shape.context_tokens))
    } else {
        Ok(())
    }
}
