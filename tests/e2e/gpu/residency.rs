//! Which device a model goes to, and how models share a GPU's budget.

use super::*;

on_one_and_two_gpus! {
    quick:
    models_swap_within_the_gpu_budget_and_one_on_the_cpu_stays,
}

on_one_and_two_gpus! {
    unloading_gives_everything_back_to_the_driver,
    what_cannot_fit_its_gpu_is_refused_with_the_flag,
    what_no_gpu_can_hold_or_run_goes_to_the_cpu,
    a_model_that_would_leave_no_room_for_tokens_goes_to_the_cpu,
    a_model_that_does_not_fit_beside_pinned_ones_goes_to_the_cpu,
    a_model_serves_while_another_loads,
}

fn ask(model: &str) -> Value {
    tgi("The capital of France is", 8).with(json!({ "model": model }))
}

/// Each GPU holds one tiny model and not two.
fn tight(gpus: usize) -> GpuFixture {
    GpuFixture::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2 * 3)])
}

fn models_swap_within_the_gpu_budget_and_one_on_the_cpu_stays(gpus: usize) {
    let fixture = tight(gpus);
    ["llama3", "qwen2"].into_iter().for_each(|name| fixture.add(name, &tiny(name)));
    let expected = fixture.server.generate(&ask("cpu"));
    for _ in 0..3 {
        assert_eq!(fixture.server.generate(&ask("llama3")), expected);
        fixture.server.generate(&ask("qwen2"));
    }
    let status = fixture.server.wait_until_idle();
    assert_eq!(status["models"].each("state"), json!(["loaded", "unloaded", "loaded"]));
    assert_eq!(status["models"].each("device"), json!(["cpu", fixture.gpu_name(), fixture.gpu_name()]));
    assert_eq!(fixture.ledger("budget"), model_bytes() / 2 * 3);
    assert_eq!(status["gpu_memory"]["weights"], status["models"][2]["bytes"]);
    assert_eq!(status["memory"]["weights"], status["models"][0]["bytes"]);
    assert!(stdout_of(fixture.server.command(&["ps"])).contains("\nGPU  "));
    let last = &status["evictions"][0];
    assert_eq!([&last["model"], &last["reason"], &last["to_load"]], ["llama3", "memory", "qwen2"]);
}

fn unloading_gives_everything_back_to_the_driver(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[]);
    fixture.unload("cpu");
    for model in ["llama3", "t5"] {
        fixture.add(model, &tiny(model));
        fixture.complete(&tiny_completion(model, 10, 40, 60).with(json!({ "logit_bias": null })));
        assert!(
            (fixture.ledger("weights") / 2..=fixture.ledger("used")).contains(&fixture.allocated_bytes())
        );
        assert_eq!(fixture.server.status()["memory"]["weights"], 0);
        fixture.unload(model);
        assert_eq!((fixture.ledger("used"), fixture.allocated_bytes()), (0, 0));
        assert_eq!(fixture.gpu.free_bytes(), fixture.idle_free_bytes);
    }
}

fn what_cannot_fit_its_gpu_is_refused_with_the_flag(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2)]);
    let added =
        fixture.server.put("/models/m", &json!({ "source": tiny("llama3"), "device": fixture.gpu_name() }));
    added.fails(422, &["of GPU memory", &fixture.gpu_name(), "raise --gpu-memory"]);
    let added = fixture
        .server
        .put("/models/m", &json!({ "source": tiny("starcoder2"), "device": fixture.gpu_name() }));
    added.fails(422, &["runs only on the CPU"]);
}

fn what_no_gpu_can_hold_or_run_goes_to_the_cpu(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[&format!("--gpu-memory={}", model_bytes() / 2)]);
    for (name, warning) in [("llama3", "no GPU's budget has"), ("starcoder2", "no GPU can run it")] {
        fixture.add_with(name, json!({ "source": tiny(name) }));
        fixture.server.generate(&ask(name));
        assert_eq!(fixture.server.model(name)["device"], "cpu");
        wait_for("the warning", || fixture.server.log().contains(warning));
    }
    assert_eq!(fixture.server.status()["gpu_memory"]["used"], 0);
}

fn a_model_that_would_leave_no_room_for_tokens_goes_to_the_cpu(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[&format!("--gpu-memory={}", model_bytes() + (8 << 10))]);
    fixture.add_with("m", json!({ "source": tiny("llama3") }));
    fixture.complete(&tiny_completion("m", 10, 40, 60));
    assert_eq!(fixture.server.model("m")["device"], "cpu");
}

