//! The sampling kernel against the host's draw.

use bulkhead_kernels::{Isa, LogitEdit, SamplingParams};
use rand::Rng;

use super::context::{CheckContext, CheckFailure};
use crate::sampling::{SampleArgs, SamplingKernel, TokenInput};

/// The vocabulary of Llama 2.
const LEN: usize = 32_000;

pub(super) fn check(context: &mut CheckContext<'_>, sampler: &SamplingKernel) -> Result<(), CheckFailure> {
    let logits: Vec<_> = context.numbers(LEN).into_iter().map(|number| 8.0 * number).collect();
    let mask: Vec<u32> = (0..LEN / 32).map(|_| context.random.random()).collect();
    let mut edit = LogitEdit::new(7);
    edit.bias = 12.0;
    edit.mark_repeated();
    let greedy = SamplingParams {
        edits: Vec::new(),
        repetition_penalty: 1.2,
        mask: None,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        typical_p: 1.0,
        random: context.random.random(),
    };
    let draws = [
        SamplingParams { temperature: 0.8, top_k: 50, top_p: 0.9, mask: Some(&mask), ..greedy.clone() },
        SamplingParams { temperature: 1.5, min_p: 0.01, typical_p: 0.5, edits: vec![edit], ..greedy.clone() },
        greedy,
    ];

    let (row, scratch) =
        (context.array(&logits)?.address(), context.zeros(draws.len() * SamplingKernel::scratch_bytes(LEN))?);
    let requests = draws.clone().map(|draw| SampleArgs {
        logits: row,
        len: LEN,
        source: TokenInput::Sample(draw),
        alternatives: None,
    });
    for (outcome, draw) in sampler.sample(context.stream, &scratch, &requests)?.into_iter().zip(draws) {
        let expected = Isa::PORTABLE.sample(&logits, draw);
        if outcome.token != expected {
            return Err(CheckFailure(format!("it draws {:?} where {expected:?} is right", outcome.token)));
        }
    }
    Ok(())
}
