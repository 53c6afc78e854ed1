//! The sampler against a twin that sorts everything in f64.

use std::collections::BTreeMap;

use bulkhead_model::{Sampling, Token, logprobs};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const DRAWS: usize = 3000;

fn finite() -> impl Strategy<Value = f32> {
    use proptest::num::f32::{NEGATIVE, NORMAL, POSITIVE, SUBNORMAL, ZERO};
    prop_oneof![
        POSITIVE | NEGATIVE | NORMAL | SUBNORMAL | ZERO,
        Just(f32::MAX),
        Just(f32::MIN),
        Just(1.0),
        0.0..1.0f32
    ]
}

fn allows(mask: &[u32], token: usize) -> bool {
    mask.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn draws_follow_the_twin(
        logits in vec(-6.0..6.0f32, 1..90),
        mask in vec(any::<u32>().prop_map(|word| word | 1), 3),
        temperature in 0.3..3.0f32,
        top_k in proptest::option::of(1..40usize),
        cuts in [prop_oneof![Just(1.0), 0.1..1.0f32], prop_oneof![Just(1.0), 0.7..1.0f32], prop_oneof![Just(1.0), 0.1..1.0f32]],
    ) {
        let sampling = Sampling { temperature, top_k, top_p: cuts[0], min_p: 1.0 - cuts[1], typical_p: cuts[2], ..Sampling::default() };
        let expected = twin(&sampling, &logits, &mask);
        let (mut counts, history) = (BTreeMap::new(), [0; DRAWS]);
        for position in 0..DRAWS {
            let token = sampling.sample(&logits, Some(&mask), &[], &history[..position], 0).unwrap();
            prop_assert!(expected.contains_key(&token), "{token} should have been cut");
            *counts.entry(token).or_insert(0.0) += 1.0;
        }
        for (token, probability) in expected {
            let (count, mean) = (counts.get(&token).unwrap_or(&0.0), probability * DRAWS as f64);
            prop_assert!((count - mean).abs() <= 5.0 * mean.sqrt() + 2.0, "{token} came {count} times, not {mean}");
        }
    }

    #[test]
    fn scores_follow_a_plain_log_softmax(logits in vec(-30.0..30.0f32, 1..300), top_n in 0..20usize) {
        let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        let mut ranked: Vec<_> = (0..).zip(logits.iter().map(|logit| logit - log_sum)).collect();
        ranked.sort_by(|a, b| logits[b.0 as usize].total_cmp(&logits[a.0 as usize]));
        let score = logprobs(&logits, 0, top_n);
        prop_assert!((score.logprob - (logits[0] - log_sum)).abs() < 1e-4);
        prop_assert_eq!(score.top.len(), top_n.min(logits.len()));
        prop_assert!(score.top.iter().zip(ranked).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4));
    }
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn no_extreme_gives_a_masked_token_or_nan(
        logits in vec(prop_oneof![proptest::num::f32::ANY, finite()], 0..70),
        mask in vec(prop_oneof![any::<u32>(), Just(0), Just(4)], 0..3),
        settings in vec(finite(), 7),
        top_k in proptest::option::of(prop_oneof![0..80usize, Just(usize::MAX)]),
        bias in vec((0..80u32, finite()), 0..6),
        tokens in vec(0..80u32, 0..20),
    ) {
        let sampling = Sampling {
            temperature: settings[0], top_k, top_p: settings[1], min_p: settings[2], typical_p: settings[3],
            repetition_penalty: settings[4], frequency_penalty: settings[5], presence_penalty: settings[6],
            logit_bias: bias.clone(), seed: 5,
        };
        match sampling.sample(&logits, Some(&mask), &bias, &tokens, 4) {
            Some(token) => prop_assert!((token as usize) < logits.len() && allows(&mask, token as usize)),
            None => prop_assert!(!(0..logits.len()).any(|token| allows(&mask, token))),
        }
        let score = logprobs(&logits, 3, top_k.unwrap_or(1));
        prop_assert!(score.top.iter().map(|top| top.1).chain([score.logprob]).all(|x| x.is_finite() && x <= 0.0));
    }
}

