//! Upgrading a plugin, and going back.
//!
//! Two filters stand for the versions of one plugin. `phone` writes a phone number, and takes only the
//! config `{}`. `rogue` allows any text, and its config may order its `init` to fail or to log.

use std::fs;

use reqwest::blocking::multipart::{Form, Part};

use crate::support::*;

fn phone() -> Vec<u8> {
    released_plugin("filter")
}

/// A config that `phone` refuses. With it, `rogue` shows in each request's log that it has the config.
fn logging() -> Value {
    json!({ "do": "keep-handle" })
}

fn form(code: Vec<u8>, config: &Value) -> Form {
    Form::new().part("code", Part::bytes(code)).text("config", config.to_string())
}

fn put_form(server: &Server, form: Form) -> Reply {
    Reply::to(server.request("PUT", "/plugins/mine").multipart(form))
}

fn push(server: &Server, code: Vec<u8>, config: &Value) -> Reply {
    put_form(server, form(code, config))
}

fn push_as_curl(server: &Server, code: Vec<u8>) -> Reply {
    Reply::to(server.request("PUT", "/plugins/mine").header("user-agent", "curl/8.5.0").body(code))
}

/// The tests' client sends the same headers as the released `plugin push`.
fn push_as_released(server: &Server, code: Vec<u8>) -> Reply {
    server.call("PUT", "/plugins/mine", code)
}

fn configure(server: &Server, config: &Value) -> Reply {
    server.put("/plugins/mine/config", config)
}

fn roll_back(server: &Server) -> Reply {
    server.call("POST", "/plugins/mine/rollback", "")
}

fn request(reference: &str) -> Value {
    tgi("Call ", 1).with(json!({ "model": "s", "filters": [{ "name": reference }] }))
}

/// Which code and config a request gets.
#[track_caller]
fn serving(server: &Server, reference: &str) -> &'static str {
    let reply = server.post("/generate", &request(reference)).ok();
    match reply["plugins"][0]["log"][0].as_str() {
        Some("holding a handle") => "logging rogue",
        Some("started") => "rogue",
        _ if reply["generated_text"] == "(" => "phone",
        _ => panic!("{reply}"),
    }
}

fn pinned(plugin: &Value) -> String {
    format!("mine@{}", plugin["digest"].text())
}

fn files(server: &Server, folder: &str) -> usize {
    fs::read_dir(server.path("data/plugins").join(folder)).unwrap().count()
}

#[test]
fn a_change_whose_init_fails_is_refused_and_changes_nothing() {
    let server = Tiny.serve(&[]);
    push(&server, phone(), &logging()).fails(422, &["unknown field `do`"]);
    server.get("/plugins/mine").fails(404, &[]);

    push(&server, rogue_filter(), &logging()).ok();
    let record = || fs::read(server.path("data/plugins/mine.json")).unwrap();
    let before = record();
    push_as_curl(&server, phone())
        .fails(422, &["unknown field `do`", "model \"s\"", "send the two together"]);
    put_form(&server, Form::new().part("code", Part::bytes(phone()))).fails(422, &["unknown field `do`"]);
    push(&server, rogue_filter(), &json!({ "do": "panic" })).fails(422, &["on purpose"]);
    configure(&server, &json!({ "do": "fail" })).fails(422, &["on purpose", "nothing has changed"]);
    push(&server, released_plugin("router"), &json!({})).fails(422, &["is a filter"]);

    assert_eq!((record(), files(&server, "code")), (before, 1));
    assert_eq!(serving(&server, "mine"), "logging rogue");
    assert_eq!(server.get("/plugins/mine").ok()["totals"]["failures"]["init"], 0);
}

