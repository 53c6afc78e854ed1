//! The back end on candle's tensor operations: the plain twin of `cpu`, and nothing in it is tied to a CPU.

use std::borrow::Cow;
use std::sync::Arc;

use bulkhead_kernels::{Heads, Span, map_large_allocations, trim_heap};
use candle_core::{D, Tensor};
use candle_nn::ops::{rms_norm, swiglu};
use candle_nn::rotary_emb::rope_thd;

use super::Backend;
use crate::checkpoint::Reader;
use crate::decoder::{self, Architecture, MatrixId, VectorId};
use crate::{DType, Error, Footprint, PAGE_TOKENS, Token};

/// candle's CPU device has no fast product in 16 bits, so weights are widened as they are loaded.
const COMPUTE: candle_core::DType = candle_core::DType::F32;
const KV: candle_core::DType = candle_core::DType::F16;

/// Attention takes this many pages at a time, so that its memory does not grow with the context.
const BLOCK_PAGES: usize = 8;

/// How many results of an operation's size can be resident at once: its input and output, the
/// intermediates between them, and what the allocator keeps of the ones before.
const LIVE_COPIES: usize = 6;

/// Allows for the panels that a thread's matrix product packs, and for its share of the allocator.
const THREAD_BYTES: usize = 8 << 20;

/// Allows for a tensor's header and its rounding to pages.
const TENSOR_OVERHEAD_BYTES: usize = 8 << 10;

/// A candle device, and the threads that its CPU operations run on.
pub(crate) struct Device {
    device: candle_core::Device,
    pool: rayon::ThreadPool,
}

impl Device {
    pub(crate) fn cpu(threads: usize) -> Result<Self, Error> {
        map_large_allocations();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|i| format!("compute-{i}"))
            .build();
        let pool =
            pool.map_err(|cause| Error::Internal(format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self { device: candle_core::Device::Cpu, pool })
    }

    pub(crate) fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    fn run<T: Send>(
        &self,
        f: impl FnOnce(&candle_core::Device) -> candle_core::Result<T> + Send,
    ) -> Result<T, Error> {
        self.pool
            .install(|| f(&self.device))
            .map_err(|cause| Error::Internal(format!("candle failed: {cause}")))
    }
}

pub(crate) struct Candle {
    device: Arc<Device>,
    heads: Heads,
    layers: usize,
    matrices: Vec<Tensor>,
    vectors: Vec<Tensor>,
    _trim: Trim,
}

/// A row for each layer and token, which holds the keys and then the values.
pub(crate) struct Page(Tensor, Trim);

/// Tensors live on the heap, which keeps what is freed unless it is told not to. Declare this last.
struct Trim;

impl Drop for Trim {
    fn drop(&mut self) {
        trim_heap();
    }
}

impl Candle {
    pub(crate) fn footprint(model: &Architecture, step_tokens: usize, threads: usize) -> Footprint {
        let Heads { queries, kv, dim } = model.heads;
        let size_bytes = COMPUTE.size_in_bytes();
        let matrices = model.weights.matrices.iter().map(|stack| stack.rows() * stack.columns * size_bytes);
        let weights_bytes = matrices.map(|bytes| bytes + TENSOR_OVERHEAD_BYTES).sum::<usize>()
            + model.weights.vectors_bytes();
        let block_bytes = BLOCK_PAGES * PAGE_TOKENS * (queries * step_tokens + 2 * kv * dim) * size_bytes;
        let live_bytes = LIVE_COPIES * (decoder::workspace_bytes(model, step_tokens) + block_bytes);
        let page_bytes = model.layers.len() * PAGE_TOKENS * 2 * kv * dim * KV.size_in_bytes();
        Footprint {
            weights_bytes: weights_bytes as u64,
            workspace_bytes: (live_bytes + threads * THREAD_BYTES) as u64,
            page_bytes: (page_bytes + TENSOR_OVERHEAD_BYTES) as u64,
        }
    }

