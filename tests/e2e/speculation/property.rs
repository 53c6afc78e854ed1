//! Random requests give the same tokens and log-probabilities with speculation and without.
//!
//! `SEEDS=100..200` runs other seeds.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::prelude::*;

use super::*;
use crate::batching::with_spare_bytes_for;

/// Plain attention, a sliding window, both kinds of recurrent layer, experts, LongRoPE and an encoder.
const FAMILIES: [&str; 7] = ["llama3", "gemma3", "qwen3_5", "lfm2", "qwen3_moe", "phi3-long", "t5"];

/// A family's tiny checkpoint. T5's vocabulary has no digits, so it gets Llama's.
pub fn checkpoint(family: &str) -> ModelCopy {
    let copy = ModelCopy::of(tiny(family).as_ref());
    if family == "t5" {
        let tokenizer = std::fs::read(format!("{}/tokenizer.json", tiny("llama3"))).unwrap();
        std::fs::write(copy.make_writable("tokenizer.json"), tokenizer).unwrap();
    }
    copy
}

/// The accepted and rejected draft tokens of the requests that have each feature.
#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<String, [u64; 2]>);

impl Coverage {
    fn add(&mut self, features: &[&str], drafts: [u64; 2]) {
        for &feature in features {
            let sums = self.0.entry(feature.into()).or_default();
            *sums = [sums[0] + drafts[0], sums[1] + drafts[1]];
        }
    }

    #[track_caller]
    pub fn assert_drafts_went_both_ways(&self, features: &[&str]) {
        for &feature in features {
            assert!(self.0.get(feature).is_some_and(|sums| !sums.contains(&0)), "{feature} in {self:?}");
        }
    }
}

