//! Slow plugin calls make way for a step on the CPU, but not for a step on a GPU.

use super::*;

on_one_and_two_gpus! {
    only_a_step_on_the_cpu_throttles_plugins,
}

fn only_a_step_on_the_cpu_throttles_plugins(gpus: usize) {
    let stand_in = StandIn::new(&vec![Device::default(); gpus]);
    let is_throttled_by = |device: &str| {
        let mut environment = stand_in.env();
        environment.push(("BULKHEAD_LOG", "bulkhead=info,bulkhead_sandbox=debug".into()));
        let toml = format!("[models.m]\nsource = '{}'\ndevice = '{device}'", tiny("llama3"));
        let mut server = Server::with_driver(environment, &toml, &[]);
        server.post("/v1/completions", &tiny_completion("m", 10, 4, 4)).ok();
        // The log is written by a thread of its own, so it is complete only once the server has ended.
        server.process().signal("TERM");
        assert!(server.wait().success());
        server.log().contains("contended=true")
    };
    assert!(is_throttled_by("cpu"));
    assert!(!is_throttled_by(&format!("cuda:{}", gpus - 1)));
}
