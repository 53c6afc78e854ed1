//! The decoder's layers, as calls to a back end.

use bulkhead_kernels::AttentionWindow;

use crate::architecture::{Architecture, FeedForward, Layer, Mixer, Positions};
use crate::backend::{AttentionParams, ForwardPass};
use crate::decoder::batch::Batch;
use crate::error::Error;
use crate::model::OnLogits;
use crate::weights::Linear;

pub(super) fn run_decoder(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    batch: &Batch<'_>,
    on_logits: OnLogits<'_>,
) -> Result<(), Error> {
    let max_rows = pass.max_logits_rows();
    // A step that only decodes is always the same launches, which a GPU can record once and replay.
    if batch.only_decodes() && batch.outputs.len() <= max_rows {
        pass.decode_step(&batch.spans, &batch.tokens, |pass| {
            run_layers(pass, model)?;
            pass.compute_logits(None)
        })?;
        return on_logits(&mut pass.logits(&batch.outputs)?);
    }

    pass.set_batch(&batch.spans, &batch.tokens)?;
    run_layers(pass, model)?;
    // The workspace holds only so many rows of logits, so more rows are computed and sampled in turns.
    for (outputs, rows) in batch.outputs.chunks(max_rows).zip(batch.output_rows.chunks(max_rows)) {
        pass.compute_logits(Some(rows))?;
        on_logits(&mut pass.logits(outputs)?)?;
    }
    Ok(())
}

fn run_layers(pass: &mut impl ForwardPass, model: &Architecture) -> Result<(), Error> {
    let bias = if let Positions::Relative(bias) = &model.positions { Some(bias) } else { None };
    pass.embed()?;
    for (index, layer) in model.layers.iter().enumerate() {
        pass.norm(layer.mixer_norm)?;
        match layer.mixer {
            Mixer::Attention(attention) => {
                pass.project(attention.qkv)?;
                pass.rope_and_store(index, attention.head_norms)?;
                let window = AttentionWindow::Causal(attention.window_tokens());
                pass.attend(AttentionParams { layer: index, window, scale: attention.score_scale, bias })?;
                finish_layer(pass, model, layer, index, attention.output)?;
            }
        }
    }
    Ok(())
}

/// Runs the rest of a layer once its mixer has written `attended`, beginning with the mixer's output projection.
pub(super) fn finish_layer(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    layer: &Layer,
    index: usize,
    mixer_output: Linear,
) -> Result<(), Error> {
    if model.has_parallel_residual {
        pass.norm(layer.feed_forward_norm)?;
    }
    pass.add_attended(mixer_output)?;

    if let Some(cross) = layer.cross_attention {
        pass.norm(cross.norm)?;
        pass.project(cross.queries)?;
        let window = AttentionWindow::EncoderInput;
        pass.attend(AttentionParams { layer: index, window, scale: 1.0, bias: None })?;
        pass.add_attended(cross.output)?;
    }

    if !model.has_parallel_residual {
        pass.norm(layer.feed_forward_norm)?;
    }
    match layer.feed_forward {
        FeedForward::Dense(mlp) => pass.feed_forward(mlp),
    }
}
