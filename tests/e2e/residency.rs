//! Many models in one budget.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

/// Holds one small model and not two.
const TIGHT: &str = "--memory=480MiB";

fn paris(model: &str) -> Value {
    tgi("The capital of France is", 1).with(json!({ "model": model }))
}

fn loads(server: &Server) -> u64 {
    server.status()["models"].each("loads").list().iter().map(Value::number).sum()
}

#[test]
fn a_busy_model_does_not_starve_another() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), TIGHT, "--swap-wait=300ms"]);
    let answered = AtomicBool::new(false);
    at_once(5, |client| {
        if client == 4 {
            server.until(|status| status["requests"]["running"] == 4);
            assert_eq!(server.generate(&paris("g")), " Paris");
            return answered.store(true, Ordering::Relaxed);
        }
        // Lengths differ, so that the model is never idle by chance.
        let busy = || server.generate(&tgi("1, 2, 3,", 11 + 4 * client));
        let stopped_in_time = (0..40).any(|_| !busy().is_empty() && answered.load(Ordering::Relaxed));
        assert!(stopped_in_time, "g was starved");
        busy();
    });
    assert_eq!((server.model("s")["loads"].number(), server.model("g")["loads"].number()), (2, 1));
}

#[test]
fn a_model_in_use_is_not_evicted() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), TIGHT, "--swap-wait=0s"]);
    let events = server.stream("/generate_stream", &tgi("1, 2, 3,", 300));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(server.generate(&paris("g")), " Paris"));
        server.until(|status| status["models"][0]["state"] == "draining");
        assert_eq!(events.last().unwrap()["details"]["generated_tokens"], 300);
    });
    assert_eq!(server.model("s")["evictions"], 1);
}

#[test]
fn alternating_requests_do_not_thrash() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), TIGHT]);
    at_once(20, |index| {
        server.generate(&tgi("1, 2, 3,", 16).with(json!({ "model": (["s", "g"][index % 2]) })))
    });
    assert!((2..=4).contains(&loads(&server)), "{}", server.status());
}

#[test]
fn asking_a_hundred_times_loads_once() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), TIGHT]);
    at_once(10, |_| (0..10).for_each(|_| assert_eq!(server.generate(&paris("g")), " Paris")));
    assert_eq!(server.model("g")["loads"], 1);
}

#[test]
fn the_least_recently_used_goes_when_places_run_out() {
    let twins = [Twin::new(), Twin::new()];
    let server = Server::start(&[&twins[0].flag("a"), &twins[1].flag("b"), "--max-loaded-models=2"]);
    for model in ["a", "s", "b"] {
        server.generate(&paris(model));
    }
    assert_eq!(server.status()["models"].each("state"), json!(["loaded", "unloaded", "loaded"]));
}

#[test]
fn models_that_fit_are_served_at_once() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g")]);
    let _endless = server.stream("/generate_stream", &tgi("1, 2, 3,", 8000));
    assert_eq!(server.generate(&paris("g")), " Paris");
    assert_eq!(server.model("s")["running"], 1);
}

#[cfg(target_os = "linux")]
#[test]
fn reloading_does_not_grow_and_unloading_gives_memory_back() {
    let server = Server::start(&[]);
    let (s, model_bytes) = (json!({ "model": "s" }), server.model("s")["bytes"].number());
    let round = |_| {
        assert_eq!(server.post("/models/load", &s).ok()["state"], "loaded");
        server.generate(&paris("s"));
        let loaded = server.kernel_bytes("VmRSS");
        assert_eq!(server.post("/models/unload", &s).ok()["state"], "unloaded");
        let unloaded = server.kernel_bytes("VmRSS");
        assert!(loaded - unloaded >= model_bytes / 10 * 9, "{loaded} fell only to {unloaded}");
        unloaded
    };
    let resident: Vec<_> = (0..50).map(round).collect();
    assert!(resident[49] <= resident[4] + 16 * MIB, "{resident:?}");
    assert_eq!((server.model("s")["loads"].number(), server.model("s")["evictions"].number()), (50, 0));
}

#[test]
fn loads_and_unloads_are_safe_beside_traffic() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), TIGHT, "--swap-wait=50ms"]);
    let expected = server.generate(&tgi("1, 2, 3,", 8));
    at_once(8, |client| {
        for round in 0..5 {
            let model = json!({ "model": (["s", "g"][(client + round) % 2]) });
            match client {
                0 | 1 => _ = server.post("/models/unload", &model).ok(),
                2 => _ = server.post("/models/load", &model).ok(),
                _ => assert_eq!(server.generate(&tgi("1, 2, 3,", 8).with(model)), expected),
            }
        }
    });
    server.idle();
}

