//! Names, their options, and what is stored of them.

use std::fs;

use crate::support::*;

#[test]
fn options_reach_their_model_and_no_other() {
    let toml = format!(
        "[models.short]\nsource = {SMALL:?}\ncontext_tokens = 16\n\n[models.wide]\nsource = {SMALL:?}\ndtype = 'f32'"
    );
    let server = Server::configured(&toml, &[]);
    let request = |model| tgi("1, 2, 3,", 20).with(json!({ "model": model }));
    server.post("/generate", &request("short")).fails(422, &["the context holds 16"]);
    assert_eq!(server.generate(&request("wide")), server.generate(&request("s")));

    let models = server.status()["models"].take();
    let [s, short, wide] = [0, 1, 2].map(|index| models[index]["bytes"].number());
    assert!(short == s && wide > s * 19 / 10, "{models}");
    // `s` and `short` share one copy.
    assert_eq!(server.status()["memory"]["weights"], s + wide);
}

#[test]
fn a_change_drains_a_model_only_if_its_weights_change() {
    let server = Server::start(&[]);
    let changed = server
        .put("/models/s", &json!({ "source": SMALL, "labels": { "tier": "free" }, "dtype": null }))
        .ok();
    assert_eq!(
        [&changed["state"], &changed["loads"], &changed["options"]["labels"]["tier"]],
        [&json!("loaded"), &json!(1), &json!("free")]
    );

    let events = server.stream("/generate_stream", &tgi("1, 2, 3,", 40));
    assert_eq!(
        server.put("/models/s", &json!({ "source": SMALL, "dtype": "f16" })).ok()["state"],
        "unloaded"
    );
    assert_eq!(events.count(), 40);
    server.until(|status| status["memory"]["weights"] == 0);

    server.generate(&tgi("Hello", 1));
    server.call("DELETE", "/models/s", "").ok();
    server.until(|status| status["memory"]["weights"] == 0);
    server.post("/generate", &tgi("Hello", 1)).fails(404, &["no models"]);
}

#[test]
fn wrong_options_are_named() {
    let server = Server::start(&[]);
    let source = json!({ "source": SMALL });
    for (options, status, part) in [
        (json!({ "source": null }), 422, "`source` is missing"),
        (json!({ "pined": true }), 422, "unknown field `pined`"),
        (json!({ "dtype": "int3" }), 422, "`dtype`"),
        (json!({ "device": "cuda" }), 422, "the server runs on cpu"),
        (json!({ "quantize": "q3" }), 422, "`quantize`"),
        (json!({ "context_tokens": 8193 }), 422, "a context of 8192"),
        (json!({ "idle_timeout": "soon" }), 422, "`idle_timeout`"),
        (json!({ "idle_timeout": 5, "pinned": true }), 422, "`pinned`"),
        (json!({ "router": { "name": "split" } }), 422, "`source` does not apply"),
        (json!({ "template": { "name": "grammar" } }), 422, "is a filter, not a template"),
        (json!({ "filters": [{ "name": "nothing" }] }), 404, "nothing"),
    ] {
        server.put("/models/new", &source.clone().with(options)).fails(status, &[part]);
    }
    for name in ["load", "unload", "a%0Ab", "a//b", &"x".repeat(201)] {
        server.put(&format!("/models/{name}"), &source).fails(422, &["`name`"]);
    }
    assert_eq!(server.get("/models").ok().each("name"), json!(["s"]));
    // A request can name only what is registered, never a path or a download.
    server
        .post("/generate", &tgi("a", 1).with(json!({ "model": SMALL })))
        .fails(404, &["the models are \"s\""]);
}

