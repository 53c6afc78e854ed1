//! A plugin that misbehaves is refused at upload, or fails its own request and no other.

#[path = "../plugins/costly.rs"]
mod costly;

use std::sync::atomic::{AtomicBool, Ordering};

use crate::filters::filtered;
use crate::support::*;

on_tiny_and_real_models! {
    filters,
}

/// What every kind of plugin can do wrong, and what the error says.
const ACTS: &[(&str, &str)] = &[
    ("loop", "CPU time limit"),
    ("hog", "memory limit"),
    ("recurse", "stack"),
    ("panic", "on purpose"),
    ("log-flood", "CPU time limit"),
    ("host-calls", "CPU time limit"),
    ("oversized", "over the limit"),
    ("file", "0 folders"),
    ("socket", "no network"),
    ("sleep", "may not sleep"),
];

/// The plugin to use for an act that should fail with `cause`. Only the acts that should run out of
/// time get a short limit, so that a slow machine cannot stop the others for the wrong reason.
fn rogue_for(cause: &str) -> &'static str {
    if cause == "CPU time limit" { "rogue-timed" } else { "rogue" }
}

/// Uploads `rogue`, and checks that another client's reply stays the same for as long as `mischief` runs.
fn beside_a_well_behaved_stream(model: Model, rogue: Vec<u8>, mischief: impl Fn(&Server) + Sync) {
    let server = model.serve(&[]);
    server.upload("rogue", rogue.clone());
    server.upload("rogue-timed?start_ms=200&step_ms=200", rogue);
    let well_behaved = filtered(json!([{ "name": "grammar", "params": { "regex": "[ A-Za-z.]+" } }]));
    let tokens = || {
        server
            .stream("/generate_stream", &well_behaved)
            .map(|event| event["token"].clone())
            .collect::<Value>()
    };
    let (alone, is_over) = (tokens(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let rogue = scope.spawn(|| mischief(&server));
        while !is_over.swap(rogue.is_finished(), Ordering::Relaxed) {
            assert_eq!(tokens(), alone);
        }
    });
    server.wait_until_idle();
}

fn filters(model: Model) {
    let request = |params: Value| filtered(json!([{ "name": "rogue", "params": params }]));
    beside_a_well_behaved_stream(model, rogue_filter(), |server| {
        let (first_unknown_token, mask_words) =
            if model == Tiny { ("token 291", "exactly 10") } else { ("token 49152", "exactly 1536") };
        let of_filters = [
            ("leak", "memory limit"),
            ("out-of-range", first_unknown_token),
            ("short-mask", mask_words),
            ("nan-bias", "NaN"),
            ("empty", "allowed no token"),
            ("encode-flood", "CPU time limit"),
        ];
        for (act, cause) in ACTS.iter().chain(&of_filters) {
            let reply = server
                .post("/generate", &filtered(json!([{ "name": rogue_for(cause), "params": { "do": act } }])))
                .fails(424, &["rogue", cause]);
            assert_eq!(reply.body["error_type"], "plugin");
        }
        // A stream that fails before its first token gets an HTTP error. Later it gets an error event.
        server.post("/generate_stream", &request(json!({ "do": "panic" }))).fails(424, &["rogue"]);
        server.post("/generate", &request(json!({ "do": "fail", "in": "finish" }))).fails(424, &["rogue"]);
        let late = request(json!({ "do": "panic", "after": 2 }));
        let events: Value = server.stream("/generate_stream", &late).collect();
        assert_eq!(
            [events.each("index"), events.each("error_type")],
            [json!([1, 2, null]), json!([null, null, "plugin"])]
        );
        let completion =
            json!({ "prompt": "1, 2,", "temperature": 0, "stream": true, "filters": late["filters"] });
        assert_eq!(server.stream("/v1/completions", &completion).last().unwrap()["error"]["code"], "plugin");
    });
}

#[test]
fn instances_keep_to_their_share_and_one_that_needs_more_runs_alone() {
    let server = Tiny.serve(&["--plugin-memory=32MiB"]);
    server.upload("rogue", rogue_filter());
    let filters = json!({ "filters": [{ "name": "rogue" }] });
    let first = server.hold_with(filters.clone());
    let _second = server.open("/generate", &tgi("1, 2, 3,", ENDLESS).with(filters));
    server.wait_for_status(|status| status["models"][0]["waiting"] == 1);
    server.post("/v1/chat/completions", &crate::chat::saying("Hi")).ok();
    Tiny.assert_answers(&server, "s");
    assert_eq!(server.status()["plugin_instances"], 1);
    drop(first);
    server.wait_for_status(|status| status["requests"] == json!({ "running": 1, "waiting": 0 }));
}

mod slow {
    use super::*;

