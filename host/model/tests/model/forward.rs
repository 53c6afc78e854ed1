//! The forward pass on a small model: batching, pages, and one back end against the other.

use bulkhead_cpu::{BackendKind, CpuRuntime, Isa};
use bulkhead_model::{Checkpoint, Chunk, DType, KvKind, Model, PAGE_TOKENS, Token, bench};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::OPTIONS;
use crate::support::HostForward;
use crate::tiny::{Tiny, VOCABULARY, logits, random_tokens};

const DTYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

#[test]
fn a_row_is_bit_identical_however_it_is_batched_chunked_and_threaded() {
    for (isa, dtype) in Isa::available().flat_map(|isa| DTYPES.map(|dtype| (isa, dtype))) {
        let load = |threads| Tiny::default().load(&CpuRuntime::with_isa(isa, threads).unwrap(), Some(dtype));
        let (alone, together) = (load(1), load(3));
        // The second round finds the first one's keys still in its pages.
        for seed in 0..2 {
            let sequences = [600, 1, 33, 290, 64].map(|len| random_tokens(seed + len as u64, len));
            for (tokens, batched) in sequences.iter().zip(ragged(&together, &sequences, seed)) {
                assert!(
                    logits(&alone, tokens, 1) == batched,
                    "{} in {dtype}, {} tokens",
                    isa.name(),
                    tokens.len()
                );
            }
        }
    }
}

