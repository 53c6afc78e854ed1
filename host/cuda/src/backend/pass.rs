//! The steps of a pass, as launches on a GPU.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use bulkhead_kernels::{KvKind, Span};
use bulkhead_model::architecture::{
    Architecture, DeltaNet, FeedForward, Mlp, PerLayerInput, Positions, ShortConv,
};
use bulkhead_model::backend::{AttentionParams, ForwardPass, PageKind, StoreParams};
use bulkhead_model::weights::{Linear, Norm, VectorId};
use bulkhead_model::{Error, LogitsBatch, LogitsRow, Token};
use parking_lot::Mutex;

use crate::attention::AttentionArgs;
use crate::backend::logits::GpuLogits;
use crate::backend::plan::{MemoryPlan, Workspace};
use crate::backend::weights::{DeviceWeights, PackedSubmatrix};
use crate::batch::{DeviceBatch, Partials};
use crate::driver::{Address, Buffer, Graph};
use crate::gpu::Gpu;
use crate::operand::Operand;
use crate::product::{Epilogue, ProductArgs};
use crate::rows::{NormArgs, StoreArgs};
use crate::staged::StreamGuard;

pub(super) struct CudaPass<'a> {
    pub stream: StreamGuard<'a>,
    pub gpu: &'a Arc<Gpu>,
    pub model: &'a Architecture,
    pub plan: &'a MemoryPlan,
    pub graphs: &'a Mutex<HashMap<usize, Graph>>,
    pub weights: &'a DeviceWeights,
    pub workspace: &'a Workspace<Buffer>,
    pub pages: Vec<Address>,
    /// The rows that the steps work on.
    pub batch: DeviceBatch,
    /// The width of the rows that were last projected.
    pub projected_width: usize,
}

impl ForwardPass for CudaPass<'_> {
    fn max_logits_rows(&self) -> usize {
        self.plan.logits_rows
    }

    fn set_batch(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error> {
        self.send_batch(spans, tokens, None)
    }

    fn decode_step(
        &mut self,
        spans: &[Span],
        tokens: &[Token],
        steps: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let rows = self.plan.graph_rows(tokens.len());
        self.send_batch(spans, tokens, Some(rows))?;
        let mut graphs = self.graphs.lock();
        let graph = match graphs.entry(rows) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.stream.begin_capture()?;
                steps(self)?;
                entry.insert(self.stream.end_capture()?)
            }
        };
        Ok(self.stream.replay(graph)?)
    }

    fn embed(&mut self) -> Result<(), Error> {
        let (matrices, hidden) = (&self.gpu.matrices, self.workspace.hidden.address());
        matrices.embed(
            &mut self.stream,
            &self.weights.matrices[self.model.embedding.0][0].matrix,
            &self.batch,
            hidden,
        )?;
        if let Positions::Learned(table) = self.model.positions {
            matrices.add_positions(
                &mut self.stream,
                &self.weights.matrices[table.0][0].matrix,
                &self.batch,
                hidden,
            )?;
        }
        Ok(())
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Error> {
        self.norm_rows(norm, self.batch.len(), Address::default())
    }

    fn project(&mut self, linear: Linear) -> Result<(), Error> {
        self.projected_width = self.model.weights.matrices[linear.matrix.0].rows();
        let output = Epilogue::Write(self.workspace.projected.address(), self.projected_width);
        self.multiply(linear, self.normed(), self.batch.len(), 1.0, output)
    }

    fn rope_and_store(&mut self, params: StoreParams) -> Result<(), Error> {
        let store = StoreArgs {
            layout: self.plan.layout,
            layer: params.layer.index,
            qkv: self.workspace.projected.address(),
            has_queries: self.projected_width == self.model.cache.full.heads.qkv_width(),
            head_norms: self.weights.vector(None),
            normalization: self.model.normalization,
            rope: self.weights.rope(self.model),
        };
        Ok(self.gpu.rows.rope_and_store(&mut self.stream, &self.batch, store)?)
    }

    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error> {
        let attend = AttentionArgs {
            layout: self.plan.layout,
            layer: params.layer.index,
            window: params.window,
            scale: params.scoring.scale,
            bias: params.bias.map(|bias| self.weights.relative_bias(bias)),
            queries: self.workspace.projected.address(),
            query_stride: self.projected_width,
            output: self.attended(),
        };
        Ok(self.gpu.attention.attend(&mut self.stream, &self.batch, attend)?)
    }

    fn delta_net(&mut self, _: &DeltaNet) -> Result<(), Error> {
        unimplemented!()
    }
    fn short_conv(&mut self, _: &ShortConv) -> Result<(), Error> {
        unimplemented!()
    }
    fn add_per_layer_input(&mut self, _: PerLayerInput) -> Result<(), Error> {
        unimplemented!()
    }
    fn scale_hidden(&mut self, _: VectorId) -> Result<(), Error> {
        unimplemented!()
    }
    fn copy_state(&mut self, _: usize, _: usize) -> Result<(), Error> {
        unimplemented!()
    }
    fn add_mixed(&mut self, linear: Linear, _: Option<Norm>) -> Result<(), Error> {
        self.multiply(linear, self.attended(), self.batch.len(), 1.0, self.add_to_hidden())
    }

    fn feed_forward(&mut self, block: &FeedForward, _: Option<Norm>) -> Result<(), Error> {
        let FeedForward::Dense(Mlp { up, width, down }) = *block else { unimplemented!() };
        let (function, scale) = (self.model.activation, self.plan.activation_scale);
        let activated = self.operand(&self.workspace.activated, width);
        if self.weights.matrices[up.matrix.0].len() == 1 {
            self.multiply(
                up,
                self.normed(),
                self.batch.len(),
                scale,
                Epilogue::Activate(function, activated),
            )?;
        } else {
            self.project(up)?;
            let input = (self.workspace.projected.address(), self.projected_width);
            self.gpu.rows.activate(
                &mut self.stream,
                &self.batch,
                (function, scale),
                input,
                (activated, width),
            )?;
        }
        self.multiply(down, activated, self.batch.len(), scale.recip(), self.add_to_hidden())
    }

    fn save_hidden(&mut self) -> Result<(), Error> {
        self.exchange_hidden(true)
    }

    fn restore_hidden(&mut self) -> Result<(), Error> {
        self.exchange_hidden(false)
    }

    fn compute_logits(&mut self, selected: Option<&[u32]>) -> Result<(), Error> {
        let rows = selected.map_or(self.batch.len(), <[u32]>::len);
        let selected = selected.map(|rows| self.stream.stage(rows)).transpose()?.unwrap_or_default();
        self.norm_rows(self.model.final_norm, rows, selected)?;
        let output = Epilogue::Write(self.workspace.logits.address(), self.model.shape.logits_len);
        self.multiply(self.model.output, self.normed(), rows, 1.0, output)
    }

    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error> {
        let logits = GpuLogits {
            gpu: self.gpu,
            stream: &mut self.stream,
            first_row: self.workspace.logits.address(),
            width: self.model.shape.logits_len,
            scratch: &self.workspace.sampling,
        };
        Ok(LogitsBatch::new(rows, logits))
    }

    fn finish(mut self) -> Result<(), Error> {
        Ok(self.stream.wait()?)
    }
}

