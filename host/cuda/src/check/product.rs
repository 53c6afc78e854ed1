//! Every tile of every encoding against the plain product, and the tiles of grouped products against those.

use bulkhead_kernels::{Activation, DType, Encoding, GROUP_COLUMNS, Group};
use bytemuck::cast_slice;
use rand::Rng;

use crate::check::context::{CheckContext, CheckFailure, compare};
use crate::driver::Address;
use crate::error::Error;
use crate::experts::{ExpertGroup, Groups};
use crate::matrix::{Matrix, MatrixShape, input_dtype};
use crate::operand::Operand;
use crate::product::{Epilogue, Grouping, MODULES, MatrixKernels, ProductArgs};
use crate::rows::RowKernels;

/// The sizes of a product. No count fills a whole number of panels.
#[derive(Clone, Copy)]
struct Case {
    rows: usize,
    columns: usize,
    tokens: usize,
    is_gated: bool,
    /// Without the plain kernel, which is slow, the tiles only check each other.
    runs_plain: bool,
}

/// A little more than the largest tile of a grouped product has.
const GROUPED_CASE: Case = Case { rows: 134, columns: 96, tokens: 67, is_gated: false, runs_plain: false };

/// Rows as long as those of Llama 3.2 1B, a gated activation, and more outputs than the largest tile has.
const CASES: [Case; 3] = [
    Case { rows: 36, columns: 2048, tokens: 9, is_gated: false, runs_plain: true },
    Case { rows: 36, columns: 96, tokens: 9, is_gated: true, runs_plain: true },
    Case { rows: 262, columns: 96, tokens: 131, is_gated: true, runs_plain: false },
];

pub(super) fn is_quantized(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Quantized(_))
}

pub(super) fn check(
    context: &mut CheckContext<'_>,
    matrices: &MatrixKernels,
    rows: &RowKernels,
    quantized: bool,
) -> Result<(), CheckFailure> {
    let encodings = MODULES.into_iter().map(|(encoding, _)| encoding);
    for encoding in encodings.filter(|&encoding| is_quantized(encoding) == quantized) {
        CASES.into_iter().try_for_each(|case| check_case(context, matrices, rows, encoding, case))?;
        check_grouped(context, matrices, rows, encoding)?;
    }
    Ok(())
}

fn check_case(
    context: &mut CheckContext<'_>,
    matrices: &MatrixKernels,
    rows: &RowKernels,
    encoding: Encoding,
    case: Case,
) -> Result<(), CheckFailure> {
    let shape = MatrixShape { encoding, rows: case.rows, columns: case.columns, is_gated: case.is_gated };
    let matrix = Matrix { shape, address: context.zeros(shape.len_bytes())?.address() };
    fill_randomly(context, matrices, &matrix)?;
    let input = context.operand(rows, input_dtype(shape.encoding), [case.tokens, case.columns])?;
    let bias = context.numbers(shape.rows);
    let bias = context.array(&bias)?.address();
    let initial_sums = context.numbers(case.tokens * shape.rows);
    let initial_sums = Some((context.array(&initial_sums)?.address(), shape.rows));

    let functions = &matrices.by_encoding[&encoding];
    let mut run = |tiled: Option<&_>| {
        let results = context.zeros(Operand::len_bytes(DType::F32, case.tokens, shape.outputs()))?;
        let output = if shape.is_gated {
            Epilogue::Activate(Activation::Silu, Operand::new(results.address(), DType::F32, shape.outputs()))
        } else {
            Epilogue::Add(results.address(), shape.outputs())
        };
        let product = ProductArgs {
            matrix: &matrix,
            input,
            tokens: case.tokens,
            initial_sums,
            bias,
            scale: 1.0,
            output,
        };
        match tiled {
            Some(&(tile, ref function)) => product.launch_tiled(context.stream, tile, function)?,
            None => product.launch_plain(context.stream, &functions.plain)?,
        }
        context.read::<f32>(&results)
    };

    let Some((first, others)) = functions.tiled.split_first() else { return Ok(()) };
    let results = run(Some(first))?;
    if case.runs_plain {
        // The tiles round a quantized weight to f16, and the plain kernel does not.
        compare(&format!("the product in {encoding:?}"), &results, &run(None)?, 2e-3)?;
    }
    for other in others {
        if run(Some(other))? != results {
            return Err(CheckFailure(format!("{:?} and {:?} disagree in {encoding:?}", first.0, other.0)));
        }
    }
    Ok(())
}

