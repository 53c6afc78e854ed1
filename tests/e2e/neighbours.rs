//! One caller's work must not cost other callers much.

use crate::support::*;

fn chat(model: &str, text: &str) -> Value {
    json!({ "model": model, "messages": [{ "role": "user", "content": text }], "temperature": 0 })
}

#[test]
fn a_stream_that_nobody_reads_gives_up_its_slot_and_loses_nothing() {
    // It makes way after a hundredth of this limit.
    let server = Tiny.serve_with("[limits]\nstall = '5m'", &["--max-batch-size=1"]);
    let unread = server.hold();
    Tiny.assert_answers(&server, "s");
    assert_eq!(server.status()["requests"], json!({ "running": 0, "waiting": 1 }));
    unread.assert_finishes();
    server.wait_until_idle();
}

#[test]
fn a_tokenizer_goes_with_its_last_name() {
    let server = Tiny.serve(&[]);
    let before = server.status()["memory"]["other"].number();
    let other = |status: &Value| status["memory"]["other"].number();
    for name in ["a", "b"] {
        server.put(&format!("/models/{name}"), &json!({ "source": tiny("t5") })).ok();
    }
    server.post("/tokenize", &json!({ "model": "a", "inputs": "Hi" })).ok();
    let with_tokenizer = other(&server.status());
    assert!(with_tokenizer > before);

    server.call("DELETE", "/models/a", "").ok();
    assert_eq!(other(&server.status()), with_tokenizer);
    server.call("DELETE", "/models/b", "").ok();
    assert_eq!(other(&server.status()), before);
}

#[test]
fn a_loaded_model_survives_a_change_to_its_evicted_tokenizer() {
    let copy = Tiny.copy();
    let path = copy.make_writable("tokenizer.json");
    let other = format!("--model=t={}", tiny("t5"));
    let server = Server::start("", &[&copy.flag("a"), &other, "--memory=66MiB"]);
    server.put("/models/a", &json!({ "source": copy.path(), "pinned": true })).ok();
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + "\n").unwrap();
    server.post("/tokenize", &json!({ "model": "t", "inputs": "Hi" })).ok();
    Tiny.assert_answers(&server, "a");
    // That the old copy goes shows that the tokenizer was evicted, and the model read afresh.
    wait_for("the old copy to be unloaded", || server.log().contains("unloaded"));
}

#[test]
fn a_template_that_needs_much_memory_gets_it_and_counts_no_failure() {
    let server = Tiny.serve(&[]);
    let template = "{{ ('x' * 20000000) | length }}";
    let request =
        chat("s", "Hi").with(json!({ "template": { "name": "jinja", "params": { "source": template } } }));
    assert_eq!(server.post("/apply-template", &request).ok()["prompt"], "20000000");
    let failures = &server.get("/plugins/jinja").ok()["totals"]["failures"];
    assert!(failures.as_object().unwrap().values().all(|count| count == 0), "{failures}");
}

#[test]
fn a_router_passes_over_a_model_whose_files_are_gone() {
    let server = Tiny.serve(&["--model=gone=/no/such/folder", "--max-loaded-models=1"]);
    server.post("/models/unload", &json!({ "model": "s" })).ok();
    let router = |models| json!({ "router": { "name": "warm-first", "params": { "models": models } } });
    server.put("/models/auto", &router(json!(["gone", "s"]))).ok();
    assert_eq!(server.post("/apply-template", &chat("auto", "Hi")).ok()["model"], "s");
    assert_eq!(server.post("/generate", &Tiny.question("auto")).ok()["model"], "s");

    server.put("/models/auto", &router(json!(["gone"]))).ok();
    server.post("/generate", &Tiny.question("auto")).fails(422, &["folder"]);
}

mod slow {
    use super::*;

    /// Two copies of the small model, in a budget that holds them and about 130 MiB more.
    fn serve_two_copies(copy: &ModelCopy) -> Server {
        let server = Small.serve(&[&copy.flag("g"), "--memory=760MiB"]);
        server.post("/models/load", &json!({ "model": "g" })).ok();
        server
    }

    #[track_caller]
    fn assert_each_was_loaded_once(server: &Server) {
        let models = &server.wait_until_idle()["models"];
        assert_eq!([models.each("loads"), models.each("evictions")], [json!([1, 1]), json!([0, 0])]);
    }

    #[test]
    fn chats_without_a_limit_leave_both_models_loaded() {
        let copy = Small.copy();
        let server = serve_two_copies(&copy);
        concurrently(12, |client| {
            for round in 0..3 {
                let request = chat(["s", "g"][(client + round) % 2], "What is the capital of France?");
                assert_eq!(
                    server.post("/v1/chat/completions", &request).ok()["choices"][0]["finish_reason"],
                    "stop"
                );
            }
        });
        assert_each_was_loaded_once(&server);
    }

    #[test]
    fn a_router_is_told_of_thousands_of_names() {
        // Loading either checkpoint would evict the other, with its 2,000 names.
        let sources = [tiny("gpt2"), tiny_chat().into()];
        let name = |index: usize| format!("[models.m{index}]\nsource = {:?}\n", sources[index % 2]);
        let server = Tiny.serve_with(&(0..4000).map(name).collect::<String>(), &["--max-loaded-models=1"]);
        let params = json!({ "models": ["m3999"] });
        server.put("/models/auto", &json!({ "router": { "name": "warm-first", "params": params } })).ok();
        assert_eq!(server.post("/generate", &Tiny.question("auto")).ok()["model"], "m3999");
    }

    #[test]
    fn adding_a_model_evicts_none() {
        let copy = Small.copy();
        let server = Small.serve(&[&copy.flag("g"), "--memory=650MiB"]);
        server.post("/models/load", &json!({ "model": "g" })).ok();
        server.put("/models/x", &json!({ "source": "distilbert/distilgpt2" })).ok();
        assert_eq!(server.status()["models"].each("state"), json!(["loaded", "loaded", "unloaded"]));
    }

    #[test]
    fn rendering_many_chats_at_once_evicts_no_model() {
        let copy = Small.copy();
        let server = serve_two_copies(&copy);
        // The second template needs most of its memory limit, so only one such instance fits at a time.
        let hungry = json!({ "name": "jinja", "params": { "source": "{{ ('x' * 20000000) | length }}" } });
        for fields in [json!({}), json!({ "template": hungry })] {
            concurrently(48, |_| server.post("/apply-template", &chat("s", "Hi").with(fields.clone())).ok());
        }
        assert_each_was_loaded_once(&server);
    }
}