impl CudaPass<'_> {
    fn send_batch(
        &mut self,
        spans: &[Span],
        tokens: &[Token],
        padded_len: Option<usize>,
    ) -> Result<(), Error> {
        let (layout, partials) =
            (self.plan.layout, Partials::new(self.plan.layout, &self.workspace.partials));
        self.batch =
            DeviceBatch::send(&mut self.stream, layout, partials, (spans, tokens), &self.pages, padded_len)?;
        Ok(())
    }

    fn operand(&self, buffer: &Buffer, width: usize) -> Operand {
        Operand::new(buffer.address(), self.plan.dtype, width)
    }

    fn normed(&self) -> Operand {
        self.operand(&self.workspace.normed, self.model.shape.hidden_width)
    }

    fn attended(&self) -> Operand {
        self.operand(
            &self.workspace.attended,
            self.model.cache.full.heads.queries * self.model.cache.full.heads.dim,
        )
    }

    fn add_to_hidden(&self) -> Epilogue {
        Epilogue::Add(self.workspace.hidden.address(), self.model.shape.hidden_width)
    }

    fn norm_rows(&mut self, norm: Norm, rows: usize, selected: Address) -> Result<(), Error> {
        let norm = NormArgs {
            normalization: self.model.normalization,
            hidden: self.workspace.hidden.address(),
            width: self.model.shape.hidden_width,
            selected,
            weight: self.weights.vector(norm.weight),
            bias: self.weights.vector(norm.bias),
            output: self.normed(),
        };
        Ok(self.gpu.rows.norm(&mut self.stream, rows, norm)?)
    }

    /// Launches a product for each submatrix, into that submatrix's columns of the output.
    fn multiply(
        &mut self,
        linear: Linear,
        input: Operand,
        tokens: usize,
        scale: f32,
        output: Epilogue,
    ) -> Result<(), Error> {
        let mut first = 0;
        for PackedSubmatrix { matrix, column_order } in &self.weights.matrices[linear.matrix.0] {
            let (shape, mut submatrix_input) = (matrix.shape(), input);
            if let Some(order) = column_order {
                submatrix_input = self.operand(&self.workspace.reordered, shape.columns);
                self.gpu.rows.reorder(
                    &mut self.stream,
                    [tokens, shape.columns],
                    order.address(),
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
            self.gpu.matrices.multiply(
                &mut self.stream,
                ProductArgs { matrix, input: submatrix_input, tokens, bias, scale, output },
            )?;
            first += shape.rows;
        }
        Ok(())
    }

    fn exchange_hidden(&mut self, saves: bool) -> Result<(), Error> {
        let hidden = (self.workspace.hidden.address(), self.model.shape.hidden_width);
        Ok(self.gpu.rows.exchange(
            &mut self.stream,
            &self.batch,
            hidden,
            self.plan.page_bytes(self.model, PageKind::Kv(KvKind::Full)),
            saves,
        )?)
    }
}
