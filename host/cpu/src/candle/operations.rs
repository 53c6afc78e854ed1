//! The operations of a forward pass, on candle's tensors.

use std::borrow::Cow;
use std::sync::Arc;

use bulkhead_checkpoint::Reader;
use bulkhead_kernels::{Activation, Heads, Normalization, Span};
use bulkhead_model::architecture::Architecture;
use bulkhead_model::backend::{AttentionParams, PageKind};
use bulkhead_model::weights::{MatrixId, VectorId};
use bulkhead_model::{Error, PAGE_TOKENS, Token};
use candle_core::{D, Tensor};
use candle_nn::ops::rms_norm;
use candle_nn::rotary_emb::rope_thd;

use crate::candle::pages::{COMPUTE_DTYPE, Page, PagedAttention, kv_dtype, page_runs, store_spans};
use crate::candle::threads::{CandleThreads, TrimHeapOnDrop};
use crate::unfused::operations::Operations;

pub(crate) struct CandleOps {
    threads: Arc<CandleThreads>,
    heads: Heads,
    layers: usize,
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
            heads: model.shape.heads,
            layers: model.layers.len(),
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

impl Operations for CandleOps {
    type Rows = Tensor;
    type Page = Page;

    /// Each operation allocates its result, so this is a placeholder.
    fn allocate_rows(&self, _: usize, _: usize) -> Result<Tensor, Error> {
        self.threads.run(|device| Tensor::zeros(1, COMPUTE_DTYPE, device))
    }

    fn allocate_page(&self, kind: PageKind) -> Result<Page, Error> {
        let shape = (self.layers * PAGE_TOKENS, 2 * self.heads.kv * self.heads.dim);
        self.threads.run(|device| {
            let hidden_states = (kind == PageKind::Encoder)
                .then(|| Tensor::zeros((PAGE_TOKENS, self.hidden_width), COMPUTE_DTYPE, device));
            Ok(Page {
                keys_values: Tensor::zeros(shape, kv_dtype(self.heads), device)?,
                hidden_states: hidden_states.transpose()?,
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

    fn select(&self, x: &Tensor, rows: &[u32], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.index_select(&Tensor::new(rows, x.device())?, 0))
    }

    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |old| self.matrices[table.0].index_select(&Tensor::new(tokens, old.device())?, 0))
    }

    fn add(&self, x: &Tensor, sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| sum.broadcast_add(x))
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
        weights: VectorId,
        qkv: &mut Tensor,
    ) -> Result<(), Error> {
        let (Heads { queries, kv, dim, .. }, weights) = (self.heads, &self.vectors[weights.0]);
        self.set(qkv, |qkv| {
            let heads = qkv.reshape(((), queries + 2 * kv, dim))?;
            let q = normalize(normalization, &heads.narrow(1, 0, queries)?, &weights.narrow(0, 0, dim)?)?;
            let k = normalize(normalization, &heads.narrow(1, queries, kv)?, &weights.narrow(0, dim, dim)?)?;
            Tensor::cat(&[q, k, heads.narrow(1, queries + kv, kv)?], 1)?.reshape(qkv.shape())
        })
    }

    fn linear(&self, x: &Tensor, matrix: MatrixId, out: &mut Tensor) -> Result<(), Error> {
        self.set(out, |_| x.contiguous()?.matmul(&self.matrices[matrix.0].t()?))
    }

    fn add_linear(&self, x: &Tensor, matrix: MatrixId, sum: &mut Tensor) -> Result<(), Error> {
        self.set(sum, |sum| sum + x.contiguous()?.matmul(&self.matrices[matrix.0].t()?)?)
    }

    fn activate(
        &self,
        function: Activation,
        x: &Tensor,
        width: usize,
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| {
            let gates = x.narrow(1, 0, width)?;
            let activated = match function {
                Activation::Silu => gates.silu(),
                Activation::Gelu => gates.gelu_erf(),
                Activation::GeluTanh => gates.gelu(),
                Activation::Relu => gates.relu(),
            };
            if x.dim(1)? > width { activated? * x.narrow(1, width, width)? } else { activated }
        })
    }

    fn rope(&self, rotations: &Tensor, qkv: &mut Tensor) -> Result<(), Error> {
        let Heads { queries, kv, dim, .. } = self.heads;
        self.set(qkv, |qkv| {
            let width = rotations.dim(1)?;
            let half = |i| rotations.narrow(1, i * width / 2, width / 2)?.contiguous();
            let heads = qkv.reshape((1, (), queries + 2 * kv, dim))?;
            let qk = heads.narrow(2, 0, queries + kv)?;
            let mut rotated = rope_thd(&qk.narrow(3, 0, width)?.contiguous()?, &half(0)?, &half(1)?)?;
            if width < dim {
                rotated = Tensor::cat(&[rotated, qk.narrow(3, width, dim - width)?], 3)?;
            }
            Tensor::cat(&[rotated, heads.narrow(2, queries + kv, kv)?], 2)?.reshape(qkv.shape())
        })
    }

    fn store(&self, x: &Tensor, layer: usize, spans: &[Span], pages: &mut [Page]) -> Result<(), Error> {
        self.threads.run(|_| store_spans(self.heads, x, layer, spans, pages))
    }

    fn attend(
        &self,
        params: AttentionParams<'_>,
        x: &Tensor,
        spans: &[Span],
        pages: &[Page],
        out: &mut Tensor,
    ) -> Result<(), Error> {
        self.set(out, |_| {
            PagedAttention { heads: self.heads, vectors: &self.vectors }.attend_spans(params, x, spans, pages)
        })
    }

    fn save_hidden(&self, hidden: &Tensor, span: &Span, pages: &mut [Page]) -> Result<(), Error> {
        self.threads.run(|_| {
            page_runs(span, pages).try_for_each(|(page, offset, rows)| {
                page.hidden_states().slice_set(&hidden.narrow(0, rows.start, rows.len())?, 0, offset)
            })
        })
    }

    fn restore_hidden(&self, span: &Span, pages: &[Page], hidden: &mut Tensor) -> Result<(), Error> {
        self.set(hidden, |_| {
            let parts = page_runs(span, pages)
                .map(|(page, offset, rows)| page.hidden_states().narrow(0, offset, rows.len()));
            // Of a single part, `cat` would give a view of the page.
            Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?.force_contiguous()
        })
    }
}
