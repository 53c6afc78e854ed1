//! Each limit, just under and just over.

use std::io::{Read, Write};

use crate::support::*;

fn completion(more: Value) -> Value {
    json!({ "prompt": "a", "max_tokens": 1 }).with(more)
}

#[test]
fn the_defaults() {
    let server = Server::start(&[]);
    let padded =
        |bytes: usize| format!("{}{}", tgi("a", 1), " ".repeat(bytes - tgi("a", 1).to_string().len()));
    server.call("POST", "/generate", padded(8 << 20)).ok();
    server.call("POST", "/generate", padded((8 << 20) + 1)).fails(413, &["8388609", "8388608"]);
    let chunked = reqwest::blocking::Body::new(std::io::Cursor::new(padded((8 << 20) + 1)));
    server.call("POST", "/v1/completions", chunked).fails(413, &["8388608"]);

    // Not WebAssembly, but it gets as far as being looked at.
    server.call("PUT", "/plugins/big", vec![0; 64 << 20]).fails(422, &["not WebAssembly"]);
    server.call("PUT", "/plugins/big", vec![0; (64 << 20) + 1]).fails(413, &["67108864"]);

    let nested = |depth: usize| {
        let inner = depth - 2;
        format!(
            r#"{{"messages": [{{"role": "user"}}], "chat_template_kwargs": {{"a": {}{}}}, "max_tokens": 99999}}"#,
            "[".repeat(inner),
            "]".repeat(inner)
        )
    };
    let reply = server.call("POST", "/v1/chat/completions", nested(128));
    assert!(
        reply.status == 400
            && !reply.body.to_string().contains("nests")
            && reply.body["error"]["param"] != "chat_template_kwargs",
        "{reply:?}"
    );
    server.call("POST", "/v1/chat/completions", nested(129)).fails(400, &["129 levels", "128"]);
    server.call("POST", "/generate", "[".repeat(1 << 20)).fails(422, &["128"]);

    type Grow = fn(usize) -> Value;
    let counted: [(usize, Grow); 6] = [
        (8, |count| json!({ "filters": vec![json!({ "name": "length" }); count] })),
        (64, |count| json!({ "stop": vec!["never"; count] })),
        (1024, |count| json!({ "stop": "x".repeat(count) })),
        (16, |count| json!({ "n": count })),
        (20, |count| json!({ "logprobs": count })),
        (64, |count| json!({ "prompt": vec!["a"; count] })),
    ];
    for (limit, request) in counted {
        server.post("/v1/completions", &completion(request(limit))).ok();
        server
            .post("/v1/completions", &completion(request(limit + 1)))
            .fails(400, &[&limit.to_string(), &(limit + 1).to_string()]);
    }
}

#[test]
fn a_full_queue_answers_429() {
    let server = Server::start(&["--max-batch-size=1"]);
    _ = rlimit::increase_nofile_limit(4096);
    let running = server.stream("/generate_stream", &tgi("1, 2, 3,", 8000));
    let waiting: Vec<_> = (0..1024).map(|_| server.open("/generate", &tgi("a", 1))).collect();
    server.until(|status| status["requests"]["waiting"] == 1024);
    assert_eq!(server.post("/generate", &tgi("a", 1)).fails(429, &["1024"]).headers["retry-after"], "1");
    server.post("/v1/completions", &completion(json!({}))).fails(429, &["queue"]);
    server.get("/health").ok();
    drop((waiting, running));
    server.idle();
    server.generate(&tgi("a", 1));
}