#[test]
fn an_unload_lets_a_running_request_finish() {
    let server = Server::start(&[]);
    let events = server.stream("/generate_stream", &tgi("1, 2, 3,", 40));
    server.post("/models/unload", &json!({ "model": "s" })).ok();
    let status = server.status();
    assert_eq!((status["memory"]["weights"].number(), status["tokens"]["generated"].number()), (0, 40));
    assert_eq!(events.count(), 40);
}

#[test]
fn an_idle_model_times_out_and_comes_back() {
    let server = Server::start(&[]);
    server.put("/models/s", &json!({ "source": SMALL, "idle_timeout": "200ms" })).ok();
    server.until(|status| status["models"][0]["state"] == "unloaded" && status["memory"]["weights"] == 0);
    assert_eq!(server.generate(&paris("s")), " Paris");
}

#[test]
fn what_cannot_fit_is_refused_with_the_numbers_and_evicts_nothing() {
    let twin = Twin::new();
    let server = Server::start(&[&twin.flag("g"), &format!("--model=large={LARGE}"), TIGHT]);
    let before = server.status()["memory"].clone();
    server
        .post("/generate", &paris("large"))
        .fails(422, &["MiB of memory", "the budget is 480.0 MiB", LARGE]);
    server.post("/models/load", &json!({ "model": "large" })).fails(422, &["--memory"]);
    server.put("/models/other", &json!({ "source": LARGE })).fails(422, &["--memory"]);

    server.put("/models/s", &json!({ "source": SMALL, "pinned": true })).ok();
    server.post("/generate", &paris("g")).fails(422, &["pinned models hold", "the budget is 480.0 MiB"]);
    server
        .put("/models/h", &json!({ "source": twin.path(), "pinned": true }))
        .fails(422, &["pinned models hold"]);
    assert_eq!((&server.status()["memory"], loads(&server)), (&before, 1));

    // A pinned model does not shut out its own replacement.
    let replaced = server.put("/models/s", &json!({ "source": SMALL, "dtype": "f16", "pinned": true })).ok();
    assert_eq!(replaced["state"], "loaded");
    server.put("/models/s", &json!({ "source": SMALL })).ok();
    assert_eq!(server.generate(&paris("g")), " Paris");
}

#[test]
fn a_broken_checkpoint_is_named_and_evicts_nothing() {
    let [cut, alien, empty] = [Twin::new(), Twin::new(), Twin::new()];
    cut.cut_weights_short();
    alien.edit("config.json", |config| {
        *config = config.take().with(json!({ "model_type": "mamba", "architectures": ["Mamba"] }))
    });
    std::fs::remove_file(format!("{}/model.safetensors", empty.path())).unwrap();
    let flags =
        [cut.flag("cut"), alien.flag("alien"), empty.flag("empty"), "--model=missing=/no/such/folder".into()];
    let server = Server::start(&[&flags[0], &flags[1], &flags[2], &flags[3], TIGHT]);
    let before = server.status()["memory"].clone();
    for (name, source, parts) in [
        ("cut", cut.path(), ["model.safetensors", "short"]),
        ("alien", alien.path(), ["config.json", "mamba"]),
        ("empty", empty.path(), [empty.path(), "safetensors"]),
        ("missing", "/no/such/folder", ["/no/such/folder", "folder"]),
    ] {
        server.post("/generate", &paris(name)).fails(422, &parts);
        server.put("/models/new", &json!({ "source": source })).fails(422, &parts);
    }
    assert_eq!((&server.status()["memory"], &server.model("s")["state"]), (&before, &json!("loaded")));
    server.get("/models/new").fails(404, &["\"new\""]);
}

#[test]
fn a_checkpoint_may_change_on_disk_while_it_is_loaded() {
    let twin = Twin::new();
    let weights = twin.own("model.safetensors");
    let server = Server::exactly("", &[&twin.flag("g")]);
    twin.cut_weights_short();
    assert_eq!(server.generate(&paris("g")), " Paris");
    server.post("/models/unload", &json!({ "model": "g" })).ok();
    server.post("/generate", &paris("g")).fails(422, &["model.safetensors"]);
    std::fs::copy(hub_folder(SMALL).join("model.safetensors"), &weights).unwrap();
    assert_eq!(server.generate(&paris("g")), " Paris");

    // As after `chmod`, which changes neither its length nor when it was written.
    server.post("/models/unload", &json!({ "model": "g" })).ok();
    std::fs::set_permissions(&weights, weights.metadata().unwrap().permissions()).unwrap();
    assert_eq!(server.generate(&paris("g")), " Paris");
}
