//! Servers that share a data folder, alone and behind nginx.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

/// Two servers with `source` as the model `s`, which share the first server's data folder.
fn replicas(source: &str) -> [Server; 2] {
    let model = format!("--model=s={source}");
    let first = Server::start("", &[&model, "--threads=1", "--shutdown-wait=10m"]);
    let data_dir = format!("--data-dir={}", first.path("data").display());
    [first, Server::start("", &[&model, "--threads=1", "--shutdown-wait=10m", &data_dir])]
}

fn names(server: &Server) -> Value {
    server.get("/models").ok().each("name")
}

fn with_filter(name: &str, params: Value) -> Value {
    tgi("It is", 9).with(json!({ "filters": [{ "name": name, "params": params }] }))
}

#[test]
fn a_change_to_a_model_is_seen_by_the_next_request() {
    let [one, other] = replicas(&tiny("gpt2"));
    let (options, request) =
        (json!({ "source": tiny("qwen3") }), tgi("The", 20).with(json!({ "model": "z" })));
    other.post("/generate", &request).fails(404, &[]);
    one.put("/models/z", &options).ok();
    assert_eq!(other.generate(&request), one.generate(&request));
    other.put("/models/a", &options).ok();
    assert_eq!([names(&one), names(&other)], [json!(["s", "z", "a"]), json!(["s", "z", "a"])]);
    one.call("DELETE", "/models/a", "").ok();

    // The loaded copy stays while its weights are the same.
    one.put("/models/z", &options.clone().with(json!({ "context_tokens": 16 }))).ok();
    assert_eq!(other.model("z")["state"], "loaded");
    other.post("/generate", &request).fails(422, &["the context holds 16"]);
    one.put("/models/z", &options).ok();
    other.generate(&request);
    assert_eq!(other.model("z")["loads"], 1);

    one.put("/models/z", &json!({ "source": tiny("phi") })).ok();
    assert_eq!(other.generate(&request), one.generate(&request));
    one.call("DELETE", "/models/z", "").ok();
    other.post("/generate", &request).fails(404, &[]);
    other.wait_for_status(|status| status["memory"]["weights"] == status["models"][0]["bytes"]);
}

#[test]
fn a_configured_name_is_removed_from_all_until_one_starts() {
    let [mut one, other] = replicas(&tiny("gpt2"));
    one.call("DELETE", "/models/s", "").ok();
    assert_eq!(names(&other), json!([]));
    one.restart();
    assert_eq!([names(&one), names(&other)], [json!(["s"]), json!(["s"])]);
}

#[test]
fn a_command_on_the_same_data_folder_changes_no_name() {
    let server = Server::start("", &["--model", &tiny("gpt2")]);
    server.call("DELETE", "/models/gpt2", "").ok();
    let run = ["run", "--model", &tiny("gpt2"), "--max-new-tokens=2", "The"];
    stdout_of(bulkhead(&server.path("")).args(run).output().unwrap());
    assert_eq!(names(&server), json!([]));
}

#[test]
fn a_pin_must_fit_beside_one_that_another_replica_made() {
    let flags = ["--model", &tiny("gpt2"), "--max-loaded-models=1"];
    let one = Server::start("", &flags);
    let data_dir = format!("--data-dir={}", one.path("data").display());
    let other = Server::start("", &[&flags[..], &[&data_dir]].concat());
    let pinned = |name| json!({ "source": tiny(name), "pinned": true });
    one.put("/models/first", &pinned("phi")).ok();
    other.post("/tokenize", &json!({ "model": "first", "inputs": "The" })).ok();
    other.put("/models/second", &pinned("qwen3")).fails(422, &["pinned"]);
}

/// Opening a pipe that has no writer blocks, as a stalled network volume does.
#[test]
fn a_stalled_data_folder_holds_up_neither_health_nor_metrics() {
    let server = Server::start("", &["--model", &tiny("gpt2")]);
    assert!(Command::new("mkfifo").arg(server.path("data/models/.revision")).status().unwrap().success());
    let workers = std::thread::available_parallelism().unwrap().get();
    let _stuck: Vec<_> = (0..2 * workers).map(|_| server.open("/generate", &tgi("The", 1))).collect();
    for path in ["/health", "/metrics"].repeat(10) {
        assert_eq!(server.request("GET", path).send().unwrap().status(), 200);
    }
}

#[test]
fn a_change_to_a_plugin_is_seen_by_the_next_request() {
    let [one, other] = replicas(&tiny("gpt2"));
    let request = with_filter("mine", json!({}));
    other.post("/generate", &request).fails(404, &["mine"]);
    one.upload("mine", rogue_filter());
    other.generate(&request);
    one.put("/plugins/mine/config", &json!({ "do": "keep-handle" })).ok();
    assert_eq!(other.post("/generate", &request).ok()["plugins"][0]["log"][0], "holding a handle");
    let mode = one.path("data/plugins/mine.json").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o007, 0, "anyone can read a config");

    one.put("/models/m", &json!({ "source": tiny("gpt2"), "filters": [{ "name": "mine" }] })).ok();
    other.call("DELETE", "/plugins/mine", "").fails(409, &["model \"m\""]);
    one.call("DELETE", "/models/m", "").ok();
    other.call("DELETE", "/plugins/mine", "").ok();
    one.post("/generate", &request).fails(404, &["mine"]);
}

