//! Adding, listing and removing the names of adapters.

use std::fs;
use std::path::Path;

use bulkhead_model::Checkpoint;
use bulkhead_model::bench::write_adapter;

use crate::support::*;

/// Writes an adapter for the tiny chat model, which claims to have been trained on `base_name`.
fn write(folder: &Path, seed: u64, base_name: &str) -> String {
    write_adapter(&Checkpoint::open(tiny_chat().as_ref()).unwrap(), folder, 4, seed).unwrap();
    let path = folder.join("adapter_config.json");
    let config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, config.with(json!({ "base_model_name_or_path": base_name })).to_string()).unwrap();
    folder.to_str().unwrap().into()
}

/// The log-probabilities of a reply to a prompt of two pages, and how much of that prompt was cached.
fn ask(server: &Server, model: &str) -> (Value, u64) {
    let reply =
        server.post("/v1/completions", &tiny_completion(model, 0, 70, 4).with(json!({ "logprobs": 0 }))).ok();
    let cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"].number();
    (reply["choices"][0]["logprobs"]["token_logprobs"].clone(), cached_tokens)
}

fn load(server: &Server, body: Value) {
    let reply = server.request("POST", "/v1/load_lora_adapter").json(&body).send().unwrap();
    assert_eq!(reply.status(), 200, "{:?}", reply.text());
}

#[test]
fn an_adapter_shares_its_base_but_not_its_cached_pages_and_outlasts_a_restart() {
    let mut server = Tiny.serve(&[]);
    let folder = write(&server.path("legal"), 1, "");
    stdout_of(server.command(&["model", "add", "legal", tiny_chat(), "--adapter", &folder]));
    let (base, adapted) = (ask(&server, "s"), ask(&server, "legal"));
    assert_ne!(base.0, adapted.0);
    assert_eq!((base.1, adapted.1), (0, 0));
    assert_eq!((ask(&server, "s"), ask(&server, "legal")), ((base.0, 64), (adapted.0.clone(), 64)));

    let (status, legal) = (server.status(), server.model("legal"));
    assert_eq!((&legal["shares_weights_with"], &legal["loads"]), (&json!("s"), &json!(1)));
    assert_eq!(status["memory"]["weights"], legal["bytes"].number() + legal["adapter"]["bytes"].number());
    assert!(stdout_of(server.command(&["ps"])).contains("ADAPTER"));
    assert!(stdout_of(server.command(&["model", "ls"])).contains(&format!("with {folder}")));

    server.restart();
    assert_eq!(ask(&server, "legal").0, adapted.0);
}

#[test]
fn unloading_an_adapter_frees_its_base_only_if_nothing_else_wants_it() {
    let server = Tiny.serve(&[]);
    for (name, seed) in [("one", 1), ("two", 2)] {
        let adapter = write(&server.path(name), seed, "");
        server.put(&format!("/models/{name}"), &json!({ "source": tiny_chat(), "adapter": adapter })).ok();
    }
    let unload = |name: &str| {
        let model = server.post("/models/unload", &json!({ "model": name })).ok();
        assert_eq!(model["adapter"]["state"], "unloaded");
        model["state"].clone()
    };
    ask(&server, "one");
    assert_eq!(unload("one"), "loaded");

    server.call("DELETE", "/models/s", "").ok();
    ask(&server, "one");
    ask(&server, "two");
    assert_eq!([unload("one"), unload("two")], ["loaded", "unloaded"]);
    assert_eq!(server.status()["memory"]["weights"], 0);
}

#[test]
fn a_request_outlives_its_adapters_name_and_files() {
    let server = Tiny.serve(&[]);
    let (base_bytes, folder) = (server.status()["memory"]["weights"].clone(), server.path("legal"));
    load(&server, json!({ "lora_name": "legal", "lora_path": write(&folder, 1, "") }));
    let held = server.hold_with(json!({ "model": "legal" }));
    fs::remove_dir_all(folder).unwrap();
    ask(&server, "legal");

    let unload = || server.request("POST", "/v1/unload_lora_adapter").json(&json!({ "lora_name": "legal" }));
    assert_eq!(unload().send().unwrap().status(), 200);
    Reply::to(unload()).fails(404, &["no adapter \"legal\""]);
    held.finish();
    server.wait_for_status(|status| status["memory"]["weights"] == base_bytes);
}

