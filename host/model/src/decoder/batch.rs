//! Chunks, checked and laid end to end as the rows of one pass.

use std::collections::HashMap;
use std::ops::Range;

use bulkhead_kernels::{PAGE_TOKENS, Span};

use crate::architecture::Architecture;
use crate::chunk::Chunk;
use crate::logits::LogitsRow;
use crate::token::Token;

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
            let (encoder_tokens, end) = (chunk.input.len(), chunk.position + chunk.tokens.len());
            let encodes = model.encoder.is_some() && chunk.position < encoder_tokens;
            let first_written = if encodes { 0 } else { chunk.position / PAGE_TOKENS };
            let pages = &chunk.pages[..end.max(encoder_tokens).div_ceil(PAGE_TOKENS)];
            let table = pages.iter().enumerate().map(|(place, &id)| {
                let index = *page_indices.entry(id).or_insert_with(|| {
                    batch.pages.push(PageUse { id, is_written: false });
                    batch.pages.len() - 1
                });
                batch.pages[index].is_written |= place >= first_written;
                index
            });
            let table: Vec<_> = table.collect();

            let position = encoder_tokens.clamp(chunk.position, end);
            if encodes {
                batch.shares.push(Share {
                    input: chunk.input,
                    positions: chunk.position..position,
                    table: table.clone(),
                    first_page: pages[0],
                });
            }
            if position < end {
                batch.spans.push(Span { position, rows: end - position, encoder_tokens, table });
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
