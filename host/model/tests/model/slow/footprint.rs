//! The size of a real model on a GPU against its size on the host.

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, LoadOptions, Runtime};

use super::reference::smollm2;
use crate::OPTIONS;
use crate::gpu::on_own_gpu;

#[test]
fn quantized_weights_stay_quantized() {
    let (checkpoint, host) =
        (Checkpoint::open(&smollm2()).unwrap(), CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    on_own_gpu(|runtime, _| {
        for q8 in [false, true] {
            let [device, host] = [runtime as &dyn Runtime, &host]
                .map(|runtime| checkpoint.footprint(runtime, LoadOptions { q8, ..OPTIONS }));
            assert!(device.weights_bytes.abs_diff(host.weights_bytes) < host.weights_bytes / 50);
            assert!(device.host_bytes > 0 && host.host_bytes == 0);
        }
    });
}
