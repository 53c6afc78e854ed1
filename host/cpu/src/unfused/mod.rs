//! The steps of a pass as sequences of single operations, which is how the CPU runs them.

pub(crate) mod adapters;
mod blocks;
mod experts;
pub(crate) mod operations;
pub(crate) mod workspace;

use std::borrow::Cow;
use std::ops::Range;

use bulkhead_kernels::{Activation, HeadColumns, Span};
use bulkhead_model::adapter::{AdapterRows, Target};
use bulkhead_model::architecture::{
    Architecture, DeltaNet, FeedForward, HeadSteps, PerLayerInput, Positions, Rope, ShortConv,
};
use bulkhead_model::backend::{AttentionParams, Backend, ForwardPass, PageKind, StoreParams};
use bulkhead_model::weights::{Linear, MatrixId, Norm, VectorId};
use bulkhead_model::{Error, LogitsBatch, LogitsRow, Token};
use parking_lot::{Mutex, MutexGuard};

use crate::unfused::adapters::{AdapterInput, BatchAdapters};
use crate::unfused::blocks::Blocks;
use crate::unfused::operations::Operations;
use crate::unfused::workspace::{MAX_LOGITS_ROWS, Workspace};

pub(crate) struct Unfused<O: Operations> {
    /// This is first so that it is dropped first, because dropping the operations may trim the heap.
    workspace: Mutex<Workspace<O::Rows>>,
    operations: O,
}

struct UnfusedPass<'a, O: Operations> {
    blocks: Blocks<'a, O>,
    workspace: MutexGuard<'a, Workspace<O::Rows>>,
    pages: &'a mut [O::Page],
    spans: Vec<Span>,
    tokens: Vec<Token>,
    /// The width of the rows that were last projected.
    projected_width: usize,
    _awake: Option<bulkhead_kernels::AwakeGuard>,
}

impl<O: Operations> Unfused<O> {
    pub(crate) fn new(operations: O, model: &Architecture, step_tokens: usize) -> Result<Self, Error> {
        let workspace =
            Workspace::new(model, step_tokens, |rows, width| operations.allocate_rows(rows, width))?;
        Ok(Self { workspace: Mutex::new(workspace), operations })
    }
}

impl<O: Operations> Backend for Unfused<O> {
    type Page = O::Page;

    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<O::Page, Error> {
        self.operations.allocate_page(model, kind)
    }

    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [O::Page]) -> impl ForwardPass + 'a {
        UnfusedPass {
            blocks: Blocks { ops: &self.operations, model, adapters: BatchAdapters::NONE },
            workspace: self.workspace.lock(),
            pages,
            spans: Vec::new(),
            tokens: Vec::new(),
            projected_width: 0,
            _awake: self.operations.pool().map(|pool| pool.keep_awake()),
        }
    }
}

