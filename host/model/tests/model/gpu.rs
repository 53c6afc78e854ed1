//! The GPUs that the tests run on, and the twin that they are compared with.

use std::sync::LazyLock;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_cuda::CudaRuntime;
use bulkhead_model::{Checkpoint, LoadOptions, Runtime};
use stand_in_driver::{Device, Gpu, StandIn};

use crate::families::fixture;
use crate::pair::{Pair, distance};

/// The families with plain layers in every format, and whether to quantize.
pub const VARIANTS: [(&str, bool); 18] = [
    ("llama2", false),
    ("llama3", false),
    ("mistral", false),
    ("qwen2", false),
    ("qwen3", false),
    ("qwen3", true),
    ("phi", false),
    ("phi3", false),
    ("gpt2", false),
    ("gpt2", true),
    ("gpt_neox", false),
    ("t5", false),
    ("t5", true),
    ("gptq", false),
    ("gptq-act-order", false),
    ("llama.gguf", false),
    ("qwen2.gguf", false),
    ("qwen3.gguf", false),
];

const CAPACITY_BYTES: u64 = 1 << 30;
const ORDINARY_GPUS: usize = 16;
pub const TURING: usize = ORDINARY_GPUS;
pub const ADA: usize = ORDINARY_GPUS + 1;
pub const SECOND_ADA: usize = ADA + 1;

pub fn stand_in() -> &'static StandIn {
    // A process has one driver, so the stand-in would take the place of the real GPU in every other test.
    assert!(!wants_real_gpu(), "this test needs the stand-in driver, so run it without BULKHEAD_TEST_GPU");
    let ordinary = Device::with_memory(CAPACITY_BYTES);
    let mut devices = vec![ordinary; ORDINARY_GPUS];
    devices.push(Device { compute_capability: (7, 5), ..ordinary });
    devices.extend(
        [Device { compute_capability: (8, 9), shared_bytes: 99 << 10, multiprocessors: 58, ..ordinary }; 2],
    );
    StandIn::in_process(&devices)
}

pub fn open() -> (CudaRuntime, Gpu) {
    let gpu = stand_in().unused_gpu();
    (CudaRuntime::open(gpu.ordinal(), 2).unwrap(), gpu)
}

/// Runs a test, and then checks that it has freed everything and broken none of the driver's rules.
pub fn on_own_gpu(test: impl FnOnce(&CudaRuntime, &Gpu)) {
    let (runtime, gpu) = open();
    test(&runtime, &gpu);
    assert_eq!(held_bytes(&runtime), 0);
    drop(runtime);
    assert_eq!((gpu.held_bytes(), gpu.violations()), (0, Vec::new()));
}

pub fn held_bytes(runtime: &CudaRuntime) -> u64 {
    runtime.memory().held_bytes
}

pub static GPU: LazyLock<CudaRuntime> =
    LazyLock::new(|| if wants_real_gpu() { CudaRuntime::open(0, 2).unwrap() } else { open().0 });

fn wants_real_gpu() -> bool {
    std::env::var_os("BULKHEAD_TEST_GPU").is_some()
}

pub fn twin() -> CpuRuntime {
    CpuRuntime::new(BackendKind::Candle, 1).unwrap()
}

/// How far a model on `runtime` is from the twin.
pub fn error_of(runtime: &dyn Runtime, name: &str, options: LoadOptions) -> f32 {
    let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
    let run = |runtime: &dyn Runtime| Pair::of(&checkpoint).run(&checkpoint.load(runtime, options).unwrap());
    distance(&run(runtime), &run(&twin()))
}
