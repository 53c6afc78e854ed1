//! The steps of a pass, as launches on a GPU.

use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use bulkhead_kernels::{KvKind, Span};
use bulkhead_model::adapter::{AdapterRows, Target};
use bulkhead_model::architecture::{Conv, DeltaNet, FeedForward, PerLayerInput, Positions, ShortConv};
use bulkhead_model::backend::{AttentionParams, ForwardPass, PageKind, StoreParams};
use bulkhead_model::weights::{Linear, MatrixId, Norm, VectorId};
use bulkhead_model::{Error, LogitsBatch, LogitsRow, Token};
use parking_lot::Mutex;

use crate::attention::AttentionArgs;
use crate::backend::adapters::BatchAdapters;
use crate::backend::launcher::{Launcher, ProductRows};
use crate::backend::logits::GpuLogits;
use crate::backend::plan::page_bytes;
use crate::batch::{DeviceBatch, PageLayout, Partials};
use crate::driver::{Address, Graph};
use crate::low_rank::{LowRankInput, Segment, Segments};
use crate::product::{Epilogue, Lookup};
use crate::recurrent::{ConvArgs, ConvOutput, DeltaArgs};
use crate::rows::{DeviceHeadSteps, NormArgs, NormOutput, StoreArgs};

/// What decides the launches of a decode step.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct GraphKey {
    padded_rows: usize,
    has_adapters: bool,
}

pub(super) struct CudaPass<'a> {
    pub launcher: Launcher<'a>,
    pub graphs: &'a Mutex<HashMap<GraphKey, Graph>>,
    pub pages: Vec<Address>,
    /// The width of the rows that were last projected.
    pub projected_width: usize,
}

