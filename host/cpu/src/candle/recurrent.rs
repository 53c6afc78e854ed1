//! The convolution and the gated delta rule, written as their definitions.

use bulkhead_kernels::{DeltaHeads, L2_EPSILON, Span};
use bulkhead_model::architecture::{Conv, DeltaNet};
use candle_core::{D, Result, Tensor};
use candle_nn::ops::sigmoid;

use crate::candle::pages::{Page, by_span};

/// Gives the convolved channels, before their activation.
pub(super) fn convolve(
    conv: &Conv,
    vectors: &[Tensor],
    x: &Tensor,
    spans: &[Span],
    pages: &[Page],
) -> Result<Tensor> {
    let (channels, earlier_rows) = (conv.shape.channels, conv.shape.taps - 1);
    let weights = vectors[conv.weights.0].reshape(((), channels))?;
    let mut results = Vec::new();
    for (span, x) in by_span(x, spans)? {
        let earlier = read_state(span, pages, conv.state_offset, conv.shape.state_len())?;
        let inputs = Tensor::cat(&[earlier.reshape((earlier_rows, channels))?, x.clone()], 0)?;
        write_state(span, pages, conv.state_offset, &inputs.narrow(0, span.rows, earlier_rows)?)?;
        let mut sum = x.zeros_like()?;
        for tap in 0..conv.shape.taps {
            sum = (sum + inputs.narrow(0, tap, span.rows)?.broadcast_mul(&weights.get(tap)?)?)?;
        }
        results.push(sum);
    }
    let sum = Tensor::cat(&results, 0)?;
    conv.bias.map_or_else(|| Ok(sum.clone()), |bias| sum.broadcast_add(&vectors[bias.0]))
}

pub(super) fn delta_rule(
    net: &DeltaNet,
    vectors: &[Tensor],
    x: &Tensor,
    spans: &[Span],
    pages: &[Page],
) -> Result<Tensor> {
    let heads @ DeltaHeads { keys, values, key_dim, value_dim, .. } = net.heads;
    let key_heads = Tensor::from_iter((0..values).map(|head| heads.key_head(head) as u32), x.device())?;
    let mut results = Vec::new();
    for (span, x) in by_span(x, spans)? {
        let mut state = read_state(span, pages, net.state_offset, heads.state_len())?
            .reshape((values, key_dim, value_dim))?;
        for row in 0..span.rows {
            let x = x.get(row)?;
            let unit_vectors = |start| {
                let x = x
                    .narrow(0, start, keys * key_dim)?
                    .reshape((keys, 1, key_dim))?
                    .index_select(&key_heads, 0)?;
                x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + f64::from(L2_EPSILON))?.sqrt()?)
            };
            let (query, key) = ((unit_vectors(0)? / (key_dim as f64).sqrt())?, unit_vectors(keys * key_dim)?);
            let value =
                x.narrow(0, 2 * keys * key_dim, heads.value_width())?.reshape((values, 1, value_dim))?;
            let learning_rate = sigmoid(&x.narrow(0, heads.input_width() - 2 * values, values)?)?;
            let step = (x.narrow(0, heads.input_width() - values, values)? + &vectors[net.decay_biases.0])?;
            let softplus = (step.relu()? + (step.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
            let decay = (softplus * &vectors[net.decay_rates.0])?.exp()?;

            state = state.broadcast_mul(&decay.reshape((values, 1, 1))?)?;
            let correction =
                (value - key.matmul(&state)?)?.broadcast_mul(&learning_rate.reshape((values, 1, 1))?)?;
            state = (state + key.t()?.broadcast_mul(&correction)?)?;
            results.push(query.matmul(&state)?.flatten_all()?);
        }
        write_state(span, pages, net.state_offset, &state)?;
    }
    Tensor::stack(&results, 0)
}

fn read_state(span: &Span, pages: &[Page], offset: usize, len: usize) -> Result<Tensor> {
    let state = pages[span.state_page].floats.narrow(0, offset, len)?;
    if span.position == 0 { state.zeros_like() } else { state.force_contiguous() }
}

fn write_state(span: &Span, pages: &[Page], offset: usize, state: &Tensor) -> Result<()> {
    pages[span.state_page].floats.slice_set(&state.flatten_all()?, 0, offset)
}
