//! An encoder's pass over a prompt, spread over steps like any other prefill.
//!
//! A layer needs the keys of the whole input before it can finish any token. So the work is a list of sweeps
//! over the input: two for each layer, and a last one that leaves the keys and values for cross-attention.
//! A chunk that holds a tenth of the input does the next tenth of that list, and what must last until the next
//! chunk stays in the sequence's state slot. A long input therefore holds up no other sequence, and can be
//! cancelled or preempted at any step.
//!
//! A sweep overwrites what the sweep before it left. So a pass that fails and is run again must go on from
//! where it stopped, which the slot records, and not from where its chunk starts.

use bulkhead_kernels::{KvLayer, Span};

use crate::architecture::{Architecture, Encoder};
use crate::backend::{AttentionParams, ForwardPass, StoreParams};
use crate::decoder::batch::SlotUse;
use crate::decoder::layers::finish_layer;
use crate::error::Error;

/// Until the last sweep, each encoder layer keeps its keys and values where those of this decoder layer will go.
const BORROWED_LAYER: KvLayer = KvLayer::full(0);

/// Does one chunk's part of the sweeps, and counts the rows in `rows_done`.
pub(super) fn encode(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    encoder: &Encoder,
    slot: &SlotUse<'_>,
    step_tokens: usize,
    rows_done: &mut usize,
) -> Result<(), Error> {
    let (sweeps, encoder_tokens) = (2 * encoder.layers.len() + 1, slot.encoder_input.len());
    let (start, end) = (slot.encoder_positions.start * sweeps, slot.encoder_positions.end * sweeps);
    if *rows_done < start {
        return Err(Error::Input(format!("the chunk with state slot {} skips part of its input", slot.id)));
    }
    while *rows_done < end {
        let position = *rows_done % encoder_tokens;
        let rows = (encoder_tokens - position).min(end - *rows_done).min(step_tokens);
        let block_table = slot.pages.clone().collect();
        let span = Span { position, rows, encoder_tokens, block_table, ..Span::default() };
        pass.set_batch(&[span], &slot.encoder_input[position..][..rows])?;
        sweep(pass, model, encoder, *rows_done / encoder_tokens)?;
        *rows_done += rows;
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
        pass.save_hidden()?;
    } else {
        pass.restore_hidden()?;
    }

    let Some(layer) = encoder.layers.get(sweep / 2) else {
        pass.norm(encoder.final_norm)?;
        for (index, cross) in model.layers.iter().filter_map(|layer| layer.cross_attention).enumerate() {
            pass.project(cross.keys_values)?;
            pass.rope_and_store(StoreParams::plain(KvLayer::full(index)))?;
        }
        return Ok(());
    };
    // A layer's first sweep stores its keys and values, and the second attends. Both project, because keeping
    // the queries in the slot would cost more.
    pass.norm(layer.mixer_norm)?;
    pass.project(layer.mixer.input())?;
    if sweep.is_multiple_of(2) {
        return pass.rope_and_store(StoreParams::plain(BORROWED_LAYER));
    }
    pass.attend(AttentionParams::to_encoder_input(BORROWED_LAYER, Some(&encoder.bias)))?;
    finish_layer(pass, model, layer, BORROWED_LAYER.index)?;
    pass.save_hidden()
}