/// Every row chooses the second of two experts, and the choices are sorted backwards. So each grouped tile must give
/// the bits of an ordinary product with that expert's matrix.
fn check_grouped(
    context: &mut CheckContext<'_>,
    matrices: &MatrixKernels,
    rows: &RowKernels,
    encoding: Encoding,
) -> Result<(), CheckFailure> {
    let (case @ Case { tokens, .. }, null) = (GROUPED_CASE, Address::default());
    let shape = MatrixShape { encoding, rows: case.rows, columns: case.columns, is_gated: case.is_gated };
    let first = Matrix { shape, address: context.zeros(2 * shape.len_bytes())?.address() };
    let second = Matrix { shape, address: first.address.at::<u8>(shape.len_bytes()) };
    fill_randomly(context, matrices, &second)?;
    let input = context.operand(rows, input_dtype(encoding), [tokens, case.columns])?;
    let sorted_choices = context.array(&Vec::from_iter((0..tokens as u32).rev()))?.address();

    let mut run = |group_len: Option<usize>| {
        let results = context.zeros(tokens * shape.rows * size_of::<f32>())?;
        let output = Epilogue::Write(results.address(), shape.rows);
        let product =
            ProductArgs { matrix: &first, input, tokens, initial_sums: None, bias: null, scale: 1.0, output };
        if let Some(max_len) = group_len {
            let group = |first| ExpertGroup {
                expert: 1,
                first: first as u32,
                len: max_len.min(tokens - first) as u32,
                unused: 0,
            };
            let list = Vec::from_iter((0..tokens).step_by(max_len).map(group));
            let groups = Groups {
                address: context.array(&list)?.address(),
                count: list.len(),
                max_len,
                sorted_choices,
            };
            matrices.multiply_grouped(
                context.stream,
                product,
                Grouping { groups, choices_per_input: 1, bias_stride: 0 },
            )?;
        } else {
            matrices.multiply(context.stream, ProductArgs { matrix: &second, ..product })?;
        }
        context.read::<f32>(&results)
    };
    let expected = run(None)?;
    for (tile, _) in &matrices.by_encoding[&encoding].grouped {
        if run(Some(tile.tokens()))? != expected {
            return Err(CheckFailure(format!("the grouped {tile:?} is wrong in {encoding:?}")));
        }
    }
    Ok(())
}

fn fill_randomly(
    context: &mut CheckContext<'_>,
    matrices: &MatrixKernels,
    matrix: &Matrix,
) -> Result<(), Error> {
    let shape = matrix.shape;
    let (source, bytes) = if is_quantized(shape.encoding) {
        // Packing keeps only as many bits of a code as the encoding has.
        let random = &mut context.random;
        let group = |_| Group::new(random.random(), [(); 2].map(|()| random.random_range(-0.1..0.1)));
        let groups: Vec<_> = (0..shape.rows * shape.columns / GROUP_COLUMNS).map(group).collect();
        (shape.encoding, cast_slice(&groups).to_vec())
    } else {
        (Encoding::Float(DType::F32), cast_slice(&context.numbers(shape.rows * shape.columns)).to_vec())
    };
    matrices.pack(context.stream, matrix, 0..shape.rows, source, |pinned: &mut [u8]| {
        pinned.copy_from_slice(&bytes);
        Ok::<_, Error>(())
    })?;
    context.stream.wait()
}
