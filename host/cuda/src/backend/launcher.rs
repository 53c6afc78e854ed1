//! What the steps of a pass are made of: a model's norms and matrices, launched on its workspace.

use std::sync::Arc;

use bulkhead_model::Error;
use bulkhead_model::adapter::Target;
use bulkhead_model::architecture::Architecture;
use bulkhead_model::weights::{Linear, Norm};

use crate::backend::adapters::{BatchAdapters, max_target_rank, target_index};
use crate::backend::plan::MemoryPlan;
use crate::backend::weights::{DeviceWeights, PackedSubmatrix};
use crate::backend::workspace::Workspace;
use crate::batch::DeviceBatch;
use crate::driver::{Address, Buffer};
use crate::experts::Groups;
use crate::gpu::Gpu;
use crate::low_rank::{LowRankArgs, LowRankInput};
use crate::operand::Operand;
use crate::product::{Epilogue, Grouping, ProductArgs};
use crate::rows::{NormArgs, NormOutput};
use crate::staged::StreamGuard;

pub(super) struct Launcher<'a> {
    pub stream: StreamGuard<'a>,
    pub gpu: &'a Arc<Gpu>,
    pub model: &'a Architecture,
    pub plan: &'a MemoryPlan,
    pub weights: &'a DeviceWeights,
    pub workspace: &'a Workspace<Buffer>,
    /// The rows that the steps work on.
    pub batch: DeviceBatch,
    /// This comes after the stream, so that the stream's work is over before an adapter can be freed.
    pub adapters: BatchAdapters,
    /// Whether the launches are being recorded, and so must suit batches with other adapters too.
    pub is_recording: bool,
}

/// The rows that a product computes.
#[derive(Clone, Copy)]
pub(super) enum ProductRows {
    /// The first rows of the input.
    First(usize),
    /// A row for each choice of an expert. The product's matrix is that of the first expert.
    Choices { groups: Groups, len: usize, choices_per_input: usize },
}

impl ProductRows {
    pub(super) fn len(self) -> usize {
        let (Self::First(len) | Self::Choices { len, .. }) = self;
        len
    }
}

