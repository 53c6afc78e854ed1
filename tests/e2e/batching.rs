//! A reply does not depend on what runs beside it, on preemption or on the prefix cache.

use crate::support::*;

on_tiny_and_real_models! {
    a_whole_prompt_in_the_cache_gives_the_same,
    questions_about_one_text_prefill_it_once,
}

/// A server whose budget has `bytes` to spare once the model is loaded.
fn with_spare_bytes(model: Model, bytes: u64) -> Server {
    with_spare_bytes_for(|memory| model.serve(&[memory]), bytes)
}

/// The same for any server, which `start` starts with a `--memory` flag.
pub fn with_spare_bytes_for(start: impl Fn(&str) -> Server, bytes: u64) -> Server {
    let loaded_bytes = start("--memory=700MiB").status()["memory"]["used"].number();
    start(&format!("--memory={}", loaded_bytes + bytes))
}

fn tokens(server: &Server, request: &Value) -> Value {
    server.post("/generate", &request.clone().with(json!({ "parameters": { "details": true } }))).ok()["details"]["tokens"].take()
}

/// A tiny model's step is about as quick as a filter's, so in a batch some masks are ready for their
/// step and some are late. A reply must be the same either way, and the same as when it runs alone.
pub fn assert_filters_do_not_depend_on_the_batch(server: &Server, model: &str) {
    let request = |index: usize| {
        let runs = json!([{ "name": "grammar", "params": { "regex": "([a-z]{2} then [0-9]!){3}" } }]);
        let masks = json!([{ "name": "length", "params": { "min_tokens": 5 } }]);
        let kind =
            [json!({ "filters": runs }), json!({ "filters": masks }), json!({ "stop": ["e"] }), json!({})];
        let scores = [json!({}), json!({ "logprobs": 2 }), json!({ "logprobs": 0, "echo": true })];
        tiny_completion(model, index, 2 + index, if index < 12 { 40 } else { 5 })
            .with(json!({ "temperature": 0.8, "seed": index, "frequency_penalty": 0.3 }))
            .with(kind[index % 4].clone())
            .with(scores[index % 3].clone())
    };
    let reply = |index| server.post("/v1/completions", &request(index)).ok()["choices"].take();
    let alone: Vec<_> = (0..24).map(reply).collect();
    assert_eq!(alone[0][0]["text"].text().matches(" then ").count(), 3, "{}", alone[0]);
    for _ in 0..3 {
        assert_eq!(concurrently(24, reply), alone);
    }
}

#[test]
fn filters_and_scores_give_the_same_together_as_alone() {
    let server = Server::start("", &[&format!("--model=m={}", tiny("llama3"))]);
    assert_filters_do_not_depend_on_the_batch(&server, "m");
}

#[test]
fn a_plain_reply_takes_one_step_for_each_token_that_was_not_drafted() {
    for flag in ["--speculation=off", "--speculation=auto"] {
        let server = Server::start("", &[&format!("--model=m={}", tiny("llama3")), flag]);
        server.post("/v1/completions", &tiny_completion("m", 0, 4, 300)).ok();
        let status = server.wait_until_idle();
        let (steps, tokens) = (status["devices"][0]["steps"]["count"].number(), &status["tokens"]);
        assert_eq!([steps + tokens["accepted_drafts"].number(), tokens["generated"].number()], [300, 300]);
        assert_eq!(steps == 300, flag.ends_with("off"));
    }
}

#[test]
fn no_more_than_the_batch_size_run_at_once() {
    let server = Tiny.serve(&["--max-batch-size=2"]);
    let sockets = [1, 2, 3].map(|first| server.open("/generate", &tgi(&counting(first, 5), ENDLESS)));
    let status = server.wait_for_status(|status| {
        status["tokens"]["generated"].number() > 20 && status["requests"]["waiting"] == 1
    });
    assert_eq!(status["requests"]["running"], 2);
    drop(sockets);
    server.wait_until_idle();
}

#[test]
fn a_stream_that_is_not_read_pauses_and_holds_up_no_other_request() {
    let server = Tiny.serve(&[]);
    let held = server.hold();
    // This takes enough steps for the held stream to end twice over, had it not paused.
    server.generate(&tgi("a", 2 * HELD_TOKENS));
    let status = server.status();
    assert_eq!(status["requests"]["running"], 1);
    assert!(status["tokens"]["generated"].number() < 3 * HELD_TOKENS as u64, "{status}");
    held.assert_finishes();
}

