//! A GPU that stops working fails its own requests and the health check, and nothing else.

use super::*;

on_one_and_two_gpus! {
    quick:
    while_it_serves,
}

on_one_and_two_gpus! {
    while_it_loads,
}

fn assert_only_the_gpu_is_lost(fixture: &GpuFixture) {
    let lost = format!("{} is lost", fixture.gpu_name());
    fixture.server.get("/health").fails(503, &[&lost]);
    fixture.server.post("/v1/completions", &tiny_completion("m", 10, 4, 4)).fails(500, &[&lost]);
    fixture.server.wait_for_status(|status| status["devices"].list().last().unwrap()["memory"]["used"] == 0);
    fixture.complete(&tiny_completion("cpu", 10, 4, 4));

    if fixture.gpu.ordinal() > 0 {
        for name in ["llama3", "qwen2"] {
            fixture.add_with(name, json!({ "source": tiny(name) }));
            fixture.complete(&tiny_completion(name, 10, 4, 4));
            assert_eq!(fixture.server.model(name)["device"], "cuda:0");
        }
    }
}

fn while_it_serves(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &["--max-batch-size=2"]);
    fixture.add("m", tiny_chat());
    let lost = format!("{} is lost", fixture.gpu_name());
    concurrently(4, |client| {
        if client < 3 {
            fixture.server.post("/v1/completions", &tiny_completion("m", 10, 4, 60_000)).fails(500, &[&lost]);
        } else {
            fixture.server.wait_for_status(|status| {
                status["models"][1]["running"] == 2 && status["models"][1]["waiting"] == 1
            });
            fixture.server.get("/health").ok();
            fixture.gpu.lose();
        }
    });
    assert_only_the_gpu_is_lost(&fixture);
}

fn while_it_loads(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[]);
    fixture.add("m", &tiny("llama3"));
    fixture.gpu.lose();
    fixture.server.post("/models/load", &json!({ "model": "m" })).fails(500, &["is lost"]);
    assert_only_the_gpu_is_lost(&fixture);
}
