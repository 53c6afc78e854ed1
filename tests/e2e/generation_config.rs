//! The settings of `generation_config.json`, against what `scripts/tiny/generation.py` got from `generate`. Its
//! checkpoints have a SentencePiece model in place of `tokenizer.json`.

use std::fs;

use stand_in_driver::{Device, StandIn};

use crate::support::*;

fn lines(file: &str) -> Vec<Value> {
    let text = fs::read_to_string(repository().join("tests/data").join(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn configured(model: &str, settings: impl ToString) -> ModelCopy {
    let copy = ModelCopy::of(&repository().join("tests/data/generation").join(model));
    fs::write(copy.make_writable("generation_config.json"), settings.to_string()).unwrap();
    copy
}

fn serving(copy: &ModelCopy) -> Server {
    Server::start("", &[&copy.flag("m")])
}

fn details(server: &Server, request: Value) -> Value {
    server.post("/generate", &request.with(json!({ "parameters": { "details": true } }))).ok()["details"]
        .take()
}

fn assert_matches_generate(server: &Server, device: &str) {
    for case in lines("generation/generate.jsonl") {
        let model = case["model"].text();
        let copy = configured(model, &case["settings"]);
        server.put("/models/m", &json!({ "source": copy.path(), "device": device })).ok();
        // A prompt of one token is Llama's BOS alone.
        let prompt = if case["prompt"].list().len() > 1 { "ferry" } else { "<s>" };
        let found = details(server, tgi(prompt, 8).with(json!({ "model": "m" })));
        assert_eq!(found["tokens"].each("id"), case["ids"], "{case}");
    }
}

#[test]
fn each_setting_does_what_it_does_in_transformers() {
    assert_matches_generate(&Server::start("", &["--model", &tiny("gpt2")]), "cpu");
}

#[test]
fn a_reply_that_is_made_to_end_at_its_limit_was_still_cut_short() {
    let copy = configured("llama", json!({ "forced_eos_token_id": 2 }));
    let found = details(&serving(&copy), tgi("ferry", 3));
    assert_eq!((&found["tokens"][2]["id"], found["finish_reason"].text()), (&json!(2), "length"));
}

#[test]
fn a_grammar_wins_over_every_setting() {
    let all_but_controls = Vec::from_iter(3..340);
    for settings in [
        json!({ "suppress_tokens": all_but_controls }),
        json!({ "begin_suppress_tokens": all_but_controls, "forced_bos_token_id": 2 }),
        json!({ "min_new_tokens": 99, "forced_eos_token_id": 2, "stop_strings": [" "] }),
    ] {
        let copy = configured("llama", &settings);
        let grammar =
            json!({ "filters": [{ "name": "grammar", "params": { "regex": "the (boat|wind) waits" } }] });
        let reply = serving(&copy).generate(&tgi("<s>", 40).with(grammar));
        assert!(["the boat waits", "the wind waits"].contains(&reply.as_str()), "{settings}: {reply}");
    }
}

#[test]
fn forced_runs_count_towards_the_minimum_length() {
    let grammar =
        json!({ "filters": [{ "name": "grammar", "params": { "regex": "the boat waits[0-9]*" } }] });
    let settings = json!({ "min_new_tokens": 20, "sequence_bias": [[[2], 100.0]] });
    let copy = configured("llama", settings);
    let found = details(&serving(&copy), tgi("ferry", 40).with(grammar));
    assert_eq!((found["tokens"].list().len(), found["finish_reason"].text()), (21, "eos_token"));
}

#[test]
fn what_is_not_applied_gets_one_warning_and_never_stops_a_load() {
    let plain = configured("t5", json!({}));
    let expected = serving(&plain).generate(&tgi("ferry", 8));
    for (contents, warning) in [
        (r#"{"num_beams": 4}"#, "num_beams is not applied"),
        (r#"{"eos_token_id": 9999}"#, "eos_token_id has ids outside the vocabulary"),
        (r#"{"decoder_start_token_id": "0"}"#, "a setting is ignored: decoder_start_token_id"),
        (r#"{"num_beams": "#, "the file is ignored"),
    ] {
        let copy = configured("t5", contents);
        let server = serving(&copy);
        assert_eq!(server.generate(&tgi("ferry", 8)), expected);
        // A changed file has the unloaded model inspected again.
        server.post("/models/unload", &json!({ "model": "m" })).ok();
        copy.edit("config.json", |config| config["changed"] = true.into());
        assert_eq!(server.generate(&tgi("ferry", 8)), expected);
        wait_for(warning, || server.log().contains(warning));
        assert_eq!(server.log().matches(warning).count(), 1, "{}", server.log());
    }
}

/// A chain of biases makes the model say the tokens of each text.
#[test]
fn fastchat_t5s_replies_are_decoded_as_fastchat_decodes_them() {
    let server = Server::start("", &["--model", &tiny("gpt2")]);
    let case = lines("tokenizers/fastchat.jsonl").remove(0);
    for (text, ids) in case["ids"].as_object().unwrap().iter().filter(|(text, _)| !text.contains("</s>")) {
        let ids = [&[json!(0)], ids.list()].concat();
        let chain = Vec::from_iter((2..=ids.len()).map(|len| json!([ids[..len], 1000.0])));
        let copy = configured("t5", json!({ "sequence_bias": chain }));
        server.put("/models/m", &json!({ "source": copy.path() })).ok();
        assert_eq!(server.generate(&tgi("ferry", 99).with(json!({ "model": "m" }))), case["decoded"][text]);
    }
}

mod slow {
    use super::*;

    #[test]
    fn each_setting_does_the_same_on_a_gpu() {
        let stand_in = StandIn::new(&[Device::default()]);
        assert_matches_generate(
            &Server::with_driver(stand_in.env(), "", &["--model", &tiny("gpt2")]),
            "cuda:0",
        );
    }
}