    pub(crate) fn load(
        device: Arc<Device>,
        model: &Architecture,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let upload = |numbers: Vec<f32>, shape: &[usize]| {
            Tensor::from_vec(numbers, shape, &device.device)
                .map_err(|cause| Error::Internal(format!("candle failed: {cause}")))
        };
        let mut matrices = Vec::new();
        for stack in &model.weights.matrices {
            let (mut numbers, len) = (Vec::new(), stack.rows() * stack.columns);
            numbers.try_reserve_exact(len).map_err(|cause| Error::no_memory(cause.into()))?;
            numbers.resize(len, 0.0);
            let widen = |_: &_, rows: &[u8], out: &mut [u8]| reader.dtype.convert(rows, DType::F32, out);
            reader.fill(vec![(stack, bytemuck::cast_slice_mut(&mut numbers))], DType::F32, widen)?;
            matrices.push(upload(numbers, &[stack.rows(), stack.columns])?);
        }
        let vectors = reader.vectors(&model.weights)?.into_iter().map(|numbers| {
            let len = numbers.len();
            upload(numbers, &[len])
        });
        let vectors = vectors.collect::<Result<_, _>>()?;
        Ok(Self { device, heads: model.heads, layers: model.layers.len(), matrices, vectors, _trim: Trim })
    }

    fn set(
        &self,
        out: &mut Tensor,
        f: impl FnOnce(&Tensor) -> candle_core::Result<Tensor> + Send,
    ) -> Result<(), Error> {
        *out = self.device.run(|_| f(out))?;
        Ok(())
    }

    fn write_pages(
        &self,
        keys_values: &Tensor,
        layer: usize,
        span: &Span,
        pages: &[Page],
    ) -> candle_core::Result<()> {
        let largest = half::f16::MAX.to_f32();
        let keys_values = keys_values.clamp(-largest, largest)?.to_dtype(KV)?;
        let mut row = 0;
        while row < span.rows {
            let (page, offset) = ((span.position + row) / PAGE_TOKENS, (span.position + row) % PAGE_TOKENS);
            let rows = (PAGE_TOKENS - offset).min(span.rows - row);
            pages[span.table[page]].0.slice_set(
                &keys_values.narrow(0, row, rows)?,
                0,
                layer * PAGE_TOKENS + offset,
            )?;
            row += rows;
        }
        Ok(())
    }

    /// Attention for one span, with a running softmax over blocks of pages.
    fn attend_span(
        &self,
        q: &Tensor,
        layer: usize,
        span: &Span,
        pages: &[Page],
    ) -> candle_core::Result<Tensor> {
        let (Heads { queries, kv, dim }, device) = (self.heads, q.device());
        // The heads that share a KV head become more rows of its one product.
        let shape = (kv, queries / kv * span.rows, dim);
        let q =
            (q.reshape((span.rows, queries, dim))?.transpose(0, 1)?.reshape(shape)? / (dim as f64).sqrt())?;
        let end = span.position + span.rows;
        let positions =
            Tensor::arange(span.position as u32, end as u32, device)?.repeat(queries / kv)?.unsqueeze(1)?;

        let mut out = q.zeros_like()?;
        let mut sum = out.sum_keepdim(D::Minus1)?;
        let mut max = (&sum + f64::from(f32::MIN))?;
        for (block, table) in span.table.chunks(BLOCK_PAGES).enumerate() {
            let start = block * BLOCK_PAGES * PAGE_TOKENS;
            let tokens = (table.len() * PAGE_TOKENS).min(end - start);
            let parts = table.iter().map(|&page| pages[page].0.narrow(0, layer * PAGE_TOKENS, PAGE_TOKENS));
            let held = Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?.narrow(0, 0, tokens)?;
            let held =
                held.to_dtype(COMPUTE)?.reshape((tokens, 2 * kv, dim))?.transpose(0, 1)?.contiguous()?;

            let is_future = Tensor::arange(start as u32, (start + tokens) as u32, device)?
                .unsqueeze(0)?
                .broadcast_gt(&positions)?;
            let mask = (is_future.to_dtype(COMPUTE)? * f64::from(f32::MIN))?;
            let scores = q.matmul(&held.narrow(0, 0, kv)?.t()?)?.broadcast_add(&mask)?;
            let new_max = scores.max_keepdim(D::Minus1)?.maximum(&max)?;
            let weights = scores.broadcast_sub(&new_max)?.exp()?;
            let correction = (max - &new_max)?.exp()?;
            sum = ((sum * &correction)? + weights.sum_keepdim(D::Minus1)?)?;
            out = (out.broadcast_mul(&correction)? + weights.matmul(&held.narrow(0, kv, kv)?)?)?;
            max = new_max;
        }
        out.broadcast_div(&sum)?
            .reshape((queries, span.rows, dim))?
            .transpose(0, 1)?
            .reshape((span.rows, queries * dim))
    }
}

