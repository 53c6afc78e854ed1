//! Launching the kernels of `attention.cu`.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use bulkhead_kernels::{AttentionWindow, PAGE_TOKENS};
use bytemuck::{Pod, Zeroable};

use crate::batch::{DeviceBatch, PageLayout};
use crate::driver::{Address, Context, Function, Module};
use crate::error::Error;
use crate::operand::Operand;
use crate::staged::StagedStream;

const THREADS: usize = 128;
const WARP: usize = 32;

/// The dimensions of the values that one block sums.
const BLOCK_VALUES: usize = 128;

/// The kernels on tensor cores, with the smallest first.
pub(crate) const FLASH_VARIANTS: [FlashVariant; 5] = [
    FlashVariant { name: "attention_64", dim: 64, key_planes: 1, stages: 4 },
    FlashVariant { name: "attention_128", dim: 128, key_planes: 1, stages: 3 },
    FlashVariant { name: "attention_256", dim: 256, key_planes: 1, stages: 2 },
    FlashVariant { name: "attention_64_wide", dim: 64, key_planes: 2, stages: 4 },
    FlashVariant { name: "attention_128_wide", dim: 128, key_planes: 2, stages: 2 },
];

/// The template arguments of `Flash`.
#[derive(Clone, Copy)]
pub(crate) struct FlashVariant {
    pub name: &'static str,
    /// The most dimensions in a head.
    pub dim: usize,
    pub key_planes: usize,
    stages: usize,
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
    /// The layer whose keys and values are read from each page.
    pub layer: usize,
    /// The positions that a query sees.
    pub window: AttentionWindow,
    /// Multiplies a score, with its bias.
    pub scale: f32,
    /// Added to each score.
    pub bias: Option<DeviceBias>,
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
    tasks: Address,
    task_count: Address,
    queries: Address,
    partials: Address,
    buckets: Address,
    bucket_weights: Address,
    output: Operand,
    heads: PageLayout,
    query_stride: u32,
    layer: u32,
    window: u32,
    distances: u32,
    scale: f32,
    unused: u32,
}

impl FlashVariant {
    fn shared_bytes(self) -> usize {
        let row_bytes = |dim: usize| 2 * dim + 16;
        let key_bytes = self.key_planes * row_bytes(self.dim);
        64 * key_bytes + self.stages * PAGE_TOKENS * (key_bytes + row_bytes(self.dim.min(BLOCK_VALUES)))
    }
}

impl AttentionKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let module = Module::load(context, include_str!("../ptx/attention.ptx"))?;
        let flash =
            FLASH_VARIANTS.into_iter().filter(|variant| variant.shared_bytes() <= context.shared_bytes);
        let flash = flash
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
        let blocks = batch.known_tasks.map_or(2 * self.multiprocessors, |tasks| tasks * kv as usize);
        let parameter = attend.parameter(batch);
        stream.launch(flash, [blocks, variant.dim.div_ceil(BLOCK_VALUES), 1], parameter)?;
        if batch.may_be_split {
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
        let bias = self.bias.unwrap_or_default();
        AttentionParameter {
            rows: batch.rows,
            tasks: batch.tasks,
            task_count: batch.task_count,
            queries: self.queries,
            partials: batch.partials,
            buckets: bias.buckets,
            bucket_weights: bias.weights,
            output: self.output,
            heads: self.layout,
            query_stride: self.query_stride as u32,
            layer: self.layer as u32,
            window: match self.window {
                AttentionWindow::Causal(keys) => u32::try_from(keys).unwrap_or(u32::MAX),
                AttentionWindow::EncoderInput => 0,
            },
            distances: bias.distances as u32,
            scale: self.scale * LOG2_E,
            unused: 0,
        }
    }
}
