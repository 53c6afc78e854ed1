//! Every tile of every encoding against the plain product.

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Group, Normalization};
use bytemuck::cast_slice;
use rand::Rng;

use super::trial::{Fault, Trial, compare};
use crate::driver::Address;
use crate::error::Error;
use crate::matrix::{Matrix, MatrixShape};
use crate::operand::Operand;
use crate::product::{MODULES, Matrices, Output, Product};
use crate::rows::{Norm, Rows};

/// The rows are as long as those of Llama 3.2 1B. Neither count fills a whole number of panels.
const COLUMNS: usize = 2048;
const ROWS: usize = 36;
const TOKENS: usize = 9;

pub(super) fn is_quantized(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Quantized(_))
}

pub(super) fn check(
    trial: &mut Trial<'_>,
    matrices: &Matrices,
    rows: &Rows,
    quantized: bool,
) -> Result<(), Fault> {
    let encodings = MODULES.into_iter().map(|(encoding, _)| encoding);
    for encoding in encodings.filter(|&encoding| is_quantized(encoding) == quantized) {
        let shape = MatrixShape { encoding, rows: ROWS, columns: COLUMNS, is_gated: false };
        let matrix = random_matrix(trial, matrices, shape)?;
        let input = random_input(trial, rows, shape.input_dtype())?;
        let bias = trial.numbers(ROWS);
        let bias = trial.array(&bias)?.address();

        let functions = &matrices.by_encoding[&encoding];
        let mut run = |tiled: Option<&_>| {
            let results = trial.zeros(TOKENS * ROWS * size_of::<f32>())?;
            let output = Output::Add(results.address(), ROWS);
            let product = Product { matrix: &matrix, input, tokens: TOKENS, bias, scale: 1.0, output };
            match tiled {
                Some(&(tile, ref function)) => product.launch_tiled(trial.lane, tile, function)?,
                None => product.launch_plain(trial.lane, &functions.plain)?,
            }
            trial.read(&results)
        };
        let expected = run(None)?;
        for tiled in &functions.tiled {
            // The tiles round a quantized weight to f16, and the plain kernel does not.
            compare(&format!("{:?} in {encoding:?}", tiled.0), &run(Some(tiled))?, &expected, 2e-3)?;
        }
    }
    Ok(())
}

fn random_matrix(trial: &mut Trial<'_>, matrices: &Matrices, shape: MatrixShape) -> Result<Matrix, Error> {
    let (source, bytes) = if is_quantized(shape.encoding) {
        // Packing keeps only as many bits of a code as the encoding has.
        let random = &mut trial.random;
        let group = |_| Group::new(random.random(), [(); 2].map(|()| random.random_range(-0.1..0.1)));
        let groups: Vec<_> = (0..ROWS * COLUMNS / GROUP_COLUMNS).map(group).collect();
        (shape.encoding, cast_slice(&groups).to_vec())
    } else {
        (Encoding::Float(DType::F32), cast_slice(&trial.numbers(ROWS * COLUMNS)).to_vec())
    };
    let matrix = Matrix { shape, buffer: trial.pool.zeros(shape.len_bytes())? };
    matrices.pack(trial.lane, &matrix, 0..ROWS, source, |pinned: &mut [u8]| {
        pinned.copy_from_slice(&bytes);
        Ok::<_, Error>(())
    })?;
    trial.lane.wait().map(|()| matrix)
}

fn random_input(trial: &mut Trial<'_>, rows: &Rows, dtype: DType) -> Result<Operand, Error> {
    let numbers = trial.numbers(TOKENS * COLUMNS);
    let hidden = trial.array(&numbers)?.address();
    let output =
        Operand::new(trial.zeros(Operand::len_bytes(dtype, TOKENS, COLUMNS))?.address(), dtype, COLUMNS);
    let (how, null) = (Normalization { centres: false, epsilon: 1e-5 }, Address::default());
    let norm = Norm { how, hidden, width: COLUMNS, selected: null, weight: hidden, bias: null, output };
    rows.norm(trial.lane, TOKENS, norm).map(|()| output)
}