fn a_whole_prompt_in_the_cache_gives_the_same(model: Model) {
    for (tokens, extras) in
        [64, 65].into_iter().flat_map(|n| [(n, json!({})), (n, json!({ "echo": true, "logprobs": 1 }))])
    {
        let server = model.serve(&[]);
        let request =
            json!({ "prompt": filler(tokens), "max_tokens": 3, "temperature": 0 }).with(extras.clone());
        let [cold, warm] = [(); 2].map(|()| server.post("/v1/completions", &request).ok());
        assert_eq!(cold["choices"], warm["choices"]);
        let cached =
            [&cold, &warm].map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].number());
        if extras["echo"] == true {
            let scores = warm["choices"][0]["logprobs"]["token_logprobs"].list();
            assert_eq!(scores.len(), tokens + 3);
            assert!(scores[0].is_null() && scores[1..].iter().all(Value::is_f64));
        } else {
            assert!(cached[0] == 0 && (32..tokens as u64).contains(&cached[1]), "{cached:?}");
        }
        assert_eq!(server.status()["tokens"]["prefilled"], 2 * tokens as u64 - cached[1]);
    }
}

#[test]
fn a_hit_is_counted_although_the_reply_begins_with_forced_tokens() {
    let server = Tiny.serve(&[]);
    // The forced text fills a page of its own, which is cached but is no part of the prompt.
    let format = json!({ "type": "regex", "value": format!("{}[a-z]+", "QZ".repeat(30)) });
    let request =
        json!({ "prompt": filler(70), "max_tokens": 64, "temperature": 0, "response_format": format });
    let cached = [(); 2].map(|()| {
        server.post("/v1/completions", &request).ok()["usage"]["prompt_tokens_details"]["cached_tokens"]
            .number()
    });
    assert_eq!(cached, [0, 70]);
    assert_eq!(server.status()["tokens"]["cached"], 70);
}

fn questions_about_one_text_prefill_it_once(model: Model) {
    let server = model.serve(&[]);
    concurrently(8, |index| server.generate(&tgi(&format!("{} Q{index}:", filler(512)), 1)));
    assert!(server.status()["tokens"]["prefilled"].number() < 512 + 8 * 8);
}

mod slow {
    use super::*;

    #[test]
    fn sixteen_together_give_what_each_gives_alone() {
        let request = |index: usize| {
            let sampling = if index.is_multiple_of(2) {
                json!({})
            } else {
                json!({ "temperature": 0.8, "seed": index })
            };
            tgi(&counting(index * 7, 2 + index), 20 + 3 * index).with(json!({ "parameters": sampling }))
        };
        let alone: Vec<_> = {
            let server = Small.serve(&[]);
            (0..16).map(|index| tokens(&server, &request(index))).collect()
        };
        let roomy = Small.serve(&[]);
        assert_eq!(concurrently(16, |index| tokens(&roomy, &request(index))), alone);
        assert_eq!(roomy.status()["preemptions"], 0);

        let tight = with_spare_bytes(Small, 600 * Small.kv_bytes_per_token());
        assert_eq!(concurrently(16, |index| tokens(&tight, &request(index))), alone);
        assert!(tight.wait_until_idle()["preemptions"].number() > 0);
    }

    #[test]
    fn four_long_requests_finish_in_memory_for_two() {
        let request = |index: usize| {
            tgi(&counting(100 * (index + 1), 50), 300).with(json!({ "parameters": { "truncate": 200 } }))
        };
        // Besides its KV pages, each of the four requests reserves half a MiB.
        let server = with_spare_bytes(Small, 1024 * Small.kv_bytes_per_token() + 2 * MIB);
        let alone: Vec<_> = (0..4).map(|index| tokens(&server, &request(index))).collect();
        assert!(alone.iter().all(|tokens| tokens.list().len() == 300));
        assert_eq!(server.status()["preemptions"], 0);
        assert_eq!(concurrently(4, |index| tokens(&server, &request(index))), alone);
        assert!(server.wait_until_idle()["preemptions"].number() > 0);
    }

    #[test]
    fn a_limit_over_the_budget_is_refused_and_a_reply_without_a_limit_ends_at_the_budget() {
        let server = with_spare_bytes(Small, 128 * Small.kv_bytes_per_token());
        server.post("/generate", &tgi("1, 2, 3,", 500)).fails(422, &["`max_new_tokens` is 500", "--memory"]);
        let reply = server
            .post("/generate", &json!({ "inputs": "1, 2, 3,", "parameters": { "details": true } }))
            .ok();
        assert_eq!(reply["details"]["finish_reason"], "length");
        assert!((48..128).contains(&reply["details"]["generated_tokens"].number()), "{reply}");
    }
}
