//! From logits to a token, and to log-probabilities.

use std::cmp::Ordering;

use bulkhead_kernels::{Isa, LOGIT_LIMIT, LogitEdit, SamplingParams, clamp_logit};

use crate::token::Token;

/// How to choose a token. The steps are applied in the order of `transformers`: biases, penalties,
/// temperature, `top_k`, `top_p`, `min_p`, `typical_p`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest likeliest tokens that have this much probability together.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Like `top_p`, but prefers the tokens whose surprise is nearest to the entropy.
    pub typical_p: f32,
    /// Divides the positive logits and multiplies the negative ones of tokens in the prompt or the output.
    pub repetition_penalty: f32,
    /// Is taken off a token's logit for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Is taken off a token's logit if it is in the output.
    pub presence_penalty: f32,
    /// Is added to the logits.
    pub logit_bias: Vec<(Token, f32)>,
    /// With the length of the sequence, this decides the random draw.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// Where the token after a row of logits comes from.
#[derive(Clone, Copy, Debug)]
pub enum Choice<'a> {
    /// It is known, as the next token of a prompt is.
    Given(Token),
    /// It is drawn. The fields are the arguments of [`Sampling::sample`].
    Draw {
        /// How.
        sampling: &'a Sampling,
        /// The tokens that are allowed.
        mask: Option<&'a [u32]>,
        /// Added to the logits.
        bias: &'a [(Token, f32)],
        /// The sequence so far.
        tokens: &'a [Token],
        /// How many of those are the prompt.
        prompt_len: usize,
    },
}

/// What is wanted of one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct SampleRequest<'a> {
    /// Only so many logits count, since an output layer may be wider than the vocabulary.
    pub vocabulary_len: usize,
    /// Where the token comes from.
    pub choice: Choice<'a>,
    /// With this, the token is given its [log-probability](logprobs), and so are this many of the likeliest.
    pub top_logprobs: Option<usize>,
}

/// The answer to a [`SampleRequest`].
#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    /// It is `None` if the mask allows nothing.
    pub token: Option<Token>,
    /// It is there if it was asked for and there is a token.
    pub logprobs: Option<Logprobs>,
}

impl SampleRequest<'_> {
    /// Answers the request on the host. The row has at least `vocabulary_len` logits.
    pub fn answer(&self, row: &[f32]) -> Sampled {
        let logits = &row[..self.vocabulary_len];
        let token = match self.choice {
            Choice::Given(token) => Some(token),
            Choice::Draw { sampling, mask, bias, tokens, prompt_len } => {
                sampling.sample(logits, mask, bias, tokens, prompt_len)
            }
        };
        Sampled {
            token,
            logprobs: token.zip(self.top_logprobs).map(|(token, top)| logprobs(logits, token, top)),
        }
    }
}

/// A token, and the key that it is ranked by.
type Candidate = (Token, f32);

impl Sampling {
    /// Chooses what follows `tokens`, of which the first `prompt_len` are the prompt. It is `None`
    /// when `mask` allows nothing; token `i` is allowed if bit `i % 32` of word `i / 32` is set.
    ///
    /// It allocates at most 16 bytes for each logit.
    pub fn sample(
        &self,
        logits: &[f32],
        mask: Option<&[u32]>,
        bias: &[(Token, f32)],
        tokens: &[Token],
        prompt_len: usize,
    ) -> Option<Token> {
        isa().sample(logits, self.prepare(logits.len(), mask, bias, tokens, prompt_len))
    }

