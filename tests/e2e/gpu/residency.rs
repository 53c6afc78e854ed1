//! Which device a model goes to, and how models share a GPU's budget.

use super::*;

on_one_and_two_gpus! {
    models_swap_within_the_gpu_budget_and_one_on_the_cpu_stays,
    unloading_gives_everything_back_to_the_driver,
    what_cannot_fit_its_gpu_is_refused_with_the_flag,
    what_no_gpu_can_hold_or_run_goes_to_the_cpu,
    a_model_that_would_leave_no_room_for_tokens_goes_to_the_cpu,
    a_model_that_pins_crowd_out_goes_to_the_cpu,
    a_model_serves_while_another_loads,
}

fn ask(model: &str) -> Value {
    tgi("The capital of France is", 8).with(json!({ "model": model }))
}

/// Each GPU holds one tiny model and not two.
fn tight(gpus: usize) -> Rig {
    Rig::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2 * 3)])
}

fn models_swap_within_the_gpu_budget_and_one_on_the_cpu_stays(gpus: usize) {
    let rig = tight(gpus);
    ["llama3", "qwen2"].into_iter().for_each(|name| rig.add(name, &tiny(name)));
    let expected = rig.server.generate(&ask("cpu"));
    for _ in 0..3 {
        assert_eq!(rig.server.generate(&ask("llama3")), expected);
        rig.server.generate(&ask("qwen2"));
    }
    let status = rig.server.idle();
    assert_eq!(status["models"].each("state"), json!(["loaded", "unloaded", "loaded"]));
    assert_eq!(status["models"].each("device"), json!(["cpu", rig.gpu_name(), rig.gpu_name()]));
    assert_eq!(rig.ledger("budget"), model_bytes() / 2 * 3);
    assert_eq!(status["gpu_memory"]["weights"], status["models"][2]["bytes"]);
    assert_eq!(status["memory"]["weights"], status["models"][0]["bytes"]);
    assert!(stdout_of(rig.server.command(&["ps"])).contains("\nGPU  "));
    let last = &status["evictions"][0];
    assert_eq!([&last["model"], &last["reason"], &last["to_load"]], ["llama3", "memory", "qwen2"]);
}

fn unloading_gives_everything_back_to_the_driver(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    rig.unload("cpu");
    for model in ["llama3", "t5"] {
        rig.add(model, &tiny(model));
        rig.complete(&tiny_completion(model, 10, 40, 60).with(json!({ "logit_bias": null })));
        assert!((rig.ledger("weights") / 2..=rig.ledger("used")).contains(&rig.allocated_bytes()));
        assert_eq!(rig.server.status()["memory"]["weights"], 0);
        rig.unload(model);
        assert_eq!((rig.ledger("used"), rig.allocated_bytes()), (0, 0));
        assert_eq!(rig.gpu.free_bytes(), rig.idle_free_bytes);
    }
}

fn what_cannot_fit_its_gpu_is_refused_with_the_flag(gpus: usize) {
    let rig = Rig::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2)]);
    let added = rig.server.put("/models/m", &json!({ "source": tiny("llama3"), "device": rig.gpu_name() }));
    added.fails(422, &["of GPU memory", &rig.gpu_name(), "raise --gpu-memory"]);
    let added = rig.server.put("/models/m", &json!({ "source": tiny("gemma2"), "device": rig.gpu_name() }));
    added.fails(422, &["runs only on the CPU"]);
}

fn what_no_gpu_can_hold_or_run_goes_to_the_cpu(gpus: usize) {
    let rig = Rig::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2)]);
    for (name, warning) in [("llama3", "no GPU's budget has"), ("gemma2", "no GPU can run it")] {
        rig.add_with(name, json!({ "source": tiny(name) }));
        rig.server.generate(&ask(name));
        assert_eq!(rig.server.model(name)["device"], "cpu");
        wait_for("the warning", || rig.server.log().contains(warning));
    }
    assert_eq!(rig.server.status()["gpu_memory"]["used"], 0);
}

fn a_model_that_would_leave_no_room_for_tokens_goes_to_the_cpu(gpus: usize) {
    let rig = Rig::new(gpus, &[&format!("--gpu-memory={}", model_bytes() + (8 << 10))]);
    rig.add_with("m", json!({ "source": tiny("llama3") }));
    rig.complete(&tiny_completion("m", 10, 40, 60));
    assert_eq!(rig.server.model("m")["device"], "cpu");
}

