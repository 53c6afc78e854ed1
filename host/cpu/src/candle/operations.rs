//! The operations of a forward pass, on candle's tensors.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bulkhead_checkpoint::Reader;
use bulkhead_kernels::{Activation, HeadColumns, Heads, KvKind, KvLayer, Normalization, Span};
use bulkhead_model::architecture::{Architecture, Conv, DeltaNet, KvLayout};
use bulkhead_model::backend::{AttentionParams, PageKind};
use bulkhead_model::weights::{MatrixId, VectorId};
use bulkhead_model::{Error, PAGE_TOKENS, Token};
use candle_core::{D, Tensor};
use candle_nn::ops::{rms_norm, sigmoid};
use candle_nn::rotary_emb::rope_thd;

use crate::candle::adapter::{self, CandleAdapter};
use crate::candle::pages::{COMPUTE_DTYPE, Page, PagedAttention, kv_dtype, page_runs, soft_cap, store_spans};
use crate::candle::recurrent;
use crate::candle::threads::{CandleThreads, TrimHeapOnDrop};
use crate::unfused::adapters::{AdapterInput, RowUpdate};
use crate::unfused::operations::Operations;

pub(crate) struct CandleOps {
    threads: Arc<CandleThreads>,
    hidden_width: usize,
    matrices: Vec<Tensor>,
    vectors: Vec<Tensor>,
    _trim: TrimHeapOnDrop,
}

impl CandleOps {
    pub(crate) fn load(
        threads: Arc<CandleThreads>,
        model: &Architecture,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let _trim = TrimHeapOnDrop;
        let vectors = model.weights.read_vectors(reader)?.into_iter().map(|numbers| threads.vector(numbers));
        let matrices = reader.submatrices.iter().map(|submatrices| threads.read_matrix(submatrices, reader));
        Ok(Self {
            hidden_width: model.shape.hidden_width,
            vectors: vectors.collect::<Result<_, _>>()?,
            matrices: matrices.collect::<Result<_, _>>()?,
            threads,
            _trim,
        })
    }

    fn set(
        &self,
        out: &mut Tensor,
        f: impl FnOnce(&Tensor) -> candle_core::Result<Tensor> + Send,
    ) -> Result<(), Error> {
        *out = self.threads.run(|_| f(out))?;
        Ok(())
    }
}

fn normalize(normalization: Normalization, x: &Tensor, weight: &Tensor) -> candle_core::Result<Tensor> {
    let x = if normalization.subtracts_mean {
        x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?
    } else {
        x.contiguous()?
    };
    rms_norm(&x, weight, normalization.epsilon)
}

fn apply(function: Activation, x: &Tensor) -> candle_core::Result<Tensor> {
    match function {
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::Relu => x.relu(),
        Activation::Sigmoid => sigmoid(x),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = x.minimum(limit)?;
            sigmoid(&(&x * f64::from(alpha))?)? * x
        }
    }
}