impl<O: Operations> ForwardPass for UnfusedPass<'_, O> {
    fn max_logits_rows(&self) -> usize {
        MAX_LOGITS_ROWS
    }

    fn set_adapters(&mut self, adapters: &[AdapterRows<'_>]) -> Result<(), Error> {
        self.blocks.adapters = BatchAdapters::new(adapters)?;
        Ok(())
    }

    fn set_batch(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error> {
        spans.clone_into(&mut self.spans);
        tokens.clone_into(&mut self.tokens);
        let Blocks { ops, model, .. } = self.blocks;
        let mut ropes = model.positions.ropes().iter().zip(&mut self.workspace.rotations);
        ropes
            .try_for_each(|(rope, rows)| ops.write(&rotations(rope, spans), 2 * rope.frequencies.len(), rows))
    }

    fn embed(&mut self) -> Result<(), Error> {
        let (blocks @ &Blocks { ops, model, .. }, workspace) = (&self.blocks, &mut *self.workspace);
        ops.embed(model.embedding, &self.tokens, &mut workspace.hidden)?;
        blocks.add_updates(Target::Embedding, AdapterInput::Tokens(&self.tokens), &mut workspace.hidden)?;
        if let Some(embedding) = model.per_layer_embedding {
            let [sum, looked_up] = &mut workspace.per_layer;
            blocks.linear(&workspace.hidden, embedding.projection, sum)?;
            ops.norm_heads(model.normalization, embedding.parts, embedding.norm, sum)?;
            ops.embed(embedding.table, &self.tokens, looked_up)?;
            ops.scale(embedding.table_scale, looked_up)?;
            ops.add(looked_up, sum)?;
        }
        if model.embedding_scale != 1.0 {
            ops.scale(model.embedding_scale, &mut workspace.hidden)?;
        }
        let Positions::Learned(table) = model.positions else { return Ok(()) };
        let positions =
            self.spans.iter().flat_map(|span| span.position as u32..(span.position + span.rows) as u32);
        self.add_embedding(table, &Vec::from_iter(positions))
    }

    fn add_embedding(&mut self, table: MatrixId, ids: &[u32]) -> Result<(), Error> {
        let (ops, workspace) = (self.blocks.ops, &mut *self.workspace);
        ops.embed(table, ids, &mut workspace.normed)?;
        ops.add(&workspace.normed, &mut workspace.hidden)
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Error> {
        let workspace = &mut *self.workspace;
        self.blocks.norm(&workspace.hidden, norm, &mut workspace.normed)
    }

    fn norm_in_place(&mut self, norm: Norm) -> Result<(), Error> {
        self.blocks.norm_in_place(norm, &mut self.workspace.hidden)
    }

    fn project(&mut self, linear: Linear) -> Result<(), Error> {
        self.project_part(linear, 0..usize::MAX)
    }

    fn project_part(&mut self, linear: Linear, outputs: Range<usize>) -> Result<(), Error> {
        let Workspace { normed, projected, .. } = &mut *self.workspace;
        self.projected_width = self.blocks.model.weights.matrices[linear.matrix.0].rows();
        self.blocks.ops.linear_part(normed, linear.matrix, outputs, projected)?;
        self.blocks.finish_linear(normed, linear, projected)
    }

    fn rope_and_store(&mut self, params: StoreParams) -> Result<(), Error> {
        let heads = self.blocks.model.cache.kv(params.layer.kind).heads;
        if let Some(steps) = params.queries {
            self.prepare_heads(HeadColumns { start: 0, count: heads.queries, dim: heads.dim }, steps)?;
        }
        let Some(steps) = params.keys else { return Ok(()) };
        let values = HeadColumns {
            start: self.projected_width - heads.kv * heads.dim,
            count: heads.kv,
            dim: heads.dim,
        };
        self.prepare_heads(HeadColumns { start: values.start - values.width(), ..values }, steps)?;
        self.prepare_heads(values, HeadSteps { norm: params.value_norm, rope: None })?;
        self.blocks.ops.store(heads, &self.workspace.projected, params.layer, &self.spans, self.pages)
    }

    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error> {
        let (Blocks { ops, model, .. }, Workspace { projected, mixed, .. }) =
            (&self.blocks, &mut *self.workspace);
        let heads = model.cache.kv(params.layer.kind).heads;
        ops.attend(heads, params, projected, &self.spans, self.pages, mixed)?;
        if params.is_gated {
            ops.gate(Some(Activation::Sigmoid), projected, heads.query_width(), mixed)?;
        }
        Ok(())
    }

    fn delta_net(&mut self, net: &DeltaNet) -> Result<(), Error> {
        let (Blocks { ops, model, .. }, Workspace { projected, mixed, .. }) =
            (&self.blocks, &mut *self.workspace);
        ops.convolve(&net.conv, &self.spans, self.pages, projected)?;
        ops.delta_rule(net, projected, &self.spans, self.pages, mixed)?;
        let heads = HeadColumns { start: 0, count: net.heads.values, dim: net.heads.value_dim };
        ops.norm_heads(model.normalization, heads, net.norm, mixed)?;
        ops.gate(Some(Activation::Silu), projected, net.heads.qkv_width(), mixed)
    }

    fn short_conv(&mut self, ShortConv { conv, .. }: &ShortConv) -> Result<(), Error> {
        let (ops, Workspace { projected, mixed, .. }) = (self.blocks.ops, &mut *self.workspace);
        let channels = conv.shape.channels;
        ops.columns(projected, 2 * channels..3 * channels, mixed)?;
        ops.gate(None, projected, 0, mixed)?;
        ops.convolve(conv, &self.spans, self.pages, mixed)?;
        ops.gate(None, projected, channels, mixed)
    }

    fn add_mixed(&mut self, linear: Linear, post_norm: Option<Norm>) -> Result<(), Error> {
        let Workspace { mixed, branch, hidden, .. } = &mut *self.workspace;
        self.blocks.add_linear(mixed, linear, post_norm, branch, hidden)
    }

    fn feed_forward(&mut self, block: &FeedForward, post_norm: Option<Norm>) -> Result<(), Error> {
        let (blocks, Workspace { hidden, normed, branch, mlp: mlp_rows, experts: expert_rows, .. }) =
            (&self.blocks, &mut *self.workspace);
        match block {
            FeedForward::Dense(mlp) => blocks.add_linear(
                blocks.activate(normed, *mlp, mlp_rows)?,
                mlp.down,
                post_norm,
                branch,
                hidden,
            ),
            FeedForward::Experts(experts) => {
                blocks.linear(normed, experts.router, &mut expert_rows.router_logits)?;
                blocks.mix_experts(experts, normed, expert_rows, mlp_rows)?;
                blocks.add_branch(&mut expert_rows.sum, post_norm, hidden)
            }
            FeedForward::Parallel(parallel) => {
                blocks.linear(
                    blocks.activate(normed, parallel.dense, mlp_rows)?,
                    parallel.dense.down,
                    branch,
                )?;
                blocks.norm_in_place(parallel.dense_post_norm, branch)?;
                blocks.norm(hidden, parallel.router_norm, normed)?;
                blocks.linear(normed, parallel.experts.router, &mut expert_rows.router_logits)?;
                blocks.norm(hidden, parallel.experts_norm, normed)?;
                blocks.mix_experts(&parallel.experts, normed, expert_rows, mlp_rows)?;
                blocks.add_branch(&mut expert_rows.sum, Some(parallel.experts_post_norm), branch)?;
                blocks.add_branch(branch, post_norm, hidden)
            }
        }
    }

    fn add_per_layer_input(&mut self, input: PerLayerInput) -> Result<(), Error> {
        let (blocks, Workspace { hidden, branch, mlp: mlp_rows, per_layer: [embedding, _], .. }) =
            (&self.blocks, &mut *self.workspace);
        blocks.activate(hidden, input.mlp, mlp_rows)?;
        blocks.ops.gate(None, embedding, input.first_column, &mut mlp_rows.activated)?;
        blocks.add_linear(&mlp_rows.activated, input.mlp.down, Some(input.post_norm), branch, hidden)
    }

    fn scale_hidden(&mut self, factor: VectorId) -> Result<(), Error> {
        let ops = self.blocks.ops;
        ops.scale(ops.read_vector(factor)?[0], &mut self.workspace.hidden)
    }

    fn copy_state(&mut self, from_page: usize, to_page: usize) -> Result<(), Error> {
        let [from, to] =
            self.pages.get_disjoint_mut([from_page, to_page]).expect("no slot is copied to itself");
        self.blocks.ops.copy_state(from, to)
    }

    fn save_hidden(&mut self) -> Result<(), Error> {
        self.blocks.ops.save_hidden(&self.workspace.hidden, &self.spans[0], self.pages)
    }

    fn restore_hidden(&mut self) -> Result<(), Error> {
        self.blocks.ops.restore_hidden(&self.spans[0], self.pages, &mut self.workspace.hidden)
    }

    fn read_hidden(&mut self, rows: Range<usize>) -> Result<Cow<'_, [f32]>, Error> {
        let (Blocks { ops, .. }, Workspace { hidden, normed, .. }) = (&self.blocks, &mut *self.workspace);
        ops.select(hidden, &Vec::from_iter(rows.map(|row| row as u32)), normed)?;
        ops.read(normed)
    }

    fn compute_logits(&mut self, output: Linear, selected: Option<&[u32]>) -> Result<(), Error> {
        let (&Blocks { ops, model, ref adapters }, workspace) = (&self.blocks, &mut *self.workspace);
        let of_selected = selected.map(|rows| Blocks { ops, model, adapters: adapters.select(rows) });
        let blocks = of_selected.as_ref().unwrap_or(&self.blocks);
        let hidden = match selected {
            Some(rows) => {
                ops.select(&workspace.hidden, rows, &mut workspace.selected).map(|()| &workspace.selected)?
            }
            None => &workspace.hidden,
        };
        blocks.norm(hidden, model.final_norm, &mut workspace.normed)?;
        blocks.linear(&workspace.normed, output, &mut workspace.logits)?;
        model.logits_soft_cap.map_or(Ok(()), |cap| ops.soft_cap(cap, &mut workspace.logits))
    }

    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error> {
        let ops = self.blocks.ops;
        Ok(LogitsBatch::on_host(rows, ops.read(&self.workspace.logits)?, ops.pool()))
    }

    fn finish(self) -> Result<(), Error> {
        Ok(())
    }
}

impl<O: Operations> UnfusedPass<'_, O> {
    fn prepare_heads(&mut self, heads: HeadColumns, steps: HeadSteps) -> Result<(), Error> {
        let (Blocks { ops, model, .. }, Workspace { projected, rotations, .. }) =
            (&self.blocks, &mut *self.workspace);
        if let Some(weight) = steps.norm {
            ops.norm_heads(model.normalization, heads, weight, projected)?;
        }
        steps.rope.map_or(Ok(()), |rope| ops.rope(heads, &rotations[rope.0], projected))
    }
}

/// For each row, the cosines and then the sines of its position times each frequency.
fn rotations(rope: &Rope, spans: &[Span]) -> Vec<f32> {
    let rows: usize = spans.iter().map(|span| span.rows).sum();
    let mut rotations = Vec::with_capacity(rows * 2 * rope.frequencies.len());
    for span in spans {
        for position in span.position..span.position + span.rows {
            let angles =
                rope.frequencies_for(span.uses_long_rope).iter().map(|frequency| position as f32 * frequency);
            rotations
                .extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|x| x * rope.amplitude));
        }
    }
    rotations
}
