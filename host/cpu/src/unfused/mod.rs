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
use crate::unfused::workspace::{MAX_LOGITS_ROWS, Workspace};

pub(crate) struct Unfused<O: Operations> {
    /// This is first so that it is dropped first, because dropping the operations may trim the heap.
    workspace: Mutex<Workspace<O::Rows>>,
    operations: O,
}

struct UnfusedPass<'a, O: Operations> {
    biased: BiasedOps<'a, O>,
    workspace: MutexGuard<'a, Workspace<O::Rows>>,
    pages: &'a mut [O::Page],
    spans: Vec<Span>,
    tokens: Vec<Token>,
    _awake: Option<bulkhead_kernels::AwakeGuard>,
}

/// The operations that are followed by a bias if the model has one.
struct BiasedOps<'a, O> {
    ops: &'a O,
    model: &'a Architecture,
}

impl<O: Operations> Unfused<O> {
    pub(crate) fn new(operations: O, model: &Architecture, step_tokens: usize) -> Result<Self, Error> {
        let workspace =
            Workspace::new(model.shape, step_tokens, |rows, width| operations.allocate_rows(rows, width))?;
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
            biased: BiasedOps { ops: &self.operations, model },
            workspace: self.workspace.lock(),
            pages,
            spans: Vec::new(),
            tokens: Vec::new(),
            _awake: self.operations.pool().map(|pool| pool.keep_awake()),
        }
    }
}

impl<O: Operations> ForwardPass for UnfusedPass<'_, O> {
    fn max_logits_rows(&self) -> usize {
        MAX_LOGITS_ROWS
    }

    fn set_batch(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error> {
        spans.clone_into(&mut self.spans);
        tokens.clone_into(&mut self.tokens);
        let Positions::Rotary(rope) = &self.biased.model.positions else { return Ok(()) };
        self.biased.ops.write(
            &rotations(rope, spans),
            2 * rope.frequencies.len(),
            &mut self.workspace.rotations,
        )
    }

    fn embed(&mut self) -> Result<(), Error> {
        let (BiasedOps { ops, model }, workspace) = (&self.biased, &mut *self.workspace);
        ops.embed(model.embedding, &self.tokens, &mut workspace.hidden)?;
        let Positions::Learned(table) = model.positions else { return Ok(()) };
        ops.embed(table, &Vec::from_iter(positions(&self.spans)), &mut workspace.normed)?;
        ops.add(&workspace.normed, &mut workspace.hidden)
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Error> {
        let workspace = &mut *self.workspace;
        self.biased.norm(&workspace.hidden, norm, &mut workspace.normed)
    }

    fn project(&mut self, linear: Linear) -> Result<(), Error> {
        let workspace = &mut *self.workspace;
        self.biased.linear(&workspace.normed, linear, &mut workspace.projected)
    }

    fn rope_and_store(&mut self, layer: usize, head_norms: Option<VectorId>) -> Result<(), Error> {
        let (BiasedOps { ops, model }, workspace) = (&self.biased, &mut *self.workspace);
        if let Some(weights) = head_norms {
            ops.norm_heads(model.normalization, weights, &mut workspace.projected)?;
        }
        if let Positions::Rotary(_) = model.positions {
            ops.rope(&workspace.rotations, &mut workspace.projected)?;
        }
        ops.store(&workspace.projected, layer, &self.spans, self.pages)
    }

    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error> {
        let workspace = &mut *self.workspace;
        self.biased.ops.attend(params, &workspace.projected, &self.spans, self.pages, &mut workspace.attended)
    }

    fn add_attended(&mut self, linear: Linear) -> Result<(), Error> {
        let workspace = &mut *self.workspace;
        self.biased.add_linear(&workspace.attended, linear, &mut workspace.hidden)
    }

    fn feed_forward(&mut self, Mlp { up, down }: Mlp) -> Result<(), Error> {
        let (biased @ BiasedOps { ops, model }, workspace) = (&self.biased, &mut *self.workspace);
        biased.linear(&workspace.normed, up, &mut workspace.up)?;
        ops.activate(model.activation, &workspace.up, model.shape.mlp_width, &mut workspace.activated)?;
        biased.add_linear(&workspace.activated, down, &mut workspace.hidden)
    }

    fn save_hidden(&mut self) -> Result<(), Error> {
        self.biased.ops.save_hidden(&self.workspace.hidden, &self.spans[0], self.pages)
    }

    fn restore_hidden(&mut self) -> Result<(), Error> {
        self.biased.ops.restore_hidden(&self.spans[0], self.pages, &mut self.workspace.hidden)
    }

    fn compute_logits(&mut self, selected: Option<&[u32]>) -> Result<(), Error> {
        let (biased @ BiasedOps { ops, model }, workspace) = (&self.biased, &mut *self.workspace);
        let hidden = match selected {
            Some(rows) => {
                ops.select(&workspace.hidden, rows, &mut workspace.selected).map(|()| &workspace.selected)?
            }
            None => &workspace.hidden,
        };
        biased.norm(hidden, model.final_norm, &mut workspace.normed)?;
        biased.linear(&workspace.normed, model.output, &mut workspace.logits)
    }

    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error> {
        let ops = self.biased.ops;
        Ok(LogitsBatch::on_host(rows, ops.read(&self.workspace.logits)?, ops.pool()))
    }

    fn finish(self) -> Result<(), Error> {
        Ok(())
    }
}

impl<O: Operations> BiasedOps<'_, O> {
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
