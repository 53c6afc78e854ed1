//! Each plugin passes its file in `cases/`, and `plugin test` tells a pass from the rest.

use bulkhead_engine::PluginLimits;
use bulkhead_engine::unstable::{Findings, Outcome, PluginTest, Walks};
use serde_json::{Value, json};

use crate::common::{EXAMPLES, repository};
use crate::fixtures::*;
use crate::{assert_error, trials};

trials! {
    slow: [
        built_ins_pass,
        examples_pass,
        plugins_of_earlier_releases_pass,
        a_filters_case_gives_its_team,
        each_outcome_is_reported,
        a_rewriters_case_can_fail,
        a_rejection_shows_where_and_what_was_allowed,
        a_panic_in_finish_is_no_rejection,
        a_bad_line_is_named,
        walks_find_dead_ends,
        walks_find_growing_memory,
        a_parser_is_judged_however_its_input_is_cut,
        a_sampler_is_judged_by_the_tokens_that_it_keeps,
        random_steps_find_a_sampler_that_fails_or_grows,
    ],
}

/// Passes every case in the file, and meets no dead end.
async fn passes(plugin: &str, cases: &str) {
    let cases = std::fs::read_to_string(repository().join(cases)).unwrap();
    let (mut results, summary) = run(with_walks(plugin, &cases, 0)).await.unwrap();
    results.retain(|result| result.outcome != Outcome::Pass);
    assert!(results.is_empty() && summary.steps > 0 && summary.peak_bytes > 0, "{results:#?}");
    assert!(summary.walks.dead_ends.is_empty(), "{summary:?}");
}

fn with_walks(plugin: &str, cases: &str, seed: u64) -> PluginTest {
    PluginTest { walks: Walks { count: 8, seed }, ..test_of(plugin, cases) }
}

async fn built_ins_pass() {
    for name in ["prefix", "length", "ban", "warm-first", "by-length", "jinja", "grammar"] {
        passes(name, &format!("host/engine/tests/plugins/cases/{name}.jsonl")).await;
    }
}

async fn examples_pass() {
    for name in EXAMPLES {
        passes(&path_of(name), &format!("plugins/examples/{name}/cases.jsonl")).await;
    }
}

async fn plugins_of_earlier_releases_pass() {
    let first = ["filter", "template", "router"].map(|kind| ("0.1.0", kind));
    let second = ["parser", "sampler", "rewriter"].map(|kind| ("0.1.1", kind));
    for (version, kind) in first.into_iter().chain(second) {
        let stem = format!("tests/fixtures/{version}/{kind}");
        let file = repository().join(format!("{stem}.wasm"));
        let plugin = ENGINE.add_plugin(kind, &file, PluginLimits::default()).await.unwrap();
        assert_eq!(json!(plugin.kind), if kind == "rewriter" { "template" } else { kind });
        passes(&plugin.name, &format!("{stem}.jsonl")).await;
    }
}

async fn a_filters_case_gives_its_team() {
    let case = json!({"params": {"count": 1}, "team": "red", "accept": ["7"]});
    let (results, _) = run(test_of(&path_of("digits"), &case.to_string())).await.unwrap();
    assert_eq!(results[0].log, ["for team red"]);
}

async fn a_rewriters_case_can_fail() {
    let (system, user) = (json!({"role": "system", "content": "S"}), json!({"role": "user", "content": "U"}));
    let expectations = [
        ("rewritten", json!([user]), "for message 0"),
        ("rewritten", json!([system]), "for message 1, expected none"),
        ("rewritten_tools", json!([{}]), "for tool 0"),
        ("prompt", json!("<|im_start|>user"), "at byte 12"),
        ("error", json!("blank"), "instead of refusing"),
    ];
    let case = |key: &str, expected: &serde_json::Value| {
        format!("{}\n", json!({"params": {"text": "S"}, "messages": [user], key: expected}))
    };
    let cases: String = expectations.iter().map(|(key, expected, _)| case(key, expected)).collect();
    let (results, _) = run(test_of(&path_of("preamble"), &cases)).await.unwrap();
    assert_eq!(results.len(), expectations.len());
    for (result, (.., part)) in results.iter().zip(expectations) {
        assert!(result.detail.as_ref().is_some_and(|detail| detail.contains(part)), "{result:?}");
    }
}

