//! The decoder's back end on a GPU. All its memory except the pages is allocated at load, so the steps of a pass
//! allocate nothing.

mod logits;
mod pass;
mod plan;
mod weights;

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_model::architecture::Architecture;
use bulkhead_model::backend::{Backend, ForwardPass, PageKind};
use bulkhead_model::{Error, Footprint, LoadOptions};
use parking_lot::Mutex;

use crate::backend::pass::CudaPass;
use crate::backend::plan::{MemoryPlan, Workspace};
use crate::backend::weights::DeviceWeights;
use crate::batch::DeviceBatch;
use crate::driver::{Buffer, Graph};
use crate::gpu::{Gpu, LOAD_STAGING_BYTES, MAX_LOGITS, TrimOnDrop};

/// Allows for the driver's record of one launch in a graph.
const GRAPH_LAUNCH_BYTES: usize = 8 << 10;

/// Allows for the launches of a layer, with cross-attention or with matrices in several submatrices.
const LAYER_LAUNCHES: usize = 16;

pub(crate) struct CudaBackend {
    gpu: Arc<Gpu>,
    plan: MemoryPlan,
    /// The CUDA graph of a decode step, for each padded batch size that has occurred.
    graphs: Mutex<HashMap<usize, Graph>>,
    weights: DeviceWeights,
    workspace: Workspace<Buffer>,
    /// This is last so that it is dropped after all the buffers.
    _trim: TrimOnDrop,
}

impl CudaBackend {
    /// Whether the model is within the kernels' limits, which are far from any published model's sizes.
    pub(crate) fn can_run(model: &Architecture) -> bool {
        let mut widths = model.weights.matrices.iter().map(|fused| fused.columns);
        // The norm takes two numbers at a time.
        model.shape.hidden_width.is_multiple_of(2)
            && model.shape.logits_len <= MAX_LOGITS
            && widths.all(|columns| columns * size_of::<f32>() <= LOAD_STAGING_BYTES)
    }

    pub(crate) fn footprint(
        model: &Architecture,
        submatrices: &[Vec<Submatrix>],
        options: LoadOptions,
    ) -> Footprint {
        let plan = MemoryPlan::new(model, submatrices, options);
        let mut workspace_bytes = 0;
        let Ok(_) = plan.workspace(model, |len_bytes| {
            workspace_bytes += Buffer::resident_bytes(len_bytes);
            Ok::<(), std::convert::Infallible>(())
        });
        let graphs_bytes = plan.graph_count() * model.layers.len() * LAYER_LAUNCHES * GRAPH_LAUNCH_BYTES;
        let weights_bytes = DeviceWeights::resident_bytes(model, &plan, submatrices);
        let page_bytes = |kind| Buffer::resident_bytes(plan.page_bytes(model, kind));
        Footprint {
            // Without the sampling kernel, a row of logits is sampled on the host.
            host_bytes: (graphs_bytes + 5 * model.shape.logits_len * size_of::<f32>()) as u64,
            ..Footprint::paged(model, weights_bytes, workspace_bytes, page_bytes)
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
        let workspace = plan.workspace(model, |len_bytes| gpu.zeros(len_bytes))?;
        let weights = DeviceWeights::load(&gpu, model, &plan, reader)?;
        Ok(Self { gpu, plan, graphs: Mutex::default(), weights, workspace, _trim })
    }
}

impl Backend for CudaBackend {
    type Page = Buffer;

    /// A page starts as zeros, because attention multiplies unwritten values by zero, which must not give NaN.
    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Buffer, Error> {
        Ok(self.gpu.zeros(self.plan.page_bytes(model, kind))?)
    }

    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [Buffer]) -> impl ForwardPass + 'a {
        CudaPass {
            stream: self.gpu.pass_stream(),
            gpu: &self.gpu,
            model,
            plan: &self.plan,
            graphs: &self.graphs,
            weights: &self.weights,
            workspace: &self.workspace,
            pages: pages.iter().map(Buffer::address).collect(),
            batch: DeviceBatch::default(),
            projected_width: 0,
        }
    }
}