/// Replaces some columns of `x` by what `f` makes of them.
fn map_columns(
    x: &Tensor,
    columns: Range<usize>,
    f: impl FnOnce(Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let (rows, width) = x.dims2()?;
    let mapped = f(x.narrow(1, columns.start, columns.len())?)?.reshape((rows, columns.len()))?;
    let parts = [x.narrow(1, 0, columns.start)?, mapped, x.narrow(1, columns.end, width - columns.end)?];
    Tensor::cat(&Vec::from_iter(parts.into_iter().filter(|part| part.elem_count() > 0)), 1)
}

impl Operations for CandleOps {
    type Rows = Tensor;
    type Page = Page;
    type Adapter = CandleAdapter;

    /// Each operation allocates its result, so this is a placeholder.
    fn allocate_rows(&self, _: usize, _: usize) -> Result<Tensor, Error> {
        self.threads.run(|device| Tensor::zeros(1, COMPUTE_DTYPE, device))
    }

    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Page, Error> {
        let KvLayout { heads, layers } = kind.kv(model);
        self.threads.run(|device| {
            Ok(Page {
                keys_values: Tensor::zeros(
                    (layers * PAGE_TOKENS, 2 * heads.kv * heads.dim),
                    kv_dtype(heads),
                    device,
                )?,
                floats: Tensor::zeros(kind.floats_len(model), COMPUTE_DTYPE, device)?,
                _trim: TrimHeapOnDrop,
            })
        })
    }

    fn write(&self, numbers: &[f32], width: usize, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |old| Tensor::from_slice(numbers, ((), width), old.device()))
    }

    fn read<'a>(&self, x: &'a Tensor) -> Result<Cow<'a, [f32]>, Error> {
        self.threads.run(|_| x.flatten_all()?.to_vec1()).map(Cow::Owned)
    }

    fn read_vector(&self, vector: VectorId) -> Result<Cow<'_, [f32]>, Error> {
        self.read(&self.vectors[vector.0])
    }

    fn zeros(&self, rows: usize, width: usize, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |old| Tensor::zeros((rows, width), COMPUTE_DTYPE, old.device()))
    }

    fn columns(&self, x: &Tensor, columns: Range<usize>, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.narrow(1, columns.start, columns.len()))
    }

    fn select(&self, x: &Tensor, rows: &[u32], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.contiguous()?.index_select(&Tensor::new(rows, x.device())?, 0))
    }

    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |old| self.matrices[table.0].index_select(&Tensor::new(tokens, old.device())?, 0))
    }

    fn add(&self, x: &Tensor, sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| sum.broadcast_add(x))
    }

    fn scatter_add(&self, x: &Tensor, targets: &[(u32, f32)], sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| {
            let (rows, weights): (Vec<_>, Vec<_>) = targets.iter().copied().unzip();
            let weighted = x.broadcast_mul(&Tensor::new(weights, x.device())?.unsqueeze(1)?)?;
            sum.index_add(&Tensor::new(rows, x.device())?, &weighted, 0)
        })
    }

    fn scale(&self, factor: f32, x: &mut Tensor) -> Result<(), Error> {
        self.set(x, |x| x * f64::from(factor))
    }

    fn gate(
        &self,
        function: Option<Activation>,
        gates: &Tensor,
        start: usize,
        x: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(x, |x| {
            let gates = gates.narrow(1, start, x.dim(1)?)?;
            x * function.map_or_else(|| Ok(gates.clone()), |function| apply(function, &gates))?
        })
    }

    fn soft_cap(&self, cap: f32, x: &mut Tensor) -> Result<(), Error> {
        self.set(x, |x| soft_cap(cap, x))
    }

    fn add_bias(&self, bias: VectorId, sum: &mut Tensor) -> Result<(), Error> {
        self.add(&self.vectors[bias.0], sum)
    }

    fn norm(
        &self,
        normalization: Normalization,
        x: &Tensor,
        weight: VectorId,
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| normalize(normalization, x, &self.vectors[weight.0]))
    }

    fn norm_heads(
        &self,
        normalization: Normalization,
        heads: HeadColumns,
        weight: VectorId,
        x: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(x, |x| {
            map_columns(x, heads.start..heads.start + heads.width(), |x| {
                normalize(normalization, &x.reshape(((), heads.dim))?, &self.vectors[weight.0])
            })
        })
    }

    fn linear(&self, x: &Tensor, matrix: MatrixId, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.contiguous()?.matmul(&self.matrices[matrix.0].t()?))
    }

    fn add_linear(&self, x: &Tensor, matrix: MatrixId, sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| sum + x.contiguous()?.matmul(&self.matrices[matrix.0].t()?)?)
    }

    fn add_updates(
        &self,
        x: AdapterInput<'_, Tensor>,
        updates: &[RowUpdate<'_, CandleAdapter>],
        sum: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(sum, |sum| adapter::add_updates(x, updates, sum))
    }

    fn activate(
        &self,
        function: Activation,
        x: &Tensor,
        width: usize,
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| {
            let activated = apply(function, &x.narrow(1, 0, width)?)?;
            if x.dim(1)? == width {
                return Ok(activated);
            }
            let up = x.narrow(1, width, width)?;
            match function {
                Activation::ClampedSwiglu { limit, .. } => activated * (up.clamp(-limit, limit)? + 1.0)?,
                _ => activated * up,
            }
        })
    }

    fn rope(&self, heads: HeadColumns, rotations: &Tensor, x: &mut Tensor) -> Result<(), Error> {
        self.set(x, |x| {
            let width = rotations.dim(1)?;
            let half = |i| rotations.narrow(1, i * width / 2, width / 2)?.contiguous();
            map_columns(x, heads.start..heads.start + heads.width(), |x| {
                map_columns(&x.reshape(((), heads.dim))?, 0..width, |x| {
                    rope_thd(&x.contiguous()?.reshape((1, (), heads.count, width))?, &half(0)?, &half(1)?)
                })
            })
        })
    }

    fn store(
        &self,
        heads: Heads,
        x: &Tensor,
        layer: KvLayer,
        spans: &[Span],
        pages: &mut [Page],
    ) -> Result<(), Error> {
        self.threads.run(|_| store_spans(heads, x, layer, spans, pages))
    }

    fn attend(
        &self,
        heads: Heads,
        params: AttentionParams<'_>,
        x: &Tensor,
        spans: &[Span],
        pages: &[Page],
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| {
            PagedAttention { heads, vectors: &self.vectors }.attend_spans(params, x, spans, pages)
        })
    }

    fn convolve(&self, conv: &Conv, spans: &[Span], pages: &mut [Page], x: &mut Tensor) -> Result<(), Error> {
        self.set(x, |x| {
            map_columns(x, 0..conv.shape.channels, |x| {
                let sum = recurrent::convolve(conv, &self.vectors, &x, spans, pages)?;
                conv.shape.activation.map_or_else(|| Ok(sum.clone()), |function| apply(function, &sum))
            })
        })
    }

    fn delta_rule(
        &self,
        net: &DeltaNet,
        x: &Tensor,
        spans: &[Span],
        pages: &mut [Page],
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| recurrent::delta_rule(net, &self.vectors, x, spans, pages))
    }

    fn copy_state(&self, from: &Page, to: &mut Page) -> Result<(), Error> {
        self.set(&mut to.floats, |_| from.floats.copy())
    }

    fn save_hidden(&self, hidden: &Tensor, span: &Span, pages: &mut [Page]) -> Result<(), Error> {
        self.threads.run(|_| {
            page_runs(span, KvKind::Full, pages).try_for_each(|(page, offset, rows)| {
                let rows = hidden.narrow(0, rows.start, rows.len())?.flatten_all()?;
                page.floats.slice_set(&rows, 0, offset * self.hidden_width)
            })
        })
    }

    fn restore_hidden(&self, span: &Span, pages: &[Page], hidden: &mut Tensor) -> Result<(), Error> {
        self.set(hidden, |_| {
            let parts = page_runs(span, KvKind::Full, pages).map(|(page, offset, rows)| {
                page.floats.reshape((PAGE_TOKENS, ()))?.narrow(0, offset, rows.len())
            });
            // Of a single part, `cat` would give a view of the page.
            Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?.force_contiguous()
        })
    }
}
