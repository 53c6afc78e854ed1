//! The decoder's back end on a GPU. All its memory except the pages is allocated at load, so the steps of a pass
//! allocate nothing.

mod adapters;
mod feed_forward;
mod launcher;
mod logits;
mod pass;
mod plan;
mod weights;
mod workspace;

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_model::architecture::{Architecture, Experts, Layer, Mixer};
use bulkhead_model::backend::{Backend, ForwardPass, PageKind};
use bulkhead_model::weights::Linear;
use bulkhead_model::{Error, Footprint, LoadOptions};
use parking_lot::Mutex;

use crate::backend::adapters::BatchAdapters;
pub(crate) use crate::backend::adapters::DeviceAdapter;
use crate::backend::launcher::Launcher;
use crate::backend::pass::{CudaPass, GraphKey};
use crate::backend::plan::{MemoryPlan, page_bytes};
use crate::backend::weights::DeviceWeights;
use crate::backend::workspace::Workspace;
use crate::batch::DeviceBatch;
use crate::driver::{Buffer, Graph};
use crate::experts::MAX_EXPERTS;
use crate::gpu::{Gpu, LOAD_STAGING_BYTES, MAX_LOGITS, TrimOnDrop};
use crate::recurrent::MAX_KEY_DIM;

/// Allows for the driver's record of one launch in a graph.
const GRAPH_LAUNCH_BYTES: usize = 8 << 10;

/// Allows for the launches of a layer, with cross-attention or with matrices in several submatrices. Experts take as
/// many again, and so do post norms together with a per-layer input.
const LAYER_LAUNCHES: usize = 16;

/// What adapters add to those: two launches before each of four products.
const ADAPTER_LAUNCHES: usize = 8;

/// Allows for the host's records of a matrix, of which a mixture of experts has thousands.
const MATRIX_RECORD_BYTES: usize = 512;

pub(crate) struct CudaBackend {
    gpu: Arc<Gpu>,
    plan: MemoryPlan,
    /// The CUDA graph of a decode step, for each kind of batch that has occurred.
    graphs: Mutex<HashMap<GraphKey, Graph>>,
    weights: DeviceWeights,
    workspace: Workspace<Buffer>,
    /// This is last so that it is dropped after all the buffers.
    _trim: TrimOnDrop,
}

impl CudaBackend {
    /// Whether the model is within the kernels' limits, which no published model's sizes exceed.
    pub(crate) fn can_run(model: &Architecture, submatrices: &[Vec<Submatrix>]) -> bool {
        let mut widths = model.weights.matrices.iter().map(|fused| fused.columns);
        let can_run_layer = |layer: &Layer| {
            !matches!(layer.mixer, Mixer::DeltaNet(net) if net.heads.key_dim > MAX_KEY_DIM)
                && layer.feed_forward.experts().is_none_or(|experts| can_group(experts, submatrices))
        };
        // The norm takes two numbers at a time.
        model.shape.hidden_width.is_multiple_of(2)
            && model.shape.logits_len <= MAX_LOGITS
            && widths.all(|columns| columns * size_of::<f32>() <= LOAD_STAGING_BYTES)
            && model.all_layers().all(can_run_layer)
    }

    pub(crate) fn footprint(
        model: &Architecture,
        submatrices: &[Vec<Submatrix>],
        options: LoadOptions,
    ) -> Footprint {
        let plan = MemoryPlan::new(model, submatrices, options);
        let mut workspace_bytes = 0;
        let Ok(_) = Workspace::new(model, &plan, |len_bytes| {
            workspace_bytes += Buffer::resident_bytes(len_bytes);
            Ok::<(), std::convert::Infallible>(())
        });
        let launches = |layer: &Layer| {
            let extras = [layer.feed_forward.experts().is_some(), layer.feed_forward_post_norm.is_some()];
            let launches = LAYER_LAUNCHES * (1 + extras.into_iter().filter(|&has| has).count());
            // Each size of batch has a graph without adapters, and one with them.
            2 * launches + ADAPTER_LAUNCHES
        };
        let graphs_bytes =
            plan.graph_count() * model.layers.iter().map(launches).sum::<usize>() * GRAPH_LAUNCH_BYTES;
        let records_bytes = model.weights.names_bytes() + submatrices.len() * MATRIX_RECORD_BYTES;
        let weights_bytes = DeviceWeights::resident_bytes(model, &plan, submatrices);
        let resident_page_bytes = |kind| Buffer::resident_bytes(page_bytes(model, kind));
        // Without the sampling kernel, a row of logits is sampled on the host.
        let sampling_bytes = 5 * model.widths().logits * size_of::<f32>();
        // An encoder's hidden states are pooled on the host.
        let pooled_rows = if model.only_encodes() { plan.step_tokens } else { 0 };
        let pooling_bytes = pooled_rows * model.shape.hidden_width * size_of::<f32>();
        let loading_bytes = DeviceWeights::vector_scratch_bytes(model);
        Footprint {
            host_bytes: (graphs_bytes + records_bytes + sampling_bytes + pooling_bytes + loading_bytes)
                as u64,
            ..Footprint::paged(model, weights_bytes, workspace_bytes, resident_page_bytes)
        }
    }

    pub(crate) fn load(
        gpu: Arc<Gpu>,
        model: &Architecture,
        options: LoadOptions,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        // This is made first and so dropped last, which gives back what a failed load had allocated.
        let _trim = TrimOnDrop(gpu.clone());
        let plan = MemoryPlan::new(model, reader.submatrices, options);
        // The workspace is allocated first, so that a load without room fails before it has read the weights.
        let workspace = Workspace::new(model, &plan, |len_bytes| gpu.zeros(len_bytes))?;
        let weights = DeviceWeights::load(&gpu, model, &plan, reader)?;
        Ok(Self { gpu, plan, graphs: Mutex::default(), weights, workspace, _trim })
    }
}

impl Backend for CudaBackend {
    type Page = Buffer;

    /// A page starts as zeros, because attention multiplies unwritten values by zero, which must not give NaN.
    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Buffer, Error> {
        Ok(self.gpu.zeros(page_bytes(model, kind))?)
    }

    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [Buffer]) -> impl ForwardPass + 'a {
        let launcher = Launcher {
            stream: self.gpu.pass_stream(),
            gpu: &self.gpu,
            model,
            plan: &self.plan,
            weights: &self.weights,
            workspace: &self.workspace,
            batch: DeviceBatch::default(),
            adapters: BatchAdapters::default(),
            is_recording: false,
        };
        CudaPass {
            launcher,
            graphs: &self.graphs,
            pages: pages.iter().map(Buffer::address).collect(),
            projected_width: 0,
        }
    }
}

/// One launch multiplies all of a layer's experts, so they must be held alike, and read their input in the same order.
fn can_group(experts: &Experts, submatrices: &[Vec<Submatrix>]) -> bool {
    let are_alike = |a: Linear, b: Linear| {
        let layout = |submatrix: &Submatrix| (submatrix.encoding, submatrix.fused.rows());
        let [a, b] = [a, b].map(|linear| submatrices[linear.matrix.0].iter());
        a.clone().all(|submatrix| !submatrix.is_act_order) && a.map(layout).eq(b.map(layout))
    };
    let first = experts.mlps[0];
    experts.mlps.len() <= MAX_EXPERTS
        && experts.mlps.iter().all(|mlp| are_alike(mlp.up, first.up) && are_alike(mlp.down, first.down))
}
