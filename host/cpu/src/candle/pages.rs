//! Pages as tensors, and the tensor operations that write them and attend over them.

use std::ops::Range;

use bulkhead_kernels::{Bias, Heads, KvKind, KvLayer, Span};
use bulkhead_model::PAGE_TOKENS;
use bulkhead_model::backend::AttentionParams;
use candle_core::{D, DType, Result, Tensor};

use crate::candle::threads::TrimHeapOnDrop;

/// Rows are in this type between products, whatever the weights are in.
pub(super) const COMPUTE_DTYPE: DType = DType::F32;

/// Attention takes this many pages at a time, so that its memory does not grow with the context.
pub(super) const BLOCK_PAGES: usize = 8;

const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;

pub(crate) struct Page {
    /// A row for each layer and token, which holds the keys and then the values.
    pub(super) keys_values: Tensor,
    /// In a page of an encoder's state slot, the hidden state of each token. In a state page, the state.
    pub(super) floats: Tensor,
    pub(super) _trim: TrimHeapOnDrop,
}

/// A page is one tensor, so keys and values both have the wider of their types.
pub(super) fn kv_dtype(heads: Heads) -> DType {
    if heads.f32_keys || heads.f32_values { COMPUTE_DTYPE } else { DType::F16 }
}

/// Each span with its rows of `x`.
pub(super) fn by_span<'a>(x: &Tensor, spans: &'a [Span]) -> Result<Vec<(&'a Span, Tensor)>> {
    let mut end = 0;
    let rows = spans.iter().map(|span| {
        end += span.rows;
        Ok((span, x.narrow(0, end - span.rows, span.rows)?))
    });
    rows.collect()
}

/// Cuts a span where its pages end. Each item has a page, the offset of the first token in that page, and the rows
/// of the span that lie there.
pub(super) fn page_runs<'a>(
    span: &'a Span,
    kind: KvKind,
    pages: &'a [Page],
) -> impl Iterator<Item = (&'a Page, usize, Range<usize>)> {
    let end = span.position + span.rows;
    (span.position / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)).map(move |index| {
        let positions = span.position.max(index * PAGE_TOKENS)..end.min((index + 1) * PAGE_TOKENS);
        let rows = positions.start - span.position..positions.end - span.position;
        (&pages[span.table(kind)[index]], positions.start % PAGE_TOKENS, rows)
    })
}

pub(super) fn store_spans(
    heads: Heads,
    x: &Tensor,
    layer: KvLayer,
    spans: &[Span],
    pages: &[Page],
) -> Result<()> {
    let (width, largest) = (2 * heads.kv * heads.dim, half::f16::MAX.to_f32());
    let keys_values =
        x.narrow(1, x.dim(1)? - width, width)?.clamp(-largest, largest)?.to_dtype(kv_dtype(heads))?;
    for (span, keys_values) in by_span(&keys_values, spans)? {
        for (page, offset, rows) in page_runs(span, layer.kind, pages) {
            let piece = keys_values.narrow(0, rows.start, rows.len())?;
            page.keys_values.slice_set(&piece, 0, layer.index * PAGE_TOKENS + offset)?;
        }
    }
    Ok(())
}

pub(super) fn soft_cap(cap: f32, x: &Tensor) -> Result<Tensor> {
    (x / f64::from(cap))?.tanh()? * f64::from(cap)
}

/// What attention needs of a model.
pub(super) struct PagedAttention<'a> {
    pub heads: Heads,
    pub vectors: &'a [Tensor],
}

impl PagedAttention<'_> {
    pub(super) fn attend_spans(
        &self,
        params: AttentionParams<'_>,
        x: &Tensor,
        spans: &[Span],
        pages: &[Page],
    ) -> Result<Tensor> {
        let queries = by_span(&x.narrow(1, 0, self.heads.queries * self.heads.dim)?, spans)?;
        let parts = queries.iter().map(|(span, q)| self.attend_span(params, q, span, pages));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
    }

    /// Attention for one span, with a running softmax over blocks of pages.
    fn attend_span(
        &self,
        params: AttentionParams<'_>,
        q: &Tensor,
        span: &Span,
        pages: &[Page],
    ) -> Result<Tensor> {
        let Heads { queries, kv, dim, .. } = self.heads;
        // The query heads that share a KV head are stacked as rows of one product with that head's keys.
        let q = q.reshape((span.rows, queries, dim))?.transpose(0, 1)?.reshape((kv, (), dim))?;
        let first = params.window.keys(span, span.position).start / PAGE_TOKENS * PAGE_TOKENS;
        let end = params.window.keys(span, span.position + span.rows - 1).end;

        let mut out = q.zeros_like()?;
        let mut sum = out.sum_keepdim(D::Minus1)?;
        let mut max = (&sum + f64::from(f32::MIN))?;
        // A sink is a key that the softmax has seen already, and that has added nothing to `out`.
        if let Some(sinks) = params.sinks {
            max = self.vectors[sinks.0].unsqueeze(1)?.repeat((1, span.rows))?.reshape(sum.shape())?;
            sum = sum.ones_like()?;
        }
        for start in (first..end).step_by(BLOCK_TOKENS) {
            let keys = start..end.min(start + BLOCK_TOKENS);
            let table = &span.table(params.layer.kind)[start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS)];
            let parts = table.iter().map(|&page| {
                pages[page].keys_values.narrow(0, params.layer.index * PAGE_TOKENS, PAGE_TOKENS)
            });
            let held = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?.narrow(0, 0, keys.len())?;
            let held = held
                .to_dtype(COMPUTE_DTYPE)?
                .reshape((keys.len(), 2 * kv, dim))?
                .transpose(0, 1)?
                .contiguous()?;

            let scores = self.bias_and_mask(params, q.matmul(&held.narrow(0, 0, kv)?.t()?)?, span, keys)?;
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

    fn bias_and_mask(
        &self,
        params: AttentionParams<'_>,
        products: Tensor,
        span: &Span,
        keys: Range<usize>,
    ) -> Result<Tensor> {
        let (device, shape, queries) = (products.device(), products.shape(), self.heads.queries);
        let pairs = (span.position..span.position + span.rows)
            .flat_map(|query| keys.clone().map(move |key| (query, key)));
        let mut scores = products.reshape((queries, ()))?;
        if let Some(bias) = params.bias {
            let buckets = pairs.clone().map(|(query, key)| Bias::bucket(&bias.buckets, query, key));
            let weights = self.vectors[bias.weights.0].reshape(((), queries))?;
            scores = (scores + weights.index_select(&Tensor::from_iter(buckets, device)?, 0)?.t()?)?;
        }
        let scales = pairs.clone().map(|(query, _)| params.scoring.scale_at(query));
        scores = scores.broadcast_mul(&Tensor::from_iter(scales, device)?)?;
        if let Some(cap) = params.scoring.soft_cap {
            scores = soft_cap(cap, &scores)?;
        }
        let mask = pairs
            .map(|(query, key)| if params.window.keys(span, query).contains(&key) { 0.0 } else { f32::MIN });
        scores.broadcast_add(&Tensor::from_iter(mask, device)?)?.reshape(shape)
    }
}
