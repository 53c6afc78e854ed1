//! An encoder's pass over a prompt, cut into shares like any other prefill.
//!
//! A layer needs the keys of the whole input before it can finish any of it. So the work is a list
//! of sweeps over the input: two for each layer, and a last one that leaves the keys and values for
//! cross-attention. A chunk of a tenth of the prompt does the next tenth of that list, and what
//! must last until the next chunk is in the sequence's pages. That way a long input holds nobody
//! up, can be cancelled or preempted at any step, and is charged as any other KV is.
//!
//! A sweep overwrites what the one before it left. So when a pass fails and is run again, it must go
//! on from where it was, not from where its chunk starts.

use std::slice;

use bulkhead_kernels::{Sight, Span};

use super::Encoder;
use super::batch::Share;
use super::pass::{Pass, Steps};
use crate::backend::Backend;
use crate::{Error, Token};

/// Until the last sweep, an encoder's layer borrows the place of the decoder's first.
const BORROWED_LAYER: usize = 0;

impl<B: Backend> Pass<'_, B> {
    /// `done` counts the rows of all sweeps that the sequence has behind it.
    pub(super) fn encode(
        &mut self,
        encoder: &Encoder,
        share: &Share<'_>,
        step_tokens: usize,
        done: &mut usize,
    ) -> Result<(), Error> {
        let (sweeps, input_tokens) = (2 * encoder.layers.len() + 1, share.input.len());
        let (start, end) = (share.positions.start * sweeps, share.positions.end * sweeps);
        *done = if start == 0 { 0 } else { start.max(*done) };
        let mut span = Span { position: 0, rows: 0, input_tokens, table: share.table.clone() };
        while *done < end {
            span.position = *done % input_tokens;
            span.rows = (input_tokens - span.position).min(end - *done).min(step_tokens);
            self.sweep(encoder, *done / input_tokens, &span, &share.input[span.position..][..span.rows])?;
            *done += span.rows;
        }
        Ok(())
    }

    fn sweep(&mut self, encoder: &Encoder, sweep: usize, span: &Span, tokens: &[Token]) -> Result<(), Error> {
        let Steps { b, model } = self.steps;
        let spans = slice::from_ref(span);
        b.lay_out(spans, self.pages)?;
        if sweep == 0 {
            b.embed(model.embedding, tokens, &mut self.w.hidden)?;
            b.save(&self.w.hidden, span, self.pages)?;
        } else {
            b.restore(span, self.pages, &mut self.w.hidden)?;
        }

        let Some(layer) = encoder.layers.get(sweep / 2) else {
            self.steps.norm(&self.w.hidden, encoder.final_norm, &mut self.w.normed)?;
            for (index, cross) in model.layers.iter().filter_map(|layer| layer.cross).enumerate() {
                self.steps.linear(&self.w.normed, cross.keys_values, &mut self.w.qkv)?;
                b.store(&self.w.qkv, index, spans, self.pages)?;
            }
            return Ok(());
        };
        // Both sweeps project, which costs less than pages wide enough to keep the queries would.
        self.project(layer)?;
        if sweep.is_multiple_of(2) {
            return b.store(&self.w.qkv, BORROWED_LAYER, spans, self.pages);
        }
        self.finish(layer, BORROWED_LAYER, Sight::Input, Some(&encoder.bias), spans)?;
        b.save(&self.w.hidden, span, self.pages)
    }
}
