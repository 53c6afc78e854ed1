//! The forward pass itself.

use bulkhead_kernels::{Sight, Span};

use super::batch::Batch;
use super::{Architecture, LOGITS_ROWS, Layer, Linear, Norm, Positions, RelativeBias, Workspace};
use crate::Error;
use crate::backend::{Attending, Backend};
use crate::model::OnLogits;

pub(super) struct Pass<'a, B: Backend> {
    pub steps: Steps<'a, B>,
    pub w: &'a mut Workspace<B::Rows>,
    pub pages: &'a mut [B::Page],
}

/// A back end's operations, with the biases and the kind of norm that the model has.
pub(super) struct Steps<'a, B> {
    pub b: &'a B,
    pub model: &'a Architecture,
}

impl<B: Backend> Pass<'_, B> {
    pub(super) fn decode(&mut self, batch: &Batch<'_>, on_logits: OnLogits<'_>) -> Result<(), Error> {
        let Steps { b, model } = self.steps;
        b.embed(model.embedding, &batch.tokens, &mut self.w.hidden)?;
        b.lay_out(&batch.spans, self.pages)?;
        let mut bias = None;
        match &model.positions {
            Positions::Rotary(rope) => {
                b.write(&batch.rotations(rope), 2 * rope.frequencies.len(), &mut self.w.rotations)?;
            }
            Positions::Learned(table) => {
                b.embed(*table, &batch.positions().collect::<Vec<_>>(), &mut self.w.normed)?;
                b.add(&self.w.normed, &mut self.w.hidden)?;
            }
            Positions::Relative(relative) => bias = Some(relative),
        }

        for (index, layer) in model.layers.iter().enumerate() {
            self.project(layer)?;
            if let Positions::Rotary(_) = model.positions {
                b.rope_and_store(&self.w.rotations, &mut self.w.qkv, index, &batch.spans, self.pages)?;
            } else {
                b.store(&self.w.qkv, index, &batch.spans, self.pages)?;
            }
            self.finish(layer, index, Sight::Past(layer.window_tokens), bias, &batch.spans)?;
        }

        let (steps, w) = (&self.steps, &mut *self.w);
        for outputs in batch.outputs.chunks(LOGITS_ROWS) {
            let rows: Vec<u32> = outputs.iter().map(|output| output.row).collect();
            b.select(&w.hidden, &rows, &mut w.wanted)?;
            steps.norm(&w.wanted, model.final_norm, &mut w.normed)?;
            steps.linear(&w.normed, model.output, &mut w.logits)?;
            b.hand_out(&w.logits, model.shape.logits_len, &mut |index, row| {
                on_logits(outputs[index].chunk, outputs[index].position, row)
            })?;
        }
        Ok(())
    }

    /// A layer as far as its queries, keys and values, before rope.
    pub(super) fn project(&mut self, layer: &Layer) -> Result<(), Error> {
        let (steps @ &Steps { b, model }, w) = (&self.steps, &mut *self.w);
        steps.norm(&w.hidden, layer.attention_norm, &mut w.normed)?;
        steps.linear(&w.normed, layer.qkv, &mut w.qkv)?;
        if let Some(weights) = layer.head_norms {
            b.norm_heads(model.normalization, weights, &mut w.qkv)?;
        }
        Ok(())
    }

    /// The rest of a layer, once all the keys that it sees are in the pages, as those of layer `index`.
    pub(super) fn finish(
        &mut self,
        layer: &Layer,
        index: usize,
        sight: Sight,
        bias: Option<&RelativeBias>,
        spans: &[Span],
    ) -> Result<(), Error> {
        let (steps @ &Steps { b, model }, w) = (&self.steps, &mut *self.w);
        let how = Attending { layer: index, sight, scale: layer.score_scale, bias };
        b.attend(how, &w.qkv, spans, self.pages, &mut w.attended)?;
        if model.is_parallel {
            steps.norm(&w.hidden, layer.mlp_norm, &mut w.normed)?;
        }
        steps.add_linear(&w.attended, layer.attention_output, &mut w.hidden)?;

        if let Some(cross) = layer.cross {
            steps.norm(&w.hidden, cross.norm, &mut w.normed)?;
            steps.linear(&w.normed, cross.queries, &mut w.qkv)?;
            let how = Attending { sight: Sight::Input, bias: None, ..how };
            b.attend(how, &w.qkv, spans, self.pages, &mut w.attended)?;
            steps.add_linear(&w.attended, cross.output, &mut w.hidden)?;
        }

        if !model.is_parallel {
            steps.norm(&w.hidden, layer.mlp_norm, &mut w.normed)?;
        }
        steps.linear(&w.normed, layer.up, &mut w.up)?;
        b.activate(model.activation, &w.up, model.shape.mlp_width, &mut w.activated)?;
        steps.add_linear(&w.activated, layer.down, &mut w.hidden)
    }
}

impl<B: Backend> Steps<'_, B> {
    pub(super) fn norm(&self, x: &B::Rows, norm: Norm, out: &mut B::Rows) -> Result<(), Error> {
        self.b.norm(self.model.normalization, x, norm.weight, out)?;
        norm.bias.map_or(Ok(()), |bias| self.b.add_bias(bias, out))
    }

    pub(super) fn linear(&self, x: &B::Rows, linear: Linear, out: &mut B::Rows) -> Result<(), Error> {
        self.b.linear(x, linear.matrix, out)?;
        linear.bias.map_or(Ok(()), |bias| self.b.add_bias(bias, out))
    }

    fn add_linear(&self, x: &B::Rows, linear: Linear, sum: &mut B::Rows) -> Result<(), Error> {
        self.b.add_linear(x, linear.matrix, sum)?;
        linear.bias.map_or(Ok(()), |bias| self.b.add_bias(bias, sum))
    }
}
