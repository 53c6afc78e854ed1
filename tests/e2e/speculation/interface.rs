//! `prediction`, the settings, and what is reported.

use super::*;

fn accepted_drafts(server: &Server) -> u64 {
    server.wait_until_idle()["tokens"]["accepted_drafts"].number()
}

#[test]
fn a_right_prediction_saves_most_steps_and_a_wrong_one_is_soon_given_up() {
    with_pair(&[], |pair| {
        let request = digits(pair.off, "s", 200);
        let cost = |predict: &dyn Fn(&str) -> String| {
            let before = steps(pair.on);
            let reply = pair.assert_same(&request, predict);
            (steps(pair.on) - before, drafts(&reply)[1])
        };
        assert!(matches!(cost(&|text| text.into()), (..=15, 0)));
        let edited = cost(&|text| format!("{}xyz{}{}", &text[..60], &text[62..130], &text[140..]));
        assert!(matches!(edited, (..=40, 1..=50)), "{edited:?}");
        let wrong = cost(&|_| "x".repeat(200));
        assert!(matches!(wrong, (150.., 1..=60)), "{wrong:?}");
    });
}

#[test]
fn a_reply_that_copies_its_prompt_needs_no_prediction() {
    with_pair(&[], |pair| {
        // Each digit is one of two, so none is forced, and the bias picks the one that the prompt has.
        let passage = "31415926535897932384626433832795028841971693993751";
        let pattern: String = passage.chars().map(|digit| format!("[{digit}x]")).collect();
        let request =
            digits(pair.off, "s", 50).with(json!({ "prompt": passage, "filters": [regex(&pattern)] }));
        let reply = pair.assert_same(&request.with(json!({ "temperature": 0 })), |_| String::new());
        assert!(text(&reply) == passage && drafts(&reply)[0] >= 35, "{reply}");
    });
}

#[test]
fn every_generating_route_takes_a_prediction() {
    let server = Tiny.serve(&[]);
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let parts = json!([{ "type": "text", "text": "01" }, { "type": "text", "text": "234" }]);
    // The filter leaves one choice, at the end. The tokens before it are forced, and the prediction has them all.
    let common = json!({ "model": "s", "filters": [regex("[0x]1234[0-9]{9}")] });
    for (path, body) in [
        ("/generate", tgi("Hi", 20)),
        (PATH, json!({ "prompt": "Hi" })),
        ("/v1/chat/completions", json!({ "messages": messages })),
        ("/v1/responses", json!({ "input": "Hi" })),
        ("/v1/messages", json!({ "messages": messages, "max_tokens": 20 })),
    ] {
        let computed = |prediction: &Value| {
            let total =
                |tokens: &Value| tokens["accepted_drafts"].number() + tokens["rejected_drafts"].number();
            let before = total(&server.status()["tokens"]);
            server
                .post(path, &body.clone().with(common.clone()).with(json!({ "prediction": prediction })))
                .ok();
            total(&server.status()["tokens"]) - before
        };
        for content in [json!("01234"), parts.clone()] {
            assert!(computed(&json!({ "type": "content", "content": content })) >= 5, "{path}");
        }
        for nothing in [Value::Null, json!({}), json!({ "type": "content", "content": null })] {
            computed(&nothing);
        }
        let status = if path == "/generate" { 422 } else { 400 };
        for prediction in
            [json!("01234"), json!({ "type": "file", "content": "" }), json!({ "content": [1] })]
        {
            server
                .post(path, &body.clone().with(json!({ "prediction": prediction })))
                .fails(status, &["prediction"]);
        }
    }
}

#[test]
fn a_prediction_may_be_longer_than_the_context_and_hold_anything() {
    with_pair(&[&format!("--model=m={}", tiny("gpt2"))], |pair| {
        let rest = "</s><|endoftext|>\0é🦀".repeat(20_000);
        let reply = pair.assert_same(&digits(pair.off, "m", 30), |text| format!("{}{rest}", &text[..20]));
        assert!(drafts(&reply)[0] >= 18, "{reply}");
    });
}

#[test]
fn the_prompts_of_a_request_share_one_copy_of_its_prediction() {
    // With so short a context, each prompt tokenizes little of the prediction.
    let server = Server::start("", &["--model", &tiny("llama3")]);
    let request = json!({ "prompt": vec!["a"; 16], "max_tokens": 5 });
    server.post(PATH, &request).ok();
    let before = server.process().peak_resident_bytes();
    server.post(PATH, &request.with(predicting(&"ab ".repeat(2 << 20)))).ok();
    // A copy for each prompt would take 96 MiB.
    let grown = server.process().peak_resident_bytes() - before;
    assert!(grown < 48 * MIB, "{grown}");
}

