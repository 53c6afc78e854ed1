//! The decoder's layers, as calls to a back end.

use bulkhead_kernels::{AttentionWindow, KvLayer, Scoring};

use crate::architecture::{Architecture, Layer, Mixer, Positions, SelfAttention};
use crate::backend::{AttentionParams, ForwardPass, StoreParams};
use crate::decoder::batch::Batch;
use crate::decoder::pooling;
use crate::error::Error;
use crate::model::OnLogits;
use crate::weights::Norm;

pub(super) fn run_decoder(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    batch: &Batch<'_>,
    on_logits: OnLogits<'_>,
) -> Result<(), Error> {
    pass.set_adapters(&batch.adapters)?;
    let Some(output) = model.output_layer() else {
        pass.set_batch(&batch.spans, &batch.tokens)?;
        run_layers(pass, model)?;
        pass.norm_in_place(model.final_norm)?;
        for (&output, &row) in batch.outputs.iter().zip(&batch.output_rows) {
            pooling::give(output, pass.read_hidden(row as usize..row as usize + 1)?, on_logits)?;
        }
        return Ok(());
    };

    let max_rows = pass.max_logits_rows();
    // A step that only decodes is always the same launches, which a GPU can record once and replay.
    if batch.only_decodes() && batch.outputs.len() <= max_rows {
        pass.decode_step(&batch.spans, &batch.tokens, |pass| {
            run_layers(pass, model)?;
            pass.compute_logits(output, None)
        })?;
        return on_logits(&mut pass.logits(&batch.outputs)?);
    }

    pass.set_batch(&batch.spans, &batch.tokens)?;
    run_layers(pass, model)?;
    // The workspace holds only so many rows of logits, so more rows are computed and sampled in turns.
    for (outputs, rows) in batch.outputs.chunks(max_rows).zip(batch.output_rows.chunks(max_rows)) {
        pass.compute_logits(output, Some(rows))?;
        on_logits(&mut pass.logits(outputs)?)?;
    }
    Ok(())
}

fn run_layers(pass: &mut impl ForwardPass, model: &Architecture) -> Result<(), Error> {
    pass.embed()?;
    for (index, layer) in model.layers.iter().enumerate() {
        begin_block(pass, model, layer.mixer_norm)?;
        pass.project(layer.mixer.input())?;
        match &layer.mixer {
            Mixer::Attention(attention) => attend(pass, model, attention)?,
            Mixer::DeltaNet(net) => pass.delta_net(net)?,
            Mixer::ShortConv(conv) => pass.short_conv(conv)?,
        }
        finish_layer(pass, model, layer, index)?;
    }
    Ok(())
}

fn attend(pass: &mut impl ForwardPass, model: &Architecture, attention: &SelfAttention) -> Result<(), Error> {
    let SelfAttention { layer, queries, keys, value_norm, scoring, sinks, is_gated, .. } = *attention;
    pass.rope_and_store(StoreParams { layer, queries: Some(queries), keys, value_norm })?;
    let window = AttentionWindow::Causal(model.cache.visible_tokens(layer.kind));
    let bias = if let Positions::Relative(bias) = &model.positions { Some(bias) } else { None };
    pass.attend(AttentionParams { layer, window, scoring, bias, sinks, is_gated })
}

/// Normalizes the input of a mixer or of a feed-forward block.
pub(super) fn begin_block(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    norm: Norm,
) -> Result<(), Error> {
    pass.norm(norm)?;
    if model.normalizes_residual { pass.norm_in_place(norm) } else { Ok(()) }
}

/// Runs the rest of a layer once its mixer has written `mixed`, beginning with the mixer's output projection.
pub(super) fn finish_layer(
    pass: &mut impl ForwardPass,
    model: &Architecture,
    layer: &Layer,
    index: usize,
) -> Result<(), Error> {
    if model.has_parallel_residual {
        pass.norm(layer.feed_forward_norm)?;
    }
    pass.add_mixed(layer.mixer.output(), layer.mixer_post_norm)?;

    if let Some(cross) = layer.cross_attention {
        pass.norm(cross.norm)?;
        pass.project(cross.queries)?;
        pass.attend(AttentionParams::to_encoder_input(KvLayer::full(index), Scoring::scaled(1.0), None))?;
        pass.add_mixed(cross.output, None)?;
    }

    if !model.has_parallel_residual {
        begin_block(pass, model, layer.feed_forward_norm)?;
    }
    pass.feed_forward(&layer.feed_forward, layer.feed_forward_post_norm)?;

    if let Some(input) = layer.per_layer_input {
        pass.add_per_layer_input(input)?;
    }
    layer.output_scale.map_or(Ok(()), |factor| pass.scale_hidden(factor))
}
