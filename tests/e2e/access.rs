//! Keys, roles and web pages.

use crate::support::*;

#[test]
fn each_key_has_its_role() {
    let flags = ["--api-key=user-secret", "--admin-key=admin-secret", "--plugin-key=red=red-secret"];
    let server = Tiny.serve(&flags);
    let call = |key: &str, method: &str, path: &str, body: Vec<u8>| {
        let request = server.request(method, path).body(body);
        Reply::to(if key.is_empty() { request } else { request.bearer_auth(key) })
    };
    let body = |json: Value| json.to_string().into_bytes();
    let keys = ["", "user-secre", "user-secret", "red-secret", "admin-secret"];
    for (method, path, body, statuses) in [
        ("GET", "/health", Vec::new(), [200, 200, 200, 200, 200]),
        ("POST", "/generate", body(tgi("a", 1)), [401, 401, 200, 200, 200]),
        ("GET", "/v1/models", Vec::new(), [401, 401, 200, 200, 200]),
        ("GET", "/usage", Vec::new(), [401, 401, 200, 200, 200]),
        ("POST", "/reload", Vec::new(), [401, 401, 403, 403, 200]),
        ("GET", "/status", Vec::new(), [401, 401, 403, 403, 200]),
        ("GET", "/status/history", Vec::new(), [401, 401, 403, 403, 200]),
        ("POST", "/v1/unload_lora_adapter", body(json!({ "lora_name": "x" })), [401, 401, 403, 403, 404]),
        ("POST", "/models/load", body(json!({ "model": "s" })), [401, 401, 403, 403, 200]),
        ("PUT", "/models/t", body(json!({ "source": tiny_chat() })), [401, 401, 403, 403, 200]),
        ("PUT", "/plugins/red.a", rogue_filter(), [401, 401, 403, 200, 200]),
        ("PUT", "/plugins/reddit.a", rogue_filter(), [401, 401, 403, 403, 200]),
        ("PUT", "/plugins/reddit.a/config", body(json!({})), [401, 401, 403, 403, 200]),
        ("GET", "/plugins/reddit.a", Vec::new(), [401, 401, 403, 403, 200]),
        ("GET", "/plugins", Vec::new(), [401, 401, 403, 200, 200]),
    ] {
        assert_eq!(keys.map(|key| call(key, method, path, body.clone()).status), statuses, "{method} {path}");
    }
    assert_eq!(call("", "GET", "/v1/models", Vec::new()).body["error"]["type"], "authentication_error");
    let seen = call("red-secret", "GET", "/plugins", Vec::new()).ok().each("name");
    assert!(seen.list().contains(&json!("red.a")) && !seen.list().contains(&json!("reddit.a")));

    let both = body(tgi("a", 1).with(json!({ "filters": [{ "name": "red.a" }, { "name": "reddit.a" }] })));
    let logs = |key| call(key, "POST", "/generate", both.clone()).ok()["plugins"].each("log");
    assert_eq!(logs("user-secret"), json!([null, null]));
    assert_eq!(logs("red-secret"), json!([["started"], null]));
    assert_eq!(logs("admin-secret"), json!([["started"], ["started"]]));

    assert_fails(server.command(&["ps"]), "--key");
    stdout_of(server.command(&["ps", "--key=admin-secret"]));
    assert!(!server.log().contains("secre"));
}

#[test]
fn a_foreign_page_cannot_use_a_keyless_server() {
    let server = Tiny.serve(&["--allow-origin=https://app.example/"]);
    let call = |method: &str, headers: &[(&str, &str)]| {
        let request = server.request(method, "/generate").body(tgi("a", 1).to_string());
        Reply::to(headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)))
    };
    for origin in ["https://evil.example", "null", "http://localhost:1", "https://app.example.evil.example"] {
        call("POST", &[("origin", origin)]).fails(403, &["--allow-origin"]);
    }
    // With DNS rebinding, the foreign page's own host name resolves to this server.
    call("POST", &[("host", "evil.example:8080"), ("origin", "http://evil.example:8080")])
        .fails(403, &["evil.example"]);
    Reply::to(server.request("GET", "/status").header("host", "evil.example")).fails(403, &[]);

    call("POST", &[("origin", &format!("http://{}", server.address))]).ok();
    call("POST", &[("host", "localhost:8080")]).ok();
    call("POST", &[("host", "[::1]:8080")]).ok();
    for (method, status) in [("OPTIONS", 204), ("POST", 200)] {
        let reply = call(method, &[("origin", "https://app.example")]);
        assert_eq!(
            (reply.status, reply.headers["access-control-allow-origin"].to_str().unwrap()),
            (status, "https://app.example")
        );
    }
}

#[test]
fn only_an_allowed_origin_gets_cors_headers() {
    let server = Tiny.serve(&["--allow-origin=https://app.example", "--api-key=k"]);
    let call = |method: &str, origin: &str| {
        let request = server.request(method, "/health").header("origin", origin);
        let reply = Reply::to(request.header("access-control-request-headers", "authorization"));
        let names = ["allow-origin", "allow-methods", "allow-headers", "expose-headers"];
        let headers = names.map(|name| reply.headers.get(format!("access-control-{name}")));
        (reply.status, headers.map(|value| value.map_or("-", |value| value.to_str().unwrap())).join(" "))
    };
    assert_eq!(
        call("OPTIONS", "https://APP.example"),
        (204, "https://APP.example GET,POST,PUT,DELETE authorization -".into())
    );
    assert_eq!(
        call("GET", "https://app.example"),
        (200, "https://app.example - - x-request-id,retry-after".into())
    );
    assert_eq!(call("OPTIONS", "https://other.example"), (405, "- - - -".into()));
    assert_eq!(call("GET", "https://other.example"), (200, "- - - -".into()));
}

#[test]
fn unsafe_settings_are_refused() {
    let folder = scratch();
    let serve = |flags: &[&str]| {
        bulkhead(folder.path()).args(["serve", "--port=0", "--model=./none"]).args(flags).output().unwrap()
    };
    assert_fails(serve(&["--host=0.0.0.0"]), "--admin-key");
    assert_fails(serve(&["--host=0.0.0.0", "--api-key=k"]), "--admin-key");
    assert_fails(serve(&["--admin-key="]), "empty");
    assert_fails(serve(&["--admin-key=k", "--api-key=k"]), "two roles");
    assert_fails(serve(&["--plugin-key=a.b=k"]), "TEAM=KEY");
    // These settings are accepted, so the start fails only later, on the missing model.
    assert_fails(serve(&["--host=0.0.0.0", "--admin-key=k"]), "default model");
    assert_fails(serve(&["--host=0.0.0.0", "--insecure"]), "default model");
}