    /// All of a choice that does not depend on the `len` logits, in a form that a GPU can take too.
    pub fn prepare<'a>(
        &self,
        len: usize,
        mask: Option<&'a [u32]>,
        bias: &[(Token, f32)],
        tokens: &[Token],
        prompt_len: usize,
    ) -> SamplingParams<'a> {
        let penalties = (self.repetition_penalty, self.frequency_penalty, self.presence_penalty);
        let penalised = if penalties == (1.0, 0.0, 0.0) { &[] } else { tokens };
        let most = len.min(self.logit_bias.len() + bias.len() + penalised.len());
        // For each token, 1 more than the index of its edit.
        let (mut edits, mut slots) = (Vec::with_capacity(most), vec![0u32; if most > 0 { len } else { 0 }]);
        let mut edit = |token: Token, change: &dyn Fn(&mut LogitEdit, bool)| {
            let Some(slot) = slots.get_mut(token as usize) else { return };
            let is_new = *slot == 0;
            if is_new {
                edits.push(LogitEdit::new(token));
                *slot = edits.len() as u32;
            }
            change(&mut edits[*slot as usize - 1], is_new);
        };
        // Going backwards meets a token in the output, if it is there, before it meets it in the prompt.
        for (position, &token) in penalised.iter().enumerate().rev() {
            edit(token, &|edit, is_new| {
                edit.mark_repeated();
                if position >= prompt_len {
                    edit.penalty += self.frequency_penalty + if is_new { self.presence_penalty } else { 0.0 };
                }
            });
        }
        for &(token, delta) in self.logit_bias.iter().chain(bias) {
            edit(token, &|edit, _| edit.bias = clamp_logit(edit.bias + delta));
        }

        let Self { repetition_penalty, temperature, top_p, min_p, typical_p, .. } = *self;
        let (top_k, random) = (self.top_k.unwrap_or(0), random(self.seed, tokens.len()));
        SamplingParams {
            edits,
            repetition_penalty,
            mask,
            temperature,
            top_k,
            top_p,
            min_p,
            typical_p,
            random,
        }
    }
}

/// A token's log-probability, and the likeliest tokens'. All are finite.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token's own.
    pub logprob: f32,
    /// The likeliest first.
    pub top: Vec<(Token, f32)>,
}

/// Scores `token` and the `top_n` likeliest by the model's own distribution.
pub fn logprobs(logits: &[f32], token: Token, top_n: usize) -> Logprobs {
    let mut scores: Vec<f32> = logits.iter().map(|&logit| clamp_logit(logit)).collect();
    let own = scores.get(token as usize).copied().unwrap_or(-LOGIT_LIMIT);
    let mut top = largest(&scores, top_n);
    top.sort_unstable_by(rank);

    let max = isa().max(&scores).max(-LOGIT_LIMIT);
    let log_sum = isa().exp_and_sum(&mut scores, max, 1.0).max(1.0).ln();
    top.iter_mut().for_each(|(_, score)| *score = *score - max - log_sum);
    Logprobs { logprob: own - max - log_sum, top }
}

/// A bad `BULKHEAD_ISA` is reported by the CPU's back end.
fn isa() -> Isa {
    Isa::chosen().unwrap_or(Isa::PORTABLE)
}

/// Calls `f` with each number that is at least the floor, which `f` may raise. Most runs of numbers
/// have none, and a test without branches rules those out in a few vector instructions.
fn scan(numbers: &[f32], mut floor: f32, mut f: impl FnMut(Candidate, &mut f32)) {
    const RUN: usize = 32;
    for (run, numbers) in numbers.chunks(RUN).enumerate() {
        if numbers.iter().fold(false, |any, &number| any | (number >= floor)) {
            for (i, &number) in numbers.iter().enumerate() {
                if number >= floor {
                    f(((run * RUN + i) as Token, number), &mut floor);
                }
            }
        }
    }
}

/// The `k` highest scores that are allowed, in no order.
fn largest(scores: &[f32], k: usize) -> Vec<Candidate> {
    if k == 0 {
        return Vec::new();
    }
    let room = k.saturating_mul(2).min(scores.len());
    let mut best = Vec::with_capacity(room);
    let cut = |best: &mut Vec<Candidate>, floor: &mut f32| {
        if best.len() > k {
            *floor = best.select_nth_unstable_by(k - 1, rank).1.1.next_up();
            best.truncate(k);
        }
    };
    scan(scores, -LOGIT_LIMIT, |candidate, floor| {
        best.push(candidate);
        if best.len() == room {
            cut(&mut best, floor);
        }
    });
    cut(&mut best, &mut 0.0);
    best
}

/// The higher key first, and of equals the lower token.
fn rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// From SplitMix64's mixer. A library's generator could change what a seed means.
fn random(seed: u64, position: usize) -> u64 {
    let mix = |x: u64| {
        let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    mix(mix(seed) ^ position as u64)
}