fn a_model_that_pins_crowd_out_goes_to_the_cpu(gpus: usize) {
    let (rig, twins) = (tight(gpus), [(); 4].map(|()| Twin::of(tiny("llama3").as_ref())));
    let pin = |name: &str, twin: &Twin| {
        rig.add_with(name, json!({ "source": twin.path(), "pinned": true }));
        rig.server.generate(&ask(name));
        rig.server.model(name)["device"].take()
    };
    assert!((0..gpus).all(|index| pin(&format!("m{index}"), &twins[index]) != "cpu"));
    assert_eq!(pin("last", &twins[2]), "cpu");
    wait_for("the warning", || rig.server.log().contains("beside the pinned models"));
    // A model is not crowded out by the one that it replaces.
    assert_ne!(pin("m0", &twins[3]), "cpu");
}

#[test]
fn a_model_goes_to_a_gpu_that_can_hold_the_request_even_if_that_evicts_more() {
    let rig = Rig::new(2, &[&format!("--gpu-memory={}", model_bytes() / 2 * 5)]);
    let twins = [(); 3].map(|()| Twin::of(tiny("llama3").as_ref()));
    rig.add_with("pinned", json!({ "source": twins[0].path(), "device": "cuda:0", "pinned": true }));
    for (name, twin) in ["a", "b"].into_iter().zip(&twins[1..]) {
        rig.add(name, twin.path());
        rig.load(name);
    }
    let endless = endless_llama();
    rig.add_with("m", json!({ "source": endless.path() }));
    // Its limit needs more pages than fit beside the pinned model, though it ends at once.
    let ends = json!({ "logit_bias": { "290": 100 } });
    rig.complete(&tiny_completion("m", 10, 4, 10_000).with(ends));
    assert_eq!(rig.server.model("m")["device"], "cuda:1");
    rig.unload("m");
    rig.load("a");
    rig.load("b");
    rig.complete(&tiny_completion("m", 10, 4, 3));
    assert_eq!(rig.server.model("m")["device"], "cuda:0");
}

fn a_model_serves_while_another_loads(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    ["llama3", "qwen2"].into_iter().for_each(|name| rig.add(name, &tiny(name)));
    let expected = rig.server.generate(&ask("llama3"));
    rig.gpu.pause_at("pack");
    std::thread::scope(|scope| {
        scope.spawn(|| rig.load("qwen2"));
        rig.gpu.wait_until_paused();
        assert_eq!(rig.server.generate(&ask("llama3")), expected);
        assert_eq!(rig.server.model("qwen2")["state"], "loading");
        rig.gpu.resume();
    });
    rig.server.generate(&ask("qwen2"));
}

#[test]
fn a_model_goes_to_the_gpu_where_it_evicts_least() {
    let rig = tight(2);
    let twins = [(); 3].map(|()| Twin::of(tiny("llama3").as_ref()));
    for (name, twin) in ["a", "b", "c"].into_iter().zip(&twins) {
        rig.add_with(name, json!({ "source": twin.path() }));
    }
    assert_eq!(rig.server.model("a")["device"], Value::Null);

    // However requests for two cold models interleave, each is loaded once, on a GPU of its own.
    at_once(8, |client| rig.server.generate(&ask(["a", "b"][client % 2])));
    let [a, b] = ["a", "b"].map(|name| rig.server.model(name));
    assert_eq!([&a["loads"], &b["loads"], &a["evictions"], &b["evictions"]], [1, 1, 0, 0]);
    assert_ne!(a["device"], b["device"]);

    // A model that comes back is placed afresh.
    rig.unload("b");
    rig.load("c");
    rig.unload("a");
    rig.load("b");
    assert_eq!(
        [&rig.server.model("c")["device"], &rig.server.model("b")["device"]],
        [&b["device"], &a["device"]]
    );
    assert_eq!(rig.server.status()["evictions"], json!([]));
}

#[test]
fn a_gpu_in_the_middle_of_a_step_holds_up_no_other_device() {
    let rig = Rig::new(2, &[]);
    rig.add("held", &tiny("llama3"));
    rig.add_with("other", json!({ "source": tiny("llama3"), "device": "cuda:0" }));
    rig.load("held");
    rig.gpu.pause_at("sample");
    std::thread::scope(|scope| {
        let held = scope.spawn(|| rig.server.generate(&ask("held")));
        rig.gpu.wait_until_paused();
        let others = ["cpu", "other"].map(|model| rig.server.generate(&ask(model)));
        rig.gpu.resume();
        assert_eq!(others, [held.join().unwrap().as_str(); 2]);
    });
}