#[test]
fn what_was_acknowledged_survives_a_kill_at_any_moment() {
    let mut server = Server::start(&[]);
    let wasm = plugin("digits");
    for round in 0..4 {
        let options = json!({ "source": SMALL, "labels": { "padding": "x".repeat(100_000) } });
        let put = |path: &str, body: Vec<u8>| {
            server.request("PUT", path).body(body).send().is_ok_and(|reply| reply.status() == 200)
        };
        server.upload("first", "digits");
        let acknowledged = at_once(3, |client| {
            let path = |index: usize| format!("/{}/r{round}-{index}", ["models/team", "plugins"][client]);
            match client {
                0 => (0..).map(path).take_while(|path| put(path, options.to_string().into())).collect(),
                1 => (0..50).map(path).take_while(|path| put(path, wasm.clone())).collect(),
                _ => {
                    server.until(|status| {
                        status["models"]
                            .each("name")
                            .list()
                            .contains(&json!(format!("team/r{round}-{}", 2 + round)))
                    });
                    server.signal("KILL");
                    Vec::new()
                }
            }
        });
        server.restart();
        for path in acknowledged.concat() {
            server.get(&path).ok();
        }
        assert!(!server.log().contains("ERROR"), "{}", server.log());
    }
    let request = tgi("It is", 9)
        .with(json!({ "model": "team/r0-0", "filters": [{ "name": "first", "params": { "count": 2 } }] }));
    assert_eq!(server.generate(&request).len(), 2);

    server.call("DELETE", "/models/team/r0-0", "").ok();
    server.restart();
    server.get("/models/team/r0-0").fails(404, &[]);
}

#[test]
fn a_version_1_record_opens_and_one_from_the_future_is_left_alone() {
    let mut server = Server::start(&[]);
    let options =
        json!({ "source": SMALL, "dtype": "f16", "idle_timeout": "5m", "filters": [{ "name": "length" }] });
    for version in [1, 999] {
        let record = json!({ "version": version, "name": format!("v{version}"), "options": options });
        fs::write(server.path(&format!("data/models/{version}.json")), record.to_string()).unwrap();
    }
    server.restart();
    assert_eq!(server.model("v1").with(json!({ "options": options })), server.model("v1"));
    server.get("/models/v999").fails(404, &[]);
    assert!(server.log().contains("version is 999") && server.path("data/models/999.json").exists());
}

#[test]
fn the_later_of_a_put_and_an_edit_to_the_file_wins() {
    let toml = |tokens: u64| format!("[models.s]\ncontext_tokens = {tokens}");
    let mut server = Server::configured(&toml(100), &[]);
    server.put("/models/s", &json!({ "source": SMALL, "context_tokens": 200 })).ok();
    server.restart();
    assert_eq!(server.model("s")["options"]["context_tokens"], 200);
    fs::write(server.path("bulkhead.toml"), toml(300)).unwrap();
    server.restart();
    assert_eq!(server.model("s")["options"]["context_tokens"], 300);
}

#[test]
fn only_the_default_and_pinned_models_load_at_the_start() {
    let [lazy, pinned] = [Twin::new(), Twin::new()];
    let table = |name: &str, source: &str| format!("[models.{name}]\nsource = {source:?}\n");
    let toml = table("z", SMALL) + &table("lazy", lazy.path()) + &table("a", pinned.path()) + "pinned = true";
    let models = Server::exactly(&toml, &[]).status()["models"].take();
    assert_eq!(
        [models.each("name"), models.each("state")],
        [json!(["z", "lazy", "a"]), json!(["loaded", "unloaded", "loaded"])]
    );
}

#[test]
fn a_stored_default_that_has_gone_can_be_mended() {
    let mut server = Server::start(&[]);
    let twin = Twin::new();
    server.put("/models/s", &json!({ "source": twin.path() })).ok();
    drop(twin);
    server.restart();
    assert!(server.log().contains("a stored registration overrides") && server.log().contains("cannot load"));
    server.put("/models/s", &json!({ "source": SMALL, "idle_timeout": "never" })).ok();
    server.generate(&tgi("a", 1));
}

#[test]
fn a_fault_in_a_names_plugins_is_put_down_to_the_name() {
    let server = Server::start(&[]);
    let filters = json!({ "source": SMALL, "filters": [{ "name": "grammar", "params": { "regex": "(" } }] });
    for options in [filters, json!({ "router": { "name": "split", "params": { "wieghts": {} } } })] {
        server.put("/models/typo", &options).ok();
        server
            .post("/generate", &tgi("a", 1).with(json!({ "model": "typo" })))
            .fails(422, &["options of model \"typo\""]);
    }
}
