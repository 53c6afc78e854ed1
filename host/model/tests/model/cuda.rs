//! The results of the `cuda` back end. These tests run on the stand-in driver, or with `BULKHEAD_TEST_GPU`
//! set on the machine's first GPU.

use std::sync::LazyLock;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_cuda::{CudaRuntime, Kernel};
use bulkhead_model::{
    Checkpoint, Choice, Chunk, DType, LoadOptions, Logits, Model, Runtime, SampleRequest, Sampling, logprobs,
};
use serde_json::json;

use crate::OPTIONS;
use crate::families::{fixture, run};
use crate::forward::ragged;
use crate::pair::{Pair, distance, logits_of};
use crate::tiny::{Tiny, VOCABULARY, logits, random_tokens};

/// Every family that the decoder describes in every format, and whether to quantize.
pub const VARIANTS: [(&str, bool); 18] = [
    ("llama2", false),
    ("llama3", false),
    ("mistral", false),
    ("qwen2", false),
    ("qwen3", false),
    ("qwen3", true),
    ("phi", false),
    ("phi3", false),
    ("gpt2", false),
    ("gpt2", true),
    ("gpt_neox", false),
    ("t5", false),
    ("t5", true),
    ("gptq", false),
    ("gptq-act-order", false),
    ("llama.gguf", false),
    ("qwen2.gguf", false),
    ("qwen3.gguf", false),
];

pub static GPU: LazyLock<CudaRuntime> = LazyLock::new(|| match std::env::var_os("BULKHEAD_TEST_GPU") {
    Some(_) => CudaRuntime::open(0, 2).unwrap(),
    None => crate::device::open().0,
});

fn twin() -> CpuRuntime {
    CpuRuntime::new(BackendKind::Candle, 1).unwrap()
}

/// How far a model on `runtime` is from the twin.
pub fn error_of(runtime: &dyn Runtime, name: &str, options: LoadOptions) -> f32 {
    let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
    let run = |runtime: &dyn Runtime| Pair::of(&checkpoint).run(&checkpoint.load(runtime, options).unwrap());
    distance(&run(runtime), &run(&twin()))
}

#[test]
fn every_kernel_passes_the_start_up_check() {
    let checks = GPU.kernel_checks();
    assert!(
        checks.len() == Kernel::ALL.len() && checks.iter().all(|check| check.fault.is_none()),
        "{checks:?}"
    );
}

#[test]
fn every_graph_gives_what_a_sequence_gets_alone() {
    let model = Tiny::default().load(&*GPU, None);
    let (tokens, pages) = (random_tokens(0, 45), Vec::from_iter((0..45).map(|page| [page])));
    let chunks = tokens.chunks(1).zip(&pages).map(|(tokens, pages)| Chunk {
        tokens,
        position: 0,
        pages,
        logits: 1,
        state_slot: None,
        encoder_input: &[],
    });
    let chunks: Vec<_> = chunks.collect();
    let alone: Vec<_> = chunks.chunks(1).flat_map(|chunk| logits_of(&model, chunk).unwrap()).collect();
    // A graph is used again with fewer rows than it has had, and the last batch has too many for any.
    for len in [2, 4, 3, 9, 32, 17, 40, 33, 45] {
        assert!(logits_of(&model, &chunks[..len]).unwrap() == alone[..len * VOCABULARY], "{len} sequences");
    }
}

