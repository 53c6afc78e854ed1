//! Drafts that run across a point at which the reply ends, or at which its rules change.

use super::*;

/// Runs `test` with a request for 40 digits, and with the reply to it as a prediction.
fn with_known_reply(test: impl FnOnce(&Pair<'_>, Value, &str)) {
    with_pair(&[], |pair| {
        let request = digits(pair.off, "s", 40);
        let reply = pair.off.post(PATH, &request).ok();
        test(&pair, request, text(&reply));
    });
}

#[test]
fn a_draft_crosses_a_stop_string() {
    with_known_reply(|pair, request, known| {
        let reply = pair.assert_same(&request.with(json!({ "stop": [&known[3..6]] })), |_| known.into());
        assert_eq!((text(&reply), reply["usage"]["completion_tokens"].number()), (&known[..3], 6));
        // The drafts after the stop string were right, but they are not in the reply.
        assert!(matches!(drafts(&reply), [6, (1..)]), "{reply}");
    });
}

#[test]
fn a_draft_stops_at_the_token_limit() {
    with_known_reply(|pair, request, known| {
        for limit in 1..8 {
            let before = steps(pair.on);
            let reply =
                pair.assert_same(&request.clone().with(json!({ "max_tokens": limit })), |_| known.into());
            assert_eq!((text(&reply), drafts(&reply)), (&known[..limit], [limit as u64 - 1, 0]));
            assert_eq!(steps(pair.on) - before, 1);
        }
    });
}

#[test]
fn a_draft_stops_at_the_end_of_the_context() {
    // GPT-2 has learned positions, so a row past its context would fail the step.
    with_pair(&[&format!("--model=m={}", tiny("gpt2"))], |pair| {
        let reply = pair.assert_same(&digits(pair.off, "m", 100_000), |text| text.repeat(2));
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
        assert!(matches!(drafts(&reply), [(1..), 0]), "{reply}");
    });
}

#[test]
fn a_draft_crosses_the_marker_of_a_filter() {
    with_known_reply(|pair, request, known| {
        let filters = json!({ "filters": [regex("[a-c]{5}").with(json!({ "after": &known[..3] }))] });
        let request = request.with(filters);
        // The draft goes on with digits, which the model would have written but for the filter.
        let reply = pair.assert_same(&request, |_| known.into());
        assert!(text(&reply)[3..].bytes().all(|letter| letter.is_ascii_lowercase()), "{reply}");
        assert!(matches!(drafts(&reply), [(3..), (1..)]), "{reply}");
    });
}

#[test]
fn a_draft_crosses_the_end_of_a_grammar() {
    with_known_reply(|pair, request, known| {
        let reply =
            pair.assert_same(&request.with(json!({ "filters": [regex("[0-9]{4}")] })), |_| known.into());
        assert_eq!((text(&reply), reply["choices"][0]["finish_reason"].text()), (&known[..4], "stop"));
        assert_eq!(drafts(&reply), [4, 3]);
    });
}

#[test]
fn a_draft_crosses_an_end_token() {
    with_known_reply(|pair, request, known| {
        let filters = json!([{ "name": "length", "params": { "min_tokens": 3 } }]);
        let eager = json!({ "filters": filters, "logit_bias": { TINY_END_TOKEN.to_string(): 100 }, "temperature": 0.1 });
        let reply = pair.assert_same(&request.with(eager), |text| format!("{text}{known}"));
        assert_eq!((reply["usage"]["completion_tokens"].number(), drafts(&reply)), (4, [3, 4]));
    });
}

#[test]
fn a_draft_crosses_the_end_of_a_thinking_budget() {
    with_pair(&[], |pair| {
        let template =
            json!({ "name": "jinja", "params": { "source": "{{ messages[0].content }}<think>\n{{ '' }}" } });
        let request = digits(pair.off, "s", 40).with(json!({ "template": template }));
        let unlimited = pair.off.post(PATH, &request).ok();
        let reply = pair
            .assert_same(&request.with(json!({ "thinking_token_budget": 4 })), |_| text(&unlimited).into());
        assert_eq!(text(&reply).find("</think>"), Some(4), "{reply}");
        assert!(matches!(drafts(&reply), [(4..), (1..)]), "{reply}");
    });
}

#[test]
fn each_draft_row_obeys_the_checkpoints_rules() {
    let copy = Tiny.copy();
    let (plain, request) = {
        let server = Tiny.serve(&["--speculation=off"]);
        let request = digits(&server, "s", 12);
        (server.post("/tokenize", &tgi(text(&server.post(PATH, &request).ok()), 1)).ok().each("id"), request)
    };
    // The rules forbid a pair of tokens within the first draft, and force the last token.
    let plain = &plain.list()[plain.list().len() - 12..];
    let rules = json!({ "bad_words_ids": [&plain[3..5]], "forced_eos_token_id": TINY_END_TOKEN });
    std::fs::write(copy.make_writable("generation_config.json"), rules.to_string()).unwrap();
    with_pair(&[&copy.flag("m")], |pair| {
        let unruled = pair.off.post(PATH, &request).ok();
        let reply = pair.assert_same(&request.with(json!({ "model": "m" })), |text| format!("{text}0"));
        assert!(text(&reply).len() == 11 && !text(&unruled).starts_with(text(&reply)), "{reply}");
        assert!(drafts(&reply)[0] >= 9, "{reply}");
    });
}