impl Backend for Candle {
    type Rows = Tensor;
    type Page = Page;

    fn rows(&self, _: usize, width: usize) -> Result<Tensor, Error> {
        self.device.run(|device| Tensor::zeros((0, width), COMPUTE, device))
    }

    fn page(&self) -> Result<Page, Error> {
        let shape = (self.layers * PAGE_TOKENS, 2 * self.heads.kv * self.heads.dim);
        self.device.run(|device| Ok(Page(Tensor::zeros(shape, KV, device)?, Trim)))
    }

    fn begin_pass(&self) -> impl Sized {}

    fn write(&self, numbers: &[f32], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |old| Tensor::from_slice(numbers, ((), old.dim(1)?), old.device()))
    }

    fn read<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, [f32]>, Error> {
        self.device.run(|_| x.flatten_all()?.to_vec1()).map(Cow::Owned)
    }

    fn select(&self, x: &Tensor, rows: &[u32], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.index_select(&Tensor::new(rows, x.device())?, 0))
    }

    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Tensor) -> Result<(), Error> {
        self.select(&self.matrices[table.0], tokens, out)
    }

    fn rms_norm(&self, x: &Tensor, weight: VectorId, epsilon: f32, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| rms_norm(x, &self.vectors[weight.0], epsilon))
    }

    fn linear(&self, x: &Tensor, w: MatrixId, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.matmul(&self.matrices[w.0].t()?))
    }

    fn add_linear(&self, x: &Tensor, w: MatrixId, sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| sum + x.matmul(&self.matrices[w.0].t()?)?)
    }

    fn swiglu(&self, gate_up: &Tensor, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| swiglu(gate_up))
    }

    fn rope(&self, rotations: &Tensor, qkv: &mut Tensor) -> Result<(), Error> {
        let Heads { queries, kv, dim } = self.heads;
        self.set(qkv, |qkv| {
            let half = |i| rotations.narrow(1, i * dim / 2, dim / 2)?.contiguous();
            let heads = qkv.reshape((1, (), queries + 2 * kv, dim))?;
            let rotated = rope_thd(&heads.narrow(2, 0, queries + kv)?.contiguous()?, &half(0)?, &half(1)?)?;
            Tensor::cat(&[rotated, heads.narrow(2, queries + kv, kv)?], 2)?.reshape(qkv.shape())
        })
    }

    fn attend(
        &self,
        qkv: &Tensor,
        layer: usize,
        spans: &[Span],
        pages: &mut [Page],
        out: &mut Tensor,
    ) -> Result<(), Error> {
        let Heads { queries, kv, dim } = self.heads;
        self.set(out, |_| {
            let (mut q, mut row) = (Vec::new(), 0);
            for span in spans {
                let rows = qkv.narrow(0, row, span.rows)?;
                self.write_pages(&rows.narrow(1, queries * dim, 2 * kv * dim)?, layer, span, pages)?;
                q.push(rows.narrow(1, 0, queries * dim)?);
                row += span.rows;
            }
            let parts = q.iter().zip(spans).map(|(q, span)| self.attend_span(q, layer, span, pages));
            Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)
        })
    }
}
