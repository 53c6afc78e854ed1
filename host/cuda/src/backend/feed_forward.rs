//! The blocks that work on each token alone, as launches on a GPU.

use bulkhead_model::Error;
use bulkhead_model::architecture::{Experts, FeedForward, Mlp, PerLayerInput};
use bulkhead_model::weights::{Linear, Norm};

use crate::backend::launcher::{Launcher, ProductRows};
use crate::driver::Address;
use crate::experts::{CombineArgs, Mixture};
use crate::operand::Operand;
use crate::product::Epilogue;
use crate::rows::{ActivateArgs, NormOutput};

impl Launcher<'_> {
    /// `hidden += post_norm(block(normed))`.
    pub(super) fn feed_forward(&mut self, block: &FeedForward, post_norm: Option<Norm>) -> Result<(), Error> {
        let (hidden, branch) = (self.workspace.hidden.address(), self.workspace.branch.address());
        let expert_sum = self.workspace.expert_sum.address();
        match block {
            FeedForward::Dense(mlp) => {
                let activated = self.activate(*mlp, self.all_rows())?;
                self.add_product(mlp.down, activated, self.plan.range_scale.recip(), post_norm)
            }
            FeedForward::Experts(experts) => {
                self.router_logits(experts, experts.router, 0)?;
                if post_norm.is_none() {
                    return self.mix_experts(experts, hidden, true);
                }
                self.mix_experts(experts, expert_sum, false)?;
                self.norm(expert_sum, post_norm, NormOutput::Add(hidden))
            }
            FeedForward::Parallel(parallel) => {
                self.mlp(parallel.dense, self.all_rows(), self.all_rows(), branch)?;
                self.norm(branch, Some(parallel.dense_post_norm), NormOutput::Write(branch))?;
                self.norm_hidden(parallel.router_norm)?;
                self.router_logits(&parallel.experts, parallel.experts.router, 0)?;
                self.norm_hidden(parallel.experts_norm)?;
                self.mix_experts(&parallel.experts, expert_sum, false)?;
                self.norm(expert_sum, Some(parallel.experts_post_norm), NormOutput::Add(branch))?;
                self.norm(branch, post_norm, NormOutput::Add(hidden))
            }
        }
    }

    /// The hidden state meets a matrix here without a norm before it, so it is scaled into range as well.
    pub(super) fn add_per_layer_input(&mut self, input: PerLayerInput) -> Result<(), Error> {
        let PerLayerInput { first_column, mlp: Mlp { up, width, down }, post_norm } = input;
        let (scale, projected) = (self.plan.range_scale, self.workspace.projected.address());
        self.round_hidden(scale)?;
        self.multiply(up, self.normed(), self.all_rows(), scale.recip(), Epilogue::Write(projected, width))?;
        let embedding_width = self.model.per_layer_embedding.map_or(0, |embedding| embedding.parts.width());
        let activate = ActivateArgs {
            function: self.model.activation,
            input: (projected, width),
            partners: (self.workspace.per_layer_embedding.address().at::<f32>(first_column), embedding_width),
            scale,
            output: self.inner(width),
            width,
        };
        self.gpu.rows.activate(&mut self.stream, self.batch.len(), activate)?;
        self.add_product(down, activate.output, scale.recip(), Some(post_norm))
    }

    /// Writes what `linear` makes of `normed` to the router's logits, from this column on.
    fn router_logits(&mut self, experts: &Experts, linear: Linear, column: usize) -> Result<(), Error> {
        let logits = self.workspace.router_logits.address().at::<f32>(column);
        self.multiply(
            linear,
            self.normed(),
            self.all_rows(),
            1.0,
            Epilogue::Write(logits, experts.mlps.len() + 1),
        )
    }

    /// Writes or adds the mixture's result for `normed` to `output`. The router's logits must be there already.
    fn mix_experts(&mut self, experts: &Experts, output: Address, adds: bool) -> Result<(), Error> {
        let mixture = Mixture {
            experts: experts.mlps.len(),
            active: experts.active,
            renormalizes: experts.renormalizes,
            scales: self.weights.vector(experts.scales),
            logits: self.workspace.router_logits.address(),
            scratch: self.workspace.routing.address(),
        };
        let groups = self.gpu.experts.route(&mut self.stream, &self.batch, mixture)?;
        let (results, len) = (self.workspace.expert_results.address(), self.batch.len() * experts.active);
        let choices = |choices_per_input| ProductRows::Choices { groups, len, choices_per_input };
        self.mlp(experts.mlps[0], choices(experts.active), choices(1), results)?;

        let mut shared = Address::default();
        if let Some(expert) = experts.shared {
            shared = self.workspace.expert_sum.address();
            self.router_logits(experts, expert.gate, experts.mlps.len())?;
            self.mlp(expert.mlp, self.all_rows(), self.all_rows(), shared)?;
        }
        let combine = CombineArgs { results, shared, output, adds, width: self.model.shape.hidden_width };
        Ok(self.gpu.experts.combine(&mut self.stream, &self.batch, mixture, combine)?)
    }

    /// Writes an MLP's result for `normed` to rows of `f32`.
    fn mlp(
        &mut self,
        mlp: Mlp,
        up_rows: ProductRows,
        down_rows: ProductRows,
        output: Address,
    ) -> Result<(), Error> {
        let activated = self.activate(mlp, up_rows)?;
        let output = Epilogue::Write(output, self.model.shape.hidden_width);
        self.multiply(mlp.down, activated, down_rows, self.plan.range_scale.recip(), output)
    }

    /// Runs an MLP up to its last matrix, and gives that matrix's input times the plan's `range_scale`.
    fn activate(&mut self, Mlp { up, width, .. }: Mlp, rows: ProductRows) -> Result<Operand, Error> {
        let (function, scale, output) = (self.model.activation, self.plan.range_scale, self.inner(width));
        if self.weights.matrices[up.matrix.0].len() == 1 {
            self.multiply(up, self.normed(), rows, scale, Epilogue::Activate(function, output))?;
            return Ok(output);
        }
        let (projected, stride) =
            (self.workspace.projected.address(), self.model.weights.matrices[up.matrix.0].rows());
        self.multiply(up, self.normed(), rows, 1.0, Epilogue::Write(projected, stride))?;
        let partners = if stride > width { projected.at::<f32>(width) } else { Address::default() };
        let activate = ActivateArgs {
            function,
            input: (projected, stride),
            partners: (partners, stride),
            scale,
            output,
            width,
        };
        self.gpu.rows.activate(&mut self.stream, rows.len(), activate)?;
        Ok(output)
    }
}
