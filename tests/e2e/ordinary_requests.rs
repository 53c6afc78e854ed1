//! Requests as clients really send them, and errors that clients can act on.

use std::io::{BufRead, BufReader};

use crate::chat::{PATH as CHAT, saying};
use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";

#[test]
fn openais_output_limit_is_cut_to_the_context() {
    let server = Tiny.serve(&["--max-total-tokens=64"]);
    for (path, body) in [(COMPLETIONS, tiny_completion("s", 0, 10, 1)), (CHAT, saying("Hi"))] {
        for field in ["max_tokens", "max_completion_tokens"] {
            for limit in [json!(55), json!(8192), json!(u64::MAX), json!(-1)] {
                let reply = server.post(path, &body.clone().with(json!({ field: limit }))).ok();
                assert_eq!(reply["usage"]["total_tokens"], 64, "{path} {field} {limit}");
                assert_eq!(reply["choices"][0]["finish_reason"], "length");
            }
        }
    }
    assert_eq!(server.post(COMPLETIONS, &tiny_completion("s", 0, 10, 53)).ok()["usage"]["total_tokens"], 63);
    server.post("/generate", &tgi(&filler(10), 55)).fails(422, &["the context holds 64"]);
}

#[test]
fn a_limit_that_is_cut_reserves_no_memory_ahead() {
    let server = Tiny.serve(&["--memory=256MiB"]);
    // The context holds the first of these limits, but the budget does not.
    server.post("/generate", &tgi("a", 1_000_000)).fails(422, &["the budget has left"]);
    for limit in [1_000_000, 2_000_000] {
        let running = server.open(COMPLETIONS, &tiny_completion("s", 0, 1, limit));
        server.wait_for_status(|status| status["requests"]["running"] == 1);
        // This reserves 32 MiB, which a reservation for the first reply would not have left.
        let beside = server.open("/generate", &tgi("a", 64 << 10));
        server.wait_for_status(|status| status["requests"]["running"] == 2);
        drop((running, beside));
        server.wait_until_idle();
    }
}

#[test]
fn an_integer_may_be_written_as_a_float() {
    fn floats(value: &Value) -> Value {
        match value {
            Value::Number(number) => number.as_f64().into(),
            Value::Array(items) => items.iter().map(floats).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (key, floats(value))).collect(),
            other => other.clone(),
        }
    }
    let server = Tiny.serve(&[]);
    let sampling = json!({ "temperature": 2, "seed": 7, "top_k": 50, "truncate": 2, "best_of": 1 });
    let openai = sampling.clone().with(json!({ "max_tokens": 5, "n": 2, "best_of": 2, "min_tokens": 0 }));
    let chat = json!({ "logprobs": true, "top_logprobs": 2, "max_completion_tokens": 3 });
    let parameters = sampling.with(json!({ "top_n_tokens": 2, "details": true }));
    for (path, body, part) in [
        (COMPLETIONS, json!({ "prompt": [10, 11, 12], "logprobs": 2 }).with(openai.clone()), "choices"),
        (COMPLETIONS, json!({ "prompt": [[10], [11]] }).with(openai.clone()), "choices"),
        (CHAT, saying("Hi").with(openai).with(chat), "choices"),
        ("/generate", tgi("Hello", 4).with(json!({ "parameters": parameters })), "details"),
    ] {
        let [plain, float] = [&body, &floats(&body)].map(|body| server.post(path, body).ok()[part].take());
        assert!(plain == float && !plain.is_null(), "{plain} {float}");
    }
    server.put("/models/m", &json!({ "source": tiny_chat(), "context_tokens": 16.0 })).ok();
    assert_eq!(server.model("m")["options"]["context_tokens"], 16);
    let exponent =
        server.call("POST", COMPLETIONS, r#"{"prompt": "a", "max_tokens": 1e1, "temperature": 0}"#);
    assert_eq!(exponent.ok()["usage"]["completion_tokens"], 10);

    for field in ["max_tokens", "n", "seed", "top_k", "logprobs"] {
        let body = json!({ "prompt": "a", field: 16.5 });
        server.post(COMPLETIONS, &body).fails(400, &[&format!("`{field}`"), "16.5", "a whole number"]);
    }
    server.post(COMPLETIONS, &json!({ "prompt": [16.5] })).fails(400, &["`prompt`", "token ids"]);
    let body = json!({ "inputs": "a", "parameters": { "max_new_tokens": 16.5 } });
    server.post("/generate", &body).fails(422, &["`parameters.max_new_tokens`", "16.5", "a whole number"]);
}

