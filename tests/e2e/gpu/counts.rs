//! What a step asks of the driver. On a real GPU each of these calls costs microseconds of every step.

use stand_in_driver::Counts;

use super::*;

/// The number of layers in the tiny Llama.
const LAYERS: u64 = 2;
const TOKEN_BYTES: u64 = 4;

on_one_and_two_gpus! {
    quick:
    a_steady_decode_step_is_one_graph_and_allocates_nothing,
}

on_one_and_two_gpus! {
    a_prefill_step_launches_at_most_ten_kernels_a_layer,
    only_tokens_and_the_scores_that_were_asked_for_reach_the_host,
}

/// A server with the model `m`, whose first CUDA graph has been captured. Each step gives one token.
fn warm(gpus: usize) -> GpuFixture {
    let fixture = GpuFixture::new(gpus, &["--speculation=off"]);
    fixture.add("m", &tiny("llama3"));
    fixture.complete(&tiny_completion("m", 10, 4, 4));
    fixture
}

/// The driver calls that `work` causes, and the number of steps that it takes.
fn measure(fixture: &GpuFixture, work: impl FnOnce()) -> (Counts, u64) {
    let read = || (fixture.gpu.counts(), fixture.device()["steps"]["count"].number());
    let before = read();
    work();
    let after = read();
    (after.0 - before.0, after.1 - before.1)
}

fn a_steady_decode_step_is_one_graph_and_allocates_nothing(gpus: usize) {
    let fixture = warm(gpus);
    let reply =
        |new_tokens| measure(&fixture, || _ = fixture.complete(&tiny_completion("m", 10, 4, new_tokens)));
    // Both replies fit in one KV page, so they differ by twenty steady steps and nothing else.
    let [(short, short_steps), (long, long_steps)] = [4, 24].map(reply);
    let steady = long - short;
    assert_eq!(long_steps - short_steps, 20);
    assert_eq!((steady.allocations, steady.frees), (0, 0));
    // The only launch outside the graph is the sampling kernel.
    assert_eq!((steady.graph_launches, steady.kernel_launches), (20, 20));
    assert_eq!(steady.bytes_to_host, 20 * TOKEN_BYTES);

    let (two_pages, _) = reply(44);
    assert_eq!((two_pages - long).allocations, 1);
}

fn a_prefill_step_launches_at_most_ten_kernels_a_layer(gpus: usize) {
    let fixture = warm(gpus);
    let (prefill, steps) = measure(&fixture, || _ = fixture.complete(&tiny_completion("m", 20, 60, 1)));
    assert_eq!((steps, prefill.graph_launches, prefill.bytes_to_host), (1, 0, TOKEN_BYTES));
    assert!((LAYERS..=10 * LAYERS).contains(&prefill.kernel_launches), "{prefill:?}");
}

fn only_tokens_and_the_scores_that_were_asked_for_reach_the_host(gpus: usize) {
    let fixture = warm(gpus);
    let bytes_for = |extras: Value| {
        let ask = |client| fixture.complete(&tiny_completion("m", 10 + client, 4, 20).with(extras.clone()));
        measure(&fixture, || _ = concurrently(8, ask)).0.bytes_to_host
    };
    let sampled = json!({ "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "seed": 1 });
    let masked = json!({ "filters": [{ "name": "length", "params": { "min_tokens": 20 } }] });
    for extras in [json!({}), sampled, masked] {
        assert_eq!(bytes_for(extras), 8 * 20 * TOKEN_BYTES);
    }
    // Each step returns the chosen token and three alternatives, each with its log-probability.
    assert_eq!(bytes_for(json!({ "logprobs": 3 })), 8 * 20 * 4 * (TOKEN_BYTES + 4));
}
