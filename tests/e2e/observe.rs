//! The log, health, history and stopping. `tests/clients` reads `/metrics` with Prometheus's own parser.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use crate::filters::filtered;
use crate::support::*;

/// Waits for the log line of the request with this id, and checks that there is only one.
pub fn line_of(server: &Server, id: &str) -> String {
    let mark = format!(" id=\"{id}\" ");
    wait_for("a line in the log", || server.log().contains(&mark));
    let lines: Vec<_> = server.log().lines().filter(|line| line.contains(&mark)).map(String::from).collect();
    assert_eq!(lines.len(), 1, "{lines:?}");
    format!("{} ", lines[0])
}

#[track_caller]
pub fn assert_has(line: &str, fields: &str) {
    assert!(
        fields.split(' ').all(|field| line.contains(&format!(" {field} "))),
        "{line} lacks one of {fields}"
    );
}

#[test]
fn a_request_gets_one_line_without_its_prompt_or_key() {
    let server = Tiny.serve(&["--admin-key=hush-key"]);
    call(&server, "upload", "PUT", "/plugins/rogue", rogue_filter());
    assert_has(
        &line_of(&server, "upload"),
        r#"route="/plugins/{name}" name="rogue" status=200 role="admin""#,
    );

    let late = json!([{ "name": "rogue", "params": { "do": "panic", "after": 2 } }]);
    let choices = json!({ "prompt": filler(3), "n": 2, "max_tokens": 4, "temperature": 0, "stream": true });
    let long = json!({ "inputs": filler(3000) });
    for (id, path, body, fields) in [
        (
            "whole",
            "/generate",
            tgi(&filler(5), 3),
            r#"status=200 model="s" prompt_tokens=5 generated_tokens=3 finish="length""#,
        ),
        ("choices", "/v1/completions", choices, r#"prompt_tokens=6 generated_tokens=8 finish="length""#),
        (
            "late",
            "/generate_stream",
            filtered(late),
            r#"status=200 generated_tokens=2 finish="error" error="plugin""#,
        ),
        (
            "wrong",
            "/v1/completions",
            json!({ "prompt": "a", "n": "hush" }),
            r#"status=400 error="validation""#,
        ),
        ("unknown", "/generate", tgi("hush", 1).with(json!({ "model": "hush\nINFO" })), "status=404"),
        ("nowhere", "/hush?key=hush", json!({}), r#"route="other" status=404"#),
        ("large", "/tokenize", long, "status=200"),
    ] {
        assert_eq!(call(&server, id, "POST", path, body.to_string().into()), id);
        assert_has(&line_of(&server, id), fields);
    }
    assert!(!line_of(&server, "large").contains("cancelled"));

    for invalid in ["", "hush hush", "hush\"", &"hush".repeat(33)] {
        let id = call(&server, invalid, "POST", "/generate", tgi("hush", 1).to_string().into());
        assert_has(&line_of(&server, &id), "status=200");
    }
    for path in ["/", "/dashboard/main.js", "/health", "/metrics", "/status", "/status/history", "/plugins"] {
        call(&server, "routine", "GET", path, Vec::new());
    }
    Reply::to(server.request("GET", "/status").header("x-request-id", "refused").bearer_auth("hush"));
    assert_has(&line_of(&server, "refused"), "status=401");
    assert!(["hush", " the the", "routine"].iter().all(|word| !server.log().contains(word)));
}

/// Sends a request with this id, reads the whole reply, and returns the id that the server used.
fn call(server: &Server, id: &str, method: &str, path: &str, body: Vec<u8>) -> String {
    let request = server.request(method, path).header("x-request-id", id).bearer_auth("hush-key");
    let response = request.body(body).send().unwrap();
    let id = response.headers()["x-request-id"].to_str().unwrap().into();
    response.bytes().unwrap();
    id
}

#[test]
fn a_client_that_leaves_is_logged_as_cancelled() {
    let server = Tiny.serve(&["--max-batch-size=1"]);
    let send = |id: &str, path: &str| {
        let body = tgi("1, 2, 3,", ENDLESS).to_string();
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\nx-request-id: {id}");
        server.send_raw(&format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()))
    };
    let mut streaming = send("streaming", "/generate_stream");
    streaming.read_exact(&mut [0]).unwrap();
    let waiting = send("waiting", "/generate");
    server.wait_for_status(|status| status["requests"]["waiting"] == 1);
    drop(waiting);
    let line = line_of(&server, "waiting");
    assert_has(&line, r#"status=499 model="s" finish="cancelled""#);
    assert!(line.contains(" queue_ms=") && line.contains(" load_ms="), "{line}");
    drop(streaming);
    assert_has(&line_of(&server, "streaming"), r#"status=200 model="s" finish="cancelled""#);
}

#[test]
fn a_wait_is_split_by_its_cause() {
    let server = Tiny.serve(&["--max-batch-size=1", &format!("--model=cold={}", tiny("qwen3"))]);
    let waited = |id: &str| {
        let line = line_of(&server, id);
        let field =
            |name| line.split_once(name).unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap();
        [" queue_ms=", " load_ms=", " plugin_preparation_ms="].map(field)
    };
    let generate =
        |id, fields| call(&server, id, "POST", "/generate", tgi("a", 1).with(fields).to_string().into());

    generate("cold", json!({ "model": "cold" }));
    assert!(matches!(waited("cold"), [_, load, 0.0] if load > 0.0), "{:?}", waited("cold"));

    server.upload("rogue", rogue_filter());
    generate("plugin", json!({ "model": "cold", "filters": [{ "name": "rogue" }] }));
    assert!(waited("plugin")[2] > 0.0, "{:?}", waited("plugin"));

    let stream = server.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| generate("queued", json!({})));
        server.wait_for_status(|status| status["requests"]["waiting"] == 1);
        std::thread::sleep(std::time::Duration::from_millis(250));
        drop(stream);
    });
    assert!(waited("queued")[0] >= 25.0, "{:?}", waited("queued"));
}

