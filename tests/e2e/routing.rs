//! Names that route to other models.

use crate::support::*;

fn route(server: &Server, router: &str, params: Value) {
    server.put("/models/auto", &json!({ "router": { "name": router, "params": params } })).ok();
}

#[track_caller]
fn served(server: &Server, request: Value) -> String {
    server.post("/generate", &request.with(json!({ "model": "auto" }))).ok()["model"].text().into()
}

#[test]
fn warm_first_avoids_a_swap() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), "--max-loaded-models=1"]);
    route(&server, "warm-first", json!({ "models": ["g", "s"] }));
    assert_eq!(served(&server, tgi("Hi", 1)), "s");
    server.post("/models/load", &json!({ "model": "g" })).ok();
    route(&server, "warm-first", json!({ "models": ["s", "g"] }));
    assert_eq!(served(&server, tgi("Hi", 1)), "g");
    server.post("/models/load", &json!({ "model": "auto" })).fails(422, &["router"]);
}

#[test]
fn the_first_model_that_can_hold_the_request_serves_it() {
    let server = Server::configured(&format!("[models.short]\nsource = {SMALL:?}\ncontext_tokens = 32"), &[]);
    route(
        &server,
        "by-length",
        json!({ "tiers": [{ "max_tokens": 100, "model": "short" }, { "max_tokens": 200, "model": "s" }] }),
    );
    assert_eq!(served(&server, tgi(&hellos(10), 1)), "short");
    assert_eq!(served(&server, tgi(&hellos(40), 1)), "s");
    server.post("/generate", &tgi(&hellos(500), 1).with(json!({ "model": "auto" }))).fails(403, &["tokens"]);
}

#[test]
fn split_keeps_each_user_and_the_names_filters_apply() {
    let server = Server::start(&[&format!("--model=t={SMALL}")]);
    let options = json!({
        "router": { "name": "split", "params": { "weights": { "s": 1, "t": 1 } } },
        "filters": [{ "name": "prefix", "params": { "strings": ["Ahoy"] } }],
    });
    server.put("/models/auto", &options).ok();
    let choices = || {
        (0..12)
            .map(|user| served(&server, tgi("Hi", 1).with(json!({ "user": format!("u{user}") }))))
            .collect::<String>()
    };
    let first = choices();
    assert!(first == choices() && first.contains('s') && first.contains('t'), "{first}");

    let many = json!({ "model": "auto", "prompt": "Hi", "n": 12, "max_tokens": 1 });
    let plugins = server.post("/v1/completions", &many).ok()["plugins"].each("name");
    assert_eq!(plugins, json!([vec!["split"], vec!["prefix"; 12]].concat()));

    let reply =
        server.post("/v1/chat/completions", &crate::chat::saying("Hi").with(json!({ "model": "auto" }))).ok();
    assert_eq!(reply["plugins"].each("name"), json!(["split", "jinja", "prefix"]));
    assert!(reply["choices"][0]["message"]["content"].text().starts_with("Ahoy"));
}
