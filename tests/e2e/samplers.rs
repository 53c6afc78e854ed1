//! Sampler plugins in the engine, the built-in ones, and llama.cpp's fields that select them.

use std::fs;

use crate::batching::with_spare_bytes_for;
use crate::support::*;

fn sampler(name: &str, params: Value) -> Value {
    json!({ "sampler": { "name": name, "params": params } })
}

/// It keeps every candidate, and the tiny models have fewer tokens than it asks for.
fn idle_sampler() -> Value {
    sampler("xtc", json!({ "probability": 0 }))
}

fn sampled(model: &str, seed: usize, new_tokens: usize) -> Value {
    tiny_completion(model, seed, 4, new_tokens).with(json!({ "temperature": 1.5, "seed": seed }))
}

fn choices(server: &Server, request: &Value) -> Value {
    server.post("/v1/completions", request).ok()["choices"].take()
}

fn plugin_names(reply: &Value) -> Value {
    reply.get("plugins").map_or(json!([]), |plugins| plugins.each("name"))
}

/// With masks, forced runs, biases, penalties and log-probabilities, alone and in a batch.
pub fn assert_an_idle_sampler_changes_nothing(server: &Server, model: &str) {
    let request = |index: usize| {
        let kinds = [
            json!({ "filters": [{ "name": "grammar", "params": { "regex": "is ([a-z]{2} then [0-9]!){2}" } }] }),
            json!({ "filters": [{ "name": "length", "params": { "min_tokens": 5 } }], "top_k": 7 }),
            json!({ "stop": ["e"], "frequency_penalty": 0.5, "repetition_penalty": 1.3 }),
            json!({ "temperature": 1, "top_p": 0.8, "min_p": 0.02, "typical_p": 0.9 }),
            json!({ "temperature": 0, "dry_multiplier": 2 }),
        ];
        let scores = [json!({}), json!({ "logprobs": 2 })];
        sampled(model, index, 24).with(kinds[index % 5].clone()).with(scores[index % 2].clone())
    };
    let plain = concurrently(10, |index| choices(server, &request(index)));
    let with_sampler = |index| choices(server, &request(index).with(idle_sampler()));
    assert_eq!(Vec::from_iter((0..10).map(with_sampler)), plain);
    assert_eq!(concurrently(10, with_sampler), plain);
}

#[test]
fn a_sampler_that_keeps_everything_changes_nothing() {
    let server = Tiny.serve(&[&format!("--model=t5={}", tiny("t5"))]);
    assert_an_idle_sampler_changes_nothing(&server, "s");
    let t5 =
        json!({ "model": "t5", "prompt": "The ferry", "seed": 3, "logprobs": 1, "repetition_penalty": 1.5 });
    assert_eq!(choices(&server, &t5.clone().with(idle_sampler())), choices(&server, &t5));
    let echo = sampled("s", 0, 3).with(json!({ "echo": true, "logprobs": 1 }));
    for request in [echo.clone(), echo.with(json!({ "max_tokens": 0 }))] {
        assert_eq!(choices(&server, &request.clone().with(idle_sampler())), choices(&server, &request));
    }
}

#[test]
fn the_end_of_thinking_is_forced_past_a_sampler() {
    let server = Tiny.serve(&[]);
    let template = json!({ "name": "jinja", "params": { "source": "{{ messages[0].content }}<think>" } });
    let request = json!({
        "messages": [{ "role": "user", "content": "Hi" }], "template": template, "parser": { "name": "hermes" },
        "thinking_token_budget": 5, "max_tokens": 30, "seed": 1, "logit_bias": { "290": -100 },
    });
    let message =
        |request| server.post("/v1/chat/completions", &request).ok()["choices"][0]["message"].take();
    let found = message(request.clone().with(idle_sampler()));
    assert!(["reasoning_content", "content"].iter().all(|part| !found[part].text().is_empty()), "{found}");
    assert_eq!(found, message(request));
}

