//! Names, their options, and what is stored of them.

use std::fs;

use crate::support::*;

#[test]
fn a_change_drains_a_model_only_if_its_weights_change() {
    let server = Tiny.serve(&[]);
    let changed = server
        .put("/models/s", &json!({ "source": tiny_chat(), "labels": { "tier": "free" }, "dtype": null }))
        .ok();
    assert_eq!(
        [&changed["state"], &changed["loads"], &changed["options"]["labels"]["tier"]],
        [&json!("loaded"), &json!(1), &json!("free")]
    );

    let held = server.hold();
    assert_eq!(
        server.put("/models/s", &json!({ "source": tiny_chat(), "dtype": "f32" })).ok()["state"],
        "unloaded"
    );
    held.assert_finishes();
    server.wait_for_status(|status| status["memory"]["weights"] == 0);

    server.generate(&tgi("Hello", 1));
    server.call("DELETE", "/models/s", "").ok();
    server.wait_for_status(|status| status["memory"]["weights"] == 0);
    server.post("/generate", &tgi("Hello", 1)).fails(404, &["no models"]);
}

#[test]
fn names_that_share_a_copy_say_so_before_their_first_use() {
    let server = Tiny.serve(&[&format!("--model=twin={}", tiny_chat())]);
    server.put("/models/base", &json!({ "source": tiny("gpt2") })).ok();
    let column = |field| json!(server.status()["models"].each(field));
    assert_eq!(column("state"), json!(["loaded", "loaded", "unloaded"]));
    assert_eq!(column("shares_weights_with"), json!([null, "s", null]));
    assert_eq!(column("has_chat_template"), json!([true, true, false]));
    assert_eq!(server.model("twin")["shares_weights_with"], "s");
    assert!(stdout_of(server.command(&["ps"])).contains("shared with s"));

    server.post("/models/unload", &json!({ "model": "twin" })).ok();
    assert_eq!(server.status()["memory"]["weights"], 0);
}

#[test]
fn wrong_options_are_named() {
    let server = Tiny.serve(&[]);
    let source = json!({ "source": tiny_chat() });
    for (options, status, part) in [
        (json!({ "source": null }), 422, "`source` is missing"),
        (json!({ "pined": true }), 422, "unknown field `pined`"),
        (json!({ "dtype": "int3" }), 422, "`dtype`"),
        (json!({ "device": "cuda" }), 422, "the server runs on cpu"),
        (json!({ "quantize": "q3" }), 422, "`quantize`"),
        (json!({ "context_tokens": (1 << 20) + 1 }), 422, "a context of 1048576"),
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
        .post("/generate", &tgi("a", 1).with(json!({ "model": tiny_chat() })))
        .fails(404, &["the models are \"s\""]);
}

#[test]
fn what_was_acknowledged_survives_a_kill_at_any_moment() {
    let mut server = Tiny.serve(&[]);
    let wasm = released_plugin("filter");
    for round in 0..4 {
        let options = json!({ "source": tiny_chat(), "labels": { "padding": "x".repeat(100_000) } });
        let put = |path: &str, body: Vec<u8>| {
            server.request("PUT", path).body(body).send().is_ok_and(|reply| reply.status() == 200)
        };
        server.upload("first", released_plugin("filter"));
        let acknowledged = concurrently(3, |client| {
            let path = |index: usize| format!("/{}/r{round}-{index}", ["models/team", "plugins"][client]);
            match client {
                0 => (0..).map(path).take_while(|path| put(path, options.to_string().into())).collect(),
                1 => (0..50).map(path).take_while(|path| put(path, wasm.clone())).collect(),
                _ => {
                    server.wait_for_status(|status| {
                        status["models"]
                            .each("name")
                            .list()
                            .contains(&json!(format!("team/r{round}-{}", 2 + round)))
                    });
                    server.process().signal("KILL");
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
    let request = tgi("It is", 32).with(json!({ "model": "team/r0-0", "filters": [{ "name": "first" }] }));
    assert_eq!(server.generate(&request).len(), "(###) ###-####".len());

    server.call("DELETE", "/models/team/r0-0", "").ok();
    server.restart();
    server.get("/models/team/r0-0").fails(404, &[]);
}

#[test]
fn a_version_1_record_opens_and_one_from_the_future_is_left_alone() {
    let mut server = Tiny.serve(&[]);
    let options = json!({ "source": tiny_chat(), "dtype": "f16", "idle_timeout": "5m", "filters": [{ "name": "length" }] });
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
    let mut server = Tiny.serve_with(&toml(100), &[]);
    server.put("/models/s", &json!({ "source": tiny_chat(), "context_tokens": 200 })).ok();
    server.restart();
    assert_eq!(server.model("s")["options"]["context_tokens"], 200);
    fs::write(server.path("bulkhead.toml"), toml(300)).unwrap();
    server.restart();
    assert_eq!(server.model("s")["options"]["context_tokens"], 300);
}

#[test]
fn only_the_default_and_pinned_models_load_at_the_start() {
    let [lazy, pinned] = [Tiny.copy(), Tiny.copy()];
    let table = |name: &str, source: &str| format!("[models.{name}]\nsource = {source:?}\n");
    let toml =
        table("z", tiny_chat()) + &table("lazy", lazy.path()) + &table("a", pinned.path()) + "pinned = true";
    let models = Server::start(&toml, &[]).status()["models"].take();
    assert_eq!(
        [models.each("name"), models.each("state")],
        [json!(["z", "lazy", "a"]), json!(["loaded", "unloaded", "loaded"])]
    );
}

#[test]
fn a_stored_default_that_has_gone_can_be_replaced() {
    let mut server = Tiny.serve(&[]);
    let copy = Tiny.copy();
    server.put("/models/s", &json!({ "source": copy.path() })).ok();
    drop(copy);
    server.restart();
    assert!(server.log().contains("a stored registration overrides") && server.log().contains("cannot load"));
    server.put("/models/s", &json!({ "source": tiny_chat(), "idle_timeout": "never" })).ok();
    server.generate(&tgi("a", 1));
}

#[test]
fn a_fault_in_a_models_plugins_names_the_model() {
    let server = Tiny.serve(&[]);
    let filters =
        json!({ "source": tiny_chat(), "filters": [{ "name": "grammar", "params": { "regex": "(" } }] });
    for options in [filters, json!({ "router": { "name": "split", "params": { "wieghts": {} } } })] {
        server.put("/models/typo", &options).ok();
        server
            .post("/generate", &tgi("a", 1).with(json!({ "model": "typo" })))
            .fails(422, &["options of model \"typo\""]);
    }
}

mod slow {
    use super::*;

    #[test]
    fn options_reach_their_model_and_no_other() {
        let toml = format!(
            "[models.short]\nsource = {SMALL:?}\ncontext_tokens = 16\n\n[models.wide]\nsource = {SMALL:?}\ndtype = 'f32'"
        );
        let server = Small.serve_with(&toml, &[]);
        let request = |model| tgi("1, 2, 3,", 20).with(json!({ "model": model }));
        server.post("/generate", &request("short")).fails(422, &["the context holds 16"]);
        assert_eq!(server.generate(&request("wide")), server.generate(&request("s")));

        let models = server.status()["models"].take();
        let [s, short, wide] = [0, 1, 2].map(|index| models[index]["bytes"].number());
        assert!(short == s && wide > s * 19 / 10, "{models}");
        // `s` and `short` share one copy.
        assert_eq!(server.status()["memory"]["weights"], s + wide);
    }
}
