//! The kernels of adapters against their plain twins.

use bulkhead_kernels::DType;

use crate::adapter::{AdapterLayout, UpdateShape};
use crate::check::context::{CheckContext, CheckFailure, compare};
use crate::error::Error;
use crate::low_rank::{
    AdapterTable, LowRankArgs, LowRankFunctions, LowRankInput, LowRankKernels, Segment, Segments,
};
use crate::rows::RowKernels;

/// There are enough columns for every warp of `shrink`, and no count fills a whole number of panels.
const COLUMNS: usize = 278;
const OUTPUTS: usize = 45;
const SHRUNK_STRIDE: usize = 32;

pub(super) fn check(
    context: &mut CheckContext<'_>,
    kernels: &LowRankKernels,
    rows: &RowKernels,
) -> Result<(), CheckFailure> {
    let Some(fast) = &kernels.fast else { return Ok(()) };
    let update = |outputs, rank| UpdateShape { target: 0, columns: COLUMNS, outputs, rank };
    let fused = random_adapter(context, &[update(0..11, 3), update(20..OUTPUTS, 10)])?;
    let whole = random_adapter(context, &[update(0..OUTPUTS, 8)])?;
    let adapters = [&[whole, AdapterTable::default()][..], &[fused; 17]].concat();
    let list = Segment::list(&adapters);
    let segments = Segments { address: context.array(&list)?.address(), len: list.len() };

    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let input = LowRankInput::Numbers(context.operand(rows, dtype, [adapters.len(), COLUMNS])?);
        let mut run = |functions: &LowRankFunctions| {
            let shrunk = context.zeros(adapters.len() * SHRUNK_STRIDE * size_of::<f32>())?;
            // The results must replace what is there, also in a row without an adapter.
            let results = context.array(&vec![f32::NAN; adapters.len() * OUTPUTS])?;
            let (shrunk, output) = ((shrunk.address(), SHRUNK_STRIDE), (results.address(), OUTPUTS));
            let args = LowRankArgs { segments, target: 0, input, columns: COLUMNS, shrunk, output };
            functions.launch(context.stream, args)?;
            context.read::<f32>(&results)
        };
        compare(&format!("the low-rank product of {dtype}"), &run(fast)?, &run(&kernels.plain)?, 1e-4)?;
    }
    Ok(())
}

fn random_adapter(context: &mut CheckContext<'_>, shapes: &[UpdateShape]) -> Result<AdapterTable, Error> {
    let layout = AdapterLayout::new(shapes.iter().cloned());
    let start = context.zeros(layout.len_bytes())?.address();
    layout.upload_tables(context.stream, start)?;
    for (index, shape) in shapes.iter().enumerate() {
        let [a, b] = [shape.columns, shape.outputs.len()].map(|len| context.numbers(len * shape.rank));
        layout.upload_update(context.stream, start, index, [&a, &b])?;
    }
    Ok(AdapterTable::new(start, 1))
}