fn a_model_that_does_not_fit_beside_pinned_ones_goes_to_the_cpu(gpus: usize) {
    let (fixture, copies) = (tight(gpus), [(); 4].map(|()| ModelCopy::of(tiny("llama3").as_ref())));
    let pin = |name: &str, copy: &ModelCopy| {
        fixture.add_with(name, json!({ "source": copy.path(), "pinned": true }));
        fixture.server.generate(&ask(name));
        fixture.server.model(name)["device"].take()
    };
    assert!((0..gpus).all(|index| pin(&format!("m{index}"), &copies[index]) != "cpu"));
    assert_eq!(pin("last", &copies[2]), "cpu");
    wait_for("the warning", || fixture.server.log().contains("beside the pinned models"));
    // The memory of a pinned model does not count against the model that replaces it.
    assert_ne!(pin("m0", &copies[3]), "cpu");
}

fn a_model_serves_while_another_loads(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[]);
    ["llama3", "qwen2"].into_iter().for_each(|name| fixture.add(name, &tiny(name)));
    let expected = fixture.server.generate(&ask("llama3"));
    fixture.gpu.pause_at("pack");
    std::thread::scope(|scope| {
        scope.spawn(|| fixture.load("qwen2"));
        fixture.gpu.wait_until_paused();
        assert_eq!(fixture.server.generate(&ask("llama3")), expected);
        assert_eq!(fixture.server.model("qwen2")["state"], "loading");
        fixture.gpu.resume();
    });
    fixture.server.generate(&ask("qwen2"));
}

mod slow {
    use super::*;

    #[test]
    fn a_model_goes_to_a_gpu_that_can_hold_the_request_even_if_that_evicts_more() {
        let fixture = GpuFixture::new(2, &[&format!("--gpu-memory={}", model_bytes() / 2 * 5)]);
        let copies = [(); 3].map(|()| ModelCopy::of(tiny("llama3").as_ref()));
        fixture.add_with("pinned", json!({ "source": copies[0].path(), "device": "cuda:0", "pinned": true }));
        for (name, copy) in ["a", "b"].into_iter().zip(&copies[1..]) {
            fixture.add(name, copy.path());
            fixture.load(name);
        }
        let endless = long_context_llama();
        fixture.add_with("m", json!({ "source": endless.path() }));
        // The request ends at once, but its `max_tokens` needs more pages than fit beside the pinned model.
        let ends = json!({ "logit_bias": { "290": 100 } });
        fixture.complete(&tiny_completion("m", 10, 4, 35_000).with(ends));
        assert_eq!(fixture.server.model("m")["device"], "cuda:1");
        fixture.unload("m");
        fixture.load("a");
        fixture.load("b");
        fixture.complete(&tiny_completion("m", 10, 4, 3));
        assert_eq!(fixture.server.model("m")["device"], "cuda:0");
    }

    #[test]
    fn a_model_goes_to_the_gpu_where_it_evicts_least() {
        let fixture = tight(2);
        let copies = [(); 3].map(|()| ModelCopy::of(tiny("llama3").as_ref()));
        for (name, copy) in ["a", "b", "c"].into_iter().zip(&copies) {
            fixture.add_with(name, json!({ "source": copy.path() }));
        }
        assert_eq!(fixture.server.model("a")["device"], Value::Null);

        // However requests for two cold models interleave, each is loaded once, on a GPU of its own.
        concurrently(8, |client| fixture.server.generate(&ask(["a", "b"][client % 2])));
        let [a, b] = ["a", "b"].map(|name| fixture.server.model(name));
        assert_eq!([&a["loads"], &b["loads"], &a["evictions"], &b["evictions"]], [1, 1, 0, 0]);
        assert_ne!(a["device"], b["device"]);

        // A model that is loaded again may go to a different GPU.
        fixture.unload("b");
        fixture.load("c");
        fixture.unload("a");
        fixture.load("b");
        assert_eq!(
            [&fixture.server.model("c")["device"], &fixture.server.model("b")["device"]],
            [&b["device"], &a["device"]]
        );
        assert_eq!(fixture.server.status()["evictions"], json!([]));
    }

    #[test]
    fn a_gpu_in_the_middle_of_a_step_holds_up_no_other_device() {
        let fixture = GpuFixture::new(2, &[]);
        fixture.add("held", &tiny("llama3"));
        fixture.add_with("other", json!({ "source": tiny("llama3"), "device": "cuda:0" }));
        fixture.load("held");
        fixture.gpu.pause_at("sample");
        std::thread::scope(|scope| {
            let held = scope.spawn(|| fixture.server.generate(&ask("held")));
            fixture.gpu.wait_until_paused();
            let others = ["cpu", "other"].map(|model| fixture.server.generate(&ask(model)));
            fixture.gpu.resume();
            assert_eq!(others, [held.join().unwrap().as_str(); 2]);
        });
    }
}
