//! Each plugin passes its file in `cases/`, and the harness tells a pass from the rest.

use bulkhead_sandbox::harness::Outcome;
use bulkhead_sandbox::{Error, Plugin};

use crate::fixtures::*;
use crate::{assert_error, trials};

trials![built_ins_pass, the_example_passes, the_harness_reports_each_outcome, a_bad_line_is_named];

async fn passes(plugin: Plugin) {
    let path = repository().join(format!("host/sandbox/tests/sandbox/cases/{}.jsonl", plugin.name()));
    let (mut results, summary) =
        run_cases(&subject(plugin), &std::fs::read_to_string(path).unwrap()).await.unwrap();
    results.retain(|result| result.outcome != Outcome::Pass);
    assert!(results.is_empty() && summary.steps > 0 && summary.peak_bytes > 0, "{results:#?}");
}

async fn built_ins_pass() {
    for name in ["prefix", "length", "ban", "warm-first", "by-length", "jinja", "grammar"] {
        passes(builtin(name)).await;
    }
}

async fn the_example_passes() {
    passes(SANDBOX.open(&built("digits")).await.unwrap()).await;
}

async fn the_harness_reports_each_outcome() {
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
        let (results, summary) = run_cases(&subject(builtin(name)), &cases).await.unwrap();
        assert_eq!(
            results.iter().map(|result| result.outcome.to_string()).collect::<Vec<_>>().join(" "),
            expected
        );
        assert_eq!(results[1].id, "line 3");
        assert_eq!(summary.counts.iter().map(|(_, count)| count).sum::<usize>(), lines.len());
    }
}

async fn a_bad_line_is_named() {
    let run = async |plugin, cases| run_cases(&subject(plugin), cases).await;
    assert_error!(run(builtin("length"), "\n{\"accept\": 1}").await, Invalid, "line 2");
    assert_error!(run(builtin("length"), "{\"acept\": []}").await, Invalid, "line 1", "`accept`");
    let misconfigured = builtin("length").with_config("3").unwrap();
    assert!(matches!(run(misconfigured, "").await, Err(Error::Failed { .. })));
}