async fn each_outcome_is_reported() {
    let filter = [
        r#"{"params": {"strings": ["a"]}, "accept": ["a"]}"#,
        r#"{"params": {"strings": []}, "accept": []}"#,
        r#"{"params": {"strings": ["a"]}, "reject": ["a"]}"#,
        r#"{"params": {"strings": ["a"]}, "accept": ["b"]}"#,
        r#"{"config": {"unknown": 1}, "accept": []}"#,
    ];
    let template = [
        r#"{"params": {"source": "a"}, "messages": [], "prompt": "a"}"#,
        r#"{"params": {"source": "{{"}, "messages": [], "prompt": "a"}"#,
        r#"{"params": {"source": "a"}, "messages": [], "error": "a"}"#,
        r#"{"params": {"source": "é"}, "messages": [], "prompt": "è"}"#,
    ];
    let router = [
        r#"{"params": {"tiers": [{"model": "a"}]}, "models": [], "serve": "a"}"#,
        r#"{"params": {"tiers": [{"model": "a"}]}, "models": [{"name": "a"}], "reject": true}"#,
        r#"{"params": {"tiers": [{"model": "a"}]}, "models": [{"name": "a"}], "serve": "b"}"#,
    ];
    for (name, lines, expected) in [
        ("prefix", &filter[..], "pass refused wrongly-accepted wrongly-rejected failed"),
        ("jinja", &template, "pass refused wrongly-accepted failed"),
        ("by-length", &router, "refused wrongly-accepted failed"),
    ] {
        let cases = format!("\u{feff}{}\r\n", lines.join("\r\n \r\n"));
        let (results, summary) = run(test_of(name, &cases)).await.unwrap();
        assert_eq!(
            results.iter().map(|result| result.outcome.to_string()).collect::<Vec<_>>().join(" "),
            expected
        );
        assert_eq!(results[1].id, "line 3");
        assert_eq!(summary.counts.iter().map(|(_, count)| count).sum::<usize>(), lines.len());
    }
}