#[test]
fn a_prompt_that_is_too_long_has_openais_code() {
    for (flag, tokens) in [("--max-total-tokens=64", 64), ("--max-input-length=60", 60)] {
        let server = Tiny.serve(&[flag]);
        for (path, body, param) in [
            (COMPLETIONS, json!({ "prompt": filler(64) }), "prompt"),
            (COMPLETIONS, json!({ "prompt": vec![10; 64] }), "prompt"),
            (CHAT, saying(&filler(64)), "messages"),
        ] {
            for stream in [false, true] {
                let length = format!("This model's maximum context length is {tokens} tokens");
                let reply = server.post(path, &body.clone().with(json!({ "stream": stream })));
                let error = reply
                    .fails(400, &[&length, "prompt is too long", "exceeds the context window"])
                    .body["error"]
                    .take();
                assert_eq!([&error["code"], &error["param"]], ["context_length_exceeded", param]);
            }
        }
        assert_eq!(server.post("/generate", &tgi(&filler(64), 1)).body["error_type"], "validation");
    }
}

#[test]
fn the_list_of_models_has_context_lengths_and_loads_nothing() {
    let models = format!(
        "[models.cold]\nsource = '{}'\ncontext_tokens = 48\n[models.absent]\nsource = './absent'",
        tiny("qwen3")
    );
    let server = Tiny.serve_with(&models, &[]);
    let cards = server.get("/v1/models").ok()["data"].take();
    for (name, tokens) in [("s", json!(1 << 20)), ("cold", json!(48)), ("absent", Value::Null)] {
        let card = server.get(&format!("/v1/models/{name}")).ok();
        assert_eq!([&card["max_model_len"], &card["context_length"]], [&tokens, &tokens]);
        assert!(cards.list().contains(&card), "{cards}");
    }
    assert_eq!(server.model("cold")["loads"], 0);
}

