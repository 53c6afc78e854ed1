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

use bulkhead_kernels::{AttentionWindow, Span};

use crate::architecture::{Architecture, Encoder, Mixer};
use crate::backend::{AttentionParams, ForwardPass};
use crate::decoder::batch::Share;
use crate::decoder::layers::finish_layer;
use crate::error::Error;

/// Until the last sweep, an encoder's layer borrows the place of the decoder's first.
const BORROWED_LAYER: usize = 0;

/// `done` counts the rows of all sweeps that the sequence has behind it.
pub(super) fn encode(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    encoder: &Encoder,
    share: &Share<'_>,
    step_tokens: usize,
    done: &mut usize,
) -> Result<(), Error> {
    let (sweeps, encoder_tokens) = (2 * encoder.layers.len() + 1, share.input.len());
    let (start, end) = (share.positions.start * sweeps, share.positions.end * sweeps);
    *done = if start == 0 { 0 } else { start.max(*done) };
    let mut span = Span { position: 0, rows: 0, encoder_tokens, table: share.table.clone() };
    while *done < end {
        span.position = *done % encoder_tokens;
        span.rows = (encoder_tokens - span.position).min(end - *done).min(step_tokens);
        pass.lay_out(slice::from_ref(&span), &share.input[span.position..][..span.rows])?;
        sweep(pass, model, encoder, *done / encoder_tokens)?;
        *done += span.rows;
    }
    Ok(())
}

fn sweep(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    encoder: &Encoder,
    sweep: usize,
) -> Result<(), Error> {
    if sweep == 0 {
        pass.embed()?;
        pass.save()?;
    } else {
        pass.restore()?;
    }

    let Some(layer) = encoder.layers.get(sweep / 2) else {
        pass.norm(encoder.final_norm)?;
        for (index, cross) in model.layers.iter().filter_map(|layer| layer.cross_attention).enumerate() {
            pass.project(cross.keys_values)?;
            pass.rope_and_store(index, None)?;
        }
        return Ok(());
    };
    // Both sweeps project, which costs less than pages wide enough to keep the queries would.
    let Mixer::Attention(attention) = layer.mixer;
    pass.norm(layer.mixer_norm)?;
    pass.project(attention.qkv)?;
    if sweep.is_multiple_of(2) {
        return pass.rope_and_store(BORROWED_LAYER, None);
    }
    let (window, bias) = (AttentionWindow::EncoderInput, Some(&encoder.bias));
    pass.attend(AttentionParams { layer: BORROWED_LAYER, window, scale: attention.score_scale, bias })?;
    finish_layer(pass, model, layer, BORROWED_LAYER, attention.output)?;
    pass.save()
}