#[test]
fn the_draw_is_from_what_the_sampler_keeps_and_the_scores_are_the_models() {
    let server = Tiny.serve(&[]);
    let scored =
        |fields: Value| choices(&server, &sampled("s", 1, 20).with(json!({ "logprobs": 3 })).with(fields));
    let greedy = scored(json!({ "temperature": 0 }));
    assert_ne!(scored(json!({})), greedy);
    assert_eq!(scored(sampler("top-n-sigma", json!({ "n": 0 }))), greedy);

    // With a threshold of 0, xtc leaves only the last of the tokens that `top_k` has kept.
    let parameters = json!({ "parameters": { "top_k": 3, "top_n_tokens": 3, "details": true } });
    let request = tgi("The ferry", 8)
        .with(parameters)
        .with(sampler("xtc", json!({ "probability": 1, "threshold": 0 })));
    let details = server.post("/generate", &request).ok()["details"].take();
    let thirds: Vec<_> = details["top_tokens"].list().iter().map(|top| top[2].clone()).collect();
    assert_eq!(details["tokens"].each("id"), json!(thirds).each("id"));
    assert_eq!(details["tokens"].each("logprob"), json!(thirds).each("logprob"));
}

#[test]
fn a_sampler_with_state_gives_the_same_alone_batched_preempted_and_cached() {
    let request = |index: usize| {
        let fields = [
            json!({ "mirostat": 2, "mirostat_tau": 3 }),
            json!({ "xtc_probability": 0.5, "xtc_threshold": 0.02 }),
        ];
        tiny_completion("s", index, 70, 300)
            .with(json!({ "temperature": 1, "seed": index }))
            .with(fields[index % 2].clone())
    };
    let roomy = Tiny.serve(&[]);
    let alone: Vec<_> = (0..4).map(|index| choices(&roomy, &request(index))).collect();
    assert_eq!(concurrently(4, |index| choices(&roomy, &request(index))), alone);
    assert!(roomy.status()["tokens"]["prefilled"].number() < 2 * 4 * 70);

    // An unread stream gives up its KV for the next request, and has it computed again later.
    let server = Tiny.serve_with("[limits]\nstall = '2m'\nplugin_step = '1m'", &["--max-batch-size=1"]);
    let fields = json!({ "mirostat": 2, "parameters": { "do_sample": true, "seed": 1 } });
    let fields =
        fields.with(json!({ "filters": [{ "name": "length", "params": { "min_tokens": HELD_TOKENS } }] }));
    let expected = server.generate(&large_stream().with(fields.clone()));
    let held = server.hold_with(fields);
    Tiny.assert_answers(&server, "s");
    assert_eq!(server.status()["requests"], json!({ "running": 0, "waiting": 1 }));
    assert_eq!(held.finish()["generated_text"], expected);
}

#[test]
fn a_samplers_memory_is_charged_and_comes_back() {
    let server = Tiny.serve(&[]);
    let held = server.hold_with(idle_sampler());
    let status = server.status();
    assert_eq!(status["plugin_instances"], 1);
    assert!(status["memory"]["plugins"].number() >= 4 * MIB, "{status}");
    drop(held);
    assert!(server.wait_until_idle()["memory"]["plugins"].number() < 4 * MIB);

    let tight = with_spare_bytes_for(|memory| Tiny.serve(&[memory]), 2 * MIB);
    choices(&tight, &sampled("s", 0, 2));
    assert_ne!(tight.post("/v1/completions", &sampled("s", 0, 2).with(idle_sampler())).status, 200);
}

