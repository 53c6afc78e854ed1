//! The results of the `cuda` back end for every family and shape, which take the stand-in driver a while.

use bulkhead_model::{Checkpoint, Chunk, DType, LoadOptions, Model, Runtime};
use serde_json::json;

use crate::OPTIONS;
use crate::families::{fixture, run};
use crate::forward::ragged;
use crate::gpu::{GPU, VARIANTS, error_of, twin};
use crate::pair::{distance, logits_of};
use crate::tiny::{Tiny, logits, random_tokens};

#[test]
fn every_family_matches_the_twin() {
    for (name, q8) in VARIANTS {
        // In f32 only queries and attention weights are rounded, unless the matrices are quantized.
        let is_exact = !q8 && !name.contains("gptq") && !name.ends_with(".gguf");
        let exact = is_exact.then_some((DType::F32, 2e-3));
        for (dtype, tolerance) in exact.into_iter().chain([(DType::F16, 1e-2), (DType::Bf16, 4e-2)]) {
            let error = error_of(&*GPU, name, LoadOptions { dtype: Some(dtype), q8, ..OPTIONS });
            assert!(error < tolerance, "{name} in {dtype} is off by {error}");
        }
    }
}

#[test]
fn heads_of_any_size_and_grouping_match_the_twin() {
    // The last has more queries for one KV head than a block takes, and the one before it is too long for tensor cores.
    for (queries, kv, dim) in
        [(2, 2, 2), (4, 1, 80), (4, 2, 128), (2, 1, 256), (1, 1, 272), (1, 1, 514), (71, 1, 8)]
    {
        let (tiny, sequences) = (
            Tiny::with_heads(queries, kv, dim),
            [if dim > 256 { 35 } else { 140 }, 9].map(|len| random_tokens(5, len)),
        );
        let [ours, expected] = [&*GPU as &dyn Runtime, &twin()]
            .map(|runtime| ragged(&tiny.load(runtime, Some(DType::F32)), &sequences, 2));
        let error = distance(&ours.concat().concat(), &expected.concat().concat());
        assert!(error < 5e-3, "{queries} heads of {dim} are off by {error}");
    }
}

#[test]
fn a_row_is_bit_identical_however_it_is_batched_and_chunked() {
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let (alone, together) =
            (Tiny::default().load(&*GPU, Some(dtype)), Tiny::default().load(&*GPU, Some(dtype)));
        let sequences = [270, 1, 33, 140].map(|len| random_tokens(len as u64, len));
        for (tokens, batched) in sequences.iter().zip(ragged(&together, &sequences, 0)) {
            assert!(logits(&alone, tokens, 1) == batched, "{} tokens in {dtype}", tokens.len());
        }
    }
}

#[test]
fn a_row_is_bit_identical_in_any_batch_in_every_family() {
    for (name, q8) in
        [("mistral", false), ("qwen3", true), ("t5", false), ("gptq-act-order", false), ("llama.gguf", false)]
    {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        let encoder_tokens = if checkpoint.start_token().is_some() { 20 } else { 0 };
        let sequences = [150, 135].map(|len| random_tokens(len as u64, len));
        let load = || checkpoint.load(&*GPU, LoadOptions { q8, ..OPTIONS }).unwrap();
        let (together, alone) = (
            run(&checkpoint, &load(), &sequences, encoder_tokens, 77),
            run(&checkpoint, &load(), &sequences[1..], encoder_tokens, 1),
        );
        assert!(alone[0].len() == 135 - encoder_tokens && alone[0] == together[1], "{name}");
    }
}

#[test]
fn a_long_context_is_split_without_changing_a_bit() {
    // Segments double in length after 2,048 tokens.
    const PROMPT: usize = 2340;
    let mut tiny = Tiny::with_heads(2, 1, 16);
    tiny.config["max_position_embeddings"] = json!(4096);
    let (tokens, pages) = (random_tokens(1, PROMPT + 2), Vec::from_iter(0..80));
    let chunk = |position, len, logits| Chunk {
        tokens: &tokens[position..][..len],
        position,
        block_table: &pages,
        logits,
        ..Chunk::default()
    };
    let prefilled = |runtime: &dyn Runtime| {
        let model: Model = tiny.load(runtime, Some(DType::F32));
        (0..PROMPT)
            .step_by(180)
            .for_each(|position| _ = logits_of(&model, &[chunk(position, 180, 0)]).unwrap());
        model
    };
    let model = prefilled(&*GPU);
    let together = logits_of(&model, &[chunk(PROMPT, 2, 2)]).unwrap();
    let singly = [PROMPT, PROMPT + 1].map(|position| logits_of(&model, &[chunk(position, 1, 1)]).unwrap());
    assert!(together == singly.concat());
    let error = distance(&together, &logits_of(&prefilled(&twin()), &[chunk(PROMPT, 2, 2)]).unwrap());
    assert!(error < 2e-3, "it is off by {error}");
}
