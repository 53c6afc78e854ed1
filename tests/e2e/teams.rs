//! Teams: their keys, models, quotas, usage and privacy. `fair_shares` tests what they get of a busy server.

use crate::observe::{assert_has, line_of};
use crate::retrieval::tiny_retriever;
use crate::support::*;

const GENERATING: [&str; 7] = [
    "/",
    "/generate",
    "/generate_stream",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
];

/// A server with the chat models `s`, `legal-1` and `secret`, the embedder `e`, the reranker `r`, the keys
/// `admin` and `user`, and these tables.
fn serve(teams: &str) -> Server {
    let chat = ["legal-1", "secret"].map(|name| (name, tiny_chat().into()));
    let models =
        chat.into_iter().chain([("e", tiny_retriever("bert")), ("r", tiny_retriever("bert-reranker"))]);
    let models: String =
        models.map(|(name, source)| format!("[models.{name}]\nsource = '{source}'\n")).collect();
    let limits = "[limits]\nplugin_start = '1m'\nplugin_step = '1m'";
    Tiny.serve_with(&format!("admin_key = 'admin'\napi_key = 'user'\n{models}{teams}\n{limits}"), &[])
}

/// A request of this route's shape, for two tokens if the route generates.
fn body(path: &str, text: &str) -> Value {
    match path {
        "/" | "/generate" | "/generate_stream" | "/tokenize" => tgi(text, 2),
        "/v1/completions" => json!({ "prompt": text, "max_tokens": 2, "temperature": 0 }),
        "/v1/responses" => json!({ "input": text, "max_output_tokens": 2, "temperature": 0 }),
        "/v1/embeddings" => json!({ "model": "e", "input": text }),
        "/rerank" | "/v1/rerank" | "/v2/rerank" => {
            json!({ "model": "r", "query": text, "documents": [text] })
        }
        _ => json!({ "messages": [{ "role": "user", "content": text }], "max_tokens": 2, "temperature": 0 }),
    }
}

fn get(server: &Server, key: &str, path: &str) -> Reply {
    server.call_as(key, "GET", path, &Value::Null)
}

fn usage(server: &Server, team: &str) -> Value {
    get(server, "admin", "/usage").ok()["teams"][team].take()
}

fn metrics(server: &Server, key: &str) -> String {
    server.request("GET", "/metrics").bearer_auth(key).send().unwrap().text().unwrap()
}

#[track_caller]
pub fn metric(server: &Server, series: &str) -> u64 {
    let metrics = metrics(server, "admin");
    let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("bulkhead_{series} ")));
    value.expect(&metrics).parse().unwrap()
}

#[test]
fn a_team_can_neither_use_nor_see_a_model_outside_its_list() {
    let server = serve("[teams.a]\nkeys = ['a']\nmodels = ['legal-*']\n[teams.b]\nkeys = 'b'\nmodels = []");
    let others = [
        "/tokenize",
        "/apply-template",
        "/v1/messages/count_tokens",
        "/v1/embeddings",
        "/rerank",
        "/v2/rerank",
    ];
    let requests = GENERATING.iter().chain(&others).map(|&path| (path, body(path, "Hi")));
    let vllm = ["/v1/completions", "/v1/chat/completions"].map(|shape| ("/tokenize", body(shape, "Hi")));
    for (path, body) in requests.chain(vllm) {
        for (model, status) in [("s", 403), ("absent", 403), ("legal-2", 404)] {
            let body = body.clone().with(json!({ "model": model }));
            let refusal = server.call_as("a", "POST", path, &body).fails(status, &["legal-1"]);
            assert!(!refusal.body.to_string().contains("secret"), "{path}: {}", refusal.body);
        }
        server.call_as("b", "POST", path, &body).fails(403, &[]);
    }
    let generate = |key, fields| server.call_as(key, "POST", "/generate", &tgi("Hi", 1).with(fields));
    assert_eq!(generate("a", json!({})).ok()["model"], "legal-1");
    let adapter = json!({ "parameters": { "adapter_id": "secret" } });
    assert_eq!(generate("user", adapter.clone()).ok()["model"], "secret");
    generate("a", adapter.clone()).fails(403, &[]);
    generate("user", adapter.with(json!({ "model": "s" }))).fails(422, &["`adapter_id` and `model`"]);

    assert_eq!(get(&server, "a", "/v1/models").ok()["data"].each("id"), json!(["legal-1"]));
    assert_eq!(get(&server, "b", "/v1/models").ok()["data"], json!([]));
    assert_eq!(get(&server, "a", "/info").ok()["model_id"], "legal-1");
    let statuses = ["legal-1", "legal-2", "secret", "absent"]
        .map(|name| get(&server, "a", &format!("/v1/models/{name}")));
    assert!(statuses.iter().all(|reply| !reply.body.to_string().contains("\\\"s\\\"")));
    assert_eq!(statuses.map(|reply| reply.status), [200, 404, 403, 403]);
}

