//! A reply does not depend on what runs beside it, on preemption or on the prefix cache.

use crate::support::*;

/// A server whose budget has this much beyond the loaded model.
fn with_room(bytes: u64) -> Server {
    let loaded_bytes = Server::start(&["--memory=700MiB"]).status()["memory"]["used"].number();
    Server::start(&["--memory", &(loaded_bytes + bytes).to_string()])
}

fn tokens(server: &Server, request: &Value) -> Value {
    server.post("/generate", &request.clone().with(json!({ "parameters": { "details": true } }))).ok()["details"]["tokens"].take()
}

#[test]
fn sixteen_together_give_what_each_gives_alone() {
    let request = |index: usize| {
        let sampling =
            if index.is_multiple_of(2) { json!({}) } else { json!({ "temperature": 0.8, "seed": index }) };
        tgi(&counting(index * 7, 2 + index), 20 + 3 * index).with(json!({ "parameters": sampling }))
    };
    let alone: Vec<_> = {
        let server = Server::start(&[]);
        (0..16).map(|index| tokens(&server, &request(index))).collect()
    };
    let roomy = Server::start(&[]);
    assert_eq!(at_once(16, |index| tokens(&roomy, &request(index))), alone);
    assert_eq!(roomy.status()["preemptions"], 0);

    let tight = with_room(600 * SMALL_TOKEN_BYTES);
    assert_eq!(at_once(16, |index| tokens(&tight, &request(index))), alone);
    assert!(tight.idle()["preemptions"].number() > 0);
}

/// A tiny model's step is about as quick as a filter, so in a batch some masks and forced runs are
/// on time and some are late. Alone, the filters go first. None of that may show in a reply.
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
        assert_eq!(at_once(24, reply), alone);
    }
}

#[test]
fn filters_and_scores_give_the_same_together_as_alone() {
    let server = Server::exactly("", &[&format!("--model=m={}", tiny("llama3"))]);
    assert_filters_do_not_depend_on_the_batch(&server, "m");
}

#[test]
fn a_plain_reply_takes_one_step_for_each_token() {
    let server = Server::exactly("", &[&format!("--model=m={}", tiny("llama3"))]);
    server.post("/v1/completions", &tiny_completion("m", 0, 4, 300)).ok();
    let status = server.idle();
    assert_eq!([&status["devices"][0]["steps"]["count"], &status["tokens"]["generated"]], [300, 300]);
}

#[test]
fn four_long_requests_finish_in_room_for_two() {
    let request = |index: usize| {
        tgi(&counting(100 * (index + 1), 50), 300).with(json!({ "parameters": { "truncate": 200 } }))
    };
    // Each request also holds half a MiB of its own.
    let server = with_room(1024 * SMALL_TOKEN_BYTES + 2 * MIB);
    let alone: Vec<_> = (0..4).map(|index| tokens(&server, &request(index))).collect();
    assert!(alone.iter().all(|tokens| tokens.list().len() == 300));
    assert_eq!(server.status()["preemptions"], 0);
    assert_eq!(at_once(4, |index| tokens(&server, &request(index))), alone);
    assert!(server.idle()["preemptions"].number() > 0);
}

#[test]
fn a_limit_that_the_budget_cannot_hold_is_refused_and_none_is_cut_to_fit() {
    let server = with_room(128 * SMALL_TOKEN_BYTES);
    server.post("/generate", &tgi("1, 2, 3,", 500)).fails(422, &["`max_new_tokens` is 500", "--memory"]);
    let reply =
        server.post("/generate", &json!({ "inputs": "1, 2, 3,", "parameters": { "details": true } })).ok();
    assert_eq!(reply["details"]["finish_reason"], "length");
    assert!((48..128).contains(&reply["details"]["generated_tokens"].number()), "{reply}");
}

#[test]
fn no_more_than_the_batch_size_run_at_once() {
    let server = Server::start(&["--max-batch-size=2"]);
    let sockets = [1, 2, 3].map(|first| server.open("/generate", &tgi(&counting(first, 5), 4000)));
    let status = server
        .until(|status| status["tokens"]["generated"].number() > 20 && status["requests"]["waiting"] == 1);
    assert_eq!(status["requests"]["running"], 2);
    drop(sockets);
    server.idle();
}

#[test]
fn a_whole_prompt_in_the_cache_gives_the_same() {
    for (tokens, extras) in
        [64, 65].into_iter().flat_map(|n| [(n, json!({})), (n, json!({ "echo": true, "logprobs": 1 }))])
    {
        let server = Server::start(&[]);
        let request =
            json!({ "prompt": hellos(tokens), "max_tokens": 3, "temperature": 0 }).with(extras.clone());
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
fn questions_about_one_text_prefill_it_once() {
    let server = Server::start(&[]);
    at_once(8, |index| server.generate(&tgi(&format!("{} Question {index}:", hellos(512)), 1)));
    assert!(server.status()["tokens"]["prefilled"].number() < 512 + 8 * 8);
}