#[test]
fn rows_are_sampled_as_on_the_host_in_the_step_and_after_the_model_has_gone() {
    const LEN: usize = VOCABULARY - 1;
    let samplings = (0..10).map(|seed| Sampling {
        temperature: 0.9,
        repetition_penalty: 1.5,
        frequency_penalty: 0.3,
        seed,
        ..Sampling::default()
    });
    let samplings: Vec<_> = samplings.collect();
    let (mask, bias, tokens) =
        (Some(&[0xf0f0_ffff, 0, !0][..]), &[(3, 2.0), (500, 9.0)][..], &[1, 2, 3, 3][..]);
    let draws = samplings.iter().map(|sampling| Choice::Draw { sampling, mask, bias, tokens, prompt_len: 2 });
    let nothing = Choice::Draw { sampling: &samplings[0], mask: Some(&[]), bias, tokens, prompt_len: 2 };
    let requests = draws.chain([Choice::Given(5), nothing]).enumerate().map(|(index, choice)| {
        (
            index % 2,
            SampleRequest { vocabulary_len: LEN, choice, top_logprobs: [None, Some(3), Some(0)][index % 3] },
        )
    });
    let requests: Vec<_> = requests.collect();

    let mut kept = [(); 2].map(|()| Logits::new(LEN));
    assert!(kept[0].sample(Choice::Given(0), None).is_err());
    for runtime in [&CpuRuntime::new(BackendKind::Cpu, 2).unwrap() as &dyn Runtime, &*GPU, &*GPU, &twin()] {
        let (model, mut in_step) = (Tiny::default().load(runtime, None), Vec::new());
        let chunks = [Chunk {
            tokens: &[1, 2, 3],
            position: 0,
            pages: &[0],
            logits: 2,
            state_slot: None,
            encoder_input: &[],
        }];
        let rows = logits_of(&model, &chunks).unwrap();
        let result = model.step(&chunks, &mut |batch| {
            assert!(batch.keep(0, &mut Logits::new(1 << 20)).unwrap_err().is_callers());
            in_step = batch.sample(&requests)?;
            kept.iter_mut().enumerate().try_for_each(|(row, kept)| batch.keep(row, kept))
        });
        result.unwrap();
        drop(model);

        assert_eq!(in_step.len(), requests.len());
        for (&(row, request), sampled) in requests.iter().zip(in_step) {
            let logits = &rows[row * VOCABULARY..][..LEN];
            let token = match request.choice {
                Choice::Given(token) => Some(token),
                Choice::Draw { sampling, mask, .. } => sampling.sample(logits, mask, bias, tokens, 2),
            };
            assert_eq!(kept[row].sample(request.choice, request.top_logprobs).unwrap(), sampled);
            let expected = token.zip(request.top_logprobs).map(|(token, top)| logprobs(logits, token, top));
            assert_eq!((sampled.token, sampled.logprobs.is_some()), (token, expected.is_some()));
            let Some((ours, expected)) = sampled.logprobs.zip(expected) else { continue };
            assert!((ours.logprob - expected.logprob).abs() < 1e-5 && ours.top.len() == expected.top.len());
            assert!(ours.top.iter().zip(expected.top).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-5));
        }
    }
}

mod slow {
    use super::*;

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
        for (queries, kv, dim) in [(2, 2, 2), (4, 1, 80), (4, 2, 128), (2, 1, 256), (1, 1, 272), (71, 1, 8)] {
            let (tiny, sequences) =
                (Tiny::with_heads(queries, kv, dim), [140, 9].map(|len| random_tokens(5, len)));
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
        for (name, q8) in [
            ("mistral", false),
            ("qwen3", true),
            ("t5", false),
            ("gptq-act-order", false),
            ("llama.gguf", false),
        ] {
            let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
            let encoder_tokens = if checkpoint.start_token().is_some() { 20 } else { 0 };
            let sequences = [150, 135].map(|len| random_tokens(len as u64, len));
            let load = || checkpoint.load(&*GPU, LoadOptions { q8, ..OPTIONS }).unwrap();
            let (together, alone) = (
                run(&load(), &sequences, encoder_tokens, 77),
                run(&load(), &sequences[1..], encoder_tokens, 1),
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
            pages: &pages,
            logits,
            state_slot: None,
            encoder_input: &[],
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
        let singly =
            [PROMPT, PROMPT + 1].map(|position| logits_of(&model, &[chunk(position, 1, 1)]).unwrap());
        assert!(together == singly.concat());
        let error = distance(&together, &logits_of(&prefilled(&twin()), &[chunk(PROMPT, 2, 2)]).unwrap());
        assert!(error < 2e-3, "it is off by {error}");
    }

    #[test]
    fn the_long_tail_is_left_to_the_cpu() {
        let checkpoint = Checkpoint::open(&fixture("gemma2")).unwrap();
        assert!(!checkpoint.runs_on(&*GPU) && checkpoint.runs_on(&twin()));
        let Err(error) = checkpoint.load(&*GPU, OPTIONS) else { panic!("it should be refused") };
        assert!(error.is_callers() && error.to_string().contains("only on the CPU"), "{error}");
    }
}
