//! A device with a budget of its own: the candle back end on the CPU, with a meter for a driver.

use crate::reference::tiny;
use crate::support::*;

fn serving(flags: &[&str]) -> Server {
    let models = ["llama3", "qwen2"].map(|name| format!("--model={name}={}", tiny(name)));
    Server::exactly("", &[&[&models[0], &models[1], "--device=simulated"], flags].concat())
}

fn ask(model: &str) -> Value {
    tgi("The capital of France is", 8).with(json!({ "model": model }))
}

/// What `llama3` takes on the device.
fn model_bytes() -> u64 {
    let server = serving(&[]);
    server.generate(&ask("llama3"));
    server.idle()["gpu_memory"]["used"].number()
}

#[test]
fn models_swap_within_the_gpu_budget_and_one_on_the_cpu_stays() {
    let budget = model_bytes() / 2 * 3;
    let server = serving(&[&format!("--gpu-memory={budget}")]);
    stdout_of(server.command(&["model", "add", "cpu", &tiny("llama3"), "--device=cpu"]));
    let expected = server.generate(&ask("cpu"));
    for _ in 0..3 {
        assert_eq!(server.generate(&ask("llama3")), expected);
        server.generate(&ask("qwen2"));
    }
    let status = server.idle();
    assert_eq!(status["models"].each("state"), json!(["unloaded", "loaded", "loaded"]));
    assert_eq!(status["gpu_memory"]["budget"], budget);
    assert_eq!(status["gpu_memory"]["weights"], status["models"][1]["bytes"]);
    assert_eq!(status["memory"]["weights"], status["models"][2]["bytes"]);
    assert!(stdout_of(server.command(&["ps"])).contains("\nGPU  "));
    let last = &status["evictions"][0];
    assert_eq!([&last["model"], &last["reason"], &last["to_load"]], ["llama3", "memory", "qwen2"]);
}

#[test]
fn what_cannot_fit_the_gpu_is_refused_with_its_flag() {
    let toml = format!("[models.cpu]\nsource = '{}'\ndevice = 'cpu'", tiny("llama3"));
    let server =
        Server::exactly(&toml, &["--device=simulated", &format!("--gpu-memory={}", model_bytes() / 2)]);
    let added = server.put("/models/m", &json!({ "source": tiny("llama3") }));
    added.fails(422, &["of GPU memory", "raise --gpu-memory"]);
}

#[test]
fn a_model_can_name_only_the_servers_own_gpu() {
    let server = Server::exactly("", &["--model", &tiny("llama3"), "--device=cpu"]);
    let on = |device| server.put("/models/m", &json!({ "source": tiny("qwen2"), "device": device }));
    on("cuda:1").fails(422, &["runs on cpu", "--device cuda:1"]);
    on("tpu").fails(422, &["auto, cpu, cuda or cuda:N"]);
    assert_eq!(server.status().get("gpu_memory"), None);
}
