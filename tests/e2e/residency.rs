//! Many models in one budget.

use crate::support::*;

on_tiny_and_real_models! {
    a_busy_model_does_not_starve_another,
    a_model_in_use_is_not_evicted,
    alternating_requests_do_not_thrash,
    asking_a_hundred_times_loads_once,
    loads_and_unloads_are_safe_beside_traffic,
    a_broken_checkpoint_is_named_and_evicts_nothing,
    a_checkpoint_may_change_on_disk_while_it_is_loaded,
}

/// A budget that holds one copy of [`SMALL`] and not two.
const TIGHT: &str = "--memory=480MiB";

/// The flag that leaves room for one copy of the model and not for two. A tiny model is smaller than
/// what requests reserve, so there the limit is on the number of models.
fn room_for_one(model: Model) -> &'static str {
    if model == Tiny { "--max-loaded-models=1" } else { TIGHT }
}

/// Calls `request` on `count` threads, and lets none of those requests run until all of them wait.
/// The server must have a batch size of one.
pub fn queue_up<T: Send>(server: &Server, count: usize, request: impl Fn(usize) -> T + Sync) {
    let held = server.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| concurrently(count, &request));
        server.wait_for_status(|status| status["requests"]["waiting"] == count);
        drop(held);
    });
}

fn loads(server: &Server) -> u64 {
    server.status()["models"].each("loads").list().iter().map(Value::number).sum()
}

fn a_busy_model_does_not_starve_another(model: Model) {
    let copy = model.copy();
    let server = model.serve(&[&copy.flag("g"), room_for_one(model), "--swap-wait=300ms"]);
    // The held stream keeps `s` busy, so only the end of the swap wait can make it drain.
    let held = server.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| model.assert_answers(&server, "g"));
        server.wait_for_status(|status| status["models"][0]["state"] == "draining");
        scope.spawn(|| concurrently(4, |_| model.assert_answers(&server, "s")));
        server.wait_for_status(|status| status["requests"] == json!({ "running": 1, "waiting": 5 }));
        drop(held);
    });
    assert_eq!((server.model("s")["loads"].number(), server.model("g")["loads"].number()), (2, 1));
}

fn a_model_in_use_is_not_evicted(model: Model) {
    let copy = model.copy();
    let server = model.serve(&[&copy.flag("g"), room_for_one(model), "--swap-wait=0s"]);
    let held = server.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| model.assert_answers(&server, "g"));
        server.wait_for_status(|status| status["models"][0]["state"] == "draining");
        held.assert_finishes();
    });
    assert_eq!(server.model("s")["evictions"], 1);
}

fn alternating_requests_do_not_thrash(model: Model) {
    let copy = model.copy();
    let server =
        model.serve(&[&copy.flag("g"), room_for_one(model), "--swap-wait=10m", "--max-batch-size=1"]);
    queue_up(&server, 20, |index| {
        server.generate(&tgi("1, 2, 3,", 16).with(json!({ "model": (["s", "g"][index % 2]) })))
    });
    assert!((2..=4).contains(&loads(&server)), "{}", server.status());
}

fn asking_a_hundred_times_loads_once(model: Model) {
    let copy = model.copy();
    let server = model.serve(&[&copy.flag("g"), room_for_one(model)]);
    concurrently(10, |_| (0..10).for_each(|_| model.assert_answers(&server, "g")));
    assert_eq!(server.model("g")["loads"], 1);
}

#[test]
fn the_least_recently_used_goes_at_the_limit_of_loaded_models() {
    let copies = [Tiny.copy(), Tiny.copy()];
    let server = Tiny.serve(&[&copies[0].flag("a"), &copies[1].flag("b"), "--max-loaded-models=2"]);
    for model in ["a", "s", "b"] {
        Tiny.assert_answers(&server, model);
    }
    assert_eq!(server.status()["models"].each("state"), json!(["loaded", "unloaded", "loaded"]));
}

#[test]
fn models_that_fit_are_served_at_once() {
    let copy = Tiny.copy();
    let server = Tiny.serve(&[&copy.flag("g")]);
    let _held = server.hold();
    Tiny.assert_answers(&server, "g");
    assert_eq!(server.model("s")["running"], 1);
}

fn loads_and_unloads_are_safe_beside_traffic(model: Model) {
    let copy = model.copy();
    let server = model.serve(&[&copy.flag("g"), room_for_one(model), "--swap-wait=50ms"]);
    let expected = server.generate(&tgi("1, 2, 3,", 8));
    concurrently(8, |client| {
        for round in 0..5 {
            let name = json!({ "model": (["s", "g"][(client + round) % 2]) });
            match client {
                0 | 1 => _ = server.post("/models/unload", &name).ok(),
                2 => _ = server.post("/models/load", &name).ok(),
                _ => assert_eq!(server.generate(&tgi("1, 2, 3,", 8).with(name)), expected),
            }
        }
    });
    server.wait_until_idle();
}

#[test]
fn an_unload_lets_a_running_request_finish() {
    let server = Tiny.serve(&[]);
    let held = server.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            server.post("/models/unload", &json!({ "model": "s" })).ok();
            let status = server.status();
            assert_eq!([&status["memory"]["weights"], &status["tokens"]["generated"]], [0, HELD_TOKENS]);
        });
        server.wait_for_status(|status| status["models"][0]["state"] == "draining");
        held.assert_finishes();
    });
}

