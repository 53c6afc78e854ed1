//! Chunks, laid end to end as the rows of one pass.
//!
//! The kernels see one block table for each sequence. With an encoder, that table starts with the pages of the
//! sequence's state slot and goes on with its KV pages. The kernels find a token at `position / PAGE_TOKENS`, so
//! the decoder's first tokens fill up the slot's last page, and the KV pages start at the next page boundary.

use std::collections::HashMap;
use std::ops::Range;

use bulkhead_kernels::{PAGE_TOKENS, Span};

use crate::chunk::Chunk;
use crate::logits::LogitsRow;
use crate::token::Token;

/// The block tables index the pages of the pass: first those of each state slot, and then the KV pages.
#[derive(Default)]
pub(super) struct Batch<'a> {
    pub slots: Vec<SlotUse<'a>>,
    /// Each KV page of the pass, once.
    pub pages: Vec<PageUse>,
    /// The decoder's rows.
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
    /// The tokens whose logits are wanted.
    pub outputs: Vec<LogitsRow>,
    /// The decoder's row for each of `outputs`.
    pub output_rows: Vec<u32>,
}

/// What one chunk does with its sequence's state slot.
pub(super) struct SlotUse<'a> {
    pub id: u32,
    pub starts_afresh: bool,
    pub encoder_input: &'a [Token],
    /// The part of the chunk that lies in the encoder's input. It is empty once the encoder has finished.
    pub encoder_positions: Range<usize>,
    /// Where the slot's pages are among those of the pass.
    pub pages: Range<usize>,
}

pub(super) struct PageUse {
    pub id: u32,
    pub is_written: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(chunks: &[Chunk<'a>]) -> Self {
        let chunks = chunks.iter().enumerate().filter(|(_, chunk)| !chunk.tokens.is_empty());
        let slot_pages = |chunk: &Chunk<'_>| chunk.encoder_input.len().div_ceil(PAGE_TOKENS);
        let first_kv_page: usize = chunks.clone().map(|(_, chunk)| slot_pages(chunk)).sum();

        let (mut batch, mut page_indices) = (Self::default(), HashMap::new());
        for (chunk_index, chunk) in chunks {
            let (encoder_tokens, start, end) =
                (chunk.encoder_input.len(), chunk.decoder_start(), chunk.end());
            let first_slot_page = batch.slots.last().map_or(0, |slot| slot.pages.end);
            let own_slot_pages = first_slot_page..first_slot_page + slot_pages(chunk);
            batch.slots.extend(chunk.state_slot.map(|id| SlotUse {
                id,
                starts_afresh: chunk.position == 0,
                encoder_input: chunk.encoder_input,
                encoder_positions: chunk.position.min(encoder_tokens)..end.min(encoder_tokens),
                pages: own_slot_pages.clone(),
            }));
            if start == end {
                continue;
            }

            let kv_pages = (own_slot_pages.len()..end.div_ceil(PAGE_TOKENS)).zip(chunk.block_table).map(
                |(entry, &id)| {
                    let index = *page_indices.entry(id).or_insert_with(|| {
                        batch.pages.push(PageUse { id, is_written: false });
                        batch.pages.len() - 1
                    });
                    batch.pages[index].is_written |= entry >= start / PAGE_TOKENS;
                    first_kv_page + index
                },
            );
            let table = own_slot_pages.chain(kv_pages).collect();
            batch.spans.push(Span { position: start, rows: end - start, encoder_tokens, block_table: table });
            batch.tokens.extend(&chunk.tokens[start - chunk.position..]);
            for from_end in (1..=chunk.logits).rev() {
                batch.outputs.push(LogitsRow { chunk: chunk_index, position: end - from_end });
                batch.output_rows.push((batch.tokens.len() - from_end) as u32);
            }
        }
        batch
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.spans.is_empty()
    }

    /// Whether each sequence has one row, and wants its logits.
    pub(super) fn only_decodes(&self) -> bool {
        self.spans.len() == self.tokens.len() && self.outputs.len() == self.tokens.len()
    }
}
