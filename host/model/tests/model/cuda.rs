//! The results of the `cuda` back end. These tests run on the stand-in driver, or with `BULKHEAD_TEST_GPU`
//! set on the machine's first GPU.

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_cuda::Kernel;
use bulkhead_model::{
    Checkpoint, Chunk, Runtime, SampleRequest, Sampling, SavedLogits, TokenSource, logprobs,
};

use crate::OPTIONS;
use crate::families::fixture;
use crate::gpu::{GPU, twin};
use crate::pair::logits_of;
use crate::tiny::{Tiny, VOCABULARY, random_tokens};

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
        block_table: pages,
        logits: 1,
        ..Chunk::default()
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
    let draws =
        samplings.iter().map(|sampling| TokenSource::Sample { sampling, mask, bias, tokens, prompt_len: 2 });
    let nothing =
        TokenSource::Sample { sampling: &samplings[0], mask: Some(&[]), bias, tokens, prompt_len: 2 };
    let requests = draws.chain([TokenSource::Known(5), nothing]).enumerate().map(|(index, source)| {
        (
            index % 2,
            SampleRequest { vocabulary_len: LEN, source, top_logprobs: [None, Some(3), Some(0)][index % 3] },
        )
    });
    let requests: Vec<_> = requests.collect();

    let mut kept = [(); 2].map(|()| SavedLogits::new(LEN));
    assert!(kept[0].sample(TokenSource::Known(0), None).is_err());
    for runtime in [&CpuRuntime::new(BackendKind::Cpu, 2).unwrap() as &dyn Runtime, &*GPU, &*GPU, &twin()] {
        let (model, mut in_step) = (Tiny::default().load(runtime, None), Vec::new());
        let chunks =
            [Chunk { tokens: &[1, 2, 3], position: 0, block_table: &[0], logits: 2, ..Chunk::default() }];
        let rows = logits_of(&model, &chunks).unwrap();
        let result = model.step(&chunks, &mut |batch| {
            assert!(batch.save(0, &mut SavedLogits::new(1 << 20)).unwrap_err().is_callers());
            in_step = batch.sample(&requests)?;
            kept.iter_mut().enumerate().try_for_each(|(row, kept)| batch.save(row, kept))
        });
        result.unwrap();
        drop(model);

        assert_eq!(in_step.len(), requests.len());
        for (&(row, request), sampled) in requests.iter().zip(in_step) {
            let logits = &rows[row * VOCABULARY..][..LEN];
            let token = match request.source {
                TokenSource::Known(token) => Some(token),
                TokenSource::Sample { sampling, mask, .. } => sampling.sample(logits, mask, bias, tokens, 2),
            };
            assert_eq!(kept[row].sample(request.source, request.top_logprobs).unwrap(), sampled);
            let expected = token.zip(request.top_logprobs).map(|(token, top)| logprobs(logits, token, top));
            assert_eq!((sampled.token, sampled.logprobs.is_some()), (token, expected.is_some()));
            let Some((ours, expected)) = sampled.logprobs.zip(expected) else { continue };
            assert!((ours.logprob - expected.logprob).abs() < 1e-5 && ours.top.len() == expected.top.len());
            assert!(ours.top.iter().zip(expected.top).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-5));
        }
    }
}

#[test]
fn the_unbatched_families_are_left_to_the_cpu() {
    let checkpoint = Checkpoint::open(&fixture("starcoder2")).unwrap();
    assert!(!checkpoint.runs_on(&*GPU) && checkpoint.runs_on(&twin()));
    let Err(error) = checkpoint.load(&*GPU, OPTIONS) else { panic!("it should be refused") };
    assert!(error.is_callers() && error.to_string().contains("only on the CPU"), "{error}");
}
