//! Chunks, checked and laid end to end as the rows of one pass.

use std::collections::HashMap;
use std::ops::Range;

use bulkhead_kernels::Span;

use super::{Architecture, Positions};
use crate::{Chunk, Error, LogitsRow, PAGE_TOKENS, Token};

#[derive(Default)]
pub(super) struct Batch<'a> {
    pub shares: Vec<Share<'a>>,
    /// The decoder's rows.
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
    /// Each page of the pass, once. The tables index this.
    pub pages: Vec<PageUse>,
    /// The tokens whose logits are wanted, and the row of each.
    pub outputs: Vec<LogitsRow>,
    pub output_rows: Vec<u32>,
}

/// The part of a chunk that lies in an encoder's input.
pub(super) struct Share<'a> {
    pub input: &'a [Token],
    pub positions: Range<usize>,
    pub table: Vec<usize>,
    /// Its id names the sequence.
    pub first_page: u32,
}

pub(super) struct PageUse {
    pub id: u32,
    pub is_written: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(chunks: &[Chunk<'a>], model: &Architecture) -> Self {
        let mut batch = Self::default();
        let mut page_indices = HashMap::new();
        for (index, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| !chunk.tokens.is_empty()) {
            let (input_tokens, end) = (chunk.input.len(), chunk.position + chunk.tokens.len());
            let encodes = model.encoder.is_some() && chunk.position < input_tokens;
            let first_written = if encodes { 0 } else { chunk.position / PAGE_TOKENS };
            let pages = &chunk.pages[..end.max(input_tokens).div_ceil(PAGE_TOKENS)];
            let table = pages.iter().enumerate().map(|(place, &id)| {
                let index = *page_indices.entry(id).or_insert_with(|| {
                    batch.pages.push(PageUse { id, is_written: false });
                    batch.pages.len() - 1
                });
                batch.pages[index].is_written |= place >= first_written;
                index
            });
            let table: Vec<_> = table.collect();

            let position = input_tokens.clamp(chunk.position, end);
            if encodes {
                batch.shares.push(Share {
                    input: chunk.input,
                    positions: chunk.position..position,
                    table: table.clone(),
                    first_page: pages[0],
                });
            }
            if position < end {
                batch.spans.push(Span { position, rows: end - position, input_tokens, table });
                batch.tokens.extend(&chunk.tokens[position - chunk.position..]);
            }
            for back in (1..=chunk.logits).rev() {
                batch.outputs.push(LogitsRow { chunk: index, position: end - back });
                batch.output_rows.push((batch.tokens.len() - back) as u32);
            }
        }
        batch
    }

    /// Whether each sequence has one row, and wants its logits.
    pub(super) fn only_decodes(&self) -> bool {
        self.spans.len() == self.tokens.len() && self.outputs.len() == self.tokens.len()
    }
}

/// Refuses what no pass of this model could run.
pub(crate) fn check(chunks: &[Chunk<'_>], model: &Architecture, step_tokens: usize) -> Result<(), Error> {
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
