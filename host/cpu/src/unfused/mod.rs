//! The steps of a pass as sequences of single operations, which is how the CPU runs them.

pub(crate) mod operations;
pub(crate) mod workspace;

use bulkhead_kernels::Span;
use bulkhead_model::architecture::{Architecture, Mlp, Positions, Rope};
use bulkhead_model::backend::{AttentionParams, Backend, ForwardPass, PageKind};
use bulkhead_model::weights::{Linear, Norm, VectorId};
use bulkhead_model::{Error, LogitsBatch, LogitsRow, Token};
use parking_lot::{Mutex, MutexGuard};

use crate::unfused::operations::Operations;
use crate::unfused::workspace::{LOGITS_ROWS, Workspace};

pub(crate) struct Unfused<O: Operations> {
    /// Before the operations, which may give the heap's memory back when they are dropped.
    workspace: Mutex<Workspace<O::Rows>>,
    operations: O,
}

struct UnfusedPass<'a, O: Operations> {
    layers: Layers<'a, O>,
    w: MutexGuard<'a, Workspace<O::Rows>>,
    pages: &'a mut [O::Page],
    spans: Vec<Span>,
    tokens: Vec<Token>,
    _awake: Option<bulkhead_kernels::AwakeGuard>,
}

/// The operations, with the biases and the kind of norm that the model has.
struct Layers<'a, O> {
    ops: &'a O,
    model: &'a Architecture,
}

impl<O: Operations> Unfused<O> {
    pub(crate) fn new(operations: O, model: &Architecture, step_tokens: usize) -> Result<Self, Error> {
        let workspace = Workspace::new(model.shape, step_tokens, |rows, width| operations.rows(rows, width))?;
        Ok(Self { workspace: Mutex::new(workspace), operations })
    }
}

impl<O: Operations> Backend for Unfused<O> {
    type Page = O::Page;

    fn allocate_page(&self, kind: PageKind) -> Result<O::Page, Error> {
        self.operations.allocate_page(kind)
    }

    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [O::Page]) -> impl ForwardPass + 'a {
        UnfusedPass {
            layers: Layers { ops: &self.operations, model },
            w: self.workspace.lock(),
            pages,
            spans: Vec::new(),
            tokens: Vec::new(),
            _awake: self.operations.pool().map(|pool| pool.keep_awake()),
        }
    }
}

impl<O: Operations> ForwardPass for UnfusedPass<'_, O> {
    fn logits_rows(&self) -> usize {
        LOGITS_ROWS
    }

    fn lay_out(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error> {
        spans.clone_into(&mut self.spans);
        tokens.clone_into(&mut self.tokens);
        let Positions::Rotary(rope) = &self.layers.model.positions else { return Ok(()) };
        self.layers.ops.write(&rotations(rope, spans), 2 * rope.frequencies.len(), &mut self.w.rotations)
    }

    fn embed(&mut self) -> Result<(), Error> {
        let (Layers { ops, model }, w) = (&self.layers, &mut *self.w);
        ops.embed(model.embedding, &self.tokens, &mut w.hidden)?;
        let Positions::Learned(table) = model.positions else { return Ok(()) };
        ops.embed(table, &Vec::from_iter(positions(&self.spans)), &mut w.normed)?;
        ops.add(&w.normed, &mut w.hidden)
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Error> {
        let w = &mut *self.w;
        self.layers.norm(&w.hidden, norm, &mut w.normed)
    }

    fn project(&mut self, linear: Linear) -> Result<(), Error> {
        let w = &mut *self.w;
        self.layers.linear(&w.normed, linear, &mut w.projected)
    }

    fn rope_and_store(&mut self, layer: usize, head_norms: Option<VectorId>) -> Result<(), Error> {
        let (Layers { ops, model }, w) = (&self.layers, &mut *self.w);
        if let Some(weights) = head_norms {
            ops.norm_heads(model.normalization, weights, &mut w.projected)?;
        }
        if let Positions::Rotary(_) = model.positions {
            ops.rope(&w.rotations, &mut w.projected)?;
        }
        ops.store(&w.projected, layer, &self.spans, self.pages)
    }

    fn attend(&mut self, how: AttentionParams<'_>) -> Result<(), Error> {
        let w = &mut *self.w;
        self.layers.ops.attend(how, &w.projected, &self.spans, self.pages, &mut w.attended)
    }

    fn add_attended(&mut self, linear: Linear) -> Result<(), Error> {
        let w = &mut *self.w;
        self.layers.add_linear(&w.attended, linear, &mut w.hidden)
    }

    fn feed_forward(&mut self, Mlp { up, down }: Mlp) -> Result<(), Error> {
        let (layers @ Layers { ops, model }, w) = (&self.layers, &mut *self.w);
        layers.linear(&w.normed, up, &mut w.up)?;
        ops.activate(model.activation, &w.up, model.shape.mlp_width, &mut w.activated)?;
        layers.add_linear(&w.activated, down, &mut w.hidden)
    }

    fn save(&mut self) -> Result<(), Error> {
        self.layers.ops.save(&self.w.hidden, &self.spans[0], self.pages)
    }

    fn restore(&mut self) -> Result<(), Error> {
        self.layers.ops.restore(&self.spans[0], self.pages, &mut self.w.hidden)
    }

    fn compute_logits(&mut self, selected: Option<&[u32]>) -> Result<(), Error> {
        let (layers @ Layers { ops, model }, w) = (&self.layers, &mut *self.w);
        let hidden = match selected {
            Some(rows) => ops.select(&w.hidden, rows, &mut w.selected).map(|()| &w.selected)?,
            None => &w.hidden,
        };
        layers.norm(hidden, model.final_norm, &mut w.normed)?;
        layers.linear(&w.normed, model.output, &mut w.logits)
    }

    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error> {
        let ops = self.layers.ops;
        Ok(LogitsBatch::on_host(rows, ops.read(&self.w.logits)?, ops.pool()))
    }

    fn finish(self) -> Result<(), Error> {
        Ok(())
    }
}

impl<O: Operations> Layers<'_, O> {
    fn norm(&self, x: &O::Rows, norm: Norm, out: &mut O::Rows) -> Result<(), Error> {
        self.ops.norm(self.model.normalization, x, norm.weight, out)?;
        norm.bias.map_or(Ok(()), |bias| self.ops.add_bias(bias, out))
    }

    fn linear(&self, x: &O::Rows, linear: Linear, out: &mut O::Rows) -> Result<(), Error> {
        self.ops.linear(x, linear.matrix, out)?;
        linear.bias.map_or(Ok(()), |bias| self.ops.add_bias(bias, out))
    }

    fn add_linear(&self, x: &O::Rows, linear: Linear, sum: &mut O::Rows) -> Result<(), Error> {
        self.ops.add_linear(x, linear.matrix, sum)?;
        linear.bias.map_or(Ok(()), |bias| self.ops.add_bias(bias, sum))
    }
}

fn positions(spans: &[Span]) -> impl Iterator<Item = u32> {
    spans.iter().flat_map(|span| span.position as u32..(span.position + span.rows) as u32)
}

/// For each row, the cosines and then the sines of its position times each frequency.
fn rotations(rope: &Rope, spans: &[Span]) -> Vec<f32> {
    let mut rotations = Vec::with_capacity(positions(spans).count() * 2 * rope.frequencies.len());
    for position in positions(spans) {
        let angles = rope.frequencies.iter().map(|frequency| position as f32 * frequency);
        rotations
            .extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|x| x * rope.amplitude));
    }
    rotations
}