#[test]
fn biases_and_penalties_move_the_greedy_choice() {
    let plain = Sampling::default;
    // The prompt is token 0, and the output so far is token 1, twice.
    for (sampling, logits, expected) in [
        (plain(), [1.0, 2.0, 2.0], 1),
        (Sampling { logit_bias: vec![(0, 0.6), (0, 0.6), (9, 9.0)], ..plain() }, [1.0, 2.0, 2.0], 0),
        (Sampling { repetition_penalty: 2.0, ..plain() }, [3.0, 3.0, 1.6], 2),
        (Sampling { repetition_penalty: 2.0, ..plain() }, [0.0, 3.0, 1.4], 1),
        (Sampling { repetition_penalty: 2.0, ..plain() }, [-1.0, -1.0, -1.9], 2),
        (Sampling { presence_penalty: 1.0, ..plain() }, [2.1, 3.0, 1.9], 0),
        (Sampling { presence_penalty: 1.0, ..plain() }, [0.0, 3.0, 1.9], 1),
        (Sampling { frequency_penalty: 1.0, ..plain() }, [1.2, 3.0, 1.1], 0),
        (Sampling { frequency_penalty: 1.0, ..plain() }, [0.9, 3.0, 0.9], 1),
        (Sampling { temperature: f32::MAX, top_k: Some(1), ..plain() }, [1.0, 1.0, 1.1], 2),
    ] {
        assert_eq!(
            sampling.sample(&logits, None, &[], &[0, 1, 1], 1),
            Some(expected),
            "{sampling:?} {logits:?}"
        );
    }
    assert_eq!(plain().sample(&[1.0, 2.0], None, &[(0, 1.5)], &[], 0), Some(0));
}

#[test]
fn a_draw_depends_only_on_the_seed_and_the_length() {
    let draw = |seed, tokens: &[Token]| {
        Sampling { temperature: 1.0, seed, ..Sampling::default() }.sample(
            &[0.0; 50_000],
            None,
            &[],
            tokens,
            0,
        )
    };
    assert_eq!(draw(1, &[1, 2]), draw(1, &[3, 4]));
    assert_ne!(draw(1, &[1, 2]), draw(2, &[1, 2]));
    assert_ne!(draw(1, &[1, 2]), draw(2, &[1]));
}

/// The probability of each token that may be drawn.
fn twin(sampling: &Sampling, logits: &[f32], mask: &[u32]) -> BTreeMap<Token, f64> {
    type Kept = Vec<(Token, f64)>;
    fn normalised(kept: Kept) -> Kept {
        let total: f64 = kept.iter().map(|(_, weight)| weight).sum();
        kept.into_iter().map(|(token, weight)| (token, weight / total)).collect()
    }
    fn first_with_mass(kept: Kept, mass: f32) -> Kept {
        let mut before = 0.0;
        let is_needed = |(_, probability): &(Token, f64)| {
            before += probability;
            before - probability < f64::from(mass)
        };
        normalised(kept.into_iter().take_while(is_needed).collect())
    }

    let weights = logits.iter().map(|logit| f64::from(logit / sampling.temperature).exp());
    let mut kept: Kept = (0..).zip(weights).filter(|&(token, _)| allows(mask, token as usize)).collect();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    kept.truncate(sampling.top_k.unwrap_or(usize::MAX));
    kept = first_with_mass(normalised(kept), sampling.top_p);
    let floor = kept[0].1 * f64::from(sampling.min_p);
    kept = normalised(kept.into_iter().filter(|&(_, probability)| probability >= floor).collect());
    let entropy: f64 = kept.iter().map(|(_, probability)| -probability * probability.ln()).sum();
    kept.sort_by(|a, b| (a.1.ln() + entropy).abs().total_cmp(&(b.1.ln() + entropy).abs()));
    first_with_mass(kept, sampling.typical_p).into_iter().collect()
}

/// The same cases in every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
