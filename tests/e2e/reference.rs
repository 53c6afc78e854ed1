//! Greedy output against what `transformers` generates in float32.

use crate::support::*;

pub const GPT2: &str = "distilbert/distilgpt2";
pub const PYTHIA: &str = "EleutherAI/pythia-160m";
pub const T5: &str = "google/flan-t5-small";

/// The largest error allowed in a log-probability. The mean error may be a fifth of this. Where the
/// reference's token leads the runner-up by less than this, rounding may choose a different token.
pub const TOLERANCE: f64 = 0.15;

/// The tolerance for tiny models in which only keys and values are rounded.
pub const EXACT_TOLERANCE: f64 = 0.01;

/// The tolerance for quantized tiny models, whose scales and offsets are also rounded to f16 as they load.
pub const REPACKED_TOLERANCE: f64 = 0.03;

pub fn cases(file: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(repository().join("tests/data").join(file)).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn assert_matches(server: &Server, case: &Value, tolerance: f64) {
    let errors = logprob_errors(server, case, case["ids"].list().len().max(20), tolerance);
    assert_within(&errors, tolerance, case["model"].text());
}

/// Checks the tokens of a reply, and gives the error in each one's log-probability.
pub fn logprob_errors(server: &Server, case: &Value, max_new_tokens: usize, tolerance: f64) -> Vec<f64> {
    let request = tgi(case["prompt"].text(), max_new_tokens)
        .with(json!({ "model": case["model"], "parameters": { "details": true } }));
    assert_eq!(server.post("/tokenize", &request).ok().each("id"), case["prompt_ids"], "{}", case["model"]);
    let reply = server.post("/generate", &request).ok();
    let tokens = &reply["details"]["tokens"];
    let mut errors = Vec::new();
    for (position, token) in tokens.list().iter().enumerate() {
        let expected = |key: &str| case[key][position].as_f64().unwrap();
        if token["id"] != case["ids"][position] {
            assert!(expected("margins") < tolerance, "{reply} leaves {case} at {position}");
            break;
        }
        errors.push((token["logprob"].as_f64().unwrap() - expected("logprobs")).abs());
    }
    if errors.len() == tokens.list().len() {
        assert_eq!(tokens.each("id"), case["ids"]);
        assert!(case["text"].is_null() || reply["generated_text"] == case["text"], "{reply} is not {case}");
    }
    errors
}

pub fn assert_within(errors: &[f64], tolerance: f64, model: &str) {
    assert!(errors.iter().all(|&error| error <= tolerance), "{model}: {errors:?}");
    assert!(errors.iter().sum::<f64>() <= tolerance / 5.0 * errors.len() as f64, "{model}: {errors:?}");
}

#[test]
fn tiny_checkpoints_of_every_family() {
    let cases = [cases("tiny/greedy.jsonl"), cases("tiny/families.jsonl")].concat();
    assert_eq!(cases.len(), 78);
    for backend in ["candle", "cpu"] {
        let server = Server::start("", &["--model", &tiny("gpt2"), "--backend", backend]);
        for case in &cases {
            let name = case["model"].text();
            server.put(&format!("/models/{name}"), &json!({ "source": tiny(name), "dtype": "f32" })).ok();
            let is_quantized = name.starts_with("gptq") || name.ends_with(".gguf") || name.ends_with("mxfp4");
            let tolerance = match (is_quantized, backend) {
                (false, _) => EXACT_TOLERANCE,
                (true, "candle") => REPACKED_TOLERANCE,
                // The `cpu` back end rounds the input of a quantized matrix to 8 bits.
                (true, _) => TOLERANCE,
            };
            assert_matches(&server, case, tolerance);
        }
    }
}

/// These files hold all of their checkpoints, so `transformers`' results apply, tokens included.
#[test]
fn converted_gguf_files_with_their_own_tokenizers() {
    let server = Server::start("", &["--model", &tiny("gpt2")]);
    for (name, file) in [("qwen3_5", "qwen35"), ("lfm2_vl", "lfm2"), ("smollm3", "smollm3")] {
        let source = tiny(&format!("gguf/{file}.gguf"));
        server.put(&format!("/models/{name}"), &json!({ "source": source, "dtype": "f32" })).ok();
        let mut cases = cases("tiny/families.jsonl");
        cases.retain(|case| case["model"] == name);
        assert_eq!(cases.len(), 2);
        cases.iter().for_each(|case| assert_matches(&server, case, EXACT_TOLERANCE));
    }
}

mod slow {
    use super::*;

    fn matches_the_reference(model: &str, backend: &str) {
        let server = Server::start("", &["--model", model, "--backend", backend]);
        assert!(server.status()["backend"].text().starts_with(backend));
        let mut cases = cases("greedy.jsonl");
        cases.retain(|case| case["model"] == model);
        assert_eq!(cases.len(), 6);
        concurrently(cases.len(), |index| assert_matches(&server, &cases[index], TOLERANCE));
    }

    macro_rules! on_both_back_ends {
    ($($(#[$attribute:meta])* $name:ident: $model:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$attribute])*
            fn on_cpu() {
                matches_the_reference($model, "cpu");
            }

            #[test]
            $(#[$attribute])*
            fn on_candle() {
                matches_the_reference($model, "candle");
            }
        }
    )*};
}

    on_both_back_ends! {
        small: SMALL;
        large: LARGE;
        gpt2: GPT2;
        pythia: PYTHIA;
        t5: T5;
        #[ignore = "it downloads 2.8 GB"]
        phi: "microsoft/phi-1_5";
        #[ignore = "it downloads 2.7 GB"]
        granite: "ibm-granite/granite-3.1-1b-a400m-instruct";
        #[ignore = "it downloads 6.2 GB, and takes twice that much memory on candle"]
        smollm3: "HuggingFaceTB/SmolLM3-3B";
    }
}