#[test]
fn the_back_ends_agree() {
    let sequences = [600, 7, 70].map(|len| random_tokens(3, len));
    let twin =
        ragged(&Tiny::default().load(&CpuRuntime::new(BackendKind::Candle, 2).unwrap(), None), &sequences, 0);
    for (isa, dtype) in Isa::available().flat_map(|isa| DTYPES.map(|dtype| (isa, dtype))) {
        let model = Tiny::default().load(&CpuRuntime::with_isa(isa, 2).unwrap(), Some(dtype));
        let ours = ragged(&model, &sequences, 1);
        let errors =
            ours.concat().concat().into_iter().zip(twin.concat().concat()).map(|(a, b)| (a - b).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        // A sum that differs in its last bit can round to another f16 in a page.
        let tolerance = if dtype == DType::Bf16 && isa.name() == "avx512" { 0.1 } else { 5e-3 };
        assert!(worst < tolerance, "{} in {dtype} is off by {worst}", isa.name());
    }
}

#[test]
fn sequences_share_pages_even_in_the_pass_that_fills_them() {
    let model = Tiny::default().load(&CpuRuntime::new(BackendKind::Cpu, 2).unwrap(), None);
    let first = random_tokens(0, 2 * PAGE_TOKENS + 5);
    let second = [&first[..2 * PAGE_TOKENS], &random_tokens(1, 9)].concat();
    let chunks = [
        Chunk {
            tokens: &second[2 * PAGE_TOKENS..],
            position: 2 * PAGE_TOKENS,
            block_table: &[50, 51, 53],
            logits: 1,
            ..Chunk::default()
        },
        Chunk { tokens: &first, position: 0, block_table: &[50, 51, 52], logits: 1, ..Chunk::default() },
    ];
    let mut last = Vec::new();
    model.forward(&chunks, &mut |_, _, logits| last.push(logits.to_vec())).unwrap();
    assert!(last == [&second, &first].map(|tokens| logits(&model, tokens, 100).pop().unwrap()));
}

#[test]
fn a_page_can_be_freed_during_a_pass() {
    for backend in [BackendKind::Cpu, BackendKind::Candle] {
        let model = Tiny::default().load(&CpuRuntime::new(backend, 2).unwrap(), None);
        logits(&model, &random_tokens(0, PAGE_TOKENS), PAGE_TOKENS);
        let continues = [Chunk {
            tokens: &[1],
            position: PAGE_TOKENS,
            block_table: &[0, 1],
            logits: 0,
            ..Chunk::default()
        }];
        model.forward(&continues, &mut |_, _, _| {}).unwrap();

        let other = Chunk { tokens: &[1], position: 0, block_table: &[7], logits: 1, ..Chunk::default() };
        let free = || [0, 999].map(|page| drop(model.remove_page(KvKind::Full, page)));
        model
            .forward(&[other], &mut |_, _, _| _ = std::thread::scope(|scope| scope.spawn(free).join()))
            .unwrap();
        let error = model.forward(&continues, &mut |_, _, _| {}).unwrap_err();
        assert_eq!(error.to_string(), "page 0 is read, but was never written");
    }
}

#[test]
fn bad_chunks_are_refused_and_spoil_nothing() {
    let model = Tiny::default().load(&CpuRuntime::new(BackendKind::Cpu, 2).unwrap(), None);
    let tokens = random_tokens(0, PAGE_TOKENS + 1);
    let expected = logits(&model, &tokens, 50).pop().unwrap();
    let good = Chunk {
        tokens: &tokens[PAGE_TOKENS..],
        position: PAGE_TOKENS,
        block_table: &[0, 1],
        logits: 1,
        ..Chunk::default()
    };
    for (bad, cause) in [
        (Chunk { tokens: &[VOCABULARY as Token], ..good }, "token 101 is outside"),
        (Chunk { tokens: &[0; 192], ..good }, "a pass has 193 tokens"),
        (Chunk { logits: 2, ..good }, "2 tokens of 1"),
        (Chunk { block_table: &[0], ..good }, "1 pages do not hold"),
        (Chunk { position: usize::MAX, ..good }, "2 pages do not hold"),
        (Chunk { block_table: &[u32::MAX, 2], ..good }, "never written"),
        (Chunk { state_slot: Some(0), ..good }, "have no state slot"),
    ] {
        let error = model.forward(&[good, bad], &mut |_, _, _| panic!("no logits are due")).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
    let mut after = Vec::new();
    model.forward(&[good], &mut |_, _, logits| after = logits.to_vec()).unwrap();
    assert_eq!(after, expected);
}

#[test]
fn the_benchmark_has_the_peers_keys() {
    let folder = Tiny::default().write();
    let (checkpoint, runtime) =
        (Checkpoint::open(folder.path()).unwrap(), CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    let rates = bench::engine(&checkpoint, &runtime, OPTIONS, 100, &[]).unwrap();
    let keys: Vec<_> = rates.iter().map(|(key, _)| key).collect();
    assert_eq!(keys, ["prefill_512", "decode_batch_1", "decode_batch_8", "decode_batch_32"]);
}

/// All the logits of all the sequences, from passes that take a random few tokens of each.
pub fn ragged(model: &Model, sequences: &[Vec<Token>], seed: u64) -> Vec<Vec<Vec<f32>>> {
    let mut random = StdRng::seed_from_u64(seed);
    let count = sequences.len();
    let pages: Vec<Vec<u32>> =
        (0..count as u32).map(|i| (0..32).rev().map(|page| page * count as u32 + i).collect()).collect();
    let mut all = vec![Vec::new(); count];
    while all.iter().zip(sequences).any(|(done, tokens)| done.len() < tokens.len()) {
        let chunks = (0..count).map(|i| {
            let (rest, most) = (
                &sequences[i][all[i].len()..],
                if random.random() { 2 } else { OPTIONS.step_tokens / count },
            );
            let tokens = &rest[..random.random_range(0..=most).min(rest.len())];
            Chunk {
                tokens,
                position: all[i].len(),
                block_table: &pages[i],
                logits: tokens.len(),
                ..Chunk::default()
            }
        });
        let chunks: Vec<_> = chunks.collect();
        let on_logits = &mut |i: usize, position, logits: &[f32]| {
            assert_eq!(position, all[i].len());
            all[i].push(logits.to_vec());
        };
        model.forward(&chunks, on_logits).unwrap();
    }
    all
}