#[test]
fn an_idle_model_times_out_and_comes_back() {
    let server = Tiny.serve(&[]);
    server.put("/models/s", &json!({ "source": tiny_chat(), "idle_timeout": "200ms" })).ok();
    server.wait_for_status(|status| {
        status["models"][0]["state"] == "unloaded" && status["memory"]["weights"] == 0
    });
    Tiny.assert_answers(&server, "s");
}

fn a_broken_checkpoint_is_named_and_evicts_nothing(model: Model) {
    let [cut, alien, empty] = [model.copy(), model.copy(), model.copy()];
    cut.truncate_weights();
    alien.edit("config.json", |config| {
        *config = config.take().with(json!({ "model_type": "mamba", "architectures": ["Mamba"] }))
    });
    std::fs::remove_file(format!("{}/model.safetensors", empty.path())).unwrap();
    let flags =
        [cut.flag("cut"), alien.flag("alien"), empty.flag("empty"), "--model=missing=/no/such/folder".into()];
    let server = model.serve(&[&flags[0], &flags[1], &flags[2], &flags[3], room_for_one(model)]);
    let before = server.status()["memory"].clone();
    for (name, source, parts) in [
        ("cut", cut.path(), ["model.safetensors", "short"]),
        ("alien", alien.path(), ["config.json", "mamba"]),
        ("empty", empty.path(), [empty.path(), "safetensors"]),
        ("missing", "/no/such/folder", ["/no/such/folder", "folder"]),
    ] {
        server.post("/generate", &model.question(name)).fails(422, &parts);
        server.put("/models/new", &json!({ "source": source })).fails(422, &parts);
    }
    assert_eq!((&server.status()["memory"], &server.model("s")["state"]), (&before, &json!("loaded")));
    server.get("/models/new").fails(404, &["\"new\""]);
}

fn a_checkpoint_may_change_on_disk_while_it_is_loaded(model: Model) {
    let copy = model.copy();
    let weights = copy.make_writable("model.safetensors");
    let server = Server::start("", &[&copy.flag("g")]);
    copy.truncate_weights();
    model.assert_answers(&server, "g");
    server.post("/models/unload", &json!({ "model": "g" })).ok();
    server.post("/generate", &model.question("g")).fails(422, &["model.safetensors"]);
    let original = model.copy();
    std::fs::copy(format!("{}/model.safetensors", original.path()), &weights).unwrap();
    model.assert_answers(&server, "g");

    // `chmod` changes the file's ctime, but neither its length nor its modification time.
    server.post("/models/unload", &json!({ "model": "g" })).ok();
    std::fs::set_permissions(&weights, weights.metadata().unwrap().permissions()).unwrap();
    model.assert_answers(&server, "g");
}

mod slow {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn reloading_does_not_grow_and_unloading_gives_memory_back() {
        let server = Small.serve(&[]);
        let (s, model_bytes) = (json!({ "model": "s" }), server.model("s")["bytes"].number());
        let round = |_| {
            assert_eq!(server.post("/models/load", &s).ok()["state"], "loaded");
            server.generate(&Small.question("s"));
            let loaded = server.process().resident_bytes();
            assert_eq!(server.post("/models/unload", &s).ok()["state"], "unloaded");
            let unloaded = server.process().resident_bytes();
            assert!(loaded - unloaded >= model_bytes / 10 * 9, "{loaded} fell only to {unloaded}");
            unloaded
        };
        let resident: Vec<_> = (0..50).map(round).collect();
        assert!(resident[49] <= resident[4] + 16 * MIB, "{resident:?}");
        assert_eq!((server.model("s")["loads"].number(), server.model("s")["evictions"].number()), (50, 0));
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_numbers_and_evicts_nothing() {
        let copy = Small.copy();
        let server = Small.serve(&[&copy.flag("g"), &format!("--model=large={LARGE}"), TIGHT]);
        let before = server.status()["memory"].clone();
        server
            .post("/generate", &Small.question("large"))
            .fails(422, &["MiB of memory", "the budget is 480.0 MiB", LARGE]);
        server.post("/models/load", &json!({ "model": "large" })).fails(422, &["--memory"]);
        server.put("/models/other", &json!({ "source": LARGE })).fails(422, &["--memory"]);

        server.put("/models/s", &json!({ "source": SMALL, "pinned": true })).ok();
        server
            .post("/generate", &Small.question("g"))
            .fails(422, &["pinned models hold", "the budget is 480.0 MiB"]);
        server
            .put("/models/h", &json!({ "source": copy.path(), "pinned": true }))
            .fails(422, &["pinned models hold"]);
        assert_eq!((&server.status()["memory"], loads(&server)), (&before, 1));

        // The memory of a pinned model does not count against the model that replaces it.
        let replaced =
            server.put("/models/s", &json!({ "source": SMALL, "dtype": "f16", "pinned": true })).ok();
        assert_eq!(replaced["state"], "loaded");
        server.put("/models/s", &json!({ "source": SMALL })).ok();
        assert_eq!(server.generate(&Small.question("g")), " Paris");
    }
}