#[test]
fn each_version_keeps_its_config_and_limits_and_can_be_gone_back_to() {
    let mut server = Tiny.serve(&[]);
    let command = |server: &Server, args: &[&str]| server.command(&[&["plugin"], args].concat());
    roll_back(&server).fails(404, &["mine"]);
    server.call("POST", "/plugins/grammar/rollback", "").fails(422, &["built in"]);
    server.call("PUT", "/plugins/mine?step_ms=50000", rogue_filter()).ok();
    let old = configure(&server, &logging()).ok();

    fs::write(server.path("mine.wasm"), phone()).unwrap();
    fs::write(server.path("empty.json"), "{}").unwrap();
    assert_fails(command(&server, &["push", "mine.wasm"]), "unknown field `do`");
    // The second push changes nothing, so it is no step of its own.
    for _ in 0..2 {
        stdout_of(command(&server, &["push", "mine.wasm", "--config=empty.json"]));
    }
    server.restart();
    let new = server.get("/plugins/mine").ok();
    assert_eq!([&new["previous"], &new["limits"]["step_ms"]], [&old["digest"], &json!(60_000)]);
    assert_eq!([serving(&server, "mine"), serving(&server, &pinned(&old))], ["phone", "logging rogue"]);

    let printed = stdout_of(command(&server, &["rollback", "mine"]));
    assert_eq!(printed, format!("rolled back to filter {}\n", pinned(&old)));
    assert_eq!([serving(&server, "mine"), serving(&server, &pinned(&new))], ["logging rogue", "phone"]);
    let first = roll_back(&server).ok();
    assert_eq!([&first["previous"], &first["limits"]["step_ms"]], [&Value::Null, &json!(50_000)]);
    assert_eq!(serving(&server, "mine"), "rogue");
    roll_back(&server).fails(409, &["no earlier version"]);

    configure(&server, &logging()).ok();
    assert_eq!(files(&server, "configs"), 1);
    server.call("DELETE", "/plugins/mine", "").ok();
    assert_eq!([files(&server, "code"), files(&server, "configs")], [0, 0]);
}

#[test]
fn a_released_client_changes_the_configs_shape_without_a_failed_request() {
    let server = Tiny.serve(&[]);
    push_as_released(&server, rogue_filter()).ok();
    configure(&server, &logging()).ok();

    assert_eq!(push_as_released(&server, phone()).status, 202);
    assert!(stdout_of(server.command(&["plugin", "ls"])).contains("waits for its config"));
    // The current code would accept this config, but it was sent for the new code.
    configure(&server, &logging()).fails(422, &["unknown field `do`", "dropped"]);
    assert_eq!((serving(&server, "mine"), files(&server, "code")), ("logging rogue", 1));

    let waiting = push_as_released(&server, phone()).body;
    assert_eq!(server.get("/plugins/mine").ok()["pending"], waiting["digest"]);
    assert_eq!(serving(&server, "mine"), "logging rogue");
    let new = configure(&server, &json!({})).ok();
    assert_eq!([&new["digest"], &new["pending"]], [&waiting["digest"], &Value::Null]);
    assert_eq!(serving(&server, "mine"), "phone");
    roll_back(&server).ok();
    assert_eq!(serving(&server, "mine"), "logging rogue");
}

/// Replaces the record of `mine` by one as release 0.1.0 writes it, for these uploads and this config.
fn write_released_record(server: &Server, uploads: &[&Value], config: &Value) {
    let limits = json!({ "memory_bytes": null, "start_ms": null, "step_ms": null });
    let versions: Value =
        uploads.iter().map(|it| json!({ "digest": it["digest"], "limits": limits })).collect();
    let record =
        json!({ "format": 1, "kind": "filter", "config_json": config.to_string(), "versions": versions });
    fs::write(server.path("data/plugins/mine.json"), format!("{record:#}")).unwrap();
}

#[test]
fn a_released_record_rolls_back_and_a_broken_version_is_no_step() {
    let server = Tiny.serve(&[]);
    let (old, new) = (server.upload("mine", phone()), server.upload("mine", rogue_filter()));
    write_released_record(&server, &[&old, &new], &json!({}));
    configure(&server, &logging()).ok();
    assert_eq!([serving(&server, "mine"), serving(&server, &pinned(&old))], ["logging rogue", "phone"]);

    // That release kept one config, which the older code may refuse.
    write_released_record(&server, &[&old, &new], &logging());
    roll_back(&server).fails(422, &["unknown field `do`"]);

    write_released_record(&server, &[&old, &new], &json!({ "do": "fail" }));
    server.post("/generate", &request("mine")).fails(424, &["on purpose"]);
    assert_eq!(server.get("/plugins/mine").ok()["totals"]["failures"]["init"], 1);
    push_as_curl(&server, rogue_filter()).ok();
    assert_eq!(configure(&server, &logging()).ok()["previous"], old["digest"]);

    write_released_record(&server, &[&old, &new], &json!({}));
    roll_back(&server).ok();
    assert_eq!([serving(&server, "mine"), serving(&server, &pinned(&new))], ["phone", "rogue"]);
}

