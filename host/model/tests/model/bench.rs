//! The choice of work for the benchmark.

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, bench};
use serde_json::json;

use crate::OPTIONS;
use crate::tiny::Tiny;

#[test]
fn a_long_context_must_leave_room_to_decode() {
    let folder = Tiny::with(json!({"max_position_embeddings": 332})).write();
    let (checkpoint, runtime) =
        (Checkpoint::open(folder.path()).unwrap(), CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    let run = |tokens| bench::long_context(&checkpoint, &runtime, OPTIONS, 64, tokens);
    assert_eq!(
        Vec::from_iter(run(300).unwrap().into_iter().map(|(key, _)| key)),
        ["prefill_300", "decode_at_300"]
    );
    for tokens in [0, 301, usize::MAX] {
        let error = run(tokens).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains("from 1 to 300 tokens"), "{error}");
    }
    let error = bench::engine(&checkpoint, &runtime, OPTIONS, 64, &[]).unwrap_err();
    assert!(error.to_string().contains("a context of at most 300"), "{error}");
}

#[test]
fn only_the_work_that_is_named_is_measured() {
    let folder = Tiny::with(json!({"max_position_embeddings": 160})).write();
    let (checkpoint, runtime) =
        (Checkpoint::open(folder.path()).unwrap(), CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    let run = |name: &str| bench::engine(&checkpoint, &runtime, OPTIONS, 64, &[name.to_owned()]);
    assert_eq!(
        Vec::from_iter(run("decode_batch_8").unwrap().into_iter().map(|(key, _)| key)),
        ["decode_batch_8"]
    );
    let error = run("decode").unwrap_err();
    assert!(
        error.is_callers() && error.to_string().contains("there are prefill_512, decode_batch_1"),
        "{error}"
    );
}