impl ForwardPass for CudaPass<'_> {
    fn max_logits_rows(&self) -> usize {
        self.launcher.plan.logits_rows
    }

    fn set_adapters(&mut self, adapters: &[AdapterRows<'_>]) -> Result<(), Error> {
        self.launcher.adapters = BatchAdapters::new(self.launcher.gpu, adapters)?;
        Ok(())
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
        let rows = self.launcher.plan.graph_rows(tokens.len());
        self.send_batch(spans, tokens, Some(rows))?;
        let mut graphs = self.graphs.lock();
        let key = GraphKey { padded_rows: rows, has_adapters: !self.launcher.adapters.is_empty() };
        let graph = match graphs.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.launcher.stream.begin_capture()?;
                self.launcher.is_recording = true;
                steps(self)?;
                self.launcher.is_recording = false;
                entry.insert(self.launcher.stream.end_capture()?)
            }
        };
        Ok(self.launcher.stream.replay(graph)?)
    }

    fn embed(&mut self) -> Result<(), Error> {
        let Launcher { model, workspace, .. } = self.launcher;
        let hidden = Lookup {
            output: workspace.hidden.address(),
            updates: Address::default(),
            by_position: false,
            adds: false,
            scale: model.embedding_scale,
        };
        let tokens = LowRankInput::Tokens(self.launcher.batch.rows());
        let size = [model.shape.hidden_width, model.shape.logits_len];
        let updates = self.launcher.low_rank(Target::Embedding, tokens, size)?.unwrap_or_default();
        self.look_up(model.embedding, Lookup { updates, ..hidden })?;
        if let Some(embedding) = model.per_layer_embedding {
            let (launcher, parts, sum) =
                (&mut self.launcher, embedding.parts, workspace.per_layer_embedding.address());
            // The projection reads the embedding as it was before it was scaled.
            launcher.round_hidden(model.embedding_scale.recip())?;
            let output = Epilogue::Write(sum, parts.width());
            launcher.multiply(embedding.projection, launcher.normed(), launcher.all_rows(), 1.0, output)?;
            // Each layer's part is normalized as a row of its own.
            let norm = Norm { weight: embedding.norm, bias: None };
            let norm =
                NormArgs { width: parts.dim, ..launcher.norm_args(sum, Some(norm), NormOutput::Write(sum)) };
            launcher.gpu.rows.norm(&mut launcher.stream, launcher.batch.len() * parts.count, norm)?;
            self.look_up(
                embedding.table,
                Lookup { output: sum, adds: true, scale: embedding.table_scale, ..hidden },
            )?;
        }
        let Positions::Learned(table) = model.positions else { return Ok(()) };
        self.look_up(table, Lookup { by_position: true, adds: true, scale: 1.0, ..hidden })
    }

    fn add_embedding(&mut self, table: MatrixId, ids: &[u32]) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, weights, workspace, .. } = self.launcher;
        let lookup = Lookup {
            output: workspace.hidden.address(),
            updates: Address::default(),
            by_position: false,
            adds: true,
            scale: 1.0,
        };
        let ids = DeviceBatch::of_tokens(stream, ids)?;
        Ok(gpu.matrices.look_up(stream, &weights.matrices[table.0][0].matrix, &ids, lookup)?)
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Error> {
        self.launcher.norm_hidden(norm)
    }

    fn norm_in_place(&mut self, norm: Norm) -> Result<(), Error> {
        let hidden = self.launcher.workspace.hidden.address();
        self.launcher.norm(hidden, Some(norm), NormOutput::Write(hidden))
    }

    fn project(&mut self, linear: Linear) -> Result<(), Error> {
        let launcher = &mut self.launcher;
        self.projected_width = launcher.model.weights.matrices[linear.matrix.0].rows();
        let output = Epilogue::Write(launcher.workspace.projected.address(), self.projected_width);
        launcher.multiply(linear, launcher.normed(), launcher.all_rows(), 1.0, output)
    }

    fn rope_and_store(&mut self, params: StoreParams) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, model, weights, workspace, ref batch, .. } = self.launcher;
        let store = StoreArgs {
            layout: PageLayout::new(model.cache.kv(params.layer.kind).heads),
            layer: params.layer,
            qkv: workspace.projected.address(),
            width: self.projected_width,
            queries: params.queries.map(|steps| weights.head_steps(steps)),
            keys: params.keys.map(|steps| weights.head_steps(steps)),
            values: DeviceHeadSteps { norm: weights.vector(params.value_norm), ..DeviceHeadSteps::default() },
            normalization: model.normalization,
        };
        Ok(gpu.rows.rope_and_store(stream, batch, store)?)
    }

    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error> {
        let launcher @ &mut Launcher { model, weights, workspace, .. } = &mut self.launcher;
        let heads = model.cache.kv(params.layer.kind).heads;
        let attend = AttentionArgs {
            layout: PageLayout::new(heads),
            layer: params.layer,
            window: params.window,
            scoring: params.scoring,
            bias: params.bias.map(|bias| weights.relative_bias(bias)),
            sinks: weights.vector(params.sinks),
            is_gated: params.is_gated,
            queries: workspace.projected.address(),
            query_stride: self.projected_width,
            output: launcher.inner(heads.query_width()),
        };
        Ok(launcher.gpu.attention.attend(&mut launcher.stream, &launcher.batch, attend)?)
    }

    fn delta_net(&mut self, net: &DeltaNet) -> Result<(), Error> {
        let Launcher { model, weights, workspace, .. } = self.launcher;
        self.convolve(&net.conv, ConvOutput::Plain(workspace.convolved.address()))?;
        let launcher = &mut self.launcher;
        let net = DeltaArgs {
            heads: net.heads,
            projected: workspace.projected.address(),
            convolved: workspace.convolved.address(),
            decay_rates: weights.vector(net.decay_rates),
            decay_biases: weights.vector(net.decay_biases),
            state_offset: net.state_offset,
            recalled: workspace.recalled.address(),
            normalization: model.normalization,
            norm_weights: weights.vector(net.norm),
            output: launcher.inner(net.heads.value_width()),
        };
        Ok(launcher.gpu.recurrent.delta_rule(&mut launcher.stream, &launcher.batch, net)?)
    }

    fn short_conv(&mut self, ShortConv { conv, .. }: &ShortConv) -> Result<(), Error> {
        self.convolve(conv, ConvOutput::Gated(self.launcher.inner(conv.shape.channels)))
    }

    fn add_mixed(&mut self, linear: Linear, post_norm: Option<Norm>) -> Result<(), Error> {
        let mixed = self.launcher.inner(self.launcher.model.weights.matrices[linear.matrix.0].columns);
        self.launcher.add_product(linear, mixed, 1.0, post_norm)
    }

    fn feed_forward(&mut self, block: &FeedForward, post_norm: Option<Norm>) -> Result<(), Error> {
        self.launcher.feed_forward(block, post_norm)
    }

    fn add_per_layer_input(&mut self, input: PerLayerInput) -> Result<(), Error> {
        self.launcher.add_per_layer_input(input)
    }

    fn scale_hidden(&mut self, factor: VectorId) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, model, weights, workspace, ref batch, .. } = self.launcher;
        let size = [batch.len(), model.shape.hidden_width];
        Ok(gpu.rows.scale(stream, size, workspace.hidden.address(), weights.vector(factor))?)
    }

    fn copy_state(&mut self, from_page: usize, to_page: usize) -> Result<(), Error> {
        let len_bytes = page_bytes(self.launcher.model, PageKind::State);
        Ok(self.launcher.stream.copy(self.pages[from_page], self.pages[to_page], len_bytes)?)
    }

    fn save_hidden(&mut self) -> Result<(), Error> {
        self.exchange_hidden(true)
    }

    fn restore_hidden(&mut self) -> Result<(), Error> {
        self.exchange_hidden(false)
    }

    fn read_hidden(&mut self, rows: Range<usize>) -> Result<Cow<'_, [f32]>, Error> {
        let Launcher { ref mut stream, model, workspace, .. } = self.launcher;
        let width = model.shape.hidden_width;
        let first = workspace.hidden.address().at::<f32>(rows.start * width);
        Ok(stream.download(first, rows.len() * width)?.into())
    }

    fn compute_logits(&mut self, output: Linear, selected: Option<&[u32]>) -> Result<(), Error> {
        let launcher @ &mut Launcher { gpu, model, workspace, .. } = &mut self.launcher;
        let (rows, normed) = (selected.map_or(launcher.batch.len(), <[u32]>::len), launcher.normed());
        let staged = selected.map(|rows| launcher.stream.stage(rows)).transpose()?.unwrap_or_default();
        let norm =
            launcher.norm_args(workspace.hidden.address(), Some(model.final_norm), NormOutput::Round(normed));
        gpu.rows.norm(&mut launcher.stream, rows, NormArgs { selected: staged, ..norm })?;
        if let Some(rows) = selected {
            launcher.batch.adapters = Segments::default();
            if launcher.adapters.adapts(Target::Linear(output.matrix)) {
                let list = Segment::list(&launcher.adapters.tables(rows.iter().map(|&row| row as usize)));
                launcher.batch.adapters =
                    Segments { address: launcher.stream.stage(&list)?, len: list.len() };
            }
        }
        let (logits, width) = (workspace.logits.address(), model.shape.logits_len);
        launcher.multiply(output, normed, ProductRows::First(rows), 1.0, Epilogue::Write(logits, width))?;
        let Some(cap) = model.logits_soft_cap else { return Ok(()) };
        Ok(gpu.rows.soft_cap(&mut launcher.stream, [rows, width], logits, cap)?)
    }

    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error> {
        let Launcher { ref mut stream, gpu, model, workspace, .. } = self.launcher;
        let logits = GpuLogits {
            gpu,
            stream,
            first_row: workspace.logits.address(),
            width: model.shape.logits_len,
            scratch: &workspace.scratch,
        };
        Ok(LogitsBatch::new(rows, logits))
    }

    fn finish(mut self) -> Result<(), Error> {
        Ok(self.launcher.stream.wait()?)
    }
}

