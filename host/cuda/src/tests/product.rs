use bulkhead_kernels::{Activation, DType, Encoding, GROUP_COLUMNS, Group, Quant};
use bytemuck::cast_slice;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::GPU;
use crate::error::Error;
use crate::matrix::{Matrix, MatrixShape, input_dtype};
use crate::operand::{Operand, PANEL_TOKENS, SLICE_BYTES, slices};
use crate::product::{Epilogue, MODULES, ProductArgs};

/// Each is a little more than the largest tile has, so every warp works and every edge is ragged.
const ROWS: usize = 262;
const TOKENS: usize = 131;
const COLUMNS: usize = 9 * GROUP_COLUMNS;

/// Numbers that every type holds exactly.
fn numbers(random: &mut StdRng, len: usize) -> Vec<f32> {
    (0..len).map(|_| f32::from(random.random::<i8>()) / 512.0).collect()
}

/// Weights in an encoding that `pack` takes, and what they stand for.
fn weights(random: &mut StdRng, encoding: Encoding) -> (Encoding, Vec<u8>, Vec<f32>) {
    let Encoding::Quantized(quant) = encoding else {
        let numbers = numbers(random, ROWS * COLUMNS);
        return (Encoding::Float(DType::F32), cast_slice(&numbers).to_vec(), numbers);
    };
    let largest = match quant {
        Quant::Q8 => 255,
        Quant::Q6 | Quant::Q6K => 63,
        Quant::Q5 | Quant::Q5Offset | Quant::Q5K => 31,
        Quant::Q4 | Quant::Q4Offset | Quant::Q4K => 15,
    };
    let group = |_| {
        let codes = [(); GROUP_COLUMNS].map(|()| random.random_range(0..=largest));
        Group::new(codes, [(); 2].map(|()| random.random_range(-0.5..0.5) / f32::from(largest)))
    };
    let groups: Vec<_> = (0..ROWS * COLUMNS / GROUP_COLUMNS).map(group).collect();
    (
        encoding,
        cast_slice(&groups).to_vec(),
        groups.iter().flat_map(|group| group.dequantize(quant)).collect(),
    )
}

/// Where an operand has a number.
fn offset_bytes(dtype: DType, width: usize, token: usize, column: usize) -> usize {
    let byte = column * dtype.size_bytes();
    let tile = token / PANEL_TOKENS * slices(dtype, width) + byte / SLICE_BYTES;
    (tile * PANEL_TOKENS + token % PANEL_TOKENS) * SLICE_BYTES + byte % SLICE_BYTES
}

#[test]
fn every_tile_gives_the_same_bits_and_they_are_right() {
    let mut random = StdRng::seed_from_u64(0);
    for (index, (encoding, _)) in MODULES.into_iter().enumerate() {
        let shape = MatrixShape { encoding, rows: ROWS, columns: COLUMNS, is_gated: index % 2 == 0 };
        let (dtype, outputs) = (input_dtype(shape.encoding), shape.outputs());
        let ((source, bytes, weights), inputs) =
            (weights(&mut random, encoding), numbers(&mut random, TOKENS * COLUMNS));
        let (buffer, biases) = (GPU.zeros(shape.len_bytes()).unwrap(), numbers(&mut random, ROWS));
        let matrix = Matrix { shape, address: buffer.address() };
        for rows in [0..77, 77..ROWS] {
            let rest = &bytes[rows.start * source.row_bytes(COLUMNS)..];
            let read = |pinned: &mut [u8]| {
                pinned.copy_from_slice(&rest[..pinned.len()]);
                Ok::<_, Error>(())
            };
            GPU.matrices.pack(&mut GPU.load_stream(), &matrix, rows, source, read).unwrap();
        }
        let mut operand = vec![0; Operand::len_bytes(dtype, TOKENS, COLUMNS)];
        for (i, number) in inputs.iter().enumerate() {
            let at = offset_bytes(dtype, COLUMNS, i / COLUMNS, i % COLUMNS);
            DType::F32.convert(&number.to_le_bytes(), dtype, &mut operand[at..][..dtype.size_bytes()]);
        }
        let (operand, bias) = (GPU.array(&operand).unwrap(), GPU.array(&biases).unwrap());
        let starts = numbers(&mut random, TOKENS * ROWS);
        let initial_sums = (index % 3 != 2).then(|| GPU.array(&starts).unwrap());

        let tiled = &GPU.matrices.by_encoding[&encoding].tiled;
        let results = tiled.iter().map(|(tile, function)| {
            let results = GPU.zeros(Operand::len_bytes(DType::F32, TOKENS, outputs)).unwrap();
            let output =
                Epilogue::Activate(Activation::Silu, Operand::new(results.address(), DType::F32, outputs));
            let input = Operand::new(operand.address(), dtype, COLUMNS);
            let product = ProductArgs {
                matrix: &matrix,
                input,
                tokens: TOKENS,
                initial_sums: initial_sums.as_ref().map(|sums| (sums.address(), ROWS)),
                bias: bias.address(),
                scale: 0.5,
                output,
            };
            let mut stream = GPU.pass_stream();
            product.launch_tiled(&mut stream, *tile, function).unwrap();
            stream.download::<f32>(results.address(), results.len_bytes() / size_of::<f32>()).unwrap()
        });
        let results: Vec<_> = results.collect();
        assert!(results.len() > 1 && results.iter().all(|other| *other == results[0]), "{encoding:?}");

        for (token, input) in inputs.chunks(COLUMNS).enumerate() {
            let sum = |row: usize| {
                let start = if initial_sums.is_some() { starts[token * ROWS + row] } else { 0.0 };
                start
                    + biases[row]
                    + weights[row * COLUMNS..].iter().zip(input).map(|(a, b)| a * b).sum::<f32>()
            };
            for output in 0..outputs {
                let (gate, partner) = (sum(output), if shape.is_gated { sum(outputs + output) } else { 1.0 });
                let expected = 0.5 * partner * gate / (1.0 + (-gate).exp());
                let ours = results[0][offset_bytes(DType::F32, outputs, token, output) / size_of::<f32>()];
                assert!((ours - expected).abs() < 1e-3, "{encoding:?} gives {ours} for {expected}");
            }
        }
    }
}
