//! The back end on a GPU. All its memory but the pages is allocated at load, so a pass allocates nothing.

mod pass;
mod plan;
mod weights;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bulkhead_cuda::{Buffer, Gpu, Graph, LOAD_BYTES, MAX_LOGITS};
use pass::CudaPass;
use plan::{Plan, Workspace};
use weights::Weights;

use super::{Backend, Pass};
use crate::checkpoint::{Band, Reader};
use crate::decoder::Architecture;
use crate::{Error, Footprint, LoadOptions};

/// Allows for the driver's record of one launch in a graph.
const GRAPH_LAUNCH_BYTES: usize = 8 << 10;

/// Allows for the launches of a layer, with cross-attention or with matrices in several bands.
const LAYER_LAUNCHES: usize = 16;

pub(crate) struct Cuda {
    gpu: Arc<Gpu>,
    plan: Plan,
    /// The decode step for each length of batch that has occurred, after padding.
    graphs: Mutex<HashMap<usize, Graph>>,
    weights: Weights,
    workspace: Workspace<Buffer>,
}

impl Cuda {
    /// The limits are far from any published model's sizes.
    pub(crate) fn can_run(model: &Architecture) -> bool {
        let mut widths = model.weights.matrices.iter().map(|stack| stack.columns);
        // The norm takes two numbers at a time.
        model.shape.hidden_width.is_multiple_of(2)
            && model.shape.logits_len <= MAX_LOGITS
            && widths.all(|columns| columns * size_of::<f32>() <= LOAD_BYTES)
    }

    pub(crate) fn footprint(model: &Architecture, bands: &[Vec<Band>], options: LoadOptions) -> Footprint {
        let plan = Plan::new(model, bands, options);
        let mut workspace_bytes = 0;
        let Ok(_) = plan.workspace(model, |len_bytes| {
            workspace_bytes += Buffer::resident_bytes(len_bytes);
            Ok::<(), std::convert::Infallible>(())
        });
        let graphs_bytes = plan.graph_count() * model.layers.len() * LAYER_LAUNCHES * GRAPH_LAUNCH_BYTES;
        Footprint {
            weights_bytes: Weights::resident_bytes(model, &plan, bands) as u64,
            workspace_bytes: workspace_bytes as u64,
            page_bytes: Buffer::resident_bytes(plan.page_bytes) as u64,
            // Without the sampling kernel, a row of logits is sampled on the host.
            host_bytes: (graphs_bytes + 5 * model.shape.logits_len * size_of::<f32>()) as u64,
        }
    }

    pub(crate) fn load(
        gpu: Arc<Gpu>,
        model: &Architecture,
        options: LoadOptions,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let plan = Plan::new(model, reader.bands, options);
        // It comes first, so that a load without room fails before it has read the weights.
        let workspace = plan.workspace(model, |len_bytes| gpu.zeros(len_bytes))?;
        let weights = Weights::load(&gpu, model, &plan, reader)?;
        Ok(Self { gpu, plan, graphs: Mutex::default(), weights, workspace })
    }
}

impl Backend for Cuda {
    type Page = Buffer;

    /// It starts as zeros because attention multiplies unwritten values by zero, which must not give NaN.
    fn page(&self) -> Result<Buffer, Error> {
        Ok(self.gpu.zeros(self.plan.page_bytes)?)
    }

    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [Buffer]) -> impl Pass + 'a {
        CudaPass {
            stream: self.gpu.pass_stream(),
            gpu: &self.gpu,
            model,
            plan: &self.plan,
            graphs: &self.graphs,
            weights: &self.weights,
            workspace: &self.workspace,
            pages: pages.iter().map(Buffer::address).collect(),
            batch: bulkhead_cuda::Batch::default(),
            projected_width: 0,
        }
    }
}
