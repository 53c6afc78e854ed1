//! Chunks, laid end to end as the rows of one pass.
//!
//! The kernels see one block table for each sequence and kind of layer. With an encoder, that table starts with the
//! pages of the sequence's state slot and goes on with its KV pages. The kernels find a token at
//! `position / PAGE_TOKENS`, so the decoder's first tokens fill up the slot's last page, and the KV pages start at the
//! next page boundary.

use std::collections::HashMap;
use std::iter;
use std::ops::Range;

use bulkhead_kernels::{KvKind, PAGE_TOKENS, Span};

use crate::adapter::{Adapter, AdapterRows};
use crate::architecture::CacheLayout;
use crate::backend::PageKind;
use crate::chunk::Chunk;
use crate::logits::LogitsRow;
use crate::token::Token;

/// The spans index the pages of the pass: first those of each encoder's state slot, and then `pages`.
#[derive(Default)]
pub(super) struct Batch<'a> {
    pub slots: Vec<SlotUse<'a>>,
    /// Each other page of the pass, once.
    pub pages: Vec<PageUse>,
    /// The decoder's rows.
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
    pub adapters: Vec<AdapterRows<'a>>,
    /// The tokens whose logits are wanted.
    pub outputs: Vec<LogitsRow>,
    /// The decoder's row for each of `outputs`.
    pub output_rows: Vec<u32>,
    /// The copies of recurrent state before the layers run, each as the indices of its source and its target.
    pub restores: Vec<(usize, usize)>,
    /// The same after the layers have run.
    pub saves: Vec<(usize, usize)>,
    /// How many pages the encoder's slots have together.
    slot_pages: usize,
    page_indices: HashMap<PageId, usize>,
}

/// What one chunk does with the state slot in which its sequence's encoder works.
pub(super) struct SlotUse<'a> {
    pub id: u32,
    /// The index of the chunk.
    pub chunk: usize,
    pub starts_afresh: bool,
    pub encoder_input: &'a [Token],
    pub second_text_position: Option<usize>,
    pub adapter: Option<&'a Adapter>,
    /// The part of the chunk that lies in the encoder's input. It is empty once the encoder has finished.
    pub encoder_positions: Range<usize>,
    /// Where the slot's pages are among those of the pass.
    pub pages: Range<usize>,
}

/// Each kind of page has ids of its own. The id of a state page is that of its slot.
pub(super) type PageId = (PageKind, u32);

pub(super) struct PageUse {
    pub id: PageId,
    pub is_written: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(chunks: &[Chunk<'a>], cache: &CacheLayout) -> Self {
        let chunks = chunks.iter().enumerate().filter(|(_, chunk)| !chunk.tokens.is_empty());
        let slot_pages =
            chunks.clone().map(|(_, chunk)| chunk.encoder_input.len().div_ceil(PAGE_TOKENS)).sum();
        let decoded = chunks.clone().map(|(_, chunk)| (chunk.end() - chunk.decoder_start(), chunk.adapter));
        let mut batch = Self { slot_pages, adapters: AdapterRows::group(decoded), ..Self::default() };
        for (chunk_index, chunk) in chunks {
            let (own_slot_pages, start, end) =
                (batch.add_encoder_slot(chunk_index, chunk), chunk.decoder_start(), chunk.end());
            if start == end {
                continue;
            }
            let mut span = Span {
                position: start,
                rows: end - start,
                encoder_tokens: chunk.encoder_input.len(),
                uses_long_rope: chunk.uses_long_rope,
                ..Span::default()
            };
            if cache.full.layers > 0 {
                let entries = own_slot_pages.len()..end.div_ceil(PAGE_TOKENS);
                let kv_pages = batch.add_table(KvKind::Full, entries, chunk.block_table, start);
                span.block_table = own_slot_pages.chain(kv_pages).collect();
            }
            if cache.sliding.layers > 0 {
                let entries = chunk.visible_pages(cache.window_tokens);
                let ids = &chunk.sliding_table[entries.start - chunk.freed_sliding_pages..];
                let left_behind = iter::repeat_n(0, entries.start);
                span.sliding_table =
                    left_behind.chain(batch.add_table(KvKind::Sliding, entries, ids, start)).collect();
            }
            if let Some(slot) = chunk.state_slot.filter(|_| cache.state_len > 0) {
                span.state_page = batch.add_state(slot, chunk);
            }
            batch.spans.push(span);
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

    /// Gives the indices of the slot's pages, of which a model without an encoder has none.
    fn add_encoder_slot(&mut self, chunk_index: usize, chunk: &Chunk<'a>) -> Range<usize> {
        let (encoder_tokens, first) =
            (chunk.encoder_input.len(), self.slots.last().map_or(0, |slot| slot.pages.end));
        let pages = first..first + encoder_tokens.div_ceil(PAGE_TOKENS);
        self.slots.extend(chunk.state_slot.filter(|_| encoder_tokens > 0).map(|id| SlotUse {
            id,
            chunk: chunk_index,
            starts_afresh: chunk.position == 0,
            second_text_position: chunk.second_text_position,
            encoder_input: chunk.encoder_input,
            adapter: chunk.adapter,
            encoder_positions: chunk.position.min(encoder_tokens)..chunk.end().min(encoder_tokens),
            pages: pages.clone(),
        }));
        pages
    }

    /// Gives the indices of the pages that are these entries of a block table, for rows from the position `start` on.
    fn add_table(
        &mut self,
        kind: KvKind,
        entries: Range<usize>,
        ids: &[u32],
        start: usize,
    ) -> impl Iterator<Item = usize> {
        entries
            .zip(ids)
            .map(move |(entry, &id)| self.add_page((PageKind::Kv(kind), id), entry >= start / PAGE_TOKENS))
    }

    /// Gives the index of the sequence's state page.
    fn add_state(&mut self, slot: u32, chunk: &Chunk<'_>) -> usize {
        let own = self.add_page((PageKind::State, slot), true);
        if let Some(source) = chunk.restore_state_from {
            let source = self.add_page((PageKind::State, source), false);
            self.restores.push((source, own));
        }
        if let Some(target) = chunk.save_state_to {
            let target = self.add_page((PageKind::State, target), true);
            self.saves.push((own, target));
        }
        own
    }

    fn add_page(&mut self, id: PageId, is_written: bool) -> usize {
        let index = *self.page_indices.entry(id).or_insert_with(|| {
            self.pages.push(PageUse { id, is_written: false });
            self.pages.len() - 1
        });
        self.pages[index].is_written |= is_written;
        self.slot_pages + index
    }
}
