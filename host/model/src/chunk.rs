//! One sequence's part of a forward pass.

use bulkhead_kernels::PAGE_TOKENS;

use crate::architecture::{Architecture, Positions};
use crate::error::Error;
use crate::token::Token;

/// The next tokens of one sequence: a piece of its prompt, or the token that it has just generated.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The tokens to run.
    pub tokens: &'a [Token],
    /// The position of the first of them in the sequence.
    pub position: usize,
    /// The sequence's block table, which covers at least `position + tokens.len()` tokens.
    pub pages: &'a [u32],
    /// Logits are wanted for this many of the last tokens.
    pub logits: usize,
    /// Empty unless the model has an encoder. Then it is all that the encoder reads, and the
    /// sequence is these tokens, the [start token](crate::Checkpoint::start_token) and the output.
    /// The block table covers the whole input from the first chunk on, and the input has no logits.
    pub input: &'a [Token],
}

/// Refuses what no pass of this model could run.
pub fn check_chunks(chunks: &[Chunk<'_>], model: &Architecture, step_tokens: usize) -> Result<(), Error> {
    let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    if rows > step_tokens {
        return Err(Error::Input(format!("a pass has {rows} tokens, and the workspace holds {step_tokens}")));
    }
    chunks.iter().enumerate().try_for_each(|(index, chunk)| {
        check_chunk(chunk, model).map_err(|cause| Error::Input(format!("chunk {index}: {cause}")))
    })
}

fn check_chunk(chunk: &Chunk<'_>, model: &Architecture) -> Result<(), String> {
    let (tokens, pages, shape) = (chunk.tokens.len(), chunk.pages.len(), model.shape);
    let end = chunk.position.saturating_add(tokens);
    let decoded = end - chunk.input.len().clamp(chunk.position, end);
    if let Some(token) =
        chunk.tokens.iter().chain(chunk.input).find(|&&token| token as usize >= shape.logits_len)
    {
        Err(format!("token {token} is outside the model's {}", shape.logits_len))
    } else if chunk.input.is_empty() == model.encoder.is_some() {
        Err("an input goes with an encoder, and only with one".to_owned())
    } else if end.max(chunk.input.len()).div_ceil(PAGE_TOKENS) > pages {
        Err(format!("{pages} pages do not hold {tokens} tokens from position {}", chunk.position))
    } else if chunk.logits > decoded {
        Err(format!("logits are wanted for {} tokens of {decoded}", chunk.logits))
    } else if matches!(model.positions, Positions::Learned(_)) && end > shape.context_tokens {
        Err(format!("it ends at position {end}, and the model has {}", shape.context_tokens))
    } else {
        Ok(())
    }
}
