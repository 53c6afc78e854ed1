//! Writing to KV pages and attending over them, with one launch for the whole batch.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor};

use super::driver::{Address, address};
use super::launch::{WARP, narrow};
use super::{Gpu, Kernel};
use crate::{Heads, PAGE_TOKENS, Sight, Span};

// As in attention.cu.
const WARPS: usize = 4;
const WARP_HEADS: usize = 4;
const MAX_DIM: usize = 256;
const _: () = assert!(PAGE_TOKENS == WARP);

/// About as many as a large GPU runs at once. A batch with fewer has its pages split among more.
const BUSY_WARPS: usize = 2048;
const MAX_SPLITS: usize = 64;

/// Where each row of a batch stands and where its pages are, on the device. It serves every layer.
pub struct Paging {
    heads: Heads,
    layers: usize,
    rows: usize,
    /// The most pages that a row reads.
    most_pages: usize,
    /// A `Place` for each row, and then the addresses of each span's pages.
    table: Tensor,
    /// Keeps those addresses valid.
    _pages: Vec<Tensor>,
}

/// See [`crate::Attention`].
#[derive(Clone, Copy)]
pub struct Attend<'a> {
    /// Whose keys and values in each page.
    pub layer: usize,
    /// Which of them.
    pub sight: Sight,
    /// Multiplies a score, with its bias.
    pub scale: f32,
    /// See [`crate::Bias`].
    pub bias: Option<&'a RelativeBias>,
}

