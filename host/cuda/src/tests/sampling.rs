use bulkhead_kernels::{Isa, LogitEdit, SamplingParams};
use proptest::collection::vec;
use proptest::num::f32::{ANY, NEGATIVE, NORMAL, POSITIVE, SUBNORMAL, ZERO};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::GPU;
use crate::sampling::{SampleArgs, SamplingKernel, TokenInput};

fn finite() -> impl Strategy<Value = f32> {
    prop_oneof![POSITIVE | NEGATIVE | NORMAL | SUBNORMAL | ZERO, Just(f32::MAX), Just(f32::MIN), Just(0.0)]
}

#[test]
fn requests_that_do_not_fit_together_take_turns() {
    let (row, scratch) =
        (GPU.array(&[0.0f32; 50]).unwrap(), GPU.zeros(2 * SamplingKernel::scratch_bytes(50)).unwrap());
    let request = |token| SampleArgs {
        logits: row.address(),
        len: 50,
        source: TokenInput::Known(token),
        alternatives: Some(1),
    };
    let outcomes = GPU
        .sampler
        .as_ref()
        .unwrap()
        .sample(&mut GPU.pass_stream(), &scratch, &[1, 2, 3, 4, 5].map(request))
        .unwrap();
    assert_eq!(Vec::from_iter(outcomes.iter().flat_map(|outcome| outcome.token)), [1, 2, 3, 4, 5]);
    assert!(outcomes.iter().all(|outcome| (outcome.logprob.unwrap() + 50f32.ln()).abs() < 1e-5));
}

proptest! {
    #![proptest_config(Config { cases: 100, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn the_kernel_and_every_instruction_set_draw_the_same_token(
        logits in prop_oneof![
            3 => vec(-12.0..12.0f32, 1..3000),
            1 => vec((-2..2i8).prop_map(f32::from), 1..3000),
            1 => vec(prop_oneof![ANY, finite()], 1..70),
        ],
        mask in proptest::option::of(vec(prop_oneof![any::<u32>(), Just(0)], 0..100)),
        edits in vec((any::<bool>(), -3.0..3.0f32, prop_oneof![9 => 0.0..2.0f32, 1 => finite()]), 0..40),
        [temperature, repetition_penalty] in [(), ()].map(|()| prop_oneof![6 => 0.2..3.0f32, 1 => finite()]),
        top_k in prop_oneof![Just(0), 1..1000usize],
        [top_p, min_p, typical_p] in [1.0f32, 0.0, 1.0].map(|off| prop_oneof![4 => Just(off), 4 => 0.0..1.0f32, 1 => finite()]),
        random in prop_oneof![8 => any::<u64>(), 1 => Just(0), 1 => Just(u64::MAX)],
    ) {
        let edits = (0..logits.len() as u32).step_by(3).zip(edits).map(|(token, (is_repeated, bias, penalty))| {
            let mut edit = LogitEdit::new(token);
            (edit.bias, edit.penalty) = (bias, penalty);
            is_repeated.then(|| edit.mark_repeated());
            edit
        });
        let (edits, mask, row) = (edits.collect(), mask.as_deref(), GPU.array(&logits).unwrap());
        let draw = SamplingParams { edits, repetition_penalty, mask, temperature, top_k, top_p, min_p, typical_p, random };
        let request = SampleArgs { logits: row.address(), len: logits.len(), source: TokenInput::Sample(draw.clone()), alternatives: None };
        let token = GPU.sampler.as_ref().unwrap().sample(&mut GPU.urgent_stream(), &GPU.urgent_scratch, &[request]).unwrap()[0].token;
        for isa in Isa::available() {
            prop_assert_eq!(isa.sample(&logits, draw.clone()), token, "{}", isa.name());
        }
    }
}
