//! A closed connection frees its work and its memory, wherever the request has got to.

use crate::support::*;

/// Prompt tokens in one step.
const CHUNK: u64 = 64;

#[test]
fn while_decoding() {
    let server = Server::start(&[]);
    let base = server.status()["memory"]["other"].clone();
    let request = tgi(&counting(1, 5), 4000);
    let completion = json!({ "prompt": counting(1, 5), "max_tokens": 4000, "temperature": 0 });
    let streamed = completion.clone().with(json!({ "stream": true }));
    let filtered =
        request.clone().with(json!({ "filters": [{ "name": "length", "params": { "min_tokens": 4000 } }] }));
    for (path, body) in [
        ("/generate", &request),
        ("/generate_stream", &request),
        ("/generate", &filtered),
        ("/v1/completions", &completion),
        ("/v1/completions", &streamed),
    ] {
        let generated = |status: Value| status["tokens"]["generated"].number();
        let before = generated(server.status());
        let socket = server.open(path, body);
        server.until(|status| status["tokens"]["generated"].number() > before + 5);
        drop(socket);
        let at_close = generated(server.status());
        let status = server.idle();
        assert_eq!(status["memory"]["other"], base);
        assert!(generated(status) <= at_close + 2, "{path} went on");
    }
}

#[test]
fn while_prefilling() {
    let server = Server::start(&[]);
    let socket = server.open("/generate", &tgi(&hellos(6000), 1));
    server.until(|status| status["memory"]["kv"].number() > 0);
    drop(socket);
    let at_close = server.status()["tokens"]["prefilled"].number();
    assert_eq!(server.generate(&tgi("The capital of France is", 1)), " Paris");
    assert!(server.idle()["tokens"]["prefilled"].number() <= at_close + CHUNK + 5);
}

#[test]
fn while_waiting() {
    let server = Server::start(&["--max-batch-size=1"]);
    let running = server.stream("/generate_stream", &tgi("1, 2, 3,", 4000));
    let prefilled = server.status()["tokens"]["prefilled"].clone();
    let sockets = ["/generate", "/generate_stream"].map(|path| server.open(path, &tgi(&hellos(100), 1)));
    server.until(|status| status["requests"]["waiting"] == 2);
    drop(sockets);
    server.until(|status| status["requests"] == json!({ "running": 1, "waiting": 0 }));
    drop(running);
    assert_eq!(server.idle()["tokens"]["prefilled"], prefilled);
}

#[test]
fn while_loading() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("cold")]);
    let one_copy = server.status()["memory"]["weights"].number();
    let request = tgi("Hello", 1).with(json!({ "model": "cold" }));
    for _ in 0..10 {
        let _socket = server.open("/generate", &request);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    server.generate(&request);
    assert_eq!(server.model("cold")["loads"], 1);
    assert_eq!(server.idle()["memory"]["weights"], 2 * one_copy);
}

#[test]
fn sigterm_lets_running_requests_finish() {
    let mut server = Server::start(&["--shutdown-wait=10m"]);
    let events = server.stream("/generate_stream", &tgi("1, 2, 3,", 60));
    server.signal("TERM");
    assert_eq!(events.last().unwrap()["details"]["generated_tokens"], 60);
    assert!(server.wait().success());
}

#[test]
fn sigterm_waits_only_so_long() {
    let mut server = Server::start(&["--shutdown-wait=100ms"]);
    let _events = server.stream("/generate_stream", &tgi("1, 2, 3,", 8000));
    server.signal("TERM");
    assert!(server.wait().success());
    assert!(server.log().contains("stopped with requests unfinished"));
}
