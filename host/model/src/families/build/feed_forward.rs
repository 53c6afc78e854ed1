//! Builds a layer's feed-forward block.

use bulkhead_checkpoint::{Layout, Stack, TensorPart};

use crate::architecture::{Experts, FeedForward, Mlp, ParallelExperts, SharedExpert};
use crate::families::build::builder::Builder;
use crate::families::description::{DenseBesideExperts, Description, ExpertsDescription};
use crate::families::names::{ExpertNames, MlpNames};
use crate::weights::{Conversion, Linear, Norm};

impl Builder<'_> {
    pub(super) fn feed_forward(&mut self) -> FeedForward {
        let names = self.description.names;
        let Some(description) = self.description.layers[self.layer_index].experts else {
            return FeedForward::Dense(self.mlp(names.mlp));
        };
        let experts = self.experts(description);
        match description.dense {
            DenseBesideExperts::Absent => FeedForward::Experts(experts),
            DenseBesideExperts::SharedExpert => {
                let shared = SharedExpert {
                    gate: self.router(names.shared_expert_gate, 1),
                    mlp: self.mlp(names.shared_expert),
                };
                FeedForward::Experts(Experts { shared: Some(shared), ..experts })
            }
            DenseBesideExperts::Parallel => FeedForward::Parallel(Box::new(self.parallel(experts))),
        }
    }

    fn mlp(&mut self, names: MlpNames) -> Mlp {
        let Description { sizes, biases, is_gated, .. } = *self.description;
        let width = self.description.layers[self.layer_index].mlp_width;
        let up_rows = if is_gated { 2 * width } else { width } / names.up.len();
        let up: Vec<_> = names.up.iter().map(|module| self.part(module, up_rows)).collect();
        Mlp {
            up: self.weights.linear(&up, sizes.hidden_width, biases.mlp),
            width,
            down: self.linear(names.down, [sizes.hidden_width, width], biases.mlp),
        }
    }

    /// A router is never quantized, because it is tiny and an error in it sends a token to another expert.
    fn router(&mut self, module: &str, outputs: usize) -> Linear {
        let router =
            self.linear(module, [outputs, self.description.sizes.hidden_width], self.description.biases.mlp);
        self.weights.keep_float(router.matrix);
        router
    }

    fn experts(&mut self, description: ExpertsDescription) -> Experts {
        let ExpertsDescription { count, active, width, renormalizes, .. } = description;
        let ways = self.description.names.experts;
        let is_in_file =
            |names: &&ExpertNames| self.config.has_module(&self.name(&names.mlp.up[0].replace("{}", "0")));
        let names = ways.iter().find(is_in_file).unwrap_or(&ways[0]);
        Experts {
            router: self.router(names.router, count),
            active,
            renormalizes,
            scales: None,
            mlps: (0..count).map(|index| self.expert(names, Stack { index, len: count }, width)).collect(),
            shared: None,
        }
    }

    fn expert(&mut self, names: &ExpertNames, which: Stack, width: usize) -> Mlp {
        let (hidden_width, has_bias) = (self.description.sizes.hidden_width, self.description.biases.mlp);
        let part = |module: &str, rows, layout| TensorPart {
            name: self.name(&module.replace("{}", &which.index.to_string())),
            rows,
            layout,
            is_transposed: names.is_transposed,
            stack: (!module.contains("{}")).then_some(which),
        };
        let up_rows = 2 * width / names.mlp.up.len();
        let up: Vec<_> = names.mlp.up.iter().map(|module| part(module, up_rows, names.up_layout)).collect();
        let down = [part(names.mlp.down, hidden_width, Layout::Plain)];
        let mut linear = |parts: &[TensorPart], columns| Linear {
            matrix: self.weights.matrix(parts, names.suffixes[0], columns),
            bias: has_bias.then(|| self.weights.vector(parts, names.suffixes[1], 1, Conversion::NONE)),
        };
        Mlp { up: linear(&up, hidden_width), width, down: linear(&down, width) }
    }

    fn parallel(&mut self, experts: Experts) -> ParallelExperts {
        let Description { names, sizes, .. } = *self.description;
        let [dense_post_norm, experts_norm, experts_post_norm] =
            names.gemma4.parallel_norms.map(|module| self.norm(module));
        let router_scale = Conversion::scaled((sizes.hidden_width as f32).sqrt().recip());
        let scales = self.tensor(names.gemma4.expert_scales, experts.mlps.len(), Conversion::NONE);
        ParallelExperts {
            dense: self.mlp(names.mlp),
            dense_post_norm,
            router_norm: Norm {
                weight: self.tensor(names.gemma4.router_scale, sizes.hidden_width, router_scale),
                bias: None,
            },
            experts_norm,
            experts: Experts { scales: Some(scales), ..experts },
            experts_post_norm,
        }
    }
}
