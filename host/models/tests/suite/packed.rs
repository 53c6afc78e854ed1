//! Weights as a device holds them, in every format, and at sizes that take several copies and tiles.

use bulkhead_kernels::cuda::{Packed, STAGING_BYTES, Target, WIDENED_BYTES};
use bulkhead_kernels::{Encoding, GROUP_COLUMNS, Group, Quant};
use bulkhead_models::{BackendKind, Checkpoint, Chunk, LoadOptions, Runtime};
use candle_core::{DType, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::OPTIONS;
use crate::device::{CAPACITY_BYTES, distance, logits_of};
use crate::kernels::GPU;

/// Fills `weights` with random groups, and returns what those stand for.
fn fill(weights: &Packed, quant: Quant, columns: usize) -> Vec<f32> {
    let (mut random, largest) = (StdRng::seed_from_u64(0), u8::MAX >> (8 - Packed::code_bits(quant)));
    let group =
        |_| Group::new([(); GROUP_COLUMNS].map(|()| random.random_range(0..=largest)), random.random());
    let groups: Vec<_> = (0..weights.rows() * columns / GROUP_COLUMNS).map(group).collect();
    let write = |staging: &mut [u8]| {
        Packed::pack(quant, &groups, staging);
        Ok::<_, ()>(())
    };
    GPU.upload(weights.planes(), write).unwrap().unwrap();
    groups.iter().flat_map(|group| group.widen(quant)).collect()
}

fn numbers(tensor: &Tensor) -> Vec<f32> {
    GPU.download(&tensor.contiguous().unwrap()).unwrap()
}

#[test]
fn planes_stand_for_the_same_weights_as_their_groups() {
    for quant in [Quant::Q8, Quant::Q6, Quant::Q5, Quant::Q4, Quant::Q5Offset, Quant::Q4Offset] {
        let weights = Packed::zeros(Encoding::Quantized(quant), 5, 96, GPU.device()).unwrap();
        let expected = fill(&weights, quant, 96);
        assert_eq!(numbers(&weights.widen().unwrap()), expected, "{quant:?}");
    }
}

#[test]
fn a_second_tile_of_widened_weights_lands_after_the_first() {
    const COLUMNS: usize = 4096;
    let first_rows = WIDENED_BYTES / 2 / COLUMNS;
    let weights =
        Packed::zeros(Encoding::Quantized(Quant::Q5), first_rows + 3, COLUMNS, GPU.device()).unwrap();
    let last = weights.tiles(first_rows).last().unwrap().unwrap();
    fill(&last, Quant::Q5, COLUMNS);
    let x = Tensor::arange(0.0, 9.0 * COLUMNS as f32, GPU.device()).unwrap().sin().unwrap();
    let x = x.reshape((9, COLUMNS)).unwrap();
    let out = GPU.unwritten((9, weights.rows()), DType::F32).unwrap();
    GPU.product(&x, &weights, Target { matrix: &out, first_output: 0, adds: false }).unwrap();
    let expected = x.matmul(&last.widen().unwrap().t().unwrap()).unwrap().pad_with_zeros(1, first_rows, 0);
    assert!(distance(&numbers(&out), &numbers(&expected.unwrap())) < 1e-2);
}

#[test]
fn a_download_may_be_longer_than_the_staging_buffer() {
    let all = Tensor::arange(0.0, STAGING_BYTES as f32 / 2.0 + 9.0, GPU.device()).unwrap();
    assert!(numbers(&all) == all.to_vec1::<f32>().unwrap());
}

#[test]
fn a_real_model_arrives_whole() {
    let checkpoint = Checkpoint::open(&crate::smollm2()).unwrap();
    let runtimes =
        [Runtime::simulated(CAPACITY_BYTES, 2), Runtime::new(BackendKind::Candle, 2)].map(Result::unwrap);
    let chunks = [Chunk { tokens: &[504, 49_000], position: 0, pages: &[0], logits: 1, input: &[] }];
    for q8 in [false, true] {
        let [ours, expected] = runtimes.each_ref().map(|runtime| {
            let model = checkpoint.load(runtime, LoadOptions { q8, step_tokens: 2, ..OPTIONS }).unwrap();
            logits_of(&model, &chunks).unwrap()
        });
        assert!(distance(&ours, &expected) < 1e-3, "{}", distance(&ours, &expected));
    }
}
