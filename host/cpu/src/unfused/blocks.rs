//! The pieces of a layer that take several operations: norms and matrices with their biases and adapters, and MLPs.

use bulkhead_kernels::HeadColumns;
use bulkhead_model::Error;
use bulkhead_model::adapter::Target;
use bulkhead_model::architecture::{Architecture, Mlp};
use bulkhead_model::weights::{Linear, Norm, VectorId};

use crate::unfused::adapters::{AdapterInput, BatchAdapters};
use crate::unfused::operations::Operations;
use crate::unfused::workspace::MlpRows;

pub(super) struct Blocks<'a, O: Operations> {
    pub ops: &'a O,
    pub model: &'a Architecture,
    pub adapters: BatchAdapters<O::Adapter>,
}

impl<O: Operations> Blocks<'_, O> {
    pub(super) fn norm(&self, x: &O::Rows, norm: Norm, out: &mut O::Rows) -> Result<(), Error> {
        self.ops.norm(self.model.normalization, x, norm.weight, out)?;
        self.add_bias(norm.bias, out)
    }

    pub(super) fn norm_in_place(&self, norm: Norm, x: &mut O::Rows) -> Result<(), Error> {
        let whole_row = HeadColumns { start: 0, count: 1, dim: self.model.shape.hidden_width };
        self.ops.norm_heads(self.model.normalization, whole_row, norm.weight, x)?;
        self.add_bias(norm.bias, x)
    }

    pub(super) fn linear(&self, x: &O::Rows, linear: Linear, out: &mut O::Rows) -> Result<(), Error> {
        self.ops.linear(x, linear.matrix, out)?;
        self.finish_linear(x, linear, out)
    }

    /// `hidden += post_norm(linear(x))`. It uses `branch` only if there is a norm.
    pub(super) fn add_linear(
        &self,
        x: &O::Rows,
        linear: Linear,
        post_norm: Option<Norm>,
        branch: &mut O::Rows,
        hidden: &mut O::Rows,
    ) -> Result<(), Error> {
        if post_norm.is_some() {
            self.linear(x, linear, branch)?;
            return self.add_branch(branch, post_norm, hidden);
        }
        self.ops.add_linear(x, linear.matrix, hidden)?;
        self.finish_linear(x, linear, hidden)
    }

    /// Adds what a linear layer gives besides the product with its matrix.
    pub(super) fn finish_linear(&self, x: &O::Rows, linear: Linear, sum: &mut O::Rows) -> Result<(), Error> {
        self.add_updates(Target::Linear(linear.matrix), AdapterInput::Rows(x), sum)?;
        self.add_bias(linear.bias, sum)
    }

    pub(super) fn add_updates(
        &self,
        target: Target,
        x: AdapterInput<'_, O::Rows>,
        sum: &mut O::Rows,
    ) -> Result<(), Error> {
        let updates = self.adapters.updates(target);
        if updates.is_empty() { Ok(()) } else { self.ops.add_updates(x, &updates, sum) }
    }

    /// `sum += post_norm(branch)`.
    pub(super) fn add_branch(
        &self,
        branch: &mut O::Rows,
        post_norm: Option<Norm>,
        sum: &mut O::Rows,
    ) -> Result<(), Error> {
        if let Some(norm) = post_norm {
            self.norm_in_place(norm, branch)?;
        }
        self.ops.add(branch, sum)
    }

    /// Runs an MLP up to its last matrix, and gives that matrix's input.
    pub(super) fn activate<'r>(
        &self,
        x: &O::Rows,
        mlp: Mlp,
        rows: &'r mut MlpRows<O::Rows>,
    ) -> Result<&'r O::Rows, Error> {
        self.linear(x, mlp.up, &mut rows.up)?;
        self.ops.activate(self.model.activation, &rows.up, mlp.width, &mut rows.activated)?;
        Ok(&rows.activated)
    }

    fn add_bias(&self, bias: Option<VectorId>, sum: &mut O::Rows) -> Result<(), Error> {
        bias.map_or(Ok(()), |bias| self.ops.add_bias(bias, sum))
    }
}
