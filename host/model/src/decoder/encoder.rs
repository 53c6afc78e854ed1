//! An encoder's pass over its inputs.
//!
//! The inputs that a step has whole run together, end to end and without padding. A longer one is spread over steps
//! like any other prefill, so that it holds up no other sequence, and can be cancelled or preempted at any step.
//! Both ways give the same bits.
//!
//! A layer needs the keys of the whole input before it can finish any token. So the work on a long input is a list
//! of sweeps over it: two for each layer, and for a decoder a last one that leaves the keys and values for
//! cross-attention. A chunk that holds a tenth of the input does the next tenth of that list, and what must last
//! until the next chunk stays in the sequence's state slot.
//!
//! A sweep overwrites what the sweep before it left. So a pass that fails and is run again must go on from
//! where it stopped, which the slot records, and not from where its chunk starts.

use std::ops::Range;

use bulkhead_kernels::{KvLayer, Span};

use crate::adapter::AdapterRows;
use crate::architecture::{Architecture, Encoder, Head, Layer};
use crate::backend::{AttentionParams, ForwardPass, StoreParams};
use crate::decoder::batch::SlotUse;
use crate::decoder::cache::CheckedOutSlot;
use crate::decoder::layers::{begin_block, finish_layer};
use crate::decoder::pooling::Pooler;
use crate::error::Error;
use crate::model::OnLogits;

/// Each encoder layer in turn keeps its keys and values here, where a decoder's first layer will find its own.
const BORROWED_LAYER: KvLayer = KvLayer::full(0);

pub(super) struct EncoderPass<'a, P> {
    pub pass: &'a mut P,
    pub model: &'a Architecture,
    pub encoder: &'a Encoder,
    pub step_tokens: usize,
}

/// Some positions of one input.
type Piece<'a> = (&'a SlotUse<'a>, Range<usize>);

