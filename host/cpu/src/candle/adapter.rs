//! An adapter's weights as plain tensors, and its products as PEFT writes them.

use bulkhead_model::Error;
use bulkhead_model::adapter::{AdapterReader, Factors, Update};
use candle_core::Tensor;

use crate::candle::footprint::TENSOR_OVERHEAD_BYTES;
use crate::candle::threads::{CandleThreads, TrimHeapOnDrop};
use crate::unfused::adapters::{AdapterInput, RowUpdate};

pub(crate) struct CandleAdapter {
    /// `A` and `B` of each update.
    factors: Vec<[Tensor; 2]>,
    _trim: TrimHeapOnDrop,
}

impl CandleAdapter {
    pub(crate) fn size_bytes(updates: &[Update]) -> usize {
        updates
            .iter()
            .map(|update| update.element_count() * size_of::<f32>() + 2 * TENSOR_OVERHEAD_BYTES)
            .sum()
    }

    pub(crate) fn load(threads: &CandleThreads, reader: &AdapterReader<'_>) -> Result<Self, Error> {
        let _trim = TrimHeapOnDrop;
        let read = |(index, update): (usize, &Update)| {
            let (Factors { a, b }, rank) = (reader.read(index)?, update.rank);
            threads.run(|device| {
                Ok([Tensor::from_vec(a, (rank, ()), device)?, Tensor::from_vec(b, ((), rank), device)?])
            })
        };
        Ok(Self { factors: reader.updates.iter().enumerate().map(read).collect::<Result<_, _>>()?, _trim })
    }
}

/// `sum` with the updates added.
pub(super) fn add_updates(
    x: AdapterInput<'_, Tensor>,
    updates: &[RowUpdate<'_, CandleAdapter>],
    sum: &Tensor,
) -> candle_core::Result<Tensor> {
    // The products are written into this copy, so that no tensor that shares the storage of `sum` changes.
    let sum = sum.force_contiguous()?;
    for RowUpdate { rows, adapter, index, update } in updates {
        let [a, b] = &adapter.factors[*index];
        let reduced = match x {
            AdapterInput::Rows(x) => x.narrow(0, rows.start, rows.len())?.contiguous()?.matmul(&a.t()?)?,
            AdapterInput::Tokens(tokens) => {
                a.index_select(&Tensor::new(&tokens[rows.clone()], a.device())?, 1)?.t()?
            }
        };
        let product = (reduced.contiguous()?.matmul(&b.t()?)? * f64::from(update.scale))?;
        let widened = product.pad_with_zeros(1, update.outputs.start, sum.dim(1)? - update.outputs.end)?;
        sum.slice_set(&(sum.narrow(0, rows.start, rows.len())? + widened)?, 0, rows.start)?;
    }
    Ok(sum)
}