#[test]
fn an_adapters_card_names_only_a_base_that_the_caller_may_use() {
    let adapter = repository().join("tests/data/adapters/llama3");
    let model = format!("[models.tuned]\nsource = '{}'\nadapter = {adapter:?}", tiny_chat());
    let teams =
        "[teams.a]\nkeys = 'a'\nmodels = ['tuned', 'legal-*']\n[teams.b]\nkeys = 'b'\nmodels = 'tuned'";
    let server = serve(&format!("{model}\n{teams}"));
    let lineage = |key| {
        let card = get(&server, key, "/v1/models/tuned").ok();
        json!([card["parent"], card["root"]])
    };
    assert_eq!(
        ["admin", "a", "b"].map(lineage),
        [json!(["s", adapter]), json!(["legal-1", null]), json!([null, null])]
    );
    server.call_as("b", "POST", "/generate", &tgi("Hi", 1)).ok();
    assert_eq!(metric(&server, "adapter_loads_total"), 1);
}

#[test]
fn cached_tokens_tell_nothing_across_teams_or_salts() {
    let server = serve("[teams.a]\nkeys = ['a', 'a2']\n[teams.b]\nkeys = ['b']");
    let cached = |key, salt: Option<&str>| {
        let request = body("/v1/completions", &filler(70)).with(json!({ "cache_salt": salt }));
        let reply = server.call_as(key, "POST", "/v1/completions", &request).ok();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].number()
    };
    for (key, salt) in
        [("a", None), ("b", None), ("user", None), ("a", Some("x")), ("a", Some("y")), ("b", Some("x"))]
    {
        assert_eq!([cached(key, salt), cached(key, salt)], [0, 64], "{key} with {salt:?}");
    }
    assert_eq!(cached("a2", Some("x")), 64);

    for path in GENERATING {
        let is_cached = |salt: &str| {
            let counted = || metric(&server, "team_cached_tokens_total{team=\"b\"}");
            let (before, request) = (counted(), body(path, &filler(70)).with(json!({ "cache_salt": salt })));
            let reply = server.request("POST", path).bearer_auth("b").body(request.to_string()).send();
            reply.unwrap().error_for_status().unwrap().bytes().unwrap();
            counted() > before
        };
        assert_eq!([path, &format!("{path}!"), path].map(is_cached), [false, false, true], "{path}");
    }
}

