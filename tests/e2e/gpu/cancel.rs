//! A closed connection frees its work and its memory on the GPU, wherever the request has got to.

use super::*;

on_one_and_two_gpus! {
    while_decoding,
    while_prefilling,
    while_loading,
}

/// Hangs up while the GPU is held in a step, and checks that the request runs no other.
fn hang_up_in_a_step(rig: &Rig, socket: std::net::TcpStream) {
    rig.gpu.wait_until_paused();
    let steps = rig.device()["steps"]["count"].number();
    drop(socket);
    rig.server.until(|status| status["requests"]["running"] == 0);
    rig.gpu.resume();
    rig.server.idle();
    assert_eq!(rig.device()["steps"]["count"], steps + 1);
}

fn while_decoding(gpus: usize) {
    let (rig, llama) = (Rig::new(gpus, &[]), endless_llama());
    rig.add("m", llama.path());
    let expected = rig.complete(&tiny_completion("m", 10, 4, 4));
    let held = || [rig.ledger("used"), rig.allocated_bytes()].map(|bytes| bytes - rig.ledger("prefix_cache"));
    let before = held();
    let filter = json!({ "filters": [{ "name": "length", "params": { "min_tokens": 60_000 } }] });
    for extras in [json!({}), json!({ "stream": true }), filter] {
        let generated = |status: &Value| status["tokens"]["generated"].number();
        let at_start = generated(&rig.server.status());
        let socket = rig.server.open("/v1/completions", &tiny_completion("m", 10, 4, 60_000).with(extras));
        rig.server.until(|status| generated(status) > at_start + 5);
        rig.gpu.pause_at("sample");
        hang_up_in_a_step(&rig, socket);
        assert_eq!(held(), before);
    }
    assert_eq!(rig.complete(&tiny_completion("m", 10, 4, 4)), expected);
}

fn while_prefilling(gpus: usize) {
    let (rig, llama) = (Rig::new(gpus, &[]), endless_llama());
    rig.add("m", llama.path());
    rig.load("m");
    rig.gpu.pause_at("");
    let socket = rig.server.open("/v1/completions", &tiny_completion("m", 10, 6000, 1));
    hang_up_in_a_step(&rig, socket);
    rig.unload("m");
    assert_eq!((rig.ledger("used"), rig.allocated_bytes()), (0, 0));
}

fn while_loading(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    rig.add("m", &tiny("llama3"));
    rig.gpu.pause_at("pack");
    let socket = rig.server.open("/v1/completions", &tiny_completion("m", 10, 4, 4));
    rig.gpu.wait_until_paused();
    drop(socket);
    rig.server.until(|status| status["requests"]["waiting"] == 0);
    rig.gpu.resume();
    rig.complete(&tiny_completion("m", 10, 4, 4));
    assert_eq!((rig.server.model("m")["loads"].number(), rig.ledger("used")), (1, model_bytes()));
}
