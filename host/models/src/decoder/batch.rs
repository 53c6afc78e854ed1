//! Chunks, checked and laid end to end as the rows of one pass.

use std::collections::HashMap;

use bulkhead_kernels::Span;

use crate::{Chunk, Error, PAGE_TOKENS, Token};

#[derive(Default)]
pub(super) struct Batch {
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
    /// Each page of the pass, once. The spans' tables index this.
    pub pages: Vec<PageUse>,
    pub outputs: Vec<Output>,
}

pub(super) struct PageUse {
    pub id: u32,
    pub is_written: bool,
}

/// A row whose logits are wanted.
pub(super) struct Output {
    pub row: u32,
    pub chunk: usize,
    pub position: usize,
}

impl Batch {
    pub(super) fn new(chunks: &[Chunk<'_>], step_tokens: usize, logits_len: usize) -> Result<Self, Error> {
        let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        if rows > step_tokens {
            return Err(Error::Input(format!(
                "a pass has {rows} tokens, and the workspace holds {step_tokens}"
            )));
        }
        let mut batch = Self::default();
        let mut page_indices = HashMap::new();
        for (index, chunk) in chunks.iter().enumerate() {
            check(chunk, logits_len).map_err(|cause| Error::Input(format!("chunk {index}: {cause}")))?;
            if chunk.tokens.is_empty() {
                continue;
            }
            let end = chunk.position + chunk.tokens.len();
            let table = chunk.pages[..end.div_ceil(PAGE_TOKENS)].iter().enumerate().map(|(place, &id)| {
                let index = *page_indices.entry(id).or_insert_with(|| {
                    batch.pages.push(PageUse { id, is_written: false });
                    batch.pages.len() - 1
                });
                batch.pages[index].is_written |= place >= chunk.position / PAGE_TOKENS;
                index
            });
            batch.spans.push(Span {
                position: chunk.position,
                rows: chunk.tokens.len(),
                table: table.collect(),
            });
            batch.tokens.extend(chunk.tokens);
            batch.outputs.extend((1..=chunk.logits).rev().map(|back| Output {
                row: (batch.tokens.len() - back) as u32,
                chunk: index,
                position: end - back,
            }));
        }
        Ok(batch)
    }

    /// For each row, the cosines and then the sines of its position times each frequency.
    pub(super) fn rotations(&self, frequencies: &[f32]) -> Vec<f32> {
        let mut rotations = Vec::with_capacity(self.tokens.len() * 2 * frequencies.len());
        for position in self.spans.iter().flat_map(|span| span.position..span.position + span.rows) {
            let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
            rotations.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        rotations
    }
}

fn check(chunk: &Chunk<'_>, logits_len: usize) -> Result<(), String> {
    let (tokens, pages) = (chunk.tokens.len(), chunk.pages.len());
    if let Some(token) = chunk.tokens.iter().find(|&&token| token as usize >= logits_len) {
        Err(format!("token {token} is outside the model's {logits_len}"))
    } else if chunk.logits > tokens {
        Err(format!("logits are wanted for {} tokens of {tokens}", chunk.logits))
    } else if chunk.position.saturating_add(tokens).div_ceil(PAGE_TOKENS) > pages {
        Err(format!("{pages} pages do not hold {tokens} tokens from position {}", chunk.position))
    } else {
        Ok(())
    }
}