#[test]
fn a_log_that_no_one_reads_costs_lines_and_not_requests() {
    let source = tiny_chat();
    let folder = scratch();
    let mut command = bulkhead(folder.path());
    command.args(["serve", "--port=0", &format!("--model={source}")]).stderr(Stdio::piped());
    assert_fails(command.env("BULKHEAD_LOG_FORMAT", "xml").output().unwrap(), "`text` or `json`");
    let mut server = KillOnDrop(command.env("BULKHEAD_LOG_FORMAT", "json").spawn().unwrap());
    let lines = BufReader::new(server.0.stderr.take().unwrap()).lines();
    let mut log = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let address = log
        .find_map(|line| Some(line["message"].text().split_once("http://")?.1.split(' ').next()?.to_owned()));

    let socket = TcpStream::connect(address.unwrap()).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    let requests = 6000;
    for _ in 0..requests {
        assert!(exchange(&socket, "DELETE /health/none").starts_with("HTTP/1.1 404"));
    }
    let mut written = 0;
    let lost = log.find_map(|line| {
        written += u64::from(line["status"] == 404);
        line["lines"].as_u64()
    });
    assert!((1..=requests - written).contains(&lost.unwrap()));
}

/// Sends a request with no body on a connection that is kept alive, and gives the reply's head.
fn exchange(mut socket: &TcpStream, request: &str) -> String {
    socket.write_all(format!("{request} HTTP/1.1\r\nhost: localhost\r\n\r\n").as_bytes()).unwrap();
    let (mut reader, mut head) = (BufReader::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut head).unwrap() > 0, "the connection was closed");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    reader.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
    head
}

#[test]
fn health_fails_while_the_engine_makes_no_progress() {
    let server = Tiny.serve_with("[limits]\nprogress = '1ms'", &[]);
    let long = server.open("/v1/completions", &tiny_completion("s", 0, ENDLESS, 1));
    wait_for("a failure", || server.get("/health").body["error_type"] == "unavailable");
    assert_eq!(server.request("GET", "/metrics").send().unwrap().status(), 200);
    drop(long);
    wait_for("health", || server.get("/health").status == 200);
    wait_for("the log", || server.log().contains("unhealthy: ") && server.log().contains("healthy again"));
}

#[test]
fn a_stopping_server_answers_a_reused_connection_and_is_unhealthy() {
    let mut server = Tiny.serve(&["--shutdown-wait=10m"]);
    let mut stream = server.connect_with_small_buffers();
    stream.write_all(http_post("/generate_stream", &large_stream()).as_bytes()).unwrap();
    let mut lines = BufReader::new(&stream).lines().map(Result::unwrap);
    assert!(lines.by_ref().take_while(|line| !line.is_empty()).all(|line| line != "connection: close"));
    server.process().signal("TERM");
    server.wait_until_port_closes();

    // After the last chunk, a proxy would use the connection again, since it was not told otherwise.
    assert!(lines.any(|line| line == "0") && lines.next().unwrap().is_empty());
    let head = exchange(&stream, "GET /health");
    assert!(head.starts_with("HTTP/1.1 503") && head.contains("connection: close"), "{head}");
    drop(stream);
    assert!(server.wait().success());
}

#[test]
fn a_stopping_server_answers_the_connections_that_it_had_not_accepted() {
    let mut server = Tiny.serve_with("[limits]\nconnections = 1", &[]);
    let holder = server.send_raw("");
    exchange(&holder, "GET /health");
    let mut waiting = server.open("/generate", &Tiny.question("s"));
    server.process().signal("TERM");
    let mut reply = String::new();
    waiting.read_to_string(&mut reply).unwrap();
    assert!(
        reply.starts_with("HTTP/1.1 200") && reply.contains(&format!(":{:?}", Tiny.known_answer().1)),
        "{reply}"
    );
    drop(waiting);
    assert!(server.wait().success());
}

mod slow {
    use super::*;

    #[test]
    fn history_follows_requests_and_an_idle_eviction() {
        let source = tiny_chat();
        let server = Server::start(&format!("[models.s]\nsource = '{source}'\nidle_timeout = '2s'"), &[]);
        let history = || server.get("/status/history").ok().list().to_vec();
        let any = |holds: &dyn Fn(&Value) -> bool| history().iter().any(holds);
        let stream = server.hold();
        wait_for("a busy sample", || {
            any(&|sample| sample["requests"]["running"] == 1 && sample["memory"]["kv"] != 0)
        });
        drop(stream);
        wait_for("the eviction", || history().last().unwrap()["memory"]["weights"] == 0);

        // With nothing left to change, the newest sample only grows older.
        wait_for("the newest sample to age", || {
            history().last().unwrap()["seconds_ago"].as_f64().unwrap() > 2.0
        });
        assert_eq!(history().last().unwrap()["tokens"], server.status()["tokens"]);
    }
}
