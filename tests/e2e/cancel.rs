//! A closed connection frees its work and its memory, wherever the request has got to.
//!
//! Nothing can stop the CPU in the middle of a step, so these tests count from the moment at which the
//! server reports that the request has ended. `gpu::cancel` pauses a step and counts from the hang-up.

use crate::support::*;

/// Waits until the server has noticed a hang-up, and returns that status.
fn wait_until_cancelled(server: &Server) -> Value {
    server.wait_for_status(|status| status["requests"]["running"] == 0)
}

/// The step that was under way at `cancelled` may end, and the request gets no other.
#[track_caller]
fn assert_no_more_steps(server: &Server, cancelled: &Value) {
    let steps = |status: &Value| status["devices"][0]["steps"]["count"].number();
    // This takes one step, and a request that went on would keep the server from ever being idle.
    Tiny.assert_answers(server, "s");
    assert!(steps(&server.wait_until_idle()) <= steps(cancelled) + 2);
}

/// One request of each kind for `tokens` tokens from the model `name`, with its path.
pub fn each_kind_of_request(name: &str, tokens: usize) -> [(&'static str, Value); 5] {
    let request = tgi("1, 2, 3,", tokens).with(json!({ "model": name }));
    let completion = json!({ "model": name, "prompt": "1, 2, 3,", "max_tokens": tokens, "temperature": 0 });
    let filter = json!({ "filters": [{ "name": "length", "params": { "min_tokens": tokens } }] });
    [
        ("/generate", request.clone()),
        ("/generate_stream", request.clone()),
        ("/v1/completions", completion.clone()),
        ("/v1/completions", completion.with(json!({ "stream": true }))),
        ("/generate", request.with(filter)),
    ]
}

#[test]
fn while_decoding() {
    let server = Tiny.serve(&[]);
    let base = server.status()["memory"]["other"].clone();
    let generated = |status: &Value| status["tokens"]["generated"].number();
    for (path, body) in each_kind_of_request("s", ENDLESS) {
        let before = generated(&server.status());
        let socket = server.open(path, &body);
        server.wait_for_status(|status| generated(status) > before + 5);
        drop(socket);
        let cancelled = wait_until_cancelled(&server);
        assert!(generated(&cancelled) < before + ENDLESS as u64, "{path} ran to its end");
        assert_no_more_steps(&server, &cancelled);
        let status = server.wait_until_idle();
        assert_eq!(status["memory"]["other"], base);
        assert!(generated(&status) <= generated(&cancelled) + 2, "{path} went on");
    }
}

#[test]
fn while_prefilling() {
    let server = Tiny.serve(&[]);
    let socket = server.open("/v1/completions", &tiny_completion("s", 0, ENDLESS, 1));
    server.wait_for_status(|status| status["memory"]["kv"].number() > 0);
    drop(socket);
    assert_no_more_steps(&server, &wait_until_cancelled(&server));
    assert!(server.status()["tokens"]["prefilled"].number() < ENDLESS as u64);
}

#[test]
fn while_waiting() {
    let server = Tiny.serve(&["--max-batch-size=1"]);
    let running = server.hold();
    let prefilled = server.status()["tokens"]["prefilled"].clone();
    let sockets = ["/generate", "/generate_stream"].map(|path| server.open(path, &tgi(&filler(100), 1)));
    server.wait_for_status(|status| status["requests"]["waiting"] == 2);
    drop(sockets);
    server.wait_for_status(|status| status["requests"] == json!({ "running": 1, "waiting": 0 }));
    drop(running);
    assert_eq!(server.wait_until_idle()["tokens"]["prefilled"], prefilled);
}

#[test]
fn sigterm_lets_running_requests_finish() {
    let mut server = Tiny.serve(&["--shutdown-wait=10m"]);
    let held = server.hold();
    server.process().signal("TERM");
    server.wait_until_port_closes();
    held.assert_finishes();
    assert!(server.wait().success());
}

#[test]
fn sigterm_waits_no_longer_than_shutdown_wait() {
    let mut server = Tiny.serve(&["--shutdown-wait=100ms"]);
    let _held = server.hold();
    server.process().signal("TERM");
    assert!(server.wait().success());
    assert!(server.log().contains("stopped with requests unfinished"));
}

mod slow {
    use super::*;

    #[test]
    fn while_loading() {
        let copy = Small.copy();
        let server = Small.serve(&[&copy.flag("cold")]);
        let one_copy = server.status()["memory"]["weights"].number();
        for _ in 0..10 {
            let socket = server.open("/generate", &Small.question("cold"));
            server.wait_for_status(|status| {
                let model = &status["models"][1];
                model["state"] == "loaded" || (model["state"] == "loading" && model["waiting"] == 1)
            });
            drop(socket);
            server.wait_for_status(|status| status["requests"]["waiting"] == 0);
        }
        Small.assert_answers(&server, "cold");
        assert_eq!(server.model("cold")["loads"], 1);
        assert_eq!(server.wait_until_idle()["memory"]["weights"], 2 * one_copy);
    }
}
