//! Everything that a pass writes, apart from pages.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_model::architecture::{Architecture, FeedForward, Layer, Mixer, Mlp};

use crate::backend::adapters::max_target_rank;
use crate::backend::plan::MemoryPlan;
use crate::batch::Partials;
use crate::experts::Mixture;
use crate::operand::Operand;
use crate::sampling::SamplingKernel;

pub(super) struct Workspace<Memory> {
    pub hidden: Memory,
    pub normed: Memory,
    /// What a mixer's input projection gives. It also takes the output of an `up` matrix that is activated separately.
    pub projected: Memory,
    /// The input of a block's last matrix, by its width. An operand's padding must stay zero, so widths cannot share.
    pub inner: BTreeMap<usize, Memory>,
    /// The input of an act-order GPTQ matrix.
    pub reordered: Memory,
    /// A block's result, until it has been normalized.
    pub branch: Memory,
    pub per_layer_embedding: Memory,
    pub router_logits: Memory,
    pub routing: Memory,
    /// A row for each choice of an expert.
    pub expert_results: Memory,
    /// The shared expert's result, and then the mixture's.
    pub expert_sum: Memory,
    pub convolved: Memory,
    /// The delta rule's result, until it has been normalized.
    pub recalled: Memory,
    pub partials: Memory,
    pub logits: Memory,
    /// The low-rank products of adapters use it until the logits are ready, and then sampling does. With a large
    /// vocabulary sampling needs as much, so that adapters take no room of their own.
    pub scratch: Memory,
}

impl<Memory> Workspace<Memory> {
    /// Calls `allocate` with the length in bytes of each buffer. Sizing and loading share this, so the two agree.
    pub(super) fn new<E>(
        model: &Architecture,
        plan: &MemoryPlan,
        mut allocate: impl FnMut(usize) -> Result<Memory, E>,
    ) -> Result<Self, E> {
        let (shape, widths, tokens) = (model.shape, model.widths(), plan.step_tokens);
        let floats_bytes = |width: usize| tokens * width * size_of::<f32>();
        let most =
            |size: &dyn Fn(&Layer) -> Option<usize>| model.all_layers().filter_map(size).max().unwrap_or(0);
        let delta_heads =
            |layer: &Layer| if let Mixer::DeltaNet(net) = layer.mixer { Some(net.heads) } else { None };
        let active = most(&|layer| Some(layer.feed_forward.experts()?.active));
        let has_expert_sum = |layer: &Layer| match &layer.feed_forward {
            FeedForward::Dense(_) => false,
            FeedForward::Experts(experts) => {
                experts.shared.is_some() || layer.feed_forward_post_norm.is_some()
            }
            FeedForward::Parallel(_) => true,
        };
        let has_branch = |layer: &Layer| {
            layer.mixer_post_norm.or(layer.feed_forward_post_norm).is_some()
                || layer.per_layer_input.is_some()
                || matches!(layer.feed_forward, FeedForward::Parallel(_))
        };
        let hidden_rows_if = |is_used| if is_used { floats_bytes(shape.hidden_width) } else { 0 };

        let mut projected_width = widths.projected;
        for (mlp, rows) in model.all_layers().flat_map(mlps_with_rows) {
            if plan.shapes[mlp.up.matrix.0].len() > 1 {
                projected_width = projected_width.max(rows * model.weights.matrices[mlp.up.matrix.0].rows());
            }
        }
        projected_width = projected_width.max(most(&|layer| Some(layer.per_layer_input?.mlp.width)));

        let inner = inner_rows(model).into_iter();
        let inner = inner.map(|(width, rows)| {
            Ok((width, allocate(Operand::len_bytes(plan.dtype, tokens * rows, width))?))
        });
        let inner = inner.collect::<Result<_, E>>()?;
        let partials_bytes = Partials::len_bytes(&model.cache, plan.logits_rows, shape.context_tokens);
        let sampling_bytes = plan.logits_rows * SamplingKernel::scratch_bytes(widths.logits);
        let logits_bytes = plan.logits_rows * widths.logits * size_of::<f32>();
        let up_width =
            most(&|layer| Some(model.weights.matrices[layer.feed_forward.dense()?.up.matrix.0].rows()));
        let product_widths = [shape.hidden_width, widths.projected, widths.router, widths.per_layer];
        let updates_bytes = floats_bytes(product_widths.into_iter().fold(up_width, usize::max));
        let low_rank_bytes =
            floats_bytes(max_target_rank(shape.hidden_width)) + updates_bytes.max(logits_bytes);
        Ok(Self {
            hidden: allocate(floats_bytes(shape.hidden_width))?,
            normed: allocate(Operand::len_bytes(plan.dtype, tokens, shape.hidden_width))?,
            projected: allocate(floats_bytes(projected_width))?,
            inner,
            reordered: allocate(Operand::len_bytes(plan.dtype, tokens, plan.act_order_width))?,
            branch: allocate(hidden_rows_if(model.all_layers().any(has_branch)))?,
            per_layer_embedding: allocate(floats_bytes(widths.per_layer))?,
            router_logits: allocate(floats_bytes(most(&|layer| {
                Some(layer.feed_forward.experts()?.mlps.len() + 1)
            })))?,
            routing: allocate(Mixture::scratch_bytes(widths.router, tokens * active))?,
            expert_results: allocate(floats_bytes(active * shape.hidden_width))?,
            expert_sum: allocate(hidden_rows_if(model.all_layers().any(has_expert_sum)))?,
            convolved: allocate(floats_bytes(most(&|layer| Some(delta_heads(layer)?.qkv_width()))))?,
            recalled: allocate(floats_bytes(most(&|layer| Some(delta_heads(layer)?.value_width()))))?,
            partials: allocate(partials_bytes)?,
            logits: allocate(logits_bytes)?,
            scratch: allocate(sampling_bytes.max(low_rank_bytes))?,
        })
    }
}

/// A layer's MLPs, with one expert for all, each with the rows that it computes for a token.
fn mlps_with_rows(layer: &Layer) -> impl Iterator<Item = (Mlp, usize)> {
    let dense = layer.feed_forward.dense().into_iter().chain(layer.per_layer_input.map(|input| input.mlp));
    let expert = layer.feed_forward.experts().map(|experts| (experts.mlps[0], experts.active));
    dense.map(|mlp| (mlp, 1)).chain(expert)
}

/// Each width that the input of a block's last matrix has, with the most rows of that width for a token.
fn inner_rows(model: &Architecture) -> BTreeMap<usize, usize> {
    let mut widths_and_rows = BTreeSet::new();
    for layer in model.all_layers() {
        let outputs =
            layer.cross_attention.map(|cross| cross.output).into_iter().chain([layer.mixer.output()]);
        widths_and_rows.extend(outputs.map(|output| (model.weights.matrices[output.matrix.0].columns, 1)));
        widths_and_rows.extend(mlps_with_rows(layer).map(|(mlp, rows)| (mlp.width, rows)));
    }
    // They are in order, so of the entries for one width the largest comes last and stays.
    let mut most_rows = BTreeMap::new();
    most_rows.extend(widths_and_rows);
    most_rows
}
