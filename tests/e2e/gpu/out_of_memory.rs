//! Another process takes a GPU's memory.

use super::*;

on_one_and_two_gpus! {
    a_load_that_finds_the_gpu_full_evicts_and_tries_again,
    steps_that_find_the_gpu_full_are_run_again_with_the_same_result,
    a_reply_that_lacks_room_only_for_now_may_be_asked_for_again,
    a_gpu_with_no_room_says_so_and_recovers,
}

/// With `a`, which is loaded, and `b`, which is as large.
fn with_two_models(gpus: usize) -> (Rig, [Twin; 2]) {
    let (rig, twins) = (Rig::new(gpus, &[]), [endless_llama(), endless_llama()]);
    rig.add("a", twins[0].path());
    rig.add("b", twins[1].path());
    rig.load("a");
    (rig, twins)
}

fn a_load_that_finds_the_gpu_full_evicts_and_tries_again(gpus: usize) {
    let (rig, _twins) = with_two_models(gpus);
    let (alone_bytes, first_gpu) = (rig.ledger("used"), rig.server.status()["devices"][1].take());
    let left_bytes = alone_bytes / 2 * 3;
    rig.leave(left_bytes);

    rig.load("b");
    let status = rig.server.status();
    assert_eq!(
        [status["evictions"].each("model"), status["evictions"].each("reason")],
        [json!(["a"]), json!(["memory"])]
    );
    assert!((alone_bytes..left_bytes).contains(&rig.ledger("budget")), "{status}");
    assert!(gpus == 1 || status["devices"][1] == first_gpu, "{status}");
}

fn steps_that_find_the_gpu_full_are_run_again_with_the_same_result(gpus: usize) {
    let start = || {
        let rig = Rig::new(gpus, &[]);
        rig.add("m", &tiny("llama3"));
        rig
    };
    let scored =
        |client| tiny_completion("m", 10 + client, 40, 60).with(json!({ "echo": true, "logprobs": 0 }));
    let ask_all = |rig: &Rig| at_once(48, |client| rig.complete(&scored(client)));
    let roomy = start();
    let expected = ask_all(&roomy);
    let (used_bytes, cached_bytes) = (roomy.ledger("used"), roomy.ledger("prefix_cache"));

    let rig = start();
    rig.leave(used_bytes - cached_bytes / 2);
    assert_eq!(ask_all(&rig), expected);
    assert!(rig.ledger("budget") < used_bytes);
    assert!(rig.server.status()["preemptions"].number() > 0);
}

fn a_reply_that_lacks_room_only_for_now_may_be_asked_for_again(gpus: usize) {
    let (rig, _twins) = with_two_models(gpus);
    rig.leave(rig.ledger("used") / 4 * 5);
    rig.load("b");
    rig.server
        .post("/v1/completions", &tiny_completion("b", 10, 1, 65_000))
        .fails(429, &["room for 65001 tokens"]);
}

fn a_gpu_with_no_room_says_so_and_recovers(gpus: usize) {
    let rig = Rig::new(gpus, &["--gpu-memory=1GiB"]);
    rig.add("m", &tiny("llama3"));
    let ask = || rig.server.post("/v1/completions", &tiny_completion("m", 10, 40, 60));
    rig.leave(1 << 10);
    ask().fails(429, &["another process"]);

    rig.leave(u64::MAX);
    // The driver is asked at most once a second, and until then the answer stays the same.
    wait_for("the budget to grow", || {
        let reply = ask();
        let has_grown = reply.status == 200;
        if !has_grown {
            reply.fails(429, &["another process"]);
        }
        has_grown
    });
    assert_eq!(rig.ledger("budget"), 1024 * MIB);
}

#[test]
fn the_request_that_finds_a_gpu_full_is_served_by_another() {
    let rig = Rig::new(2, &[]);
    rig.add_with("m", json!({ "source": tiny("llama3") }));
    let first = rig.stand_in.gpu(0);
    first.take_memory(first.free_bytes());
    rig.complete(&tiny_completion("m", 10, 4, 3));
    assert_eq!(rig.server.model("m")["device"], "cuda:1");
    assert!(rig.server.log().contains("cuda:0 ran out of memory"));
}