/// Each feature of a request, with the chance that a request has it, and its fields in one or more variants.
fn features() -> [(&'static str, f64, Vec<Value>); 7] {
    let filters = |filters: Value| json!({ "filters": filters });
    let sampler = |name| json!({ "sampler": { "name": name } });
    [
        ("greedy", 0.25, vec![json!({ "temperature": 0 })]),
        (
            "truncation",
            0.3,
            vec![json!({ "top_k": 4 }), json!({ "top_p": 0.7, "min_p": 0.05, "typical_p": 0.9 })],
        ),
        (
            "penalties",
            0.3,
            vec![json!({ "frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.1 })],
        ),
        ("stop", 0.25, vec![json!({ "stop": ["42", "77"] }), json!({ "stop": ["13"] })]),
        ("no logprobs", 0.25, vec![json!({ "logprobs": null })]),
        ("sampler", 0.3, ["top-n-sigma", "xtc", "mirostat"].map(sampler).into()),
        (
            "filter",
            0.4,
            vec![
                filters(json!([regex("([0-4]{3}[5-9]{2})+")])),
                filters(json!([regex("([0-9]{5}9876){4}[0-9]{2}")])),
                filters(json!([regex("[0-7]{12}").with(json!({ "after": "8" }))])),
                filters(json!([{ "name": "dry", "params": { "multiplier": 3 } }])),
            ],
        ),
    ]
}

/// Changes, drops or adds a digit here and there, and goes on past the end.
fn garble(text: &str, rng: &mut StdRng) -> String {
    let error_rate = *[0.0, 0.04, 0.15].choose(rng).unwrap();
    let mut garbled = String::new();
    for char in text.chars().chain("01234567".chars()) {
        match rng.random_bool(error_rate).then(|| rng.random_range(0..3)) {
            None => garbled.push(char),
            Some(0) => {}
            Some(1) => garbled.push('5'),
            Some(_) => garbled.extend(['5', char]),
        }
    }
    garbled
}

/// Checks a random request for each seed, of up to `new_tokens`. Some run alone, and some beside others.
pub fn check(pair: &Pair<'_>, model: &str, seeds: Range<u64>, new_tokens: usize, coverage: &mut Coverage) {
    let base = digits(pair.off, model, new_tokens);
    let case = |seed: u64| {
        let rng = &mut StdRng::seed_from_u64(seed);
        let prompt = Vec::from_iter((0..rng.random_range(1..50)).map(|_| rng.random_range(10..200)));
        let max_tokens = rng.random_range(new_tokens / 2..=new_tokens);
        let mut request =
            base.clone().with(json!({ "prompt": prompt, "seed": seed, "max_tokens": max_tokens }));
        let mut names = vec![model];
        for (name, chance, variants) in features() {
            if rng.random_bool(chance) {
                request = request.with(variants.choose(rng).unwrap().clone());
                names.push(name);
            }
        }
        (names, drafts(&pair.assert_same(&request, |text| garble(text, rng))))
    };
    for group in Vec::from_iter(seeds).chunks(4) {
        let together = concurrently(group.len() - 1, |index| case(group[1 + index]));
        together.into_iter().chain([case(group[0])]).for_each(|(names, drafts)| coverage.add(&names, drafts));
    }
}

#[test]
fn replies_are_the_same_with_speculation_and_without() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..112".into());
    let [from, to] =
        <[&str; 2]>::from(seeds.split_once("..").unwrap()).map(|seed| seed.parse::<u64>().unwrap());
    let copies = FAMILIES.map(checkpoint);
    let flags = Vec::from_iter(copies.iter().zip(FAMILIES).map(|(copy, family)| copy.flag(family)));
    with_pair(&Vec::from_iter(flags.iter().map(String::as_str)), |pair| {
        let (mut coverage, each) = (Coverage::default(), (to - from) / FAMILIES.len() as u64);
        for (family, first) in FAMILIES.into_iter().zip((from..).step_by(each as usize)) {
            check(&pair, family, first..first + each, 60, &mut coverage);
        }
        coverage.assert_drafts_went_both_ways(&FAMILIES);
        coverage.assert_drafts_went_both_ways(&features().map(|(name, ..)| name));
    });
}

#[test]
fn preempted_replies_are_the_same_too() {
    const NEW_TOKENS: usize = 230;
    for family in ["llama3", "gemma3", "qwen3_5", "t5"] {
        let copy = checkpoint(family);
        let model = copy.flag("m");
        let off = Server::start("", &[&model, "--speculation=off"]);
        let base = digits(&off, "m", NEW_TOKENS).with(json!({ "logprobs": 0 }));
        let mut predictions = String::new();
        let rng = &mut StdRng::seed_from_u64(0);
        // The three choices of one request start together. Each finds its own text in their one prediction.
        let request = base.clone().with(json!({ "prompt": ["a", "b", "c"] }));
        off.post(PATH, &base).ok();
        // T5 leaves nothing in the prefix cache to measure its KV by.
        let cached_bytes = off.wait_until_idle()["memory"]["prefix_cache"].number();
        let kv_bytes = if family == "t5" { 32 << 10 } else { cached_bytes };
        let plain = off.post(PATH, &request).ok();
        for choice in plain["choices"].list() {
            let text = choice["text"].text();
            predictions.extend([&garble(&text[..100], rng), &text[110..]]);
        }

        // There is room for every sequence's buffers, but not for the KV of all three.
        let start = |memory: &str| Server::start("", &[&model, memory]);
        let on = with_spare_bytes_for(start, 3 * (256 * NEW_TOKENS as u64 + (13 << 10)) + kv_bytes * 3 / 2);
        let loaded_bytes = on.wait_until_idle()["memory"]["used"].number();
        let request = request.with(predicting(&predictions[..predictions.len().min(700)]));
        // On a busy machine one reply may end before the next has begun, and then nothing is preempted.
        let mut rounds = (0..20).map(|_| {
            assert_eq!(on.post(PATH, &request).ok()["choices"], plain["choices"], "{family}");
            on.wait_until_idle()
        });
        let status = rounds.find(|status| status["preemptions"].number() > 0).expect(family);
        let (tokens, memory) = (&status["tokens"], &status["memory"]);
        assert!(
            tokens["accepted_drafts"].number() > 0 && tokens["rejected_drafts"].number() > 0,
            "{family}: {status}"
        );
        assert_eq!(memory["used"].number() - memory["prefix_cache"].number(), loaded_bytes);
    }
}

#[test]
fn the_prefix_cache_holds_nothing_of_a_rejected_draft() {
    for family in ["llama3", "gemma3", "qwen3_5"] {
        with_pair(&[&format!("--model=m={}", tiny(family))], |pair| {
            let request = digits(pair.off, "m", 150);
            // Each wrong digit is just before the end of a page, so the drafts around it fill the page wrongly.
            let prompt_tokens =
                pair.off.post("/tokenize", &tgi("The ferry", 1).with(json!({ "model": "m" }))).ok();
            let is_wrong = |index: usize| (prompt_tokens.list().len() + index) % 32 == 28;
            let spoil = |text: &str| {
                text.char_indices().map(|(index, digit)| if is_wrong(index) { 'x' } else { digit }).collect()
            };
            let reply = pair.assert_same(&request, spoil);
            assert!(drafts(&reply).iter().all(|&count| count > 4), "{family}: {reply}");

            // One prompt goes on with the reply, and the other with what was rejected.
            for (history, cached_tokens) in [(text(&reply).to_owned(), 128), (spoil(text(&reply)), 0)] {
                let next_turn = json!({ "prompt": format!("The ferry{history}"), "max_tokens": 4 });
                let reply = pair.assert_same(&request.clone().with(next_turn), |_| String::new());
                assert_eq!(
                    reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached_tokens,
                    "{family}"
                );
            }
        });
    }
}