async fn a_panic_in_finish_is_no_rejection() {
    let cases = ["fail", "panic"]
        .map(|act| format!(r#"{{"params": {{"do": "{act}", "in": "finish"}}, "reject": ["a"]}}"#));
    let (results, _) = run(test_of(&path_of("rogue-filter"), &cases.join("\n"))).await.unwrap();
    assert_eq!([results[0].outcome, results[1].outcome], [Outcome::Pass, Outcome::Failed]);
}

async fn a_bad_line_is_named() {
    let run_length = async |cases| run(test_of("length", cases)).await;
    assert_error!(run_length("\n{\"accept\": 1}").await, Invalid, "line 2");
    assert_error!(run_length("{\"acept\": []}").await, Invalid, "line 1", "`accept`");
    assert_error!(run_length(r#"{"accept": [], "rejects": []}"#).await, Invalid, "\"rejects\"");
    assert_error!(run(PluginTest { config: Some(json!(3)), ..test_of("length", "") }).await, Plugin);
}

async fn a_rejection_shows_where_and_what_was_allowed() {
    let cases = r#"{"params": {"regex": "1[23]?"}, "accept": ["14"]}
        {"params": {"regex": "1[23]"}, "accept": ["1"]}
        {"params": {"regex": "[a-z]+"}, "accept": ["7"]}"#;
    let (results, _) = run(test_of("grammar", cases)).await.unwrap();
    let details: Vec<_> = results.into_iter().map(|result| result.detail.unwrap()).collect();
    assert_eq!(details[0], r#"after "1" it did not allow "4", only the end, "2", "3""#);
    assert_eq!(details[1], r#"after "1" it did not allow the end, only "2", "3""#);
    assert!(details[2].starts_with(r#"at the start it did not allow "7", only "a", "b""#), "{}", details[2]);
    assert!(details[2].ends_with(" more"), "{}", details[2]);
}

async fn walk_rogue(params: &str, seed: u64) -> Findings {
    let cases = format!(r#"{{"params": {params}, "accept": []}}"#);
    run(with_walks(&path_of("rogue-filter"), &cases, seed)).await.unwrap().1.walks
}

async fn walks_find_dead_ends() {
    let texts = async |seed| {
        let dead_ends = walk_rogue(r#"{"do": "empty", "after": 2}"#, seed).await.dead_ends;
        let detail = &dead_ends[0].detail;
        assert!(detail.starts_with("after \"") && detail.ends_with("it allowed no token"), "{detail}");
        dead_ends.into_iter().map(|dead_end| dead_end.text).collect::<Vec<_>>()
    };
    assert_eq!(texts(1).await, texts(1).await);
    assert_ne!(texts(1).await, texts(2).await);

    let unfinished = walk_rogue(r#"{"do": "panic", "in": "finish"}"#, 0).await;
    assert!(unfinished.ended == 0 && unfinished.dead_ends[0].detail.contains("panicked"), "{unfinished:?}");
}

async fn walks_find_growing_memory() {
    let growth_bytes = walk_rogue(r#"{"do": "drip"}"#, 0).await.growth_bytes;
    assert!(growth_bytes.is_some_and(|bytes| (3000..5000).contains(&bytes)), "{growth_bytes:?}");
    let honest = walk_rogue("{}", 0).await;
    assert_eq!((honest.taken, honest.ended, honest.growth_bytes), (8, 6, None));
}

/// Each case must have this outcome, with a detail that contains this text.
async fn assert_judged(plugin: &str, cases: &[(Value, Outcome, &str)]) {
    let lines: Vec<_> = cases.iter().map(|(case, ..)| case.to_string()).collect();
    let (results, _) = run(test_of(&path_of(plugin), &lines.join("\n"))).await.unwrap();
    assert_eq!(results.len(), cases.len());
    for (result, (case, outcome, part)) in results.iter().zip(cases) {
        let detail = result.detail.as_deref().unwrap_or_default();
        assert!(result.outcome == *outcome && detail.contains(part), "{case}: {result:?}");
    }
}

async fn a_parser_is_judged_however_its_input_is_cut() {
    use Outcome::*;
    let (refuse, raw) = (json!({"refuse": "no"}), json!({"reads_format": true}));
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let call = r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#;
    let calls =
        |arguments| json!({"tools": tools, "output": call, "calls": [{"name": "f", "arguments": arguments}]});
    let marks = json!({"do": "mark-cuts", "plan": raw});
    let cases = [
        (
            json!({"params": {"replace": ["é b", "c"]}, "output": "aé b<|im_start|>", "content": "ac"}),
            Pass,
            "",
        ),
        (json!({"output": "a", "content": "b"}), Failed, r#"fed whole, it gave the content "a", not "b""#),
        (json!({"params": marks, "output": "the", "content": "|the|"}), Failed, "fed character by character"),
        (
            json!({"params": marks, "output": "a b", "ending": "token-limit", "content": "|a b"}),
            Failed,
            "tokens",
        ),
        (json!({"output": "<think>a</think>b", "reasoning": "a", "content": "b"}), Pass, ""),
        (json!({"output": "<think>a</think>b", "content": "b"}), Failed, "the reasoning"),
        (json!({"params": {"plan": raw}, "output": "<think>a", "content": "<think>a"}), Pass, ""),
        (calls(json!({"a": 1})), Pass, ""),
        (calls(json!({"a": 2})), Failed, "the calls"),
        (json!({"params": refuse, "output": "a no", "error": "forbidden"}), Pass, ""),
        (json!({"params": refuse, "output": "a no", "error": "other"}), Failed, "forbidden"),
        (json!({"params": refuse, "output": "yes", "error": "forbidden"}), WronglyAccepted, "yes"),
        (json!({"params": {"unknown": 1}, "output": "", "content": ""}), Refused, "unknown"),
    ];
    assert_judged("rogue-parser", &cases).await;
    let run_line = async |line| run(test_of(&path_of("rogue-parser"), line)).await;
    assert_error!(run_line(r#"{"output": "a", "content": "a", "call": []}"#).await, Invalid, "\"call\"");
    assert_error!(run_line(r#"{"output": "a"}"#).await, Invalid, "`content`");
}

async fn a_sampler_is_judged_by_the_tokens_that_it_keeps() {
    use Outcome::*;
    let steps = json!([{"logits": [1, 2], "keep": [1, 0]}, {"logits": [1, 2], "keep": [0]}]);
    let by_text = json!({" a": 1, "<|im_end|>": 2});
    let cases = [
        (json!({"params": {"candidates": 2}, "logits": [1, 3, 2], "keep": [1, 2]}), Pass, ""),
        (json!({"params": {"do": "last", "after": 1}, "steps": steps}), Pass, ""),
        (json!({"steps": steps}), Failed, "at step 2, it kept [1,0], not [0]"),
        (json!({"logits": by_text, "keep": [" a"]}), Failed, r#"it kept ["<|im_end|>"," a"], not [" a"]"#),
        (json!({"logits": {"a b": 1}, "keep": []}), Failed, "not one token"),
        (json!({"logits": [], "keep": []}), Failed, "empty"),
        (json!({"params": {"do": "twice"}, "logits": [1], "keep": [0]}), Failed, "twice"),
        (json!({"params": {"do": "fail", "in": "start"}, "error": "on purpose"}), Pass, ""),
        (json!({"error": "on purpose"}), WronglyAccepted, ""),
    ];
    assert_judged("rogue-sampler", &cases).await;
    let run_line = async |line| run(test_of(&path_of("rogue-sampler"), line)).await;
    assert_error!(run_line(r#"{"steps": [{"logits": [1], "kept": [0]}]}"#).await, Invalid, "`kept`");
    assert_error!(run_line(r#"{"logits": [1]}"#).await, Invalid, "`keep`");
}

async fn random_steps_find_a_sampler_that_fails_or_grows() {
    let walk = async |params: Value| {
        let case = json!({"params": params, "logits": [1], "keep": [0]}).to_string();
        let test =
            PluginTest { walks: Walks { count: 1, seed: 0 }, ..test_of(&path_of("rogue-sampler"), &case) };
        run(test).await.unwrap().1.walks
    };
    let late = walk(json!({"do": "nan-logit", "after": 100})).await;
    assert!(late.ended == 0 && late.dead_ends[0].detail.contains("NaN"), "{late:?}");
    let growth_bytes = walk(json!({"do": "drip"})).await.growth_bytes;
    assert!(growth_bytes.is_some_and(|bytes| (3000..5000).contains(&bytes)), "{growth_bytes:?}");
    let honest = walk(json!({})).await;
    assert_eq!((honest.taken, honest.ended, honest.growth_bytes), (1, 1, None));
}
