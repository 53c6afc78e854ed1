//! The forward pass itself.

use bulkhead_kernels::Sight;

use super::batch::Batch;
use super::{Architecture, Layer, Positions, RelativeBias};
use crate::Error;
use crate::backend::{Attending, Pass};
use crate::model::OnLogits;

pub(super) fn decode(
    pass: &mut impl Pass,
    model: &Architecture,
    batch: &Batch<'_>,
    on_logits: OnLogits<'_>,
) -> Result<(), Error> {
    let tile_rows = pass.logits_rows();
    if batch.only_decodes() && batch.outputs.len() <= tile_rows {
        pass.decode(&batch.spans, &batch.tokens, |pass| {
            run_layers(pass, model)?;
            pass.compute_logits(None)
        })?;
        return on_logits(&mut pass.logits(&batch.outputs)?);
    }

    pass.lay_out(&batch.spans, &batch.tokens)?;
    run_layers(pass, model)?;
    for (outputs, rows) in batch.outputs.chunks(tile_rows).zip(batch.output_rows.chunks(tile_rows)) {
        pass.compute_logits(Some(rows))?;
        on_logits(&mut pass.logits(outputs)?)?;
    }
    Ok(())
}

fn run_layers(pass: &mut impl Pass, model: &Architecture) -> Result<(), Error> {
    let bias = if let Positions::Relative(bias) = &model.positions { Some(bias) } else { None };
    pass.embed()?;
    for (index, layer) in model.layers.iter().enumerate() {
        pass.norm(layer.attention_norm)?;
        pass.project(layer.qkv)?;
        pass.rope_and_store(index, layer.head_norms)?;
        finish_layer(pass, model, layer, index, Sight::Past(layer.window_tokens), bias)?;
    }
    Ok(())
}

/// The rest of a layer, once all the keys that it sees are in the pages, as those of layer `index`.
pub(super) fn finish_layer(
    pass: &mut impl Pass,
    model: &Architecture,
    layer: &Layer,
    index: usize,
    sight: Sight,
    bias: Option<&RelativeBias>,
) -> Result<(), Error> {
    let how = Attending { layer: index, sight, scale: layer.score_scale, bias };
    pass.attend(how)?;
    if model.is_parallel {
        pass.norm(layer.mlp_norm)?;
    }
    pass.add_attended(layer.attention_output)?;

    if let Some(cross) = layer.cross {
        pass.norm(cross.norm)?;
        pass.project(cross.queries)?;
        pass.attend(Attending { sight: Sight::Input, bias: None, ..how })?;
        pass.add_attended(cross.output)?;
    }

    if !model.is_parallel {
        pass.norm(layer.mlp_norm)?;
    }
    pass.feed_forward(layer.up, layer.down)
}
