//! The benchmark at long context, and the hardware's limits.

use std::collections::HashMap;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, bench};
use serde_json::json;

use crate::OPTIONS;
use crate::tiny::{Tiny, VOCABULARY};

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
    let error = bench::engine(&checkpoint, &runtime, OPTIONS, 64).unwrap_err();
    assert!(error.to_string().contains("a context of at most 300"), "{error}");
}

#[test]
fn a_limit_is_the_slower_of_reading_and_multiplying() {
    let folder = Tiny::default().write();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let limits = |backend| bench::limits(&checkpoint, &CpuRuntime::new(backend, 1).unwrap(), OPTIONS, None);
    assert!(limits(BackendKind::Candle).unwrap_err().is_callers());
    let figures: HashMap<_, _> = limits(BackendKind::Cpu).unwrap().into_iter().collect();

    // Two layers, with six query heads and two KV heads of 20, whose values are padded to 32.
    let (layers, output) = (2.0 * 38.0 * (200.0 + 120.0 + 3.0 * 70.0), 38.0 * VOCABULARY as f64);
    let (key_bytes, key_operations) = (2.0 * 2.0 * (20.0 + 32.0) * 2.0, 2.0 * 6.0 * 20.0 * 4.0);
    for (key, tokens, sequences, keys_read, mean_keys) in [
        ("decode_batch_1", 1.0, 1.0, 145.0, 145.0),
        ("decode_batch_8", 8.0, 8.0, 145.0, 145.0),
        ("prefill_512", 512.0, 1.0, 1.0, 256.5),
    ] {
        let bytes = 2.0 * (layers + output) + sequences * keys_read * key_bytes;
        let operations = tokens * (2.0 * layers + mean_keys * key_operations) + sequences * 2.0 * output;
        let nanoseconds =
            f64::max(bytes / figures["read_gb_per_second"], operations / figures["float_gflops"]);
        assert!((figures[key] * nanoseconds / 1e9 / tokens - 1.0).abs() < 1e-9, "{key} in {figures:?}");
    }
}
