//! The hardware's limits, which take seconds to measure.

use crate::OPTIONS;
use crate::tiny::{Tiny, VOCABULARY};
use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, bench};
use std::collections::HashMap;

#[test]
fn a_limit_is_the_slower_of_reading_and_multiplying() {
    let folder = Tiny::default().write();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let limits = |backend| bench::limits(&checkpoint, &CpuRuntime::new(backend, 1).unwrap(), OPTIONS, None);
    assert!(limits(BackendKind::Candle).unwrap_err().is_callers());
    let roofline = limits(BackendKind::Cpu).unwrap();
    let figures: HashMap<_, _> = roofline.hardware.into_iter().chain(roofline.limits).collect();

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
