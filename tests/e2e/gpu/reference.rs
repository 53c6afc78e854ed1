//! Output on a GPU against what `transformers` generates, and against itself in another batch.

use super::*;
use crate::batching::assert_filters_do_not_depend_on_the_batch;
use crate::reference::{EXACT_TOLERANCE, REPACKED_TOLERANCE, TOLERANCE, assert_matches, cases};

on_one_and_two_gpus! {
    tiny_checkpoints_of_every_family,
    a_reply_does_not_depend_on_the_batch,
}

fn tiny_checkpoints_of_every_family(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    let cases = cases("tiny/greedy.jsonl");
    assert_eq!(cases.len(), 34);
    for case in &cases {
        let name = case["model"].text();
        rig.add_with(name, json!({ "source": tiny(name), "dtype": "f32" }));
        let is_quantized = name.starts_with("gptq") || name.ends_with(".gguf");
        assert_matches(&rig.server, case, if is_quantized { REPACKED_TOLERANCE } else { EXACT_TOLERANCE });
        let is_long_tail = ["gemma2", "starcoder2"].contains(&name);
        assert_eq!(rig.server.model(name)["device"] == "cpu", is_long_tail, "{name}");
    }
    let status = rig.server.status();
    assert!(status["devices"].list().iter().all(|device| device["steps"]["count"].number() > 0), "{status}");
}

fn a_reply_does_not_depend_on_the_batch(gpus: usize) {
    let rig = Rig::new(gpus, &[]);
    rig.add("m", &tiny("llama3"));
    assert_filters_do_not_depend_on_the_batch(&rig.server, "m");
}

#[test]
fn a_mask_that_is_late_is_applied_to_logits_that_stay_on_the_gpu() {
    const TOKENS: usize = 20;
    let rig = Rig::new(1, &[]);
    rig.add("m", &tiny("llama3"));
    rig.server.upload("rogue", "rogue-filter");
    let reply = |act: &str| {
        let filters = json!([{ "name": "rogue", "params": { "do": act } }]);
        let sampling = json!({ "filters": filters, "temperature": 1, "seed": 5, "logprobs": 0 });
        rig.complete(&tiny_completion("m", 10, 4, TOKENS).with(sampling))
    };
    let (expected, before) = (reply("even"), rig.gpu.counts());
    assert_eq!(reply("even-slowly"), expected);
    assert_ne!(reply(""), expected);
    // Each reply takes one page, and a late sequence a buffer for its logits. A token and its score are 8 bytes.
    let counts = rig.gpu.counts() - before;
    assert!(counts.allocations > 2 && counts.bytes_to_host == 2 * 8 * TOKENS as u64, "{counts:?}");
}

#[test]
fn a_real_model() {
    const TOKENS: usize = 3;
    let rig = Rig::new(1, &["--max-batch-size=1"]);
    rig.add("s", SMALL);
    let mut cases = cases("greedy.jsonl");
    cases.retain(|case| case["model"] == SMALL);
    let case = cases.iter().min_by_key(|case| case["prompt_ids"].list().len()).unwrap();
    let request =
        tgi(case["prompt"].text(), TOKENS).with(json!({ "model": "s", "parameters": { "details": true } }));
    let tokens = rig.server.post("/generate", &request).ok()["details"]["tokens"].take();
    assert_eq!(tokens.each("id").list(), &case["ids"].list()[..TOKENS]);
    for (token, expected) in tokens.list().iter().zip(case["logprobs"].list()) {
        assert!(
            (token["logprob"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() <= TOLERANCE,
            "{tokens}"
        );
    }
}
