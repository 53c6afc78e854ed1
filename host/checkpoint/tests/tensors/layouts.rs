//! Stacked, transposed and interleaved tensors.

use std::fs;
use std::path::Path;

use bulkhead_checkpoint::{Layout, Stack, TensorPart};
use bulkhead_kernels::{DType, Encoding, Quant};
use bytemuck::cast_slice;
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refused, folder, fused, part, read_matrix, read_vector};

const STACK: Option<Stack> = Some(Stack { index: 1, len: 3 });
const GATE_UP: Layout = Layout::Interleaved { parts: 2, run_rows: 1 };

/// For each row of the file, the row that the caller should get it as.
fn file_order(layout: Layout, rows: usize) -> Vec<usize> {
    let mut order = Vec::new();
    match layout {
        Layout::Plain => order.extend(0..rows),
        Layout::Interleaved { parts, run_rows } => {
            for first in (0..rows / parts).step_by(run_rows) {
                order.extend(
                    (0..parts).flat_map(|part| (0..run_rows).map(move |i| part * rows / parts + first + i)),
                );
            }
        }
        Layout::InterleavedRope(dim) => {
            for head in (0..rows).step_by(dim) {
                order.extend((head..head + dim / 2).flat_map(|row| [row, row + dim / 2]));
            }
        }
    }
    order
}

/// The second of three matrices, with its rows moved from the file's order to the caller's.
fn second_of_stack(stack: &[f32], layout: Layout, columns: usize) -> Vec<f32> {
    let stored = stack.chunks(stack.len() / 3).nth(1).unwrap();
    let mut rows =
        Vec::from_iter(file_order(layout, stored.len() / columns).into_iter().zip(stored.chunks(columns)));
    rows.sort_by_key(|row| row.0);
    rows.into_iter().flat_map(|row| row.1).copied().collect()
}

