//! Reading the configuration file again, on SIGHUP and for `POST /reload`.

use std::fs;
use std::process::Stdio;

use crate::support::*;
use crate::teams::metric;

fn reload(server: &Server, toml: &str) -> Reply {
    server.rewrite_config(toml);
    server.call_as("admin", "POST", "/reload", &Value::Null)
}

fn generate(server: &Server, key: &str) -> Reply {
    server.call_as(key, "POST", "/generate", &tgi(&filler(50), 1))
}

#[test]
fn a_stream_survives_sighup_while_its_key_is_revoked() {
    let file = |key| format!("admin_key = 'admin'\n[teams.a]\nkeys = ['{key}']\nmax_requests = 1");
    let server = Tiny.serve_with(&file("old"), &[]);
    let stream = server.hold_as("old", json!({}));
    server.rewrite_config(&file("new"));
    server.process().signal("HUP");
    wait_for("the reload", || server.log().contains(r#"reloaded applied=["teams.a"] needs_restart=[]"#));

    generate(&server, "old").fails(401, &[]);
    generate(&server, "new").fails(429, &["max_requests"]);
    stream.assert_finishes();
    generate(&server, "new").ok();
    let completion_tokens = metric(&server, "team_tokens_total{team=\"a\",kind=\"completion\"}");
    assert_eq!(completion_tokens, HELD_TOKENS as u64 + 1);
}

#[test]
fn a_reload_says_what_it_applied_and_what_it_could_not() {
    let source = tiny("llama3");
    let first = format!("api_key = 'file'\nmemory = '1GiB'\n[models.old]\nsource = '{source}'");
    let server = Tiny.serve_with(&first, &["--admin-key=admin", "--api-key=flag"]);
    server.call_as("flag", "POST", "/reload", &Value::Null).fails(403, &["--admin-key"]);
    let stream = server.hold_as("flag", json!({}));

    let second = format!(
        "api_key = 'file'\nmemory = '1024 MiB'\nthreads = 1\nallow_origin = 'https://app.example'\n\
         [models.new]\nsource = '{source}'\npinned = true\n[models.lost]\nsource = './nowhere'\npinned = true\n\
         [limits]\nchoices = 2"
    );
    let reply = reload(&server, &second).ok();
    assert_eq!(reply["applied"], json!(["allow_origin", "models.lost", "models.new", "models.old"]));
    assert_eq!(reply["needs_restart"], json!(["threads", "limits.choices"]));
    assert_eq!(reply["overridden"], json!(["api_key"]));
    assert!(matches!(reply["warnings"].list(), [only] if only.text().contains("\"lost\"")), "{reply}");

    let models = server.call_as("admin", "GET", "/models", &Value::Null).ok();
    assert_eq!(models.each("name"), json!(["s", "new", "lost"]));
    assert_eq!(models.each("state"), json!(["loaded", "loaded", "unloaded"]));
    assert_eq!(["flag", "file"].map(|key| generate(&server, key).status), [200, 401]);
    let health = Reply::to(server.request("GET", "/health").header("origin", "https://app.example"));
    assert_eq!(health.headers["access-control-allow-origin"], "https://app.example");
    stream.assert_finishes();

    // Reloads that come together are made one after the other, so just one of them finds the change.
    server.rewrite_config(&second.replace("app.example", "other.example"));
    let replies = concurrently(4, |_| server.call_as("admin", "POST", "/reload", &Value::Null).ok());
    assert_eq!(
        replies.iter().flat_map(|reply| reply["applied"].list()).collect::<Vec<_>>(),
        ["allow_origin"]
    );
    assert!(replies.iter().all(|again| again["needs_restart"] == reply["needs_restart"]));
}

#[test]
fn a_bad_file_changes_nothing() {
    let server =
        Tiny.serve_with(&format!("admin_key = 'admin'\n[models.m]\nsource = '{}'", tiny_chat()), &[]);
    for (fault, part) in [
        ("[teams", "line 4: "),
        ("[teams.a]\nweight = 0", "line 5: team \"a\": `weight`"),
        ("[teams.a]\nkeys = ['new']", "line 5: team \"a\": the same key"),
        ("[teams.a]\nparser = { name = 'absent' }", "absent"),
        ("[limits]\nbody = 0", "`body` must be more than 0"),
        ("[models.m]\nsource = './nowhere'", "nowhere"),
    ] {
        let toml =
            format!("admin_key = 'admin'\napi_key = 'new'\nmodels.n.source = '{}'\n{fault}", tiny_chat());
        reload(&server, &toml).fails(422, &["nothing was changed", part]);
    }
    reload(&server, "").fails(422, &["no key", "`insecure = true`"]);
    fs::remove_file(server.path("bulkhead.toml")).unwrap();
    server.process().signal("HUP");
    wait_for("the log", || {
        server.log().contains("cannot reload: nothing was changed: cannot read bulkhead.toml")
    });

    generate(&server, "new").fails(401, &[]);
    assert_eq!(server.call_as("admin", "GET", "/models", &Value::Null).ok().each("name"), json!(["s", "m"]));
    server.call_as("admin", "POST", "/generate", &Tiny.question("m")).ok();
}

#[test]
fn the_default_model_can_be_replaced_but_not_by_a_wrong_path() {
    let file = |name, source: &str| format!("[models.{name}]\nsource = '{source}'");
    let server = Server::start(&file("old", tiny_chat()), &[]);
    reload(&server, &file("new", "./nowhere")).fails(422, &["line 2: ", "./nowhere"]);
    let stream = server.hold();
    reload(&server, &file("new", &tiny("llama3"))).ok();
    assert_eq!(server.model("new")["state"], "loaded");
    assert_eq!(generate(&server, "any").ok()["model"], "new");
    stream.assert_finishes();
}

#[test]
fn a_reload_reports_reordered_models_and_a_misspelt_model_of_a_team() {
    let file = |names: [&str; 2], allowed| {
        let tables = names.map(|name| format!("[models.{name}]\nsource = '{}'\n", tiny_chat())).concat();
        format!("admin_key = 'admin'\n{tables}[teams.a]\nmodels = ['t*', '{allowed}']")
    };
    let server = Server::start(&file(["one", "two"], "oen"), &[]);
    let warning = "line 7: team \"a\": \"oen\" in `models` matches no model";
    assert!(server.log().contains(warning), "{}", server.log());

    let reply = reload(&server, &file(["two", "one"], "oen")).ok();
    assert_eq!(reply["applied"], json!(["models"]));
    assert!(matches!(reply["warnings"].list(), [only] if only.text().ends_with(warning)), "{reply}");
    assert_eq!(generate(&server, "admin").ok()["model"], "two");
    assert_eq!(reload(&server, &file(["two", "one"], "one")).ok()["warnings"], json!([]));
}

#[test]
fn spent_tokens_stay_with_a_team_and_stored_responses_do_not_follow_a_key() {
    let file = |a, b, limit| {
        format!(
            "admin_key = 'admin'\n[teams.a]\nkeys = {a}\ntokens_per_minute = {limit}\n[teams.b]\nkeys = {b}"
        )
    };
    let server = Tiny.serve_with(&file("['stays', 'moves']", "[]", 1), &[]);
    let request = json!({ "input": filler(100), "max_output_tokens": 1 });
    let stored = server.call_as("moves", "POST", "/v1/responses", &request).ok();
    let show =
        || server.call_as("moves", "GET", &format!("/v1/responses/{}", stored["id"].text()), &Value::Null);

    reload(&server, &file("['stays', 'moves']", "[]", 2)).ok();
    generate(&server, "stays").fails(429, &["`tokens_per_minute` of 2"]);
    show().ok();
    reload(&server, &file("['stays']", "['moves']", 1000)).ok();
    generate(&server, "stays").ok();
    show().fails(404, &[]);
    assert_eq!(metric(&server, "team_requests_total{team=\"a\"}"), 2);
}

#[test]
fn sighup_kills_no_server_that_is_starting_or_has_no_file() {
    let folder = scratch();
    let (pipe, log) = (folder.path().join("settings"), folder.path().join("log"));
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let start = |flags: &[&str]| {
        let mut command = bulkhead(folder.path());
        command.args(["serve", "--port=0", "--model", tiny_chat()]).args(flags);
        KillOnDrop(command.stderr(Stdio::from(fs::File::create(&log).unwrap())).spawn().unwrap())
    };
    let wait_for_log = |server: &mut KillOnDrop, text| {
        wait_for(text, || {
            assert_eq!(server.0.try_wait().unwrap(), None);
            fs::read_to_string(&log).unwrap().contains(text)
        });
    };

    // The server is held in its start for as long as its file, which is a pipe, is open for writing.
    let mut server = start(&["--config=settings"]);
    let writer = fs::File::create(&pipe).unwrap();
    Process(server.0.id()).signal("HUP");
    fs::remove_file(&pipe).unwrap();
    fs::write(&pipe, "api_key = 'late'").unwrap();
    drop(writer);
    wait_for_log(&mut server, r#"reloaded applied=["api_key"]"#);
    drop(server);

    let mut server = start(&[]);
    wait_for_log(&mut server, "listening on");
    Process(server.0.id()).signal("HUP");
    wait_for_log(&mut server, "without --config");
}
