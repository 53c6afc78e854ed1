//! A real model against what `transformers` generates in float32.

use std::path::PathBuf;

use bulkhead_cpu::{BackendKind, CpuRuntime, Isa};
use bulkhead_model::{Checkpoint, Chunk, Model, Runtime, Sampling, Token, logprobs};
use bulkhead_tokenizer::{Encoded, Manifest, Overflow, Segment};
use serde::Deserialize;

use crate::OPTIONS;
use crate::support::{HostForward, download};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Rounding may swap two tokens whose log-probabilities are closer than this.
const MARGIN: f32 = 0.15;
const MEAN_ERROR: f32 = 0.03;

#[derive(Deserialize)]
struct Case {
    model: String,
    prompt: String,
    prompt_ids: Vec<Token>,
    ids: Vec<Token>,
    logprobs: Vec<f32>,
    margins: Vec<f32>,
}

#[test]
fn prompts_tokenize_alike() {
    let tokenizer = Manifest::read(&smollm2()).unwrap().load_tokenizer().unwrap();
    for case in cases() {
        let encoded = tokenizer.encode(&[Segment::Markup(&case.prompt)], true, Overflow::Refuse(usize::MAX));
        assert_eq!(encoded.unwrap(), Encoded::Tokens(case.prompt_ids));
    }
}

#[test]
fn cpu_matches_on_every_instruction_set() {
    for isa in Isa::available() {
        // The slow one has met long prompts in the tests of the kernels and of small models.
        let is_slow = isa == Isa::PORTABLE;
        check(&CpuRuntime::with_isa(isa, 2).unwrap(), if is_slow { 30 } else { usize::MAX });
    }
}

#[test]
fn candle_matches() {
    check(&CpuRuntime::new(BackendKind::Candle, 2).unwrap(), usize::MAX);
}

pub fn smollm2() -> PathBuf {
    download(SMOLLM2)
}

fn cases() -> Vec<Case> {
    let lines = include_str!("../../../../../tests/data/greedy.jsonl").lines();
    let cases: Vec<Case> = lines
        .map(|line| serde_json::from_str::<Case>(line).unwrap())
        .filter(|case| case.model == SMOLLM2)
        .collect();
    assert_eq!(cases.len(), 6);
    cases
}

fn check(runtime: &dyn Runtime, longest_prompt_tokens: usize) {
    let model = Checkpoint::open(&smollm2()).unwrap().load(runtime, OPTIONS).unwrap();
    let cases: Vec<Case> =
        cases().into_iter().filter(|case| case.prompt_ids.len() <= longest_prompt_tokens).collect();
    for (case, steps) in cases.iter().zip(follow(&model, &cases)) {
        let context = format!("{}, {:.30}", runtime.describe(), case.prompt);
        assert_eq!(steps.len(), case.ids.len());
        let mut total_error = 0.0;
        for (i, (token, logprob)) in steps.into_iter().enumerate() {
            assert!(token == case.ids[i] || case.margins[i] < MARGIN, "{context}: token {i} is {token}");
            let error = (logprob - case.logprobs[i]).abs();
            assert!(error <= MARGIN, "{context}: log-probability {i} is off by {error}");
            total_error += error;
        }
        assert!(
            total_error / case.ids.len() as f32 <= MEAN_ERROR,
            "{context}: the errors add up to {total_error}"
        );
    }
}

/// Feeds all the cases their reference tokens, in shared passes. For each step it gives the model's
/// own choice, and its log-probability of the reference's.
fn follow(model: &Model, cases: &[Case]) -> Vec<Vec<(Token, f32)>> {
    let tokens: Vec<Vec<Token>> =
        cases.iter().map(|case| [&case.prompt_ids[..], &case.ids].concat()).collect();
    let pages: Vec<Vec<u32>> = (0..cases.len() as u32).map(|i| (16 * i..16 * (i + 1)).collect()).collect();
    let (mut done, mut steps) = (vec![0; cases.len()], vec![Vec::new(); cases.len()]);
    while done.iter().zip(&tokens).any(|(&done, tokens)| done + 1 < tokens.len()) {
        let chunks = cases.iter().enumerate().map(|(i, case)| {
            let position = done[i];
            done[i] = case.prompt_ids.len().clamp(position + 1, position + 100).min(tokens[i].len() - 1);
            let logits = usize::from(done[i] > position && done[i] >= case.prompt_ids.len());
            Chunk {
                tokens: &tokens[i][position..done[i]],
                position,
                block_table: &pages[i],
                logits,
                ..Chunk::default()
            }
        });
        let on_logits = &mut |i: usize, position: usize, logits: &[f32]| {
            let source = Sampling::default().sample(logits, None, &[], &[], 0).unwrap();
            steps[i].push((source, logprobs(logits, tokens[i][position + 1], 0).logprob));
        };
        model.forward(&chunks.collect::<Vec<_>>(), on_logits).unwrap();
    }
    steps
}