#[test]
fn half_an_emoji_becomes_a_replacement_character() {
    let server = Tiny.serve(&[]);
    let post = |path: &str, body: Value| {
        let body = body.to_string().replace("HIGH", r"\ud83d").replace("LOW", r"\uDE00");
        server.call("POST", path, body).ok()
    };
    let (sent, read) = ("LOW HIGHLOW HIGH", "\u{fffd} 😀 \u{fffd}");
    let echo = json!({ "prompt": sent, "echo": true, "max_tokens": 0, "metadata": { sent: sent } });
    assert_eq!(post(COMPLETIONS, echo)["choices"][0]["text"], read);
    assert_eq!(post("/apply-template", saying(sent))["prompt"], format!("user\n{read}</s>assistant\n"));
    assert_eq!(post("/tokenize", json!({ "inputs": sent })), post("/tokenize", json!({ "inputs": read })));

    // A call's arguments are JSON inside a string, so their escapes are still there when the body is parsed.
    let call = json!({ "function": { "name": "f", "arguments": r#"{"text": "a\ud83d"}"# } });
    let source = "{{ messages[0].tool_calls[0].function.arguments.text }}";
    let chat = json!({
        "messages": [{ "role": "assistant", "tool_calls": [call] }],
        "template": { "name": "jinja", "params": { "source": source } },
    });
    assert_eq!(post("/apply-template", chat)["prompt"], "a\u{fffd}");
}

#[test]
fn a_json_schema_format_without_a_schema_gives_an_object() {
    let server = Tiny.serve(&[]);
    let asking = |format: Value| saying("Hi").with(json!({ "response_format": format }));
    let wrapping = |wrapper: Value| asking(json!({ "type": "json_schema", "json_schema": wrapper }));
    let object = server.post(CHAT, &asking(json!({ "type": "json_object" }))).ok()["choices"].take();
    assert!(object[0]["message"]["content"].text().starts_with('{'), "{object}");
    for wrapper in [json!({ "name": "n" }), json!({ "name": "n", "strict": true, "schema": null })] {
        assert_eq!(server.post(CHAT, &wrapping(wrapper)).ok()["choices"], object);
    }
    server.post(CHAT, &wrapping(json!({ "type": "array" }))).fails(400, &["`json_schema.schema`"]);

    let beside = json!({ "type": "json_schema", "json_schema": { "name": "n" }, "schema": { "const": 7 } });
    assert_eq!(
        server.post(CHAT, &asking(beside)).ok()["choices"][0]["message"]["content"].text().trim(),
        "7"
    );
}

/// Sends a comment every second.
fn impatient_server() -> Server {
    Tiny.serve_with(
        "[limits]\nkeep_alive = '1s'\nplugin_start = '1m'\nplugin_step = '1m'",
        &["--max-batch-size=1"],
    )
}

/// Waits for a stream's headers and two comments, and returns the data of the events that follow.
fn after_comments(server: &Server, path: &str, body: &Value) -> impl Iterator<Item = String> + use<> {
    let body = body.clone().with(json!({ "stream": true })).to_string();
    let response = server.request("POST", path).body(body).send().unwrap();
    assert_eq!(response.status(), 200);
    let mut lines = BufReader::new(response).lines().map(Result::unwrap);
    assert!(lines.by_ref().take(4).eq([": keep-alive", "", ": keep-alive", ""]));
    lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()))
}

#[test]
fn a_stream_in_the_queue_gets_comments_and_then_its_reply_or_its_error() {
    let server = impatient_server();
    let running = server.open("/generate", &tgi("a", ENDLESS));
    server.wait_for_status(|status| status["requests"]["running"] == 1);
    let only = |text| json!({ "name": "prefix", "params": { "strings": [text] } });
    let conflict = json!({ "filters": [only("a"), only("b")] });
    let streams = [
        ("/generate_stream", tgi("a", 2), r#""generated_tokens":2"#, r#""error_type":"plugin""#),
        (COMPLETIONS, tiny_completion("s", 0, 1, 2), "[DONE]", r#""code":"plugin""#),
        (CHAT, saying("Hi"), "[DONE]", r#""code":"plugin""#),
        ("/", tgi("a", 2), r#""generated_tokens":2"#, r#""error_type":"plugin""#),
    ];
    let waiting: Vec<_> = std::thread::scope(|scope| {
        let cases = streams.into_iter().flat_map(|(path, body, end, error)| {
            [(path, body.clone(), end), (path, body.with(conflict.clone()), error)]
        });
        let server = &server;
        let threads: Vec<_> = cases
            .map(|(path, body, end)| scope.spawn(move || (after_comments(server, path, &body), end)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    drop(running);
    for (events, end) in waiting {
        let last = events.last().unwrap();
        assert!(last.contains(end), "{last} lacks {end}");
    }
}

#[test]
fn a_stream_gets_comments_during_a_long_prefill_and_ends_with_its_client() {
    let server = impatient_server();
    let stream = after_comments(&server, COMPLETIONS, &json!({ "prompt": filler(ENDLESS) }));
    server.wait_for_status(|status| status["requests"]["running"] == 1);
    drop(stream);
    assert_eq!(server.wait_until_idle()["tokens"]["generated"], 0);
}