#[test]
fn a_models_sampler_serves_the_requests_that_name_none() {
    let mut server = Tiny.serve(&[]);
    stdout_of(server.command(&["model", "add", "m", tiny_chat(), r#"--sampler=top-n-sigma={"n":0}"#]));
    server.restart();
    let request = |model| sampled(model, 1, 20);
    let greedy = choices(&server, &request("s").with(json!({ "temperature": 0 })));
    let reply = server.post("/v1/completions", &request("m")).ok();
    assert_eq!((&reply["choices"], plugin_names(&reply)), (&greedy, json!(["top-n-sigma"])));
    assert_eq!(choices(&server, &request("m").with(idle_sampler())), choices(&server, &request("s")));

    let options = |call: Value| json!({ "source": tiny_chat() }).with(call);
    server.put("/models/m", &options(sampler("length", json!({})))).fails(422, &["length", "sampler"]);
    server.put("/models/m", &options(sampler("mirostat", json!({ "tau": -1 })))).ok();
    server.post("/v1/completions", &request("m")).fails(400, &["`tau`", "options of model \"m\""]);
}

#[test]
fn run_takes_a_sampler() {
    let run = |args: &[&str]| {
        let common = ["run", "--model", tiny_chat(), "--max-new-tokens=12", "--seed=1", "The ferry"];
        stdout_of(bulkhead(scratch().path()).args(common).args(args).output().unwrap())
    };
    assert_eq!(run(&["--temperature=9", r#"--sampler=top-n-sigma={"n":0}"#]), run(&[]));
}

#[test]
fn mirostat_switches_off_the_truncation_that_other_samplers_follow() {
    let copy = Tiny.copy();
    fs::write(copy.make_writable("generation_config.json"), r#"{"do_sample": true, "top_k": 1}"#).unwrap();
    let server = Tiny.serve(&[&copy.flag("narrow")]);
    let reply = |model, fields: Value| choices(&server, &sampled(model, 2, 20).with(fields));
    let (greedy, mirostat) = (reply("s", json!({ "temperature": 0 })), reply("s", json!({ "mirostat": 2 })));
    assert_eq!(reply("narrow", idle_sampler()), greedy);
    assert_ne!(mirostat, greedy);
    assert_eq!(reply("narrow", json!({ "mirostat": 2, "top_p": 0.1 })), mirostat);
}

#[test]
fn llama_cpps_fields_select_the_built_ins_on_every_route() {
    let server = Tiny.serve(&[]);
    let neutral = json!({
        "top_n_sigma": -1, "xtc_probability": 0, "xtc_threshold": 0.1, "mirostat": 0, "mirostat_tau": 5,
        "mirostat_eta": 0.1, "dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2,
        "dry_penalty_last_n": -1, "dry_sequence_breakers": ["\n", ":"],
    });
    let dry = json!({ "multiplier": 5, "base": 3, "allowed_length": 0, "breakers": ["e"], "window": 9 });
    let cases = [
        (json!({}), json!({})),
        (json!({ "top_n_sigma": 0, "xtc_probability": 1, "xtc_threshold": 0.6 }), json!({})),
        (json!({ "dry_multiplier": 1, "dry_penalty_last_n": 0 }), json!({})),
        (json!({ "top_n_sigma": 0.7 }), sampler("top-n-sigma", json!({ "n": 0.7 }))),
        (
            json!({ "top_n_sigma": 0.7, "xtc_probability": 0.9, "xtc_threshold": 0.05 }),
            sampler("xtc", json!({ "top_n_sigma": 0.7, "probability": 0.9, "threshold": 0.05 })),
        ),
        (
            json!({ "mirostat": 1, "mirostat_tau": 2, "mirostat_eta": 0.5, "xtc_probability": 1 }),
            sampler("mirostat", json!({ "version": 1, "tau": 2, "eta": 0.5 })),
        ),
        (
            json!({ "mirostat": 2.0, "dry_multiplier": 5, "dry_base": 3, "dry_allowed_length": 0,
                "dry_sequence_breakers": "[\"e\"]", "dry_penalty_last_n": 9 }),
            sampler("mirostat", json!({})).with(json!({ "filters": [{ "name": "dry", "params": dry }] })),
        ),
    ];
    let parameters = json!({ "do_sample": true, "seed": 1 });
    let generate = tgi("The ferry", 12).with(json!({ "parameters": parameters }));
    let chat = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 12, "seed": 1 });
    for (fields, explicit) in cases {
        let fields = neutral.clone().with(fields);
        for (path, base, fields) in [
            ("/v1/completions", &sampled("s", 1, 12), &fields),
            ("/v1/chat/completions", &chat, &fields),
            ("/generate", &generate, &fields),
            ("/generate", &generate, &json!({ "parameters": fields })),
        ] {
            let [found, expected] = [fields, &explicit].map(|more| {
                let reply = server.post(path, &base.clone().with(more.clone())).ok();
                (plugin_names(&reply), reply["choices"].clone(), reply["generated_text"].clone())
            });
            assert_eq!(found, expected, "{path} {fields}");
            let name = &explicit["sampler"]["name"];
            assert!(name.is_null() || found.0.list().contains(name), "{path} {}", found.0);
        }
    }
}

#[test]
fn wrong_samplers_and_fields_are_refused_by_name() {
    let server = Tiny.serve(&[]);
    for (fields, parts) in [
        (json!({ "mirostat": 3 }), &["mirostat", "0, 1 or 2"][..]),
        (json!({ "xtc_probability": 2 }), &["xtc", "`probability`"]),
        (json!({ "dry_multiplier": 1, "dry_penalty_last_n": -2 }), &["dry_penalty_last_n"]),
        (json!({ "dry_multiplier": 1, "dry_sequence_breakers": ":" }), &["dry_sequence_breakers", "list"]),
        (idle_sampler().with(json!({ "top_n_sigma": 1 })), &["top_n_sigma", "only one"]),
        (sampler("top-n-sigma", json!({ "sigma": 1 })), &["sigma"]),
        (sampler("dry", json!({})), &["dry", "filter"]),
        (json!({ "sampler": { "name": "xtc", "after": "a" } }), &["after", "only to filters"]),
    ] {
        server.post("/v1/completions", &sampled("s", 0, 2).with(fields)).fails(400, parts);
    }
}

#[test]
fn dry_breaks_a_loop() {
    let server = Tiny.serve(&[]);
    let looping = tiny_completion("s", 0, 4, 30).with(json!({ "logprobs": 0, "logit_bias": { "97": 50 } }));
    let longest_run = |request: &Value| {
        let tokens = choices(&server, request)[0]["logprobs"]["tokens"].take();
        tokens.list().chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap()
    };
    assert_eq!(longest_run(&looping), 30);
    // After four equal tokens, the last three are a repeat, and a fifth would lose 100.
    let dry = json!({ "dry_multiplier": 1, "dry_base": 100, "dry_sequence_breakers": [] });
    assert_eq!(longest_run(&looping.with(dry)), 4);
}

#[test]
fn dry_keeps_a_checkpoints_stop_strings_and_the_stripping_of_a_first_space() {
    let copy = ModelCopy::of(&repository().join("tests/data/generation/t5"));
    let configure = |settings: Value| {
        fs::write(copy.make_writable("generation_config.json"), settings.to_string()).unwrap();
        Server::start("", &[&copy.flag("m")])
    };
    let with_filter = |server: &Server, name: &str, params: Value| {
        server.generate(&tgi("ferry", 8).with(json!({ "filters": [{ "name": name, "params": params }] })))
    };
    let tokens = configure(json!({})).post("/tokenize", &json!({ "inputs": "the" })).ok();
    let server = configure(json!({ "sequence_bias": [[[tokens[0]["id"]], 100.0]], "stop_strings": ["e t"] }));
    assert_eq!(with_filter(&server, "length", json!({})), " the".repeat(8));
    let plain = server.generate(&tgi("ferry", 8));
    assert!(plain.starts_with("the t") && plain.len() < 8, "{plain}");
    assert_eq!(with_filter(&server, "dry", json!({})), plain);
}

mod slow {
    use super::*;

    /// If the sequences sat out a step for each draw, they would take at least two steps for each token.
    #[test]
    fn eight_sequences_with_a_sampler_stay_in_one_batch() {
        const TOKENS: u64 = 60;
        let server = Small.serve(&["--speculation=off"]);
        let never_end = json!({ "2": -100 });
        let request = json!({ "prompt": "Once", "n": 8, "max_tokens": TOKENS, "logit_bias": never_end, "top_n_sigma": 1 });
        let steps_after_a_run = || {
            server.post("/v1/completions", &request).ok();
            server.wait_until_idle()["devices"][0]["steps"]["count"].number()
        };
        // The first run waits for the plugin to be compiled.
        let (before, after) = (steps_after_a_run(), steps_after_a_run());
        assert!((TOKENS..TOKENS * 3 / 2).contains(&(after - before)), "{} steps", after - before);
    }
}