#[test]
fn the_queue_is_bounded_in_bytes_and_large_bodies_leave_room_for_small_ones() {
    let server = Server::start(&["--memory=600MiB"]);
    let head = "POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 8000000\r\n\r\n";
    let stalled: Vec<_> =
        (0..4).map(|_| server.send_raw(&format!("{head}{}", " ".repeat(7 << 20)))).collect();
    let large = format!("{}{}", tgi("a", 1), " ".repeat(4 << 20));
    wait_for("the bodies to arrive", || server.call("POST", "/generate", large.clone()).status == 429);
    server.generate(&tgi("a", 1));
    drop(stalled);
    wait_for("the bodies to be freed", || server.call("POST", "/generate", large.clone()).status == 200);

    // Two bytes each as sent, and far more once parsed.
    let zeros = json!({ "filters": [{ "name": "length", "params": vec![0; 1 << 20] }] });
    server.post("/generate", &tgi("a", 1).with(zeros)).fails(413, &["`intake`"]);
}

#[test]
fn a_stalled_sender_is_dropped() {
    let server = Server::configured("[limits]\nstall = '300ms'", &[]);
    let answer = |sent: &str| {
        let mut text = String::new();
        server.send_raw(sent).read_to_string(&mut text).unwrap();
        text
    };
    assert!(!answer("POST /generate HTTP/1.1\r\nhost: loc").contains("200"));
    assert!(
        answer("POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{")
            .starts_with("HTTP/1.1 408")
    );
    // A reply that takes longer than the limit is no stall.
    server.generate(&tgi("1, 2, 3,", 100));
}

#[test]
fn a_stalled_reader_costs_only_its_own_request() {
    let server = Server::configured("[limits]\nstall = '300ms'", &[]);
    // Forced text comes fast enough to fill the socket's buffers.
    let flood = json!([{ "name": "prefix", "params": { "strings": ["1".repeat(8000)] } }]);
    let request = completion(json!({ "max_tokens": 8100, "n": 16, "stream": true, "filters": flood }));
    let _unread = server.open("/v1/completions", &request);
    server.until(|status| status["tokens"]["generated"].number() > 0);
    assert_eq!(server.generate(&tgi("The capital of France is", 1)), " Paris");
    assert!(server.idle()["tokens"]["generated"].number() < 16 * 8000);
}

#[test]
fn a_huge_prompt_is_tokenized_beside_other_requests() {
    let server = Server::start(&[]);
    let huge = tgi(&counting(0, 900_000), 1).with(json!({ "parameters": { "truncate": 4 } }));
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| server.generate(&huge));
        server.until(|status| status["requests"]["waiting"] == 1 || slow.is_finished());
        server.post("/tokenize", &tgi(&hellos(1000), 1)).ok();
    });
}

#[test]
fn connections_beyond_the_limit_wait_their_turn() {
    let server = Server::configured("[limits]\nconnections = 1", &[]);
    let health = "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n";
    let [mut first, mut second] = [server.send_raw(health), server.send_raw(health)];
    for _ in 0..20 {
        assert!(first.read(&mut [0; 1024]).unwrap() > 0);
        first.write_all(health.as_bytes()).unwrap();
    }
    second.set_nonblocking(true).unwrap();
    assert!(second.read(&mut [0; 1024]).is_err());
    drop(first);
    second.set_nonblocking(false).unwrap();
    assert!(second.read(&mut [0; 1024]).unwrap() > 0);
}

#[test]
fn a_plugins_limits_may_reach_the_operators() {
    let server = Server::start(&[]);
    let limits =
        server.upload("rogue?memory=64MiB&start_ms=1000&step_ms=250", "rogue-filter")["limits"].take();
    assert_eq!(limits, json!({ "memory": 64 << 20, "start_ms": 1000, "step_ms": 250 }));
    for (option, over) in [("memory", (64 << 20) + 1), ("start_ms", 1001), ("step_ms", 251)] {
        server
            .call("PUT", &format!("/plugins/rogue?{option}={over}"), plugin("rogue-filter"))
            .fails(422, &[option]);
    }
    // It leaks 4 MiB a step.
    let leaking = |steps| {
        tgi("1, 2, 3,", steps).with(json!({ "filters": [{ "name": "rogue", "params": { "do": "leak" } }] }))
    };
    server.generate(&leaking(15));
    server.post("/generate", &leaking(17)).fails(424, &["memory limit"]);
}