#[test]
fn a_prediction_goes_on_after_a_character_that_the_tokenizer_lacks() {
    with_pair(&[&format!("--model=m={}", tiny("t5"))], |pair| {
        // Each of these words is one token.
        let words = pair.off.post("/tokenize", &tgi("t a n", 1).with(json!({ "model": "m" }))).ok();
        let bias = words.list()[..3].iter().map(|word| (word["id"].to_string(), json!(100)));
        let request = json!({
            "model": "m", "prompt": "the", "max_tokens": 100, "logit_bias": Value::from_iter(bias),
            "temperature": 5, "seed": 1,
        });
        assert!(matches!(drafts(&pair.assert_same(&request, str::to_owned)), [(90..), 0]));
        let reply = pair.assert_same(&request, |text| format!("{}\n{}", &text[..9], &text[9..]));
        assert!(drafts(&reply)[0] >= 75, "{reply}");
    });
}

#[test]
fn a_models_option_overrides_the_servers_setting_and_is_stored() {
    for (setting, option) in [("auto", "off"), ("off", "auto")] {
        let mut server = Tiny.serve_with(&format!("speculation = '{setting}'"), &[]);
        stdout_of(server.command(&["model", "add", "m", tiny_chat(), "--speculation", option]));
        server.restart();
        assert_eq!(server.model("m")["options"]["speculation"], option);
        for (model, value) in [("s", setting), ("m", option)] {
            let request = digits(&server, model, 10);
            let request = request.clone().with(predicting(text(&server.post(PATH, &request).ok())));
            assert_eq!(
                drafts(&server.post(PATH, &request).ok())[0] > 0,
                value == "auto",
                "{model} is {value}"
            );
        }
        assert!(accepted_drafts(&server) > 0);
        server
            .put("/models/m", &json!({ "source": tiny_chat(), "speculation": "on" }))
            .fails(422, &["`speculation`"]);
    }
}

#[test]
fn back_ends_whose_rows_depend_on_the_batch_do_not_speculate() {
    for (family, backend) in [("llama3", "--backend=candle"), ("starcoder2", "--backend=cpu")] {
        with_pair(&[&format!("--model=m={}", tiny(family)), backend], |pair| {
            let reply = pair.assert_same(&digits(pair.off, "m", 10), str::to_owned);
            assert_eq!(drafts(&reply), [0, 0], "{family}");
        });
    }
}

#[test]
fn the_longest_reply_that_a_budget_holds_is_the_same_with_speculation() {
    let longest = |flag| {
        let start = |memory: &str| Tiny.serve(&[memory, flag]);
        let server = crate::batching::with_spare_bytes_for(start, 200 << 10);
        let refusal = server.post("/generate", &tgi("a", 60_000)).fails(422, &["--memory"]);
        let (_, limit) = refusal.body["error"].text().split_once(" hold ").unwrap();
        let limit: usize = limit.split_once(';').unwrap().0.parse().unwrap();
        server.generate(&tgi("a", limit - server.post("/tokenize", &tgi("a", 1)).ok().list().len()))
    };
    assert_eq!(longest("--speculation=auto"), longest("--speculation=off"));
}

#[test]
fn drafts_are_counted_over_all_choices_in_streams_and_in_the_metrics() {
    with_pair(&[], |pair| {
        let request = digits(pair.off, "s", 30);
        let known = pair.off.post(PATH, &request).ok();
        let streamed = json!({ "n": 2, "stream": true, "stream_options": { "include_usage": true } });
        let events =
            Vec::from_iter(pair.on.stream(PATH, &request.with(streamed).with(predicting(text(&known)))));
        let [accepted, rejected] = drafts(&events[events.len() - 2]);
        // The second choice has another seed, so the prediction is wrong for it.
        assert!(accepted >= 25 && rejected > 0 && events.len() == 2 * 30 + 2, "{events:?}");
        wait_for("the metrics", || {
            let metrics = pair.on.request("GET", "/metrics").send().unwrap().text().unwrap();
            let series =
                |outcome, count| format!("bulkhead_draft_tokens_total{{outcome=\"{outcome}\"}} {count}\n");
            metrics.contains(&series("accepted", accepted)) && metrics.contains(&series("rejected", rejected))
        });
    });
}
