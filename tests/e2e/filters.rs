//! Filters, built in and uploaded, and the plugin store.

use crate::support::*;

on_tiny_and_real_models! {
    built_ins_stack,
    length_holds_whatever_the_model_wants,
}

pub fn filtered(filters: Value) -> Value {
    tgi("The capital of France is", 60).with(json!({ "filters": filters }))
}

fn built_ins_stack(model: Model) {
    let server = model.serve(&[]);
    let schema = json!({ "type": "object", "properties": { "city": { "type": "string", "maxLength": 12 } }, "required": ["city"], "additionalProperties": false });
    let prefix = |start: &str| json!({ "name": "prefix", "params": { "strings": [start] } });
    let grammar = json!({ "name": "grammar", "params": { "json_schema": schema } });
    let request = filtered(json!([grammar, prefix(r#"{"city": "Ly"#)]));
    let text = server.generate(&request.with(json!({ "parameters": { "max_new_tokens": 200 } })));
    assert!(text.starts_with(r#"{"city": "Ly"#) && serde_json::from_str::<Value>(&text).is_ok(), "{text}");
    server
        .post("/generate", &filtered(json!([grammar, prefix("No")])))
        .fails(424, &["grammar", "prefix", "no token"]);

    let (question, answer) = model.known_answer();
    let banned = answer.trim_start_matches(" P");
    let ban = json!({ "filters": [{ "name": "ban", "params": { "phrases": [banned] } }] });
    let text = server.generate(&tgi(question, 60).with(ban));
    assert!(!text.contains(banned), "{text}");
}

fn length_holds_whatever_the_model_wants(model: Model) {
    let server = model.serve(&[]);
    let (end_id, end_text) = if model == Tiny { ("290", "</s>") } else { ("2", "<|im_end|>") };
    let length = json!([{ "name": "length", "params": { "min_tokens": 11, "max_tokens": 29 } }]);
    for (end_bias, tokens) in [(100, 11), (-100, 29)] {
        let request = json!({ "prompt": "1, 2, 3,", "max_tokens": 99, "temperature": 0, "logit_bias": { end_id: end_bias }, "filters": length, "logprobs": 0 });
        let reply = server.post("/v1/completions", &request).ok();
        let scored = reply["choices"][0]["logprobs"]["tokens"].list();
        assert_eq!(scored.iter().filter(|&token| token != end_text).count(), tokens);
        assert!((11..=29).contains(&reply["usage"]["completion_tokens"].number()), "{reply}");
    }
}

#[test]
fn text_that_is_forced_never_reaches_the_model() {
    let server = Tiny.serve(&[]);
    let text = "Bulkheads keep one leak from sinking the ship.";
    assert_eq!(
        server.generate(&filtered(json!([{ "name": "grammar", "params": { "choice": [text] } }]))),
        text
    );
    assert_eq!(server.status()["tokens"]["prefilled"], 0);
}

#[test]
fn a_wrong_upload_is_named_and_changes_nothing() {
    let server = Tiny.serve(&[]);
    let digest = server.upload("mine", released_plugin("filter"))["digest"].take();
    server.call("PUT", "/plugins/mine", "not wasm").fails(422, &["not WebAssembly"]);
    server.call("PUT", "/plugins/mine", wat::parse_str("(component)").unwrap()).fails(422, &["filter"]);
    for (path, part) in [
        ("grammar", "built in"),
        ("a%2Fb", "name"),
        ("mine?memory=1TiB", "memory"),
        ("mine?steps=1", "steps"),
        ("mine?step_ms=x", "step_ms"),
    ] {
        server.call("PUT", &format!("/plugins/{path}"), rogue_filter()).fails(422, &[part]);
    }
    assert_eq!(server.get("/plugins/mine").ok()["digest"], digest);
}

#[test]
fn plugins_of_the_first_release_route_render_and_constrain_a_chat() {
    let server = Tiny.serve(&[]);
    for kind in ["router", "template", "filter"] {
        assert_eq!(server.upload(kind, released_plugin(kind))["kind"], kind);
    }
    server.put("/models/auto", &json!({ "router": { "name": "router" } })).ok();
    let plugins =
        json!({ "model": "auto", "template": { "name": "template" }, "filters": [{ "name": "filter" }] });
    let reply = server.post("/v1/chat/completions", &crate::chat::saying("Hi").with(plugins)).ok();
    assert_eq!(reply["plugins"].each("name"), json!(["router", "template", "filter", "hermes"]));
    let text = reply["choices"][0]["message"]["content"].text();
    assert_eq!(text.replace(|char: char| char.is_ascii_digit(), "#"), "(###) ###-####");
}

mod slow {
    use super::*;

    fn digits(name: &str, count: usize) -> Value {
        filtered(json!([{ "name": name, "params": { "count": count } }]))
    }

    #[track_caller]
    fn assert_digits(text: &str, count: usize) {
        assert!(text.len() == count && text.bytes().all(|byte| byte.is_ascii_digit()), "{text:?}");
    }

    #[test]
    fn a_filter_built_from_source_constrains_the_output() {
        let server = Small.serve(&[]);
        let uploaded = server.upload("digits", build_plugin("digits"));
        assert_eq!([&uploaded["name"], &uploaded["kind"]], ["digits", "filter"]);
        let reply = server.post("/generate", &digits("digits", 7)).ok();
        assert_digits(reply["generated_text"].text(), 7);
        let [report] = reply["plugins"].list() else { panic!("{reply}") };
        assert!(
            report["digest"] == uploaded["digest"]
                && report["cpu_ms"].as_f64() > Some(0.0)
                && report["peak_bytes"].number() > 0
        );
        server
            .post("/generate_stream", &filtered(json!([{ "name": "digits" }])))
            .fails(422, &["digits", "count"]);
        server.post("/generate", &digits("missing", 1)).fails(404, &["missing"]);
    }

    #[test]
    fn a_filter_and_a_router_learn_the_team_of_the_key_alone() {
        let toml =
            "admin_key = 'admin'\napi_key = 'user'\n[teams.red]\nkeys = ['r']\n[teams.blue]\nkeys = ['b']";
        let server =
            Tiny.serve_with(&format!("{toml}\n[limits]\nplugin_start = '1m'\nplugin_step = '1m'"), &[]);
        for (name, example) in [("red.digits", "digits"), ("by-price", "by-price")] {
            let upload = server.request("PUT", &format!("/plugins/{name}")).bearer_auth("admin");
            Reply::to(upload.body(build_plugin(example))).ok();
        }
        let priced = |labels| json!({ "source": tiny_chat(), "labels": labels });
        for (name, options) in [
            ("shared", priced(json!({ "price": "2" }))),
            ("reds", priced(json!({ "price": "1", "team": "red" }))),
            ("routed", json!({ "router": { "name": "by-price" } })),
        ] {
            server.call_as("admin", "PUT", &format!("/models/{name}"), &options).ok();
        }
        let claim = json!({ "user": "red", "team": "red", "metadata": { "team": "red" } });
        let request = json!({ "model": "routed", "prompt": "The", "max_tokens": 2 }).with(claim);
        let ask = |key, request: &Value| server.call_as(key, "POST", "/v1/completions", request).ok();
        assert_eq!(
            ["r", "b", "user"].map(|key| ask(key, &request)["model"].take()),
            ["reds", "shared", "shared"]
        );

        let request = request.with(json!({ "filters": digits("red.digits", 1)["filters"] }));
        let log = |key| ask(key, &request)["plugins"][1]["log"].take();
        assert_eq!(log("r"), json!(["for team red"]));
        assert!(!log("admin").to_string().contains("team"));

        let runs = |key| {
            let plugins = server.call_as(key, "GET", "/plugins", &Value::Null).ok();
            let length = plugins.list().iter().find(|plugin| plugin["name"] == "length").unwrap();
            length["totals"]["instances"].number()
        };
        ask("b", &request.clone().with(json!({ "filters": [{ "name": "length" }] })));
        assert_eq!([runs("admin"), runs("r")], [1, 0]);
    }

    #[test]
    fn a_filter_can_wait_for_a_marker() {
        let server = Small.serve(&[]);
        let after = |marker: &str, regex: &str| {
            filtered(json!([{ "name": "grammar", "params": { "regex": regex }, "after": marker }]))
        };
        assert_eq!(server.generate(&after("is.", " Done")), " Paris. Done");
        assert_eq!(server.generate(&after("never", " Done")), server.generate(&filtered(json!([]))));
        server.post("/generate_stream", &after("never", "(")).fails(422, &["regex"]);
    }

    #[test]
    fn a_models_own_filters_apply_and_keep_their_plugin_from_being_deleted() {
        let server = Small.serve(&[]);
        server.upload("digits", build_plugin("digits"));
        server
            .put("/models/pin", &json!({ "source": SMALL, "filters": digits("digits", 4)["filters"] }))
            .ok();
        let request = filtered(json!([{ "name": "prefix", "params": { "strings": ["90"] } }]))
            .with(json!({ "model": "pin" }));
        let text = server.generate(&request);
        assert_digits(&text, 4);
        assert!(text.starts_with("90") && server.generate(&filtered(json!([]))).starts_with(" Paris"));

        server.call("DELETE", "/plugins/digits", "").fails(409, &["\"pin\""]);
        server.call("DELETE", "/models/pin", "").ok();
        server.call("DELETE", "/plugins/digits", "").ok();
        server.get("/plugins/digits").fails(404, &[]);
    }

    #[test]
    fn a_replaced_plugin_serves_its_running_requests_and_its_digest() {
        let mut server = Small.serve(&[]);
        let old = server.upload("mine", build_plugin("digits"))["digest"].take();
        let held = server.hold_with(json!({ "filters": digits("mine", 400)["filters"] }));
        let new = server.upload("mine", rogue_filter())["digest"].take();
        let last = held.finish();
        assert_digits(last["generated_text"].text(), 400);
        assert_eq!(last["plugins"][0]["digest"], old);

        server.put("/plugins/mine/config", &json!({ "do": "keep-handle" })).ok();
        server.restart();
        let report =
            server.post("/generate", &filtered(json!([{ "name": "mine" }]))).ok()["plugins"][0].take();
        assert_eq!([&report["digest"], &report["log"][0]], [&new, &json!("holding a handle")]);
        assert_digits(&server.generate(&digits(&format!("mine@{}", old.text()), 3)), 3);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn schemas_and_leaks_leave_nothing_behind() {
        let server = Small.serve(&[]);
        server.upload("rogue", rogue_filter());
        let run = |requests: std::ops::Range<usize>, filter: &(dyn Fn(usize) -> Value + Sync)| {
            concurrently(10, |client| {
                for index in requests.clone().skip(client).step_by(10) {
                    server.generate(&tgi("a", 1).with(json!({ "filters": [filter(index)] })));
                }
            });
            server.resident_bytes_without_cache()
        };
        let schema = |index: usize| {
            let properties = json!({ format!("key{index}"): { "type": "string", "pattern": format!("^[a-z]{{{}}}$", index % 50 + 1) } });
            json!({ "name": "grammar", "params": { "json_schema": { "type": "object", "properties": properties } } })
        };
        let leak = |_| json!({ "name": "rogue", "params": { "do": "leak" } });
        run(0..100, &leak);
        let level = run(0..100, &|_| schema(0));
        for resident in [run(0..900, &|_| schema(0)), run(0..1000, &schema), run(0..300, &leak)] {
            assert!(resident <= level + 16 * MIB, "{level} grew to {resident}");
        }
    }
}
