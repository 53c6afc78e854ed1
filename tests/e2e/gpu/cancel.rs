//! A closed connection frees its work and its memory on the GPU, wherever the request has got to.

use super::*;
use crate::cancel::each_kind_of_request;

on_one_and_two_gpus! {
    quick:
    while_decoding,
    while_prefilling,
    while_loading,
}

/// Hangs up while the GPU is held in a step, and checks that the request gets no further step.
fn hang_up_in_a_step(fixture: &GpuFixture, socket: std::net::TcpStream) {
    fixture.gpu.wait_until_paused();
    let steps = fixture.device()["steps"]["count"].number();
    drop(socket);
    fixture.server.wait_for_status(|status| status["requests"]["running"] == 0);
    fixture.gpu.resume();
    fixture.server.wait_until_idle();
    assert_eq!(fixture.device()["steps"]["count"], steps + 1);
}

fn while_decoding(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[]);
    fixture.add("m", tiny_chat());
    let expected = fixture.complete(&tiny_completion("m", 10, 4, 4));
    let held = || {
        [fixture.ledger("used"), fixture.allocated_bytes()]
            .map(|bytes| bytes - fixture.ledger("prefix_cache"))
    };
    let before = held();
    for (path, body) in each_kind_of_request("m", 60_000) {
        let generated = |status: &Value| status["tokens"]["generated"].number();
        let at_start = generated(&fixture.server.status());
        let socket = fixture.server.open(path, &body);
        fixture.server.wait_for_status(|status| generated(status) > at_start + 5);
        fixture.gpu.pause_at("sample");
        hang_up_in_a_step(&fixture, socket);
        assert_eq!(held()[0], before[0]);
        // The reclaimer frees the memory a moment after the ledger has been credited.
        wait_for("the pages to be freed", || held() == before);
    }
    assert_eq!(fixture.complete(&tiny_completion("m", 10, 4, 4)), expected);
}

fn while_prefilling(gpus: usize) {
    let (fixture, llama) = (GpuFixture::new(gpus, &[]), long_context_llama());
    fixture.add("m", llama.path());
    fixture.load("m");
    fixture.gpu.pause_at("");
    let socket = fixture.server.open("/v1/completions", &tiny_completion("m", 10, 6000, 1));
    hang_up_in_a_step(&fixture, socket);
    fixture.unload("m");
    assert_eq!((fixture.ledger("used"), fixture.allocated_bytes()), (0, 0));
}

fn while_loading(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &[]);
    fixture.add("m", &tiny("llama3"));
    fixture.gpu.pause_at("pack");
    let socket = fixture.server.open("/v1/completions", &tiny_completion("m", 10, 4, 4));
    fixture.gpu.wait_until_paused();
    drop(socket);
    fixture.server.wait_for_status(|status| status["requests"]["waiting"] == 0);
    fixture.gpu.resume();
    fixture.complete(&tiny_completion("m", 10, 4, 4));
    assert_eq!((fixture.server.model("m")["loads"].number(), fixture.ledger("used")), (1, model_bytes()));
}
