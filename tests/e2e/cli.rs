//! The commands other than `serve`.

use std::fs;

use crate::support::*;

on_tiny_and_real_models! {
    models_are_managed,
}

fn models_are_managed(model: Model) {
    let source = model.source();
    let server = model.serve(&[]);
    // A type other than the checkpoint's makes the new name a model of its own.
    let (dtype, size) = if model == Tiny { ("--dtype=bf16", "") } else { ("--dtype=f16", "25") };
    let command = |args: &[&str]| stdout_of(server.command(args));
    let row = |table: String| {
        table
            .lines()
            .find(|line| line.starts_with("team/a b"))
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    command(&[
        "model",
        "add",
        "team/a b",
        model.source(),
        dtype,
        "--idle-timeout=1h",
        "--label=price=2",
        "--filter=length",
    ]);
    assert_eq!(row(command(&["model", "ls"])).unwrap(), format!("team/a b unloaded 1h idle {source}"));
    assert_eq!(server.model("team/a%20b")["options"]["labels"]["price"], "2");
    command(&["model", "load", "team/a b"]);
    assert!(row(command(&["ps"])).unwrap().starts_with(&format!("team/a b loaded {size}")));
    command(&["model", "unload", "team/a b"]);
    assert_eq!(row(command(&["ps"])).unwrap(), "team/a b unloaded 0 B 0 0 1 0");
    command(&["model", "rm", "team/a b"]);
    assert_fails(server.command(&["model", "rm", "team/a b"]), "there is no model");
}

#[test]
fn run_prints_the_reply_of_a_tiny_model() {
    let run = |args: &[&str]| {
        stdout_of(
            bulkhead(scratch().path()).args(["run", "--model", tiny_chat()]).args(args).output().unwrap(),
        )
    };
    let (question, answer) = Tiny.known_answer();
    assert_eq!(run(&["--max-new-tokens=1", question]), format!("{answer}\n"));
    assert_eq!(run(&["--chat", r#"--filter=grammar={"choice": ["Rome"]}"#, "Hi"]), "Rome\n");
}

mod slow {
    use super::*;

    fn run(args: &[&str]) -> std::process::Output {
        bulkhead(scratch().path()).args(args).args(["--model", SMALL]).output().unwrap()
    }

    #[test]
    fn run_prints_one_reply() {
        assert_eq!(stdout_of(run(&["run", "--max-new-tokens=2", "The capital of France is"])), " Paris.\n");
        let choice = r#"--filter=grammar={"choice": ["Paris", "Rome"]}"#;
        assert_eq!(stdout_of(run(&["run", "--chat", choice, "What is the capital of France?"])), "Paris\n");
        assert_fails(run(&["run", "--filter=grammar={", "Hi"]), "not valid JSON");
        assert_fails(run(&["run", "--filter=nothing", "Hi"]), "nothing");
    }

    #[test]
    fn plugin_test_reports_each_case() {
        let folder = scratch();
        let (wasm, cases) = (folder.path().join("digits.wasm"), folder.path().join("cases.jsonl"));
        fs::write(&wasm, build_plugin("digits")).unwrap();
        let test = |lines: &[Value], flags: &[&str]| {
            fs::write(&cases, lines.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
            run(&[&["plugin", "test", wasm.to_str().unwrap(), "--cases", cases.to_str().unwrap()], flags]
                .concat())
        };
        let good = json!({ "id": "good", "params": { "count": 2 }, "accept": ["12"], "reject": ["1", "ab"] });
        let report = stdout_of(test(std::slice::from_ref(&good), &[]));
        assert!(["1 pass", "p50", "p99", "peak memory"].iter().all(|part| report.contains(part)), "{report}");

        let bad = good.clone().with(json!({ "id": "bad", "reject": ["34"] }));
        let output = test(&[good, bad], &["--json"]);
        let lines: Value = output
            .stdout
            .split_inclusive(|&byte| byte == b'\n')
            .map(|line| serde_json::from_slice::<Value>(line).unwrap())
            .collect();
        assert_eq!(
            [lines.each("id"), lines.each("outcome")],
            [json!(["good", "bad"]), json!(["pass", "wrongly-accepted"])]
        );
        assert_fails(output, "1 of the cases");
        assert_fails(test(&[], &[]), "has no cases");
    }
}