    #[test]
    fn templates() {
        beside_a_well_behaved_stream(Small, build_plugin("rogue-template"), |server| {
            for (act, cause) in ACTS.iter().chain(&[("stop-flood", "stop strings")]) {
                let request = tgi("Hi", 1)
                    .with(json!({ "template": { "name": rogue_for(cause), "params": { "do": act } } }));
                server.post("/generate", &request).fails(424, &["rogue", cause]);
            }
        });
    }

    #[test]
    fn routers() {
        beside_a_well_behaved_stream(Small, build_plugin("rogue-router"), |server| {
            for (act, cause) in ACTS.iter().chain(&[("out-of-range", "no-such-model"), ("empty", "no model")])
            {
                server
                    .put(
                        "/models/routed",
                        &json!({ "router": { "name": rogue_for(cause), "params": { "do": act } } }),
                    )
                    .ok();
                server
                    .post("/generate", &tgi("Hi", 1).with(json!({ "model": "routed" })))
                    .fails(424, &["rogue", cause]);
            }
        });
    }

    /// Each act fails its request and is counted once under its cause. `uses` names a rogue with these params.
    fn fails_and_is_counted(
        server: &Server,
        invalid_outputs: &[(&str, &str)],
        uses: impl Fn(Value) -> Value,
    ) {
        for (act, cause) in ACTS.iter().chain(invalid_outputs).chain(&[("leak", "memory limit")]) {
            let call = json!({ "name": rogue_for(cause), "params": { "do": act } });
            let reply =
                server.post("/generate", &tgi("Hi", 32).with(uses(call))).fails(424, &["rogue", cause]);
            assert_eq!(reply.body["error_type"], "plugin");
        }
        let failures = |name: &str| server.get(&format!("/plugins/{name}")).ok()["totals"]["failures"].take();
        assert_eq!(failures("rogue-timed")["time"], 3);
        assert_eq!(
            failures("rogue"),
            json!({ "init": 0, "time": 0, "memory": 2, "trap": 5, "error": 1, "output": invalid_outputs.len() })
        );

        let late = uses(json!({ "name": "rogue", "params": { "do": "panic", "after": 2 } }));
        let events: Value = server.stream("/generate_stream", &tgi("Hi", 32).with(late)).collect();
        assert_eq!(events.each("error_type"), json!([null, null, "plugin"]));
    }

    #[test]
    fn parsers() {
        beside_a_well_behaved_stream(Tiny, build_plugin("rogue-parser"), |server| {
            // Every token of this text has text of its own, so each is one event.
            let letters = json!([{ "name": "grammar", "params": { "regex": "[a-z]+" } }]);
            let uses = |call| json!({ "parser": call, "filters": letters });
            let invalid_outputs = [
                ("babble", "256 for each token"),
                ("orphan-arguments", "before any call"),
                ("nameless-call", "a tool's name"),
            ];
            fails_and_is_counted(server, &invalid_outputs, uses);
            for (call, act, cause) in [
                ("plan", "hog", "memory limit"),
                ("plan", "many-filters", "9 filters"),
                ("start", "panic", "on purpose"),
                ("finish", "fail", "on purpose"),
            ] {
                let call = json!({ "name": "rogue", "params": { "do": act, "in": call } });
                server.post("/generate", &tgi("Hi", 2).with(uses(call))).fails(424, &["rogue", cause]);
            }
        });
    }

    #[test]
    fn samplers() {
        beside_a_well_behaved_stream(Tiny, build_plugin("rogue-sampler"), |server| {
            let uses = |call| json!({ "sampler": call });
            let invalid_outputs = [
                ("empty", "kept no candidate"),
                ("twice", "twice"),
                ("out-of-range", "not a candidate"),
                ("not-offered", "not a candidate"),
                ("nan-logit", "NaN"),
            ];
            fails_and_is_counted(server, &invalid_outputs, uses);
            let greedy = tgi("Hi", 8);
            let extremes = uses(json!({ "name": "rogue", "params": { "do": "extremes" } }));
            let cold =
                greedy.clone().with(json!({ "parameters": { "do_sample": true, "temperature": 0.1 } }));
            assert_eq!(server.generate(&cold.with(extremes)), server.generate(&greedy));
        });
    }

    #[test]
    fn compiling_is_limited() {
        let server =
            Tiny.serve_with("[limits]\nplugin_compile_time = '8s'\nplugin_compile_memory = '256MiB'", &[]);
        server.call("PUT", "/plugins/costly", costly::module()).fails(422, &["limit"]);
        server.get("/plugins/costly").fails(404, &[]);
    }

    #[test]
    fn init_is_limited() {
        let server = Small.serve_with("", &[]);
        std::thread::scope(|scope| {
            for kind in ["filter", "template", "router", "parser", "sampler"] {
                server.upload(kind, build_plugin(&format!("rogue-{kind}")));
                let (server, path) = (&server, format!("/plugins/{kind}/config"));
                scope.spawn(move || server.put(&path, &json!({ "do": "loop" })).fails(422, &["time limit"]));
            }
            assert_eq!(server.generate(&tgi("The capital of France is", 1)), " Paris");
        });
    }
}