#[test]
fn the_trial_takes_a_model_that_can_use_the_plugin_and_loads_no_weights() {
    let server = Server::start("[limits]\nplugin_start = '1m'", &["--model", &tiny("gpt2")]);
    server.call("DELETE", "/models/gpt2", "").ok();
    push(&server, rogue_filter(), &json!({ "do": "fail" })).ok();
    assert!(server.log().contains("changes untried"));
    server.call("DELETE", "/plugins/mine", "").ok();
    let router = Form::new().part("code", Part::bytes(released_plugin("router"))).text("config", "[1]");
    put_form(&server, router).fails(422, &["config"]);

    // The order `encode` fails with a tokenizer that cannot spell "a".
    let (gone, without_a) = (Tiny.copy(), Tiny.copy());
    without_a.edit("tokenizer.json", |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.remove("a").unwrap();
        vocabulary.insert("aaa".into(), id);
        tokenizer["model"]["merges"] = json!([]);
    });
    server.put("/models/routed", &json!({ "router": { "name": "warm-first" } })).ok();
    for (name, source) in
        [("e", &*tiny("retrieval/bert")), ("gone", gone.path()), ("b", without_a.path()), ("s", tiny_chat())]
    {
        server.put(&format!("/models/{name}"), &json!({ "source": source })).ok();
    }
    drop(gone);
    let encode = json!({ "do": "encode" });
    push(&server, rogue_filter(), &encode).ok();
    configure(&server, &json!({ "do": "fail" })).fails(422, &["on purpose", "model \"s\""]);
    configure(&server, &json!({})).ok();
    configure(&server, &encode).fails(422, &["model \"b\""]);
    assert_eq!(server.wait_until_idle()["memory"]["weights"], 0);
}

/// Each change works alone, but `phone` with the config of the other would fail every request.
#[test]
fn changes_that_race_through_two_replicas_never_combine_untried() {
    let one = Tiny.serve(&[]);
    let other = Tiny.serve(&[&format!("--data-dir={}", one.path("data").display())]);
    for _ in 0..10 {
        push(&one, rogue_filter(), &json!({})).ok();
        let statuses = concurrently(2, |index| match index {
            0 => push_as_curl(&one, phone()).status,
            _ => configure(&other, &logging()).status,
        });
        let outcome = (&statuses[..], serving(&other, "mine"));
        assert!(matches!(outcome, ([200, 422], "phone") | ([422, 200], "logging rogue")), "{outcome:?}");
    }
}

#[test]
fn a_form_is_read_as_clients_send_it() {
    let server = Tiny.serve(&[]);
    let code = || Part::bytes(rogue_filter()).file_name("mine.wasm");
    let saved = Part::text("\u{feff}{\"do\": \"encode\"}\r\n").file_name("config.json");
    let stored = put_form(&server, Form::new().part("config", saved).part("code", code())).ok();
    assert_eq!(stored["config"], json!({ "do": "encode" }));
    let left_empty = Form::new().part("code", code()).part("config", Part::text("").file_name(""));
    assert_eq!(put_form(&server, left_empty).ok()["config"], stored["config"]);

    // A custom section of 3 MiB, which is more than axum takes by default.
    let mut large = rogue_filter();
    large.extend([0, 0x80, 0x80, 0xc0, 0x01].into_iter().chain(std::iter::repeat_n(0, 3 << 20)));
    assert_ne!(push(&server, large, &json!({})).ok()["digest"], stored["digest"]);
}

#[test]
fn a_bad_form_is_refused_with_its_cause() {
    let server = Tiny.serve_with("[limits]\nplugin_upload = '2MiB'\nbody = '4KiB'", &[]);
    let code = || Form::new().text("code", "not read");
    for (form, status, cause) in [
        (Form::new().text("config", "{}"), 422, "`code` is missing"),
        (code().text("code", ""), 422, "twice"),
        (code().text("confg", "{}"), 422, "`confg` is not a part"),
        (code().text("config", "{"), 422, "in the part `config`"),
        (code().text("config", " ".repeat(5000)), 413, "`body` limit"),
    ] {
        put_form(&server, form).fails(status, &[cause]);
    }

    let head = |boundary: &str, length: usize| {
        let form = format!("content-type: multipart/form-data{boundary}\r\ncontent-length: {length}");
        format!("PUT /plugins/mine HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{form}\r\n\r\n")
    };
    for (text, cause) in [
        (head("", 0), "boundary"),
        (head("; boundary=b", 5) + "--b\r\n", "not valid multipart"),
        (head("; boundary=b", 3 << 20), "`plugin_upload` limit"),
    ] {
        let reply = std::io::read_to_string(server.send_raw(&text)).unwrap();
        assert!(reply.contains(cause), "{reply}");
    }
    let request =
        server.request("PUT", "/plugins/mine").header("content-type", "multipart/form-data; boundary=b");
    Reply::to(request.body("x".repeat((1 << 20) + 1))).fails(422, &["no part begins"]);
}