impl<P: ForwardPass> EncoderPass<'_, P> {
    /// Does each chunk's part of the work, and gives the vectors of the inputs that a pooling model has finished.
    pub(super) fn run(
        mut self,
        uses: &[SlotUse<'_>],
        slots: &mut [CheckedOutSlot],
        on_logits: OnLogits<'_>,
    ) -> Result<(), Error> {
        let mut whole = Vec::new();
        for (used, slot) in uses.iter().zip(slots) {
            let tokens = used.encoder_input.len();
            if used.encoder_positions.len() == tokens {
                // Such a chunk starts its slot afresh, so it makes no difference if this pass fails.
                slot.progress.rows_done = tokens * self.sweeps();
                whole.push((used, 0..tokens));
            } else {
                self.sweep_chunk(used, &mut slot.progress.rows_done)?;
                if used.encoder_positions.end == tokens {
                    self.pool_saved(used, on_logits)?;
                }
            }
        }
        if whole.is_empty() { Ok(()) } else { self.encode_whole(&whole, on_logits) }
    }

    fn encode_whole(&mut self, inputs: &[Piece<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        self.set_batch(inputs)?;
        self.embed(inputs)?;
        for layer in &self.encoder.layers {
            begin_block(self.pass, self.model, layer.mixer_norm)?;
            self.pass.project(layer.mixer.input())?;
            self.pass.rope_and_store(StoreParams::plain(BORROWED_LAYER))?;
            self.attend_and_finish(layer)?;
        }
        let Head::Pooled(pooling) = self.model.head else { return self.store_for_cross_attention() };

        self.pass.norm_in_place(self.encoder.final_norm)?;
        let mut first_row = 0;
        for (slot, input) in inputs {
            let mut pooler = Pooler::new(pooling, input.len(), self.model.shape.hidden_width);
            let Range { start, end } = pooler.positions();
            pooler.add(&self.pass.read_hidden(first_row + start..first_row + end)?);
            pooler.finish(slot.chunk, on_logits)?;
            first_row += input.len();
        }
        Ok(())
    }

    fn sweeps(&self) -> usize {
        2 * self.encoder.layers.len() + usize::from(!self.model.only_encodes())
    }

    /// Does one chunk's part of the sweeps, and counts the rows in `rows_done`.
    fn sweep_chunk(&mut self, slot: &SlotUse<'_>, rows_done: &mut usize) -> Result<(), Error> {
        let (sweeps, tokens) = (self.sweeps(), slot.encoder_input.len());
        let (start, end) = (slot.encoder_positions.start * sweeps, slot.encoder_positions.end * sweeps);
        if *rows_done < start {
            return Err(Error::Input(format!(
                "the chunk with state slot {} skips part of its input",
                slot.id
            )));
        }
        while *rows_done < end {
            let position = *rows_done % tokens;
            let rows = (tokens - position).min(end - *rows_done).min(self.step_tokens);
            self.sweep(&[(slot, position..position + rows)], *rows_done / tokens)?;
            *rows_done += rows;
        }
        Ok(())
    }

    fn sweep(&mut self, piece: &[Piece<'_>; 1], sweep: usize) -> Result<(), Error> {
        self.set_batch(piece)?;
        if sweep == 0 {
            self.embed(piece)?;
            self.pass.save_hidden()?;
        } else {
            self.pass.restore_hidden()?;
        }

        let Some(layer) = self.encoder.layers.get(sweep / 2) else { return self.store_for_cross_attention() };
        // A layer's first sweep stores its keys and values, and the second attends with its queries.
        let heads = self.model.cache.kv(BORROWED_LAYER.kind).heads;
        begin_block(self.pass, self.model, layer.mixer_norm)?;
        if sweep.is_multiple_of(2) {
            self.pass.project_part(layer.mixer.input(), heads.query_width()..heads.qkv_width())?;
            return self.pass.rope_and_store(StoreParams::plain(BORROWED_LAYER));
        }
        self.pass.project_part(layer.mixer.input(), 0..heads.query_width())?;
        self.attend_and_finish(layer)?;
        self.pass.save_hidden()
    }

    /// Pools the hidden states that the last sweep left, if the model pools.
    fn pool_saved(&mut self, slot: &SlotUse<'_>, on_logits: OnLogits<'_>) -> Result<(), Error> {
        let Head::Pooled(pooling) = self.model.head else { return Ok(()) };
        let mut pooler = Pooler::new(pooling, slot.encoder_input.len(), self.model.shape.hidden_width);
        let positions = pooler.positions();
        for start in positions.clone().step_by(self.step_tokens) {
            let end = positions.end.min(start + self.step_tokens);
            self.set_batch(&[(slot, start..end)])?;
            self.pass.restore_hidden()?;
            self.pass.norm_in_place(self.encoder.final_norm)?;
            pooler.add(&self.pass.read_hidden(0..end - start)?);
        }
        pooler.finish(slot.chunk, on_logits)
    }

    fn set_batch(&mut self, pieces: &[Piece<'_>]) -> Result<(), Error> {
        let span = |(slot, positions): &Piece<'_>| Span {
            position: positions.start,
            rows: positions.len(),
            encoder_tokens: slot.encoder_input.len(),
            block_table: slot.pages.clone().collect(),
            ..Span::default()
        };
        let tokens = row_ids(pieces, |slot, position| slot.encoder_input[position]);
        let adapters = pieces.iter().map(|(slot, positions)| (positions.len(), slot.adapter));
        self.pass.set_adapters(&AdapterRows::group(adapters))?;
        self.pass.set_batch(&Vec::from_iter(pieces.iter().map(span)), &tokens)
    }

    fn embed(&mut self, pieces: &[Piece<'_>]) -> Result<(), Error> {
        self.pass.embed()?;
        if let Some(learned) = self.encoder.positions {
            let rows = pieces
                .iter()
                .flat_map(|(slot, positions)| learned.rows(slot.encoder_input, positions.clone()));
            self.pass.add_embedding(learned.table, &Vec::from_iter(rows))?;
        }
        let Some(table) = self.encoder.token_types else { return Ok(()) };
        // RoBERTa has the table, but only one type in it.
        let has_second_type = self.model.weights.matrices[table.0].rows() > 1;
        let types = row_ids(pieces, |slot, position| {
            u32::from(has_second_type && slot.second_text_position.is_some_and(|start| position >= start))
        });
        self.pass.add_embedding(table, &types)
    }

    fn attend_and_finish(&mut self, layer: &Layer) -> Result<(), Error> {
        let Encoder { scoring, bias, .. } = self.encoder;
        self.pass.attend(AttentionParams::to_encoder_input(BORROWED_LAYER, *scoring, bias.as_ref()))?;
        finish_layer(self.pass, self.model, layer, BORROWED_LAYER.index)
    }

    fn store_for_cross_attention(&mut self) -> Result<(), Error> {
        self.pass.norm(self.encoder.final_norm)?;
        for (index, cross) in self.model.layers.iter().filter_map(|layer| layer.cross_attention).enumerate() {
            self.pass.project(cross.keys_values)?;
            self.pass.rope_and_store(StoreParams::plain(KvLayer::full(index)))?;
        }
        Ok(())
    }
}

/// An id for each row of the batch, from the row's input and its position there.
fn row_ids(pieces: &[Piece<'_>], id: impl Fn(&SlotUse<'_>, usize) -> u32 + Copy) -> Vec<u32> {
    pieces.iter().flat_map(|(slot, positions)| positions.clone().map(move |at| id(slot, at))).collect()
}
