//! From logits to a token, and to log-probabilities.

use std::cmp::Ordering;

use crate::{Isa, Token};

/// Logits are kept within this, so that no sum or difference of them overflows. `-inf` is left to
/// mean "not allowed".
const LOGIT_LIMIT: f32 = 1e30;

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
        let mut scores: Vec<f32> = logits.iter().map(|&logit| bounded(logit)).collect();
        for &(token, delta) in self.logit_bias.iter().chain(bias) {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = bounded(*score + delta);
            }
        }
        self.penalise(&mut scores, tokens, prompt_len);
        if let Some(mask) = mask {
            apply_mask(&mut scores, mask);
        }

        let max = isa().max(&scores);
        if max == f32::NEG_INFINITY {
            return None;
        }
        if self.temperature <= 0.0 {
            return position(&scores, max);
        }
        let (weights, candidates) = self.shortlist(scores, max);
        let mut left = uniform(self.seed, tokens.len()) * mass(&candidates, &weights);
        let drawn = candidates.iter().find(|(token, _)| {
            left -= f64::from(weights[*token as usize]);
            left < 0.0
        });
        drawn.or(candidates.last()).map(|&(token, _)| token)
    }

    fn penalise(&self, scores: &mut [f32], tokens: &[Token], prompt_len: usize) {
        if (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) == (1.0, 0.0, 0.0) {
            return;
        }
        // Going backwards meets a token in the output, if it is there, before it meets it in the prompt.
        let mut seen = vec![false; scores.len()];
        for (i, &token) in tokens.iter().enumerate().rev() {
            let Some(score) = scores.get_mut(token as usize) else { continue };
            let is_output = i >= prompt_len;
            if !std::mem::replace(&mut seen[token as usize], true) {
                let scaled = if *score > 0.0 {
                    *score / self.repetition_penalty
                } else {
                    *score * self.repetition_penalty
                };
                *score = bounded(if is_output { scaled - self.presence_penalty } else { scaled });
            }
            if is_output {
                *score = bounded(*score - self.frequency_penalty);
            }
        }
    }

    /// Every token's weight, of which the greatest is 1, and the tokens that the cuts leave. There
    /// is at least one of those, and none has a weight of 0.
    fn shortlist(&self, mut scores: Vec<f32>, max: f32) -> (Vec<f32>, Vec<Candidate>) {
        // Ranked before the temperature, which at an extreme makes weights equal.
        let top = self.top_k.filter(|&k| k > 0 && k < scores.len()).map(|k| largest(&scores, k));
        let sum =
            isa().exp_and_sum(&mut scores, max, self.temperature.recip().clamp(f32::MIN_POSITIVE, f32::MAX));
        let weights = scores;

        // `top_p` is a share of what `top_k` left. `min_p` cuts the same ranking, so it can go first.
        let total = top.as_ref().map_or(f64::from(sum), |top| mass(top, &weights));
        // Tokens under this floor have less than `1 - top_p` even all together, so they need no ranking.
        let floor = (1.0 - self.top_p.max(0.0)) * total as f32 / weights.len() as f32;
        let floor = floor.max(self.min_p).clamp(f32::MIN_POSITIVE, 1.0);
        let mut candidates = match top {
            Some(mut top) => {
                top.retain(|&(token, _)| weights[token as usize] >= floor);
                top
            }
            None => at_least(&weights, floor),
        };
        if self.top_p < 1.0 {
            keep_mass(&mut candidates, &weights, f64::from(self.top_p) * total);
        }

        if self.typical_p < 1.0 {
            let total = mass(&candidates, &weights);
            let mut mean_log = 0.0;
            for (token, key) in &mut candidates {
                *key = weights[*token as usize].ln();
                mean_log += f64::from(weights[*token as usize] * *key) / total;
            }
            candidates.iter_mut().for_each(|(_, key)| *key = -(*key - mean_log as f32).abs());
            keep_mass(&mut candidates, &weights, f64::from(self.typical_p) * total);
        }
        (weights, candidates)
    }
}