impl CudaPass<'_> {
    fn send_batch(
        &mut self,
        spans: &[Span],
        tokens: &[Token],
        padded_len: Option<usize>,
    ) -> Result<(), Error> {
        let Launcher { ref mut stream, model, workspace, ref mut batch, ref adapters, .. } = self.launcher;
        let (partials, adapters) = (Partials::new(&workspace.partials), adapters.tables(0..tokens.len()));
        *batch = DeviceBatch::send(
            stream,
            &model.cache,
            partials,
            (spans, tokens),
            &self.pages,
            &adapters,
            padded_len,
        )?;
        Ok(())
    }

    fn look_up(&mut self, table: MatrixId, lookup: Lookup) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, weights, ref batch, .. } = self.launcher;
        Ok(gpu.matrices.look_up(stream, &weights.matrices[table.0][0].matrix, batch, lookup)?)
    }

    fn convolve(&mut self, conv: &Conv, output: ConvOutput) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, weights, workspace, ref batch, .. } = self.launcher;
        let conv = ConvArgs {
            shape: conv.shape,
            weights: weights.vector(conv.weights),
            bias: weights.vector(conv.bias),
            state_offset: conv.state_offset,
            input: workspace.projected.address(),
            input_stride: self.projected_width,
            output,
        };
        Ok(gpu.recurrent.convolve(stream, batch, conv)?)
    }

    fn exchange_hidden(&mut self, saves: bool) -> Result<(), Error> {
        let Launcher { ref mut stream, gpu, model, workspace, ref batch, .. } = self.launcher;
        let hidden = (workspace.hidden.address(), model.shape.hidden_width);
        Ok(gpu.rows.exchange(stream, batch, hidden, page_bytes(model, PageKind::Kv(KvKind::Full)), saves)?)
    }
}
