//! State slots: T5's encoder on every back end, and the unbatched families.

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, Chunk, Error, KvKind, Model, PAGE_TOKENS, Runtime, Token};

use crate::OPTIONS;
use crate::families::fixture;
use crate::gpu::GPU;
use crate::pair::logits_of;
use crate::tiny::{logits_in_slot, random_tokens};

fn on_every_back_end(test: impl Fn(&dyn Runtime)) {
    test(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    test(&CpuRuntime::new(BackendKind::Candle, 1).unwrap());
    test(&*GPU);
}

fn load(name: &str, runtime: &dyn Runtime) -> Model {
    Checkpoint::open(&fixture(name)).unwrap().load(runtime, OPTIONS).unwrap()
}

/// A sequence of T5 in slot 0, which gets no more pages than the decoder's tokens need.
struct Sequence {
    tokens: Vec<Token>,
    encoder_tokens: usize,
}

impl Sequence {
    fn new(encoder_tokens: usize, decoder_tokens: usize) -> Self {
        Self { tokens: random_tokens(encoder_tokens as u64, encoder_tokens + decoder_tokens), encoder_tokens }
    }

    fn chunk(&self, position: usize, end: usize) -> Chunk<'_> {
        Chunk {
            tokens: &self.tokens[position..end],
            position,
            block_table: &[0, 1][..end.saturating_sub(self.encoder_tokens).div_ceil(PAGE_TOKENS)],
            state_slot: Some(0),
            logits: end.saturating_sub(position.max(self.encoder_tokens)),
            encoder_input: &self.tokens[..self.encoder_tokens],
            ..Chunk::default()
        }
    }

    fn run(&self, model: &Model) -> Vec<f32> {
        let (starts, len) = ((0..self.tokens.len()).step_by(25), self.tokens.len());
        starts
            .flat_map(|start| logits_of(model, &[self.chunk(start, len.min(start + 25))]).unwrap())
            .collect()
    }
}

#[test]
fn only_an_encoder_and_the_unbatched_families_have_slots() {
    let footprint =
        |name, runtime: &dyn Runtime| Checkpoint::open(&fixture(name)).unwrap().footprint(runtime, OPTIONS);
    on_every_back_end(|runtime| {
        assert_eq!(footprint("llama3", runtime).state_slot_bytes(0), None);
        let t5 = footprint("t5", runtime);
        let [one, full, more] =
            [1, PAGE_TOKENS, PAGE_TOKENS + 1].map(|tokens| t5.state_slot_bytes(tokens).unwrap());
        assert!(t5.page_bytes < one && one == full && more == 2 * one, "{t5:?}");
    });
    let unbatched = footprint("starcoder2", &CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    assert!(unbatched.state_slot_bytes(0).is_some() && unbatched.page_bytes > 0);
}

#[test]
fn a_slot_that_starts_afresh_forgets_its_earlier_sequence() {
    on_every_back_end(|runtime| {
        let used = load("t5", runtime);
        // The inputs end inside a page and at its end, and are both longer and shorter than the one before.
        for encoder_tokens in [45, 64, 3] {
            let sequence = Sequence::new(encoder_tokens, 34);
            assert!(sequence.run(&used) == sequence.run(&load("t5", runtime)), "{}", runtime.describe());
        }
    });

    let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
    let (used, tokens) = (load("starcoder2", &runtime), random_tokens(0, 9));
    logits_in_slot(&used, Some(0), &random_tokens(1, 20), 20);
    assert!(
        logits_in_slot(&used, Some(0), &tokens, 4)
            == logits_in_slot(&load("starcoder2", &runtime), Some(0), &tokens, 4)
    );
}

#[test]
fn a_chunk_can_be_run_again_after_the_encoder_has_done_its_part() {
    on_every_back_end(|runtime| {
        let (model, sequence) = (load("t5", runtime), Sequence::new(40, 10));
        let expected = sequence.run(&model);
        logits_of(&model, &[sequence.chunk(0, 25)]).unwrap();
        let failed = model.step(&[sequence.chunk(25, 50)], &mut |_| Err(Error::OutOfDeviceMemory));
        assert!(matches!(failed, Err(Error::OutOfDeviceMemory)));
        assert!(logits_of(&model, &[sequence.chunk(25, 50)]).unwrap() == expected, "{}", runtime.describe());
    });
}

#[test]
fn the_encoder_uses_a_slot_and_no_page() {
    on_every_back_end(|runtime| {
        let (model, sequence) = (load("t5", runtime), Sequence::new(64, 1));
        logits_of(&model, &[Chunk { block_table: &[0], ..sequence.chunk(0, 64) }]).unwrap();
        assert!(model.remove_page(KvKind::Full, 0).is_none());
        logits_of(&model, &[sequence.chunk(64, 65)]).unwrap();
        assert!(model.remove_page(KvKind::Full, 0).is_some() && model.remove_state_slot(0).is_some());
        assert!(model.remove_state_slot(0).is_none());
    });
}

#[test]
fn chunks_that_misuse_a_slot_are_refused_and_spoil_nothing() {
    let (model, sequence) =
        (load("t5", &CpuRuntime::new(BackendKind::Cpu, 1).unwrap()), Sequence::new(40, 10));
    let (expected, good) = (sequence.run(&model), sequence.chunk(25, 50));
    logits_of(&model, &[sequence.chunk(0, 25)]).unwrap();
    for (bad, cause) in [
        (&[Chunk { state_slot: None, ..good }][..], "need a state slot"),
        (&[good, good], "an earlier chunk has state slot 0"),
        (&[good, Chunk { state_slot: Some(1), ..good }], "state slot 1 is read, but was never written"),
        (&[Chunk { encoder_input: &[1; 30], ..good }], "started with another input"),
        (&[Chunk { block_table: &[], ..good }], "0 pages do not hold"),
        (&[sequence.chunk(26, 50)], "skips part of its input"),
        (&[sequence.chunk(40, 50)], "skips part of its input"),
    ] {
        let error = logits_of(&model, bad).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
    assert!(logits_of(&model, &[good]).unwrap() == expected);
}