#[test]
fn the_vllm_route_finds_the_base_and_keeps_its_guards() {
    let other = Tiny.copy();
    let toml = "[models.s]\npinned = true\ncontext_tokens = 99\nfilters = [{ name = 'length', params = {} }]";
    let server = Server::start(toml, &[&other.flag("other"), &format!("--model=s={}", tiny_chat())]);
    let legal = write(&server.path("legal"), 1, "/the/trainers/disk/tiny-chat");
    load(&server, json!({ "lora_name": "legal", "lora_path": legal }));
    let expected = server.model("s")["options"].clone().with(json!({ "adapter": legal, "pinned": false }));
    assert_eq!(server.model("legal")["options"], expected);

    let qlora = write(&server.path("qlora"), 3, "unsloth/Tiny-Chat-unsloth-bnb-4bit");
    load(&server, json!({ "lora_name": "qlora", "lora_path": qlora }));
    assert_eq!(server.model("qlora")["options"]["source"], tiny_chat());

    let stranger = write(&server.path("stranger"), 2, "acme/unknown");
    for (name, path, parts) in [
        ("new", &*stranger, ["`lora_path`", "\"acme/unknown\", which no name serves"]),
        ("new", "/no/such/folder", ["/no/such/folder", "neither a folder"]),
        ("legal", &legal, ["`lora_name`", "load_inplace"]),
        ("s", &legal, ["`lora_name`", "name of a model"]),
        ("a//b", &legal, ["`lora_name`", "no empty part"]),
    ] {
        server
            .post("/v1/load_lora_adapter", &json!({ "lora_name": name, "lora_path": path }))
            .fails(400, &parts);
    }
    server.post("/v1/unload_lora_adapter", &json!({ "lora_name": "s" })).fails(404, &["no adapter"]);
    assert_eq!(server.status()["models"].each("name"), json!(["other", "s", "legal", "qlora"]));
}

#[test]
fn an_adapter_that_is_trained_again_in_place_replaces_the_old_one() {
    let server = Tiny.serve(&[]);
    let body = |seed| json!({ "lora_name": "a", "lora_path": write(&server.path("a"), seed, "acme/any") });
    load(&server, body(1));
    let (first, _) = ask(&server, "a");
    let weights_bytes = server.status()["memory"]["weights"].clone();

    load(&server, body(2).with(json!({ "load_inplace": true })));
    let (second, cached_tokens) = ask(&server, "a");
    assert!(second != first && cached_tokens == 0);
    assert_eq!(server.status()["memory"]["weights"], weights_bytes);

    body(1);
    server.post("/models/unload", &json!({ "model": "a" })).ok();
    assert_eq!(ask(&server, "a").0, first);
}

#[test]
fn a_misplaced_or_missing_adapter_is_explained() {
    let server =
        Tiny.serve_with(&format!("[models.lost]\nsource = {:?}\nadapter = '/no/such'", tiny_chat()), &[]);
    let adapter = write(&server.path("legal"), 1, "acme/base");
    for (options, parts) in [
        (json!({ "source": adapter }), ["acme/base", "this folder as `adapter`"]),
        (json!({ "adapter": adapter }), ["`source`", "is missing"]),
        (json!({ "source": tiny_chat(), "adapter": "" }), ["`adapter`", "is empty"]),
        (json!({ "source": tiny_chat(), "adapter": tiny_chat() }), ["adapter_config.json", tiny_chat()]),
        (json!({ "router": { "name": "split" }, "adapter": adapter }), ["`adapter`", "`router`"]),
    ] {
        server.put("/models/new", &options).fails(422, &parts);
    }
    server.post("/generate", &Tiny.question("lost")).fails(422, &["/no/such", "neither a folder"]);
    server.post("/tokenize", &json!({ "model": "lost", "inputs": "Hi" })).ok();
}

#[test]
fn a_budget_that_holds_only_the_base_blames_the_adapter() {
    let used_bytes = Tiny.serve(&["--memory=300MiB"]).wait_until_idle()["memory"]["used"].number();
    let server = Tiny.serve(&[&format!("--memory={}", used_bytes + (512 << 10))]);
    let folder = server.path("large");
    write_adapter(&Checkpoint::open(tiny_chat().as_ref()).unwrap(), &folder, 512, 1).unwrap();
    let reply = server.put("/models/large", &json!({ "source": tiny_chat(), "adapter": folder }));
    reply.fails(422, &["MiB for its adapter)", "raise --memory"]);
    ask(&server, "s");
}

#[test]
fn a_chat_template_beside_an_adapter_is_not_passed_over_in_silence() {
    let server = Tiny.serve(&[]);
    let folder = server.path("legal");
    let options = json!({ "source": tiny_chat(), "adapter": write(&folder, 1, "") });
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(Path::new(tiny_chat()).join(file), folder.join(file)).unwrap();
    }
    server.put("/models/same", &options).ok();
    fs::write(folder.join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    server.put("/models/different", &options).ok();
    wait_for("both requests' lines", || server.log().contains("name=\"different\""));
    assert_eq!(server.log().matches("a chat template of its own").count(), 1);
}