/// A [`crate::Bias`] on the device.
pub struct RelativeBias {
    buckets: Tensor,
    weights: Tensor,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PagingArguments {
    places: Address,
    pages: Address,
    rows: u32,
    layer: u32,
    queries: u32,
    kv: u32,
    dim: u32,
    is_wide: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoreArguments {
    paging: PagingArguments,
    x: Address,
    rotations: Address,
    x_width: u32,
    rotary: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttentionArguments {
    paging: PagingArguments,
    x: Address,
    out: Address,
    partial: Address,
    buckets: Address,
    bias: Address,
    buckets_len: u32,
    x_width: u32,
    window: u32,
    splits: u32,
    scale: f32,
    unused: u32,
}

impl Paging {
    /// A page has a row for each layer and token, with the keys and then the values. It is in `f32` if
    /// the keys are wide, and otherwise in `f16`.
    pub fn new(heads: Heads, spans: &[Span], pages: Vec<Tensor>) -> Result<Self> {
        let layers = pages[0].dim(0)? / PAGE_TOKENS;
        let addresses = pages.iter().map(|page| {
            assert_eq!(page.dims(), [layers * PAGE_TOKENS, 2 * heads.kv * heads.dim]);
            assert_eq!(page.dtype(), if heads.wide_keys { DType::F32 } else { DType::F16 });
            address(page)
        });
        let addresses = addresses.collect::<Result<Vec<_>>>()?;

        let (mut places, mut tables) = (Vec::<[u32; 4]>::new(), Vec::<Address>::new());
        for span in spans {
            let end = span.position + span.rows;
            assert!(end.max(span.input_tokens) <= span.table.len() * PAGE_TOKENS);
            places.extend(
                (span.position..end)
                    .map(|position| [position, span.input_tokens, tables.len(), 0].map(narrow)),
            );
            tables.extend(span.table.iter().map(|&page| addresses[page]));
        }
        let words = [places.as_flattened(), bytemuck::cast_slice(&tables)].concat();
        Ok(Self {
            heads,
            layers,
            rows: places.len(),
            most_pages: spans.iter().map(|span| span.table.len()).max().unwrap_or(0),
            table: Tensor::new(words, pages[0].device())?,
            _pages: pages,
        })
    }

    /// Whether [`Gpu::attend`] takes heads of this size.
    pub fn can_attend(heads: Heads) -> bool {
        heads.dim <= MAX_DIM && heads.dim.is_multiple_of(4)
    }

    /// The most that [`Gpu::attend`] allocates beside its result.
    pub fn scratch_bytes(heads: Heads, rows: usize) -> usize {
        (BUSY_WARPS * WARP_HEADS).min(rows * heads.queries * MAX_SPLITS) * (heads.dim + 2) * size_of::<f32>()
    }

    /// With the address and the width of `x`, which has a row for each of the batch.
    fn arguments(
        &self,
        layer: usize,
        x: &Tensor,
        least_width: usize,
    ) -> Result<(PagingArguments, Address, u32)> {
        let (Heads { queries, kv, dim, wide_keys }, (rows, width)) = (self.heads, x.dims2()?);
        assert!(layer < self.layers && rows == self.rows && width >= least_width && x.dtype() == DType::F32);
        let places = address(&self.table)?;
        let pages = places + (rows * size_of::<[u32; 4]>()) as Address;
        let [rows, layer, queries, kv, dim] = [rows, layer, queries, kv, dim].map(narrow);
        let paging =
            PagingArguments { places, pages, rows, layer, queries, kv, dim, is_wide: wide_keys.into() };
        Ok((paging, address(x)?, narrow(width)))
    }
}

impl RelativeBias {
    /// `weights` has a row for each bucket and a column for each head.
    pub fn new(buckets: &[u32], weights: Tensor) -> Result<Self> {
        let count = weights.dim(0)?;
        assert!(weights.dtype() == DType::F32 && buckets.iter().all(|&bucket| (bucket as usize) < count));
        Ok(Self { buckets: Tensor::new(buckets, weights.device())?, weights })
    }
}

impl Gpu {
    /// Writes to the pages the keys and values that each row of `x` ends with. If there are
    /// `rotations`, with cosines and then sines for each row, it first turns the queries and keys in place.
    pub fn store(&self, paging: &Paging, layer: usize, rotations: Option<&Tensor>, x: &Tensor) -> Result<()> {
        let heads = paging.heads;
        let (arguments, x, x_width) = paging.arguments(layer, x, 2 * heads.kv * heads.dim)?;
        let mut arguments = StoreArguments { paging: arguments, x, x_width, rotations: 0, rotary: 0 };
        if let Some(rotations) = rotations {
            let (rows, rotary) = rotations.dims2()?;
            assert!(rows == paging.rows && rotary <= heads.dim && rotations.dtype() == DType::F32);
            assert_eq!(x_width as usize, heads.qkv_width());
            (arguments.rotations, arguments.rotary) = (address(rotations)?, narrow(rotary));
        }
        // SAFETY: the shapes were checked above and in `Paging::new`, and every tensor is borrowed.
        unsafe { self.launcher()?.launch(&Kernel::Store.call("store", (paging.rows, 256), &arguments)) }
    }

    /// Attends with the queries that each row of `x` starts with.
    pub fn attend(&self, paging: &Paging, how: Attend<'_>, x: &Tensor) -> Result<Tensor> {
        let (Heads { queries, kv, dim, .. }, rows) = (paging.heads, paging.rows);
        assert!(Paging::can_attend(paging.heads) && queries.is_multiple_of(kv));
        let warps = rows * kv * (queries / kv).div_ceil(WARP_HEADS);
        let splits = (BUSY_WARPS / warps).min(paging.most_pages).clamp(1, MAX_SPLITS);
        let out = self.unwritten((rows, queries * dim), DType::F32)?;
        let partial = (splits > 1).then(|| self.unwritten((rows * queries * splits, dim + 2), DType::F32));
        let partial = partial.transpose()?;

        let (arguments, x, x_width) = paging.arguments(how.layer, x, queries * dim)?;
        let mut arguments = AttentionArguments {
            paging: arguments,
            x,
            x_width,
            out: address(&out)?,
            partial: partial.as_ref().map_or(Ok(0), address)?,
            window: match how.sight {
                Sight::Past(window) => u32::try_from(window.max(1)).unwrap_or(u32::MAX),
                Sight::Input => 0,
            },
            splits: narrow(splits),
            scale: how.scale,
            ..Zeroable::zeroed()
        };
        if let Some(RelativeBias { buckets, weights }) = how.bias {
            assert_eq!(weights.dim(1)?, queries);
            (arguments.buckets, arguments.bias) = (address(buckets)?, address(weights)?);
            arguments.buckets_len = narrow(buckets.elem_count());
        }

        let attend =
            Kernel::Attention.call("attend", ((warps * splits).div_ceil(WARPS), WARPS * WARP), &arguments);
        let merge = Kernel::Attention.call("merge", (rows * queries, dim.next_multiple_of(WARP)), &arguments);
        for launch in [attend].into_iter().chain(partial.as_ref().map(|_| merge)) {
            // SAFETY: the shapes were checked above and in `Paging::new`. `partial` is freed in the
            // stream's order, and so after the kernels.
            unsafe { self.launcher()?.launch(&launch)? };
        }
        Ok(out)
    }
}