#[test]
fn writers_at_once_lose_nothing_and_leave_no_model_without_its_plugin() {
    let replicas = replicas(&tiny("gpt2"));
    let source = json!({ "source": tiny("gpt2") });
    concurrently(16, |index| {
        replicas[index % 2].put(&format!("/models/m{index}"), &source).ok();
        replicas[1 - index % 2].model(&format!("m{index}"));
    });
    assert_eq!(names(&replicas[0]).list().len(), 17);
    assert_eq!(names(&replicas[0]), names(&replicas[1]));

    let digests = concurrently(2, |index| {
        replicas[index].upload("p", [released_plugin("filter"), rogue_filter()][index].clone())
    });
    let versions = replicas[0].get("/plugins/p").ok()["versions"].take();
    assert!(digests.iter().all(|upload| versions.list().contains(&upload["digest"])), "{versions}");

    let filtered = source.with(json!({ "filters": [{ "name": "p" }] }));
    for _ in 0..20 {
        replicas[0].upload("p", released_plugin("filter"));
        let statuses = concurrently(2, |index| match index {
            0 => replicas[0].put("/models/filtered", &filtered).status,
            _ => replicas[1].call("DELETE", "/plugins/p", "").status,
        });
        assert!(statuses == [200, 409] || statuses == [404, 200], "{statuses:?}");
        replicas[1].call("DELETE", "/models/filtered", "");
    }
}

/// The test acts as a writer that has announced a change and is killed just after making it.
#[test]
fn a_writer_that_dies_holds_up_no_reader_and_its_files_are_removed() {
    let [one, mut other] = replicas(&tiny("gpt2"));
    let folders = ["models", "plugins"].map(|folder| one.path("data").join(folder));
    let locks = folders.each_ref().map(|folder| File::create(folder.join(".lock")).unwrap());
    locks.iter().for_each(|lock| lock.lock().unwrap());
    let unfinished = ["models/.tmpA", "plugins/.tmpB", "plugins/code/.tmpC", "plugins/code/unnamed.wasm"];
    let unfinished = unfinished.map(|file| one.path("data").join(file));
    unfinished.iter().for_each(|file| fs::write(file, "half").unwrap());
    fs::write(folders[0].join(".revision"), "announced").unwrap();

    other.restart();
    assert!(unfinished.iter().all(|file| file.exists()), "a live writer's files were taken");
    assert_eq!(names(&one), json!(["s"]));
    let record = json!({ "version": 1, "name": "late", "options": { "source": tiny("phi") } });
    fs::write(folders[0].join("late.json"), record.to_string()).unwrap();
    locks.iter().for_each(|lock| lock.unlock().unwrap());
    assert_eq!(names(&one), json!(["s", "late"]));

    other.restart();
    assert!(!unfinished.iter().any(|file| file.exists()));
}

mod slow {
    use super::*;

    #[test]
    fn behind_nginx_an_upload_reaches_both_and_a_sigterm_fails_no_request() {
        let [mut leaving, staying] = replicas(SMALL);
        let nginx = Nginx::before([&leaving, &staying]);
        let post = |path, body: &Value| nginx.request("POST", path).body(body.to_string());
        Reply::to(nginx.request("PUT", "/plugins/digits").body(build_plugin("digits"))).ok();
        let filtered = with_filter("digits", json!({ "count": 3 }));
        let digits = leaving.generate(&filtered);
        assert!(digits.len() == 3 && digits.parse::<u32>().is_ok() && staying.generate(&filtered) == digits);

        let (short, long) = (tgi(&counting(1, 5), 4), tgi(&counting(1, 5), 120));
        let (short_text, long_text) = (staying.generate(&short), staying.generate(&long));
        let last_text =
            |events: &mut dyn Iterator<Item = Value>| events.last().unwrap()["generated_text"].take();
        let has_left = AtomicBool::new(false);
        let client = |index: usize| {
            // Each client sends one more request after the exit, when nginx's idle connections are dead.
            for is_last in std::iter::repeat_with(|| has_left.load(Ordering::SeqCst)) {
                match index % 3 {
                    0 => assert_eq!(Reply::to(post("/generate", &filtered)).ok()["generated_text"], digits),
                    1 => assert_eq!(last_text(&mut events(post("/generate_stream", &short))), short_text),
                    _ => _ = Reply::to(nginx.request("GET", "/v1/models")).ok(),
                }
                if is_last {
                    break;
                }
            }
        };

        // nginx gives each replica one long stream, and then one long request that is not streamed.
        let mut streams = [(); 2].map(|()| events(post("/generate_stream", &long)));
        std::thread::scope(|scope| {
            let whole = [(); 2].map(|()| scope.spawn(|| Reply::to(post("/generate", &long)).ok()));
            // On a very fast machine the replies may be complete before the status shows them both running.
            leaving.wait_for_status(|status| {
                status["requests"]["running"] == 2 || whole.iter().all(|reply| reply.is_finished())
            });
            scope.spawn(|| concurrently(5, client));
            leaving.process().signal("TERM");
            let exit = leaving.wait();
            has_left.store(true, Ordering::SeqCst);
            assert!(exit.success() && !leaving.log().contains("unfinished"));
            whole
                .into_iter()
                .for_each(|reply| assert_eq!(reply.join().unwrap()["generated_text"], long_text));
        });
        streams.iter_mut().for_each(|events| assert_eq!(last_text(events), long_text));
    }
}
