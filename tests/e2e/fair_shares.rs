//! What one team's flood may do to another team. The scheduler's simulator proves the bounds in steps.

use std::sync::mpsc;

use crate::support::*;

const TEAMS: &str = "admin_key = 'admin'\n[teams.loud]\nkeys = ['loud']\n[teams.quiet]\nkeys = ['quiet']\n";

fn waiting(server: &Server) -> u64 {
    server.call_as("admin", "GET", "/status", &Value::Null).ok()["requests"]["waiting"].number()
}

#[test]
fn a_team_that_holds_the_batch_and_the_queue_makes_way() {
    let server = Tiny.serve_with(&format!("{TEAMS}[limits]\nwaiting_requests = 3"), &["--max-batch-size=2"]);
    let ask = |key| server.call_as(key, "POST", "/generate", &Tiny.question("s"));
    let held = [(); 2].map(|()| server.hold_as("loud", json!({})));
    let (sender, replies) = mpsc::channel();
    std::thread::scope(|scope| {
        for count in 1..=3 {
            scope.spawn(|| sender.send(ask("loud")).unwrap());
            wait_for("a queued request", || waiting(&server) == count);
        }
        ask("loud").fails(429, &["queue is full"]);

        assert_eq!(ask("quiet").ok()["generated_text"], Tiny.known_answer().1);
        replies.recv().unwrap().fails(429, &["queue is full"]);
        // The stream that gave up its place loses no token.
        std::thread::scope(|scope| held.map(|stream| _ = scope.spawn(|| stream.assert_finishes())));
        replies.iter().take(2).for_each(|reply| _ = reply.ok());
    });
}

#[test]
fn a_team_that_fills_the_queues_memory_leaves_some_for_another() {
    let server = Tiny.serve_with(&format!("{TEAMS}[limits]\nintake = '20MiB'"), &["--max-batch-size=1"]);
    let _held = server.hold_as("loud", json!({}));
    // A body is charged twice, so this is one of the largest that still count as small.
    let body = Tiny.question("s").with(json!({ "cache_salt": "x".repeat(50_000) })).to_string();
    let request = format!(
        "POST /generate HTTP/1.1\r\nhost: localhost\r\nx-api-key: loud\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut flood = Vec::new();
    while !server.log().contains("status=429") {
        flood.push(server.send_raw(&request));
        wait_for("a verdict", || {
            waiting(&server) == flood.len() as u64 || server.log().contains("status=429")
        });
    }
    assert!(flood.len() < 1024, "it was the queue's length that ran out");
    server.call_as("quiet", "POST", "/generate", &serde_json::from_str(&body).unwrap()).ok();
}
