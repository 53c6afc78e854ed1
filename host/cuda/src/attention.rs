//! Launching the kernels of `attention.cu`.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use bulkhead_kernels::{AttentionWindow, KvLayer, PAGE_TOKENS, Scoring};
use bytemuck::{Pod, Zeroable};

use crate::batch::{DeviceBatch, PageLayout, TASK_QUERIES};
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::operand::Operand;
use crate::staged::StagedStream;

const THREADS: usize = 128;
const WARP: usize = 32;

/// The dimensions of the values that one block sums.
const BLOCK_VALUES: usize = 128;

/// The kernels on tensor cores, with the smallest heads first. Of two for the same heads, the faster is first.
const FLASH_VARIANTS: [FlashVariant; 7] = [
    FlashVariant::new("attention_64", 64, 1, 4),
    FlashVariant::new("attention_128", 128, 1, 3),
    FlashVariant::new("attention_256", 256, 1, 2),
    FlashVariant::new("attention_512", 512, 1, 2),
    FlashVariant { queries: 16, ..FlashVariant::new("attention_512_lean", 512, 1, 2) },
    FlashVariant::new("attention_64_wide", 64, 2, 4),
    FlashVariant::new("attention_128_wide", 128, 2, 2),
];

/// The template arguments of `Flash`.
#[derive(Clone, Copy)]
pub(crate) struct FlashVariant {
    pub name: &'static str,
    /// The most dimensions in a head.
    pub dim: usize,
    pub key_planes: usize,
    stages: usize,
    queries: usize,
}

/// The kernels of paged attention.
pub struct AttentionKernels {
    /// The kernels on tensor cores. There are none if they have failed their start-up check.
    pub(crate) flash: Vec<(FlashVariant, Function<AttentionParameter>)>,
    merge: Function<AttentionParameter>,
    plain: Function<AttentionParameter>,
    multiprocessors: usize,
}

/// One layer's attention for all the rows of a batch.
#[derive(Clone, Copy)]
pub struct AttentionArgs {
    /// How the pages are laid out.
    pub layout: PageLayout,
    /// The keys and values that are read.
    pub layer: KvLayer,
    /// The positions that a query sees.
    pub window: AttentionWindow,
    /// How a product, with its bias, becomes a score.
    pub scoring: Scoring,
    /// Added to each product.
    pub bias: Option<DeviceBias>,
    /// An `f32` for the [sink](bulkhead_kernels::Attention::sinks) of each head, or null.
    pub sinks: Address,
    /// Whether the results are multiplied by the sigmoid of the numbers that follow the queries.
    pub is_gated: bool,
    /// Rows of `f32` that start with the queries.
    pub queries: Address,
    /// How many numbers apart those rows are.
    pub query_stride: usize,
    /// Where the results go.
    pub output: Operand,
}

/// [`bulkhead_kernels::Bias`], on a device.
#[derive(Clone, Copy, Default)]
pub struct DeviceBias {
    /// A `u32` for each distance.
    pub buckets: Address,
    /// How many distances there are.
    pub distances: usize,
    /// An `f32` for each bucket and head.
    pub weights: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AttentionParameter {
    rows: Address,
    task_list: Address,
    queries: Address,
    partials: Address,
    buckets: Address,
    bucket_weights: Address,
    sinks: Address,
    output: Operand,
    heads: PageLayout,
    query_stride: u32,
    layer: u32,
    window: u32,
    distances: u32,
    scale: f32,
    capped_scale: f32,
    growth_rate: f32,
    growth_period: u32,
    is_gated: u32,
    unused: u32,
}

impl FlashVariant {
    const fn new(name: &'static str, dim: usize, key_planes: usize, stages: usize) -> Self {
        Self { name, dim, key_planes, stages, queries: TASK_QUERIES }
    }

    fn shared_bytes(self) -> usize {
        let row_bytes = |dim: usize| 2 * dim + 16;
        let key_bytes = self.key_planes * row_bytes(self.dim);
        self.queries * key_bytes
            + self.stages * PAGE_TOKENS * (key_bytes + row_bytes(self.dim.min(BLOCK_VALUES)))
    }
}

impl AttentionKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/attention.ptx"))?;
        let mut variants = FLASH_VARIANTS.to_vec();
        variants.retain(|variant| variant.shared_bytes() <= context.shared_bytes);
        variants.dedup_by_key(|variant| (variant.dim, variant.key_planes));
        let flash = variants
            .into_iter()
            .map(|variant| Ok((variant, module.function(variant.name, THREADS, variant.shared_bytes())?)));
        Ok(Self {
            flash: flash.collect::<Result<_, Error>>()?,
            merge: module.function("attention_merge", THREADS, 0)?,
            plain: module.function("attention_plain", WARP, 0)?,
            multiprocessors: context.multiprocessors,
        })
    }

    /// Launches attention. Heads that are too large for the kernels on tensor cores go to the plain kernel.
    pub fn attend(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        attend: AttentionArgs,
    ) -> Result<(), Error> {
        let PageLayout { queries, kv, dim, key_planes } = attend.layout;
        let fits =
            |variant: &FlashVariant| dim as usize <= variant.dim && key_planes as usize == variant.key_planes;
        let Some((variant, flash)) = self.flash.iter().find(|(variant, _)| fits(variant)) else {
            return self.attend_plain(stream, batch, attend);
        };
        // A graph must launch a fixed number of blocks, so it launches about as many as run at once, and each block
        // loops over the tasks.
        let work = batch.kv(attend.layer.kind);
        let blocks = work.known_tasks.map_or(2 * self.multiprocessors, |tasks| tasks * kv as usize);
        let parameter = attend.parameter(batch);
        stream.launch(flash, [blocks, variant.dim.div_ceil(BLOCK_VALUES), 1], parameter)?;
        if work.may_be_split {
            stream.launch(&self.merge, [batch.len(), queries as usize, 1], parameter)?;
        }
        Ok(())
    }

    pub(crate) fn attend_plain(
        &self,
        stream: &mut StagedStream,
        batch: &DeviceBatch,
        attend: AttentionArgs,
    ) -> Result<(), Error> {
        let grid = [batch.len(), attend.layout.queries as usize, (attend.layout.dim as usize).div_ceil(WARP)];
        stream.launch(&self.plain, grid, attend.parameter(batch))
    }
}

impl AttentionArgs {
    fn parameter(self, batch: &DeviceBatch) -> AttentionParameter {
        let (bias, work) = (self.bias.unwrap_or_default(), batch.kv(self.layer.kind));
        let Scoring { scale, growth, soft_cap } = self.scoring;
        AttentionParameter {
            rows: work.rows,
            task_list: work.task_list,
            queries: self.queries,
            partials: batch.partials,
            buckets: bias.buckets,
            bucket_weights: bias.weights,
            sinks: self.sinks,
            output: self.output,
            heads: self.layout,
            query_stride: self.query_stride as u32,
            layer: self.layer.index as u32,
            window: match self.window {
                AttentionWindow::Causal(keys) => u32::try_from(keys).unwrap_or(u32::MAX),
                AttentionWindow::EncoderInput => 0,
            },
            distances: bias.distances as u32,
            scale: soft_cap.unwrap_or(scale) * LOG2_E,
            capped_scale: soft_cap.map_or(0.0, |cap| scale / cap),
            growth_rate: growth.map_or(0.0, |growth| growth.rate),
            growth_period: growth.map_or(0, |growth| u32::try_from(growth.period_tokens).unwrap_or(u32::MAX)),
            is_gated: self.is_gated.into(),
            unused: 0,
        }
    }
}
