//! One sequence's part of a forward pass.

use std::collections::HashSet;

use bulkhead_kernels::PAGE_TOKENS;

use crate::architecture::{Architecture, Positions};
use crate::error::Error;
use crate::token::Token;

/// The next tokens of one sequence: a piece of its prompt, or the token that it has just generated.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The tokens to run.
    pub tokens: &'a [Token],
    /// The position of the first of those tokens in the sequence. It counts an encoder's input too.
    pub position: usize,
    /// The sequence's block table. It covers the tokens after the encoder's input, up to the end of this
    /// chunk at least, so it may be empty while only the encoder runs.
    pub block_table: &'a [u32],
    /// The sequence's state slot, if the model's sequences [have one](crate::Footprint::state_slot_bytes).
    /// Slots have ids of their own, apart from those of pages. A chunk at position 0 starts its slot afresh.
    pub state_slot: Option<u32>,
    /// Logits are wanted for this many of the last tokens. An encoder's input has no logits.
    pub logits: usize,
    /// All that the encoder reads, or nothing if the model has no encoder. The sequence consists of these
    /// tokens, the [start token](crate::Checkpoint::start_token) and the output.
    pub encoder_input: &'a [Token],
}

impl Chunk<'_> {
    /// The position after its last token.
    pub(crate) fn end(&self) -> usize {
        self.position.saturating_add(self.tokens.len())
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
            Some(slot) if !slots.insert(slot) => Err(format!("an earlier chunk has state slot {slot}")),
            _ => check_chunk(chunk, model),
        };
        result.map_err(|cause| Error::Input(format!("chunk {index}: {cause}")))?;
    }
    Ok(())
}

fn check_chunk(chunk: &Chunk<'_>, model: &Architecture) -> Result<(), String> {
    let (tokens, pages, shape, end) = (chunk.tokens.len(), chunk.block_table.len(), model.shape, chunk.end());
    let decoded = end - chunk.decoder_start();
    let mut all_tokens = chunk.tokens.iter().chain(chunk.encoder_input);
    if let Some(token) = all_tokens.find(|&&token| token as usize >= shape.logits_len) {
        Err(format!("token {token} is outside the model's {}", shape.logits_len))
    } else if chunk.encoder_input.is_empty() == model.encoder.is_some() {
        Err("`encoder_input` must be given if the model has an encoder, and empty if it has none".to_owned())
    } else if end.saturating_sub(chunk.encoder_input.len()).div_ceil(PAGE_TOKENS) > pages {
        Err(format!("{pages} pages do not hold {tokens} tokens from position {}", chunk.position))
    } else if chunk.logits > decoded {
        Err(format!("logits are wanted for {} tokens of {decoded}", chunk.logits))
    } else if matches!(model.positions, Positions::Learned(_)) && end > shape.context_tokens {
        Err(format!("it ends at position {end}, and the model has {}", shape.context_tokens))
    } else {
        Ok(())
    }
}