/// A token's log-probability, and the likeliest tokens'. All are finite.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// The token's own.
    pub logprob: f32,
    /// The likeliest first.
    pub top: Vec<(Token, f32)>,
}

/// Scores `token` and the `top_n` likeliest by the model's own distribution.
pub fn score(logits: &[f32], token: Token, top_n: usize) -> Score {
    let mut scores: Vec<f32> = logits.iter().map(|&logit| bounded(logit)).collect();
    let own = scores.get(token as usize).copied().unwrap_or(-LOGIT_LIMIT);
    let mut top = largest(&scores, top_n);
    top.sort_unstable_by(rank);

    let max = isa().max(&scores).max(-LOGIT_LIMIT);
    let log_sum = isa().exp_and_sum(&mut scores, max, 1.0).max(1.0).ln();
    top.iter_mut().for_each(|(_, score)| *score = *score - max - log_sum);
    Score { logprob: own - max - log_sum, top }
}

/// A bad `BULKHEAD_ISA` is reported by [`crate::Runtime::new`].
fn isa() -> Isa {
    Isa::chosen().unwrap_or(Isa::PORTABLE)
}

/// NaN becomes the lowest logit. Unlike `clamp`, these comparisons are one vector instruction each.
#[inline]
fn bounded(logit: f32) -> f32 {
    let logit = if logit > -LOGIT_LIMIT { logit } else { -LOGIT_LIMIT };
    if logit < LOGIT_LIMIT { logit } else { LOGIT_LIMIT }
}

fn apply_mask(scores: &mut [f32], mask: &[u32]) {
    for (i, scores) in scores.chunks_mut(32).enumerate() {
        match mask.get(i).copied().unwrap_or(0) {
            0 => scores.fill(f32::NEG_INFINITY),
            word => {
                let mut refused = !word;
                while let Some(score) = scores.get_mut(refused.trailing_zeros() as usize) {
                    *score = f32::NEG_INFINITY;
                    refused &= refused - 1;
                }
            }
        }
    }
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

fn position(scores: &[f32], max: f32) -> Option<Token> {
    let mut first = None;
    scan(scores, max, |(token, _), floor| (first, *floor) = (Some(token), f32::INFINITY));
    first
}

fn at_least(weights: &[f32], floor: f32) -> Vec<Candidate> {
    let mut candidates = Vec::with_capacity(weights.len());
    scan(weights, floor, |candidate, _| candidates.push(candidate));
    candidates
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

/// Keeps the fewest best-ranked candidates whose weights reach `wanted`, and at least one. It
/// bisects by selection, which takes linear time where sorting would not.
fn keep_mass(candidates: &mut Vec<Candidate>, weights: &[f32], mut wanted: f64) {
    // All before `kept` stay, all from `end` go, and the last to stay is between them.
    let (mut kept, mut end) = (0, candidates.len());
    while end - kept > 1 {
        let middle = kept.midpoint(end);
        let (better, ..) = candidates[kept..end].select_nth_unstable_by(middle - kept, rank);
        match mass(better, weights) {
            enough if enough >= wanted => end = middle,
            short => (kept, wanted) = (middle, wanted - short),
        }
    }
    candidates.truncate(end);
}

/// The higher key first, and of equals the lower token.
fn rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn mass(candidates: &[Candidate], weights: &[f32]) -> f64 {
    candidates.iter().map(|&(token, _)| f64::from(weights[token as usize])).sum()
}

/// A number in `[0, 1)` from SplitMix64's mixer. A library's generator could change what a seed means.
fn uniform(seed: u64, position: usize) -> f64 {
    let mix = |x: u64| {
        let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    (mix(mix(seed) ^ position as u64) >> 11) as f64 / (1u64 << 53) as f64
}