impl Launcher<'_> {
    pub(super) fn all_rows(&self) -> ProductRows {
        ProductRows::First(self.batch.len())
    }

    pub(super) fn normed(&self) -> Operand {
        Operand::new(self.workspace.normed.address(), self.plan.dtype, self.model.shape.hidden_width)
    }

    /// The input of a block's last matrix.
    pub(super) fn inner(&self, width: usize) -> Operand {
        Operand::new(self.workspace.inner[&width].address(), self.plan.dtype, width)
    }

    /// A norm over rows of the hidden width. With `None` the rows pass unchanged.
    pub(super) fn norm_args(&self, input: Address, norm: Option<Norm>, output: NormOutput) -> NormArgs {
        NormArgs {
            normalization: self.model.normalization,
            input,
            width: self.model.shape.hidden_width,
            selected: Address::default(),
            weight: self.weights.vector(norm.map(|norm| norm.weight)),
            bias: self.weights.vector(norm.and_then(|norm| norm.bias)),
            scale: 1.0,
            output,
        }
    }

    pub(super) fn norm(
        &mut self,
        input: Address,
        norm: Option<Norm>,
        output: NormOutput,
    ) -> Result<(), Error> {
        let norm = self.norm_args(input, norm, output);
        Ok(self.gpu.rows.norm(&mut self.stream, self.batch.len(), norm)?)
    }

    /// `normed = norm(hidden)`.
    pub(super) fn norm_hidden(&mut self, norm: Norm) -> Result<(), Error> {
        self.norm(self.workspace.hidden.address(), Some(norm), NormOutput::Round(self.normed()))
    }

    /// `normed = hidden * scale`.
    pub(super) fn round_hidden(&mut self, scale: f32) -> Result<(), Error> {
        let unchanged =
            self.norm_args(self.workspace.hidden.address(), None, NormOutput::Round(self.normed()));
        Ok(self.gpu.rows.norm(&mut self.stream, self.batch.len(), NormArgs { scale, ..unchanged })?)
    }

    /// `hidden += post_norm(linear(input * scale))`. Without a norm it takes no launch beyond the product's.
    pub(super) fn add_product(
        &mut self,
        linear: Linear,
        input: Operand,
        scale: f32,
        post_norm: Option<Norm>,
    ) -> Result<(), Error> {
        let (hidden, branch) = (self.workspace.hidden.address(), self.workspace.branch.address());
        let (rows, width) = (self.all_rows(), self.model.shape.hidden_width);
        if post_norm.is_none() {
            return self.multiply(linear, input, rows, scale, Epilogue::Add(hidden, width));
        }
        self.multiply(linear, input, rows, scale, Epilogue::Write(branch, width))?;
        self.norm(branch, post_norm, NormOutput::Add(hidden))
    }

    /// Works out what the rows' adapters add to a target, and gives rows of `f32` that hold it until the next call. If
    /// they add nothing, it launches nothing.
    pub(super) fn low_rank(
        &mut self,
        target: Target,
        input: LowRankInput,
        [outputs, columns]: [usize; 2],
    ) -> Result<Option<Address>, Error> {
        let segments = self.batch.adapters;
        if segments.len == 0 || !(self.is_recording || self.adapters.adapts(target)) {
            return Ok(None);
        }
        let (shrunk, shrunk_width) =
            (self.workspace.scratch.address(), max_target_rank(self.model.shape.hidden_width));
        let output = shrunk.at::<f32>(self.plan.step_tokens * shrunk_width);
        let args = LowRankArgs {
            segments,
            target: target_index(target),
            input,
            columns,
            shrunk: (shrunk, shrunk_width),
            output: (output, outputs),
        };
        self.gpu.low_rank.multiply(&mut self.stream, args)?;
        Ok(Some(output))
    }

    /// Launches a product for each submatrix, into that submatrix's columns of the output. The sums start from what the
    /// rows' adapters add, so that comes before any epilogue.
    pub(super) fn multiply(
        &mut self,
        linear: Linear,
        input: Operand,
        rows: ProductRows,
        scale: f32,
        output: Epilogue,
    ) -> Result<(), Error> {
        let (mut first, tokens) = (0, rows.len());
        let fused = &self.model.weights.matrices[linear.matrix.0];
        let size @ [outputs, _] = [fused.rows(), fused.columns];
        let updates = match rows {
            ProductRows::First(_) => {
                self.low_rank(Target::Linear(linear.matrix), LowRankInput::Numbers(input), size)?
            }
            ProductRows::Choices { .. } => None,
        };
        for &PackedSubmatrix { matrix, column_order } in &self.weights.matrices[linear.matrix.0] {
            let (shape, mut submatrix_input) = (matrix.shape, input);
            if let Some(order) = column_order {
                submatrix_input =
                    Operand::new(self.workspace.reordered.address(), self.plan.dtype, shape.columns);
                self.gpu.rows.reorder(
                    &mut self.stream,
                    [tokens, shape.columns],
                    order,
                    input,
                    submatrix_input,
                )?;
            }
            let bias =
                linear.bias.map_or(Address::default(), |bias| self.weights.vector(bias).at::<f32>(first));
            let output = match output {
                Epilogue::Write(rows, stride) => Epilogue::Write(rows.at::<f32>(first), stride),
                Epilogue::Add(rows, stride) => Epilogue::Add(rows.at::<f32>(first), stride),
                Epilogue::Activate(..) => output,
            };
            let initial_sums = updates.map(|updates| (updates.at::<f32>(first), outputs));
            let product = ProductArgs {
                matrix: &matrix,
                input: submatrix_input,
                tokens,
                initial_sums,
                bias,
                scale,
                output,
            };
            match rows {
                ProductRows::First(_) => self.gpu.matrices.multiply(&mut self.stream, product)?,
                ProductRows::Choices { groups, choices_per_input, .. } => {
                    let grouping = Grouping { groups, choices_per_input, bias_stride: outputs };
                    self.gpu.matrices.multiply_grouped(&mut self.stream, product, grouping)?;
                }
            }
            first += shape.rows;
        }
        Ok(())
    }
}