/// Bytes without a short period.
fn noise(len: usize) -> Vec<u8> {
    Vec::from_iter(
        (0..len as u64).map(|i| (i.wrapping_mul(i + 7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8),
    )
}

/// The shapes are a vector, a small matrix, one with more rows than a window holds, and one with long rows.
#[test]
fn every_layout_can_be_stacked_and_transposed() {
    let qkv = Layout::Interleaved { parts: 3, run_rows: 4 };
    let halves = |rows: usize| Layout::Interleaved { parts: 2, run_rows: rows / 4 };
    for [rows, columns] in [[24, 1], [48, 34], [4800, 6], [24, 3000]] {
        let stack = Vec::from_iter(noise(3 * rows * columns).into_iter().map(f32::from));
        let transposed = stack.chunks(rows * columns).flat_map(|matrix| {
            (0..columns).flat_map(move |column| matrix.iter().skip(column).step_by(columns).copied())
        });
        let transposed = Vec::from_iter(transposed);
        let halved = Vec::from_iter(transposed.iter().map(|&number| bf16::from_f32(number).to_bits()));
        let tensors = [
            ("plain", Dtype::F32, &[3, rows, columns][..], cast_slice(&stack)),
            ("f32", Dtype::F32, &[3, columns, rows], cast_slice(&transposed)),
            ("bf16", Dtype::BF16, &[3, columns, rows], cast_slice(&halved)),
        ];
        let folder = folder(Value::Null, &tensors);
        for layout in [Layout::Plain, GATE_UP, qkv, halves(rows), Layout::InterleavedRope(8)] {
            let expected = second_of_stack(&stack, layout, columns);
            for (name, ..) in tensors {
                let part =
                    TensorPart { layout, is_transposed: name != "plain", stack: STACK, ..part(name, rows) };
                let (tensor, case) = (fused([part], columns), (name, layout, rows));
                assert!(read_matrix(folder.path(), &tensor, DType::Bf16).unwrap().0 == expected, "{case:?}");
                assert!(read_vector(folder.path(), &tensor).unwrap() == expected, "{case:?}");
            }
        }
    }
}

#[test]
fn dimensions_of_one_do_not_count() {
    let numbers = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    let bytes = cast_slice(&numbers);
    let folder = folder(
        Value::Null,
        &[
            ("conv", Dtype::F32, &[3, 1, 2], bytes),
            ("row", Dtype::F32, &[6], bytes),
            ("one", Dtype::F32, &[], &bytes[..4]),
        ],
    );
    let vector = |name, rows, columns| read_vector(folder.path(), &fused([part(name, rows)], columns));
    assert_eq!(vector("conv", 3, 2).unwrap(), numbers);
    assert_eq!(vector("one", 1, 1).unwrap(), [1.0]);
    assert_refused(vector("conv", 2, 3), "has the shape [3, 1, 2], but the settings give it [2, 3]");
    assert_refused(vector("conv", 6, 1), "has the shape");
    let twice = fused([part("row", 1), part("row", 1)], 6);
    assert_eq!(read_matrix(folder.path(), &twice, DType::F32).unwrap().0, numbers.repeat(2));
}

#[test]
fn several_matrices_of_one_stack_can_be_fused() {
    let numbers = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    let folder = folder(Value::Null, &[("w", Dtype::F32, &[3, 1, 2], cast_slice(&numbers))]);
    let read = |parts: &[TensorPart]| read_matrix(folder.path(), &fused(parts.to_vec(), 2), DType::F32);
    let expert = |index| TensorPart { stack: Some(Stack { index, len: 3 }), ..part("w", 1) };
    assert_eq!(read(&[expert(2), expert(0)]).unwrap().0, [5.0, 6.0, 1.0, 2.0]);
    assert_refused(read(&[expert(3)]), "cannot be read as the settings ask");
    assert_refused(
        read(&[TensorPart { layout: GATE_UP, ..expert(0) }]),
        "cannot be read as the settings ask",
    );
}

/// Writes a GGUF file with one tensor in Q8_0, named `w`, and returns its numbers.
fn write_q8_0(path: &Path, shape: &[u64]) -> Vec<f32> {
    let mut file = [&b"GGUF"[..], &3u32.to_le_bytes(), cast_slice(&[1u64, 0, 1]), b"w"].concat();
    file.extend((shape.len() as u32).to_le_bytes());
    file.extend(shape.iter().rev().flat_map(|len| len.to_le_bytes()));
    file.extend(8u32.to_le_bytes());
    file.resize((file.len() + size_of::<u64>()).next_multiple_of(32), 0);
    let codes = noise(shape.iter().product::<u64>() as usize);
    file.extend(codes.chunks(32).flat_map(|codes| [&f16::from_f32(0.5).to_le_bytes(), codes].concat()));
    fs::write(path, file).unwrap();
    Vec::from_iter(codes.iter().map(|code| f32::from(code.cast_signed()) / 2.0))
}

#[test]
fn a_quantized_gguf_tensor_can_be_a_stack_of_matrices_or_of_vectors() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let part = TensorPart { layout: GATE_UP, stack: STACK, ..part("w", 64) };

    let expected = second_of_stack(&write_q8_0(&path, &[3, 64, 96]), GATE_UP, 96);
    let matrix = fused([part.clone()], 96);
    assert!(read_vector(&path, &matrix).unwrap() == expected);
    assert!(read_matrix(&path, &matrix, DType::F32).unwrap() == (expected, Encoding::Quantized(Quant::Q8)));
    let transposed = fused([TensorPart { is_transposed: true, rows: 96, ..part.clone() }], 64);
    assert_refused(read_matrix(&path, &transposed, DType::F32), "blocks do not lie along the rows");

    let expected = second_of_stack(&write_q8_0(&path, &[3, 64]), GATE_UP, 1);
    let vector = fused([part], 1);
    assert_eq!(read_vector(&path, &vector).unwrap(), expected);
    assert_refused(read_matrix(&path, &vector, DType::F32), "single column");
}

#[test]
fn the_experts_of_gpt_oss_are_read_from_their_blocks_and_scales() {
    const VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let blocks = noise(3 * 6 * 2 * 16);
    let read = |quantization, scales: &[u8]| {
        let tensors = [
            ("w_blocks", Dtype::U8, &[3, 6, 2, 16][..], &blocks[..]),
            ("w_scales", Dtype::U8, &[3, 6, 2], scales),
        ];
        let part = TensorPart { layout: GATE_UP, is_transposed: true, stack: STACK, ..part("w", 6) };
        read_matrix(folder(quantization, &tensors).path(), &fused([part], 64), DType::F32)
    };
    let mxfp4 = || json!({ "quant_method": "mxfp4" });

    // The second expert has the smallest and the largest scale that an f16 factor can hold.
    let scales = [104, 143, 127, 120, 121, 122, 123, 124, 125, 126, 128, 129].repeat(3);
    let codes = blocks.iter().flat_map(|byte| [byte & 0xf, byte >> 4]);
    let stack = Vec::from_iter(codes.enumerate().map(|(i, code)| {
        let sign = if code < 8 { 1.0 } else { -1.0 };
        sign * VALUES[usize::from(code % 8)] * 2f32.powi(i32::from(scales[i / 32]) - 127)
    }));
    let expected = (second_of_stack(&stack, GATE_UP, 64), Encoding::Quantized(Quant::Q5));
    assert_eq!(read(mxfp4(), &scales).unwrap(), expected);

    for tiny in [0, 103] {
        assert_eq!(read(mxfp4(), &[tiny; 36]).unwrap().0, [0.0; 6 * 64]);
    }
    for huge in [144, 255] {
        assert_refused(read(mxfp4(), &[huge; 36]), "a scale that is too large for f16");
    }
    assert_refused(read(Value::Null, &scales), "w is quantized, but this file does not say how");
}

/// Neither side is a whole number of blocks.
#[test]
fn fp8_in_blocks_of_128_can_be_stacked_and_transposed() {
    const ONE: u8 = 0x38;
    let (rows, columns) = (130, 288);
    let scales = Vec::from_iter((1..=18).map(|i| i as f32 * 127.0));
    for is_transposed in [false, true] {
        let [shape, grid] =
            if is_transposed { [[3, columns, rows], [3, 3, 2]] } else { [[3, rows, columns], [3, 2, 3]] };
        let read = |code: u8| {
            let tensors = [
                ("w", Dtype::F8_E4M3, &shape[..], &vec![code; 3 * rows * columns][..]),
                ("w_scale_inv", Dtype::F32, &grid, cast_slice(&scales)),
            ];
            let folder = folder(json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), &tensors);
            let part = TensorPart { is_transposed, stack: STACK, ..part("w", rows) };
            read_matrix(folder.path(), &fused([part], columns), DType::F32)
        };
        let expected = (0..rows * columns).map(|i| {
            let (row, column) = (i / columns / 128, i % columns / 128);
            scales[6 + if is_transposed { column * 2 + row } else { row * 3 + column }]
        });
        assert!(read(ONE).unwrap().0 == Vec::from_iter(expected));
        assert_refused(read(0x7f), "NaN");
    }
}
