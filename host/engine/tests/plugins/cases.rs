//! Each plugin passes its file in `cases/`, and `plugin test` tells a pass from the rest.

use bulkhead_engine::PluginLimits;
use bulkhead_engine::unstable::{Findings, Outcome, PluginTest, Walks};
use serde_json::json;

use crate::common::{EXAMPLES, repository};
use crate::fixtures::*;
use crate::{assert_error, trials};

trials! {
    slow: [
        built_ins_pass,
        examples_pass,
        plugins_of_earlier_releases_pass,
        each_outcome_is_reported,
        a_rejection_shows_where_and_what_was_allowed,
        a_panic_in_finish_is_no_rejection,
        a_bad_line_is_named,
        walks_find_dead_ends,
        walks_find_growing_memory,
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
    for kind in ["filter", "template", "router"] {
        let stem = format!("tests/fixtures/0.1.0/{kind}");
        let file = repository().join(format!("{stem}.wasm"));
        let plugin = ENGINE.add_plugin(kind, &file, PluginLimits::default()).await.unwrap();
        assert_eq!(json!(plugin.kind), kind);
        passes(&plugin.name, &format!("{stem}.jsonl")).await;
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
