//! A GPU that stops working fails its own requests and the health check, and nothing else.

use super::*;

on_one_and_two_gpus! {
    while_it_serves,
    while_it_loads,
}

fn assert_only_the_gpu_is_lost(rig: &Rig) {
    let lost = format!("{} is lost", rig.gpu_name());
    rig.server.get("/health").fails(503, &[&lost]);
    rig.server.post("/v1/completions", &tiny_completion("m", 10, 4, 4)).fails(500, &[&lost]);
    rig.server.until(|status| status["devices"].list().last().unwrap()["memory"]["used"] == 0);
    rig.complete(&tiny_completion("cpu", 10, 4, 4));

    if rig.gpu.ordinal() > 0 {
        for name in ["llama3", "qwen2"] {
            rig.add_with(name, json!({ "source": tiny(name) }));
            rig.complete(&tiny_completion(name, 10, 4, 4));
            assert_eq!(rig.server.model(name)["device"], "cuda:0");
        }
    }
}

fn while_it_serves(gpus: usize) {
    let (rig, llama) = (Rig::new(gpus, &["--max-batch-size=2"]), endless_llama());
    rig.add("m", llama.path());
    let lost = format!("{} is lost", rig.gpu_name());
    at_once(4, |client| {
        if client < 3 {
            rig.server.post("/v1/completions", &tiny_completion("m", 10, 4, 60_000)).fails(500, &[&lost]);
        } else {
            rig.server
                .until(|status| status["models"][1]["running"] == 2 && status["models"][1]["waiting"] == 1);
            rig.server.get("/health").ok();
            rig.gpu.lose();
        }
    });
    assert_only_the_gpu_is_lost(&rig);
}

fn while_it_loads(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    rig.add("m", &tiny("llama3"));
    rig.gpu.lose();
    rig.server.post("/models/load", &json!({ "model": "m" })).fails(500, &["is lost"]);
    assert_only_the_gpu_is_lost(&rig);
}
