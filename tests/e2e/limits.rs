//! Each limit, just under and just over.

use std::io::{Read, Write};

use crate::support::*;

fn completion(more: Value) -> Value {
    json!({ "prompt": "a", "max_tokens": 1 }).with(more)
}

#[test]
fn the_defaults() {
    let server = Tiny.serve(&[]);
    let padded =
        |bytes: usize| format!("{}{}", tgi("a", 1), " ".repeat(bytes - tgi("a", 1).to_string().len()));
    server.call("POST", "/generate", padded(8 << 20)).ok();
    server.call("POST", "/generate", padded((8 << 20) + 1)).fails(413, &["8388609", "8388608"]);
    let chunked = reqwest::blocking::Body::new(std::io::Cursor::new(padded((8 << 20) + 1)));
    server.call("POST", "/v1/completions", chunked).fails(413, &["8388608"]);

    // An upload of the largest size passes the size check, and fails the next check.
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

/// The server must have a batch size of one.
fn assert_queue_holds(server: &Server, requests: usize) {
    let running = server.hold();
    let waiting: Vec<_> = (0..requests).map(|_| server.open("/generate", &tgi("a", 1))).collect();
    server.wait_for_status(|status| status["requests"]["waiting"] == requests);
    assert_eq!(
        server.post("/generate", &tgi("a", 1)).fails(429, &[&requests.to_string()]).headers["retry-after"],
        "1"
    );
    server.post("/v1/completions", &completion(json!({}))).fails(429, &["queue"]);
    server.get("/health").ok();
    drop((waiting, running));
    server.wait_until_idle();
    server.generate(&tgi("a", 1));
}

#[test]
fn a_full_queue_answers_429() {
    let limits = "[limits]\nwaiting_requests = 17";
    assert_queue_holds(&Tiny.serve_with(limits, &["--max-batch-size=1"]), 17);
}

#[test]
fn stalled_bodies_are_dropped_to_make_room_for_new_ones() {
    let server = Tiny.serve(&["--memory=600MiB"]);
    let stall = |bytes: usize| {
        let head = format!(
            "POST /generate HTTP/1.1
host: localhost
content-length: {}

",
            bytes + 1
        );
        server.send_raw(&format!("{head}{}", " ".repeat(bytes)))
    };
    let _stalled: Vec<_> = [[7 << 20; 5].as_slice(), &[100 << 10; 200], &[4 << 10; 30]]
        .concat()
        .into_iter()
        .map(stall)
        .collect();
    server.generate(&tgi("a", 1));
    let large = format!("{}{}", tgi("a", 1), " ".repeat(7 << 20));
    wait_for("the stalled bodies to be dropped", || {
        server.call("POST", "/generate", large.clone()).status == 200
    });
}

#[test]
fn waiting_requests_are_bounded_in_bytes_and_large_ones_leave_room_for_small_ones() {
    let server = Tiny.serve(&["--memory=600MiB", "--max-batch-size=1"]);
    let running = server.hold();
    let large = tgi("a", 1).with(json!({ "user": "x".repeat(7 << 20) }));
    let _waiting = server.open("/generate", &large);
    server.wait_for_status(|status| status["requests"]["waiting"] == 1);
    server.post("/generate", &large).fails(429, &["memory is full"]);
    server.post("/tokenize", &tgi("a", 1)).ok();
    drop(running);

    // Each zero takes two bytes in the body, and far more memory once it is parsed.
    let zeros = json!({ "filters": [{ "name": "length", "params": vec![0; 1 << 20] }] });
    server.post("/generate", &tgi("a", 1).with(zeros)).fails(413, &["`intake`"]);
}

#[test]
fn a_stalled_sender_is_dropped_and_a_client_that_waits_for_its_reply_is_not() {
    let server = Tiny.serve_with("[limits]\nstall = '2s'", &["--max-batch-size=1"]);
    let running = server.open("/generate", &tgi("a", ENDLESS));
    server.wait_for_status(|status| status["requests"]["running"] == 1);
    std::thread::scope(|scope| {
        scope.spawn(|| Tiny.assert_answers(&server, "s"));
        server.wait_for_status(|status| status["requests"]["waiting"] == 1);
        let head = "POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{";
        let [in_head, in_body] = [&head[..30], head].map(|sent| server.send_raw(sent)).map(|mut socket| {
            let mut answer = String::new();
            socket.read_to_string(&mut answer).unwrap();
            answer
        });
        assert!(!in_head.contains("200") && in_body.starts_with("HTTP/1.1 408"), "{in_head} {in_body}");
        // The queued request was sent before those two, so it has now waited for longer than the limit.
        drop(running);
    });
}

#[test]
fn a_stalled_reader_costs_only_its_own_request() {
    let server = Tiny.serve_with("[limits]\nstall = '2s'", &[]);
    let forced = json!([{ "name": "prefix", "params": { "strings": ["1".repeat(8000)] } }]);
    let body = completion(json!({ "max_tokens": 8100, "n": 16, "stream": true, "filters": forced }));
    let mut unread = server.connect_with_small_buffers();
    unread.write_all(http_post("/v1/completions", &body).as_bytes()).unwrap();
    server.wait_for_status(|status| status["tokens"]["generated"].number() > 0);
    Tiny.assert_answers(&server, "s");
    assert!(server.wait_until_idle()["tokens"]["generated"].number() < 16 * 8000);
}

#[test]
fn connections_beyond_the_limit_wait_their_turn() {
    let server = Tiny.serve_with("[limits]\nconnections = 1", &[]);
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
    let server = Tiny.serve_with("", &[]);
    let limits =
        server.upload("rogue?memory=64MiB&start_ms=1000&step_ms=250", rogue_filter())["limits"].take();
    assert_eq!(limits, json!({ "memory": 64 << 20, "start_ms": 1000, "step_ms": 250 }));
    for (option, over) in [("memory", (64 << 20) + 1), ("start_ms", 1001), ("step_ms", 251)] {
        server.call("PUT", &format!("/plugins/rogue?{option}={over}"), rogue_filter()).fails(422, &[option]);
    }
    // It leaks 4 MiB a step.
    let leaking = |steps| {
        tgi("1, 2, 3,", steps).with(json!({ "filters": [{ "name": "rogue", "params": { "do": "leak" } }] }))
    };
    server.generate(&leaking(15));
    server.post("/generate", &leaking(17)).fails(424, &["memory limit"]);
}

mod slow {
    use super::*;

    #[test]
    fn the_queue_holds_1024_requests_by_default() {
        _ = rlimit::increase_nofile_limit(4096);
        assert_queue_holds(&Tiny.serve(&["--max-batch-size=1"]), 1024);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn unread_replies_do_not_pile_up() {
        let server = Tiny.serve(&["--memory=600MiB"]);
        // About 10 MB of reply, which is more than a socket holds.
        let options = json!({ "source": tiny_chat(), "labels": { "padding": "x".repeat(250_000) } });
        (0..40).for_each(|index| _ = server.put(&format!("/models/m{index}"), &options).ok());
        assert_eq!(server.get("/models").ok().list().len(), 41);
        let unread = || {
            let socket = server.send_raw("GET /models HTTP/1.1\r\nhost: localhost\r\n\r\n");
            let mut status = [0; 12];
            socket.peek(&mut status).unwrap();
            assert_eq!(&status, b"HTTP/1.1 200");
            socket
        };
        let _first = unread();
        let before = server.process().resident_bytes();
        let _rest = [(); 8].map(|()| unread());
        // An unread reply is dropped when its grace period is over and a newer reply needs the memory.
        wait_for("the unread replies to be dropped", || {
            drop(unread());
            server.process().resident_bytes() <= before + 16 * MIB
        });
    }

    #[test]
    fn a_huge_prompt_is_tokenized_beside_other_requests() {
        let server = Small.serve(&[]);
        let huge = tgi(&counting(0, 900_000), 1).with(json!({ "parameters": { "truncate": 4 } }));
        std::thread::scope(|scope| {
            let slow = scope.spawn(|| server.generate(&huge));
            server.wait_for_status(|status| status["requests"]["waiting"] == 1 || slow.is_finished());
            server.post("/tokenize", &tgi(&hellos(1000), 1)).ok();
        });
    }
}