#[test]
fn a_team_sees_only_its_own_usage_and_metrics() {
    let server = serve("[teams.a]\nkeys = ['a']\n[teams.b]\nkeys = ['b']");
    let (mut prompt_tokens, mut completion_tokens) = (0, 0);
    let choices = body("/v1/completions", "").with(json!({ "prompt": ["Hi", "Hello"], "n": 2 }));
    for (path, request) in [
        ("/v1/completions", choices),
        ("/v1/embeddings", body("/v1/embeddings", "the the")),
        ("/rerank", body("/rerank", "the")),
    ] {
        let counts = server.call_as("a", "POST", path, &request).ok()["usage"].take();
        prompt_tokens += counts["prompt_tokens"].number();
        completion_tokens += counts["completion_tokens"].as_u64().unwrap_or(0);
    }
    server.call_as("a", "POST", "/tokenize", &tgi("Hi", 1)).ok();
    server
        .call_as("a", "POST", "/generate", &tgi("Hi", 1).with(json!({ "model": "absent" })))
        .fails(404, &[]);
    let own =
        json!({ "requests": 3, "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens });
    assert_eq!(get(&server, "a", "/usage").ok(), json!({ "teams": { "a": own } }));
    assert_eq!(metric(&server, "team_tokens_total{team=\"a\",kind=\"completion\"}"), 8);

    let sorted = |key| {
        let mut lines: Vec<_> = metrics(&server, key).lines().map(String::from).collect();
        lines.retain(|line| line.starts_with("bulkhead_") || line.starts_with("process_"));
        lines
    };
    let before = sorted("a");
    assert!(before.contains(&"bulkhead_team_requests_total{team=\"a\"} 3".into()), "{before:?}");
    for key in ["b", "b", "user"] {
        server.call_as(key, "POST", "/v1/chat/completions", &body("", &filler(70))).ok();
    }
    assert_eq!(sorted("a"), before);
    assert!(!before.concat().contains("\"b\"") && !before.concat().contains("model="));

    let all = get(&server, "admin", "/usage").ok();
    assert_eq!((&all["teams"]["a"], &all["teams"]["b"]["requests"]), (&own, &json!(2)));
    assert_eq!(all["without_team"]["requests"], 1);
    assert_eq!(
        get(&server, "user", "/usage").ok(),
        json!({ "teams": {}, "without_team": all["without_team"] })
    );
    let scrape = metrics(&server, "user");
    assert!(scrape.contains("bulkhead_tokens_total") && !scrape.contains("team="));
}

#[test]
fn max_requests_counts_a_stream_to_its_end_and_a_stream_is_charged_as_it_runs() {
    let server =
        serve("[teams.a]\nkeys = ['a']\nmax_requests = 1\n[teams.b]\nkeys = ['b']\nmax_requests = 1");
    let generate = |key| server.call_as(key, "POST", "/generate", &tgi("Hi", 1));
    let endless = tgi(&filler(7), ENDLESS).to_string();
    let mut stream = events(server.request("POST", "/generate_stream").bearer_auth("a").body(endless));
    stream.nth(9).unwrap();
    assert_eq!(generate("a").fails(429, &["`max_requests` of 1"]).headers["retry-after"], "1");
    assert_eq!(metric(&server, "team_refusals_total{team=\"a\",limit=\"max_requests\"}"), 1);
    let running = get(&server, "a", "/usage").ok()["teams"]["a"].take();
    assert!(running["prompt_tokens"] == 7 && running["completion_tokens"].number() >= 10, "{running}");

    // A client that sends one request after another is never refused, however the last one ended.
    for _ in 0..5 {
        generate("b").ok();
        server.call_as("b", "POST", "/generate", &json!({})).fails(422, &[]);
        events(server.request("POST", "/generate_stream").bearer_auth("b").body(tgi("Hi", 2).to_string()))
            .count();
    }
    drop(stream);
    wait_for("the stream to end", || metric(&server, "team_open_requests{team=\"a\"}") == 0);
    generate("a").ok();
    assert_eq!(usage(&server, "a")["requests"], 2);
}

#[test]
fn a_team_that_has_used_its_tokens_is_told_when_to_come_back() {
    let server = serve("[teams.a]\nkeys = ['a']\ntokens_per_minute = 1\n[teams.b]\nkeys = ['b']");
    let began = std::time::Instant::now();
    server.call_as("a", "POST", "/generate", &tgi(&filler(98), 2)).ok();
    for path in GENERATING.into_iter().chain(["/v1/embeddings", "/rerank"]) {
        let refusal =
            server.call_as("a", "POST", path, &body(path, "Hi")).fails(429, &["`tokens_per_minute` of 1"]);
        let seconds: u64 = refusal.headers["retry-after"].to_str().unwrap().parse().unwrap();
        // The one token in the bucket paid for one of the 100, and the next request needs one too.
        assert!((100 * 60 - began.elapsed().as_secs() - 1..=100 * 60).contains(&seconds), "{seconds}");
        match path.starts_with("/v1/") {
            true => assert_eq!(refusal.body["error"]["type"], "rate_limit_error"),
            false => assert_eq!(refusal.body["error_type"], "overloaded"),
        }
    }
    server.call_as("a", "POST", "/tokenize", &tgi("Hi", 1)).ok();
    server.call_as("b", "POST", "/generate", &tgi("Hi", 1)).ok();
}

#[test]
fn a_teams_keys_manage_its_plugins_but_not_its_guards() {
    let team =
        "[teams.a]\nkeys = ['app']\nfilters = [{ name = 'a.guard', params = { do = 'panic', after = 2 } }]";
    let limits = "[limits]\nplugin_start = '1m'\nplugin_step = '1m'";
    let server =
        Tiny.serve_with(&format!("{team}\n{limits}"), &["--admin-key=admin", "--plugin-key=a=owner"]);
    assert!(server.log().contains("team \"a\": "), "{}", server.log());
    let generate = |key, tokens| {
        let request = server
            .request("POST", "/generate")
            .bearer_auth(key)
            .header("x-request-id", format!("{key}{tokens}"));
        Reply::to(request.body(tgi(&filler(5), tokens).to_string()))
    };
    generate("app", 3).fails(404, &["a.guard"]);

    let upload = |key, name| {
        Reply::to(server.request("PUT", &format!("/plugins/{name}")).bearer_auth(key).body(rogue_filter()))
    };
    upload("app", "a.guard").fails(403, &["--plugin-key"]);
    upload("app", "b.mine").fails(403, &["`a.*`"]);
    upload("app", "a.mine").ok();
    let digest = upload("owner", "a.guard").ok()["digest"].take();
    get(&server, "app", &format!("/plugins/a.guard@{}", digest.text())).fails(403, &[]);
    server.call_as("admin", "DELETE", "/plugins/a.guard", &Value::Null).fails(409, &["team \"a\""]);
    server.call_as("app", "DELETE", "/plugins/a.mine", &Value::Null).ok();

    assert_eq!(generate("app", 1).ok()["plugins"].each("log"), json!([null]));
    assert_eq!(generate("owner", 1).ok()["plugins"].each("log"), json!([["started"]]));
    generate("admin", 9).ok();
    generate("app", 9).fails(424, &["a.guard"]);
    assert_has(&line_of(&server, "app9"), r#"role="team:a" team="a" error="plugin" plugin="a.guard""#);
    assert_eq!(usage(&server, "a"), json!({ "requests": 3, "prompt_tokens": 15, "completion_tokens": 4 }));
}

#[test]
fn a_teams_plugin_is_tried_with_its_own_model_and_named_to_no_other_team() {
    let server = serve("[teams.a]\nkeys = 'a'\nmodels = 'legal-*'\n[teams.b]\nkeys = 'b'");
    for (key, name) in [("a", "a.mine"), ("b", "b.private"), ("admin", "common")] {
        let upload = server.request("PUT", &format!("/plugins/{name}")).bearer_auth(key);
        Reply::to(upload.body(rogue_filter())).ok();
    }
    let configure = |key| server.call_as(key, "PUT", "/plugins/a.mine/config", &json!({ "do": "fail" }));
    configure("a").fails(422, &["tried with model \"legal-1\""]);
    configure("admin").fails(422, &["tried with model \"s\""]);

    let misspelt = tgi("Hi", 1).with(json!({ "filters": [{ "name": "a.mien" }] }));
    server.call_as("a", "POST", "/generate", &misspelt).fails(404, &["dry, a.mine, common"]);
    server.call_as("b", "POST", "/generate", &misspelt).fails(404, &["dry, b.private, common"]);
    server.call_as("admin", "POST", "/generate", &misspelt).fails(404, &["a.mine, b.private, common"]);
}

#[test]
fn api_key_takes_a_list_and_a_comma_is_part_of_a_key() {
    let statuses = |server: Server| ["one", "two", "one,two"].map(|key| get(&server, key, "/info").status);
    assert_eq!(statuses(Tiny.serve_with("api_key = ['one', 'two']", &[])), [200, 200, 401]);
    assert_eq!(statuses(Tiny.serve(&["--api-key=one,two", "--api-key=two"])), [401, 200, 200]);
}
