//! Another process takes a GPU's memory.

use super::*;

on_one_and_two_gpus! {
    quick:
    a_load_that_finds_the_gpu_full_evicts_and_tries_again,
}

on_one_and_two_gpus! {
    steps_that_find_the_gpu_full_are_run_again_with_the_same_result,
    a_reply_that_lacks_room_only_for_now_may_be_asked_for_again,
    a_gpu_with_no_room_says_so_and_recovers,
}

/// A server with the loaded model `a`, and a model `b` of the same size that is not loaded.
fn with_two_models(gpus: usize) -> (GpuFixture, [ModelCopy; 2]) {
    let (fixture, copies) = (GpuFixture::new(gpus, &[]), [long_context_llama(), long_context_llama()]);
    fixture.add("a", copies[0].path());
    fixture.add("b", copies[1].path());
    fixture.load("a");
    (fixture, copies)
}

fn a_load_that_finds_the_gpu_full_evicts_and_tries_again(gpus: usize) {
    let (fixture, _copies) = with_two_models(gpus);
    let (alone_bytes, first_gpu) = (fixture.ledger("used"), fixture.server.status()["devices"][1].take());
    let left_bytes = alone_bytes / 2 * 3;
    fixture.leave_free(left_bytes);

    fixture.load("b");
    let status = fixture.server.status();
    assert_eq!(
        [status["evictions"].each("model"), status["evictions"].each("reason")],
        [json!(["a"]), json!(["memory"])]
    );
    assert!((alone_bytes..left_bytes).contains(&fixture.ledger("budget")), "{status}");
    assert!(gpus == 1 || status["devices"][1] == first_gpu, "{status}");
}

fn steps_that_find_the_gpu_full_are_run_again_with_the_same_result(gpus: usize) {
    let start = || {
        let fixture = GpuFixture::new(gpus, &[]);
        fixture.add("m", &tiny("llama3"));
        fixture
    };
    let scored =
        |client| tiny_completion("m", 10 + client, 40, 60).with(json!({ "echo": true, "logprobs": 0 }));
    let ask_all = |fixture: &GpuFixture| concurrently(48, |client| fixture.complete(&scored(client)));
    let roomy = start();
    let expected = ask_all(&roomy);
    let (used_bytes, cached_bytes) = (roomy.ledger("used"), roomy.ledger("prefix_cache"));

    let fixture = start();
    // The server keeps back a twentieth of this, and the rest must still hold the model and some pages.
    fixture.leave_free(used_bytes - cached_bytes / 4);
    assert_eq!(ask_all(&fixture), expected);
    assert!(fixture.ledger("budget") < used_bytes);
    assert!(fixture.server.status()["preemptions"].number() > 0);
}

fn a_reply_that_lacks_room_only_for_now_may_be_asked_for_again(gpus: usize) {
    let (fixture, _copies) = with_two_models(gpus);
    fixture.leave_free(fixture.ledger("used") / 4 * 5);
    fixture.load("b");
    fixture
        .server
        .post("/v1/completions", &tiny_completion("b", 10, 1, 65_000))
        .fails(429, &["room for 65001 tokens"]);
}

fn a_gpu_with_no_room_says_so_and_recovers(gpus: usize) {
    let fixture = GpuFixture::new(gpus, &["--gpu-memory=1GiB"]);
    fixture.add("m", &tiny("llama3"));
    let ask = || fixture.server.post("/v1/completions", &tiny_completion("m", 10, 40, 60));
    fixture.leave_free(1 << 10);
    ask().fails(429, &["another process"]);

    fixture.leave_free(u64::MAX);
    // The server reads the GPU's free memory at most once a second, and refuses until it has.
    wait_for("the budget to grow", || {
        let reply = ask();
        let has_grown = reply.status == 200;
        if !has_grown {
            reply.fails(429, &["another process"]);
        }
        has_grown
    });
    assert_eq!(fixture.ledger("budget"), 1024 * MIB);
}

mod slow {
    use super::*;

    #[test]
    fn recurrent_and_sliding_sequences_recover_from_a_step_that_finds_the_gpu_full() {
        for family in ["qwen3_5", "gpt_oss"] {
            let [roomy, tight] = [(); 2].map(|()| GpuFixture::new(1, &[]));
            [&roomy, &tight].iter().for_each(|fixture| fixture.add("m", &tiny(family)));
            let scored = |client| tiny_completion("m", client, 58, 10).with(json!({ "logprobs": 0 }));
            let ask_all = |fixture: &GpuFixture| concurrently(32, |client| fixture.complete(&scored(client)));
            let expected = ask_all(&roomy);
            let (used_bytes, cached_bytes) = (roomy.ledger("used"), roomy.ledger("prefix_cache"));

            tight.leave_free(used_bytes - cached_bytes / 2);
            assert_eq!(ask_all(&tight), expected, "{family}");
            assert!(tight.ledger("budget") < used_bytes, "{family}");
        }
    }

    #[test]
    fn the_request_that_finds_a_gpu_full_is_served_by_another() {
        let fixture = GpuFixture::new(2, &[]);
        fixture.add_with("m", json!({ "source": tiny("llama3") }));
        let first = fixture.stand_in.gpu(0);
        first.take_memory(first.free_bytes());
        fixture.complete(&tiny_completion("m", 10, 4, 3));
        assert_eq!(fixture.server.model("m")["device"], "cuda:1");
        assert!(fixture.server.log().contains("cuda:0 ran out of memory"));
    }
}
