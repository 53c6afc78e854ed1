//! A mixture of experts. The rows are grouped by expert, so a step reads each chosen expert once and no other.
//!
//! The experts run in the order of their indices. So the terms of a row's sum come in the same order in any batch.

use bulkhead_model::Error;
use bulkhead_model::architecture::{Experts, SharedExpert};

use crate::unfused::blocks::Blocks;
use crate::unfused::operations::Operations;
use crate::unfused::workspace::{ExpertRows, MlpRows};

/// The rows that chose one expert, each with the weight that it gives to the expert.
type Assignments = Vec<(u32, f32)>;

impl<O: Operations> Blocks<'_, O> {
    /// Sets `rows.sum` to the mixture's result for `x`. The router's logits must be in `rows` already.
    pub(super) fn mix_experts(
        &self,
        experts: &Experts,
        x: &O::Rows,
        rows: &mut ExpertRows<O::Rows>,
        mlp_rows: &mut MlpRows<O::Rows>,
    ) -> Result<(), Error> {
        let ops = self.ops;
        let logits = ops.read(&rows.router_logits)?;
        let (row_count, mut by_expert) = (logits.len() / experts.mlps.len(), route(experts, &logits));
        if let Some(scales) = experts.scales {
            for (assignments, scale) in by_expert.iter_mut().zip(&*ops.read_vector(scales)?) {
                assignments.iter_mut().for_each(|(_, weight)| *weight *= scale);
            }
        }

        ops.zeros(row_count, self.model.shape.hidden_width, &mut rows.sum)?;
        for (&mlp, assignments) in experts.mlps.iter().zip(&by_expert).filter(|(_, rows)| !rows.is_empty()) {
            ops.select(x, &Vec::from_iter(assignments.iter().map(|&(row, _)| row)), &mut rows.gathered)?;
            let activated = self.activate(&rows.gathered, mlp, mlp_rows)?;
            self.linear(activated, mlp.down, &mut rows.gathered)?;
            ops.scatter_add(&rows.gathered, assignments, &mut rows.sum)?;
        }

        let Some(SharedExpert { gate, mlp }) = experts.shared else { return Ok(()) };
        self.linear(x, gate, &mut rows.router_logits)?;
        let weights = ops
            .read(&rows.router_logits)?
            .iter()
            .map(|logit| (1.0 + (-logit).exp()).recip())
            .collect::<Vec<_>>();
        self.linear(self.activate(x, mlp, mlp_rows)?, mlp.down, &mut rows.gathered)?;
        ops.scatter_add(&rows.gathered, &Vec::from_iter((0..).zip(weights)), &mut rows.sum)
    }
}

/// Chooses each row's experts, and lists the choices by expert.
fn route(experts: &Experts, logits: &[f32]) -> Vec<Assignments> {
    let count = experts.mlps.len();
    let (mut by_expert, mut ranking) = (vec![Assignments::new(); count], Vec::with_capacity(count));
    for (row, logits) in (0..).zip(logits.chunks_exact(count)) {
        ranking.clear();
        ranking.extend(0..count);
        ranking.select_nth_unstable_by(experts.active - 1, |&a, &b| {
            logits[b].total_cmp(&logits[a]).then(a.cmp(&b))
        });
        let chosen = &ranking[..experts.active];

        let max = chosen.iter().map(|&expert| logits[expert]).fold(f32::NEG_INFINITY, f32::max);
        let exp = |&expert: &usize| (logits[expert] - max).exp();
        let sum: f32 = if experts.renormalizes { chosen } else { &ranking }.iter().map(exp).sum();
        chosen.iter().for_each(|expert| by_expert[*expert].push((row, exp(expert) / sum)));
    }
    by_expert
}
