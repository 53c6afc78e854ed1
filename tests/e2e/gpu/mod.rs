//! The shipped binary on the stand-in driver, which runs the real kernels' PTX on the CPU.
//!
//! That is slow, so nearly every test here uses a tiny checkpoint. Even so, the start-up check of one
//! GPU takes over a second, which leaves room for only a few of these tests in the quick set.

/// Makes two tests of each function that takes a number of GPUs. Both are slow, unless the function
/// is listed after `quick:`, in which case the test with one GPU is in the quick set.
macro_rules! on_one_and_two_gpus {
    (quick: $($test:ident,)*) => {$(
        mod $test {
            on_one_and_two_gpus!(@test one_gpu, super::$test, 1);

            mod slow {
                on_one_and_two_gpus!(@test two_gpus, super::super::$test, 2);
            }
        }
    )*};
    ($($test:ident,)*) => {$(
        mod $test {
            mod slow {
                on_one_and_two_gpus!(@test one_gpu, super::super::$test, 1);
                on_one_and_two_gpus!(@test two_gpus, super::super::$test, 2);
            }
        }
    )*};
    (@test $name:ident, $test:path, $gpus:literal) => {
        #[test]
        fn $name() {
            $test($gpus);
        }
    };
}

mod adapters;
mod cancel;
mod counts;
mod loss;
mod out_of_memory;
mod reference;
mod residency;
mod retrieval;
mod speculation;
mod start;
mod throttle;

use stand_in_driver::{Device, Gpu, StandIn};

use crate::support::*;

/// A server on stand-in GPUs. Dropping it asserts that no rule of the driver was broken.
///
/// Its default model `cpu` is the tiny Llama on the CPU, so the GPUs start out empty.
struct GpuFixture {
    server: Server,
    /// The tests use the last GPU, because a bug that ignores the device would pick the first.
    gpu: Gpu,
    /// What that GPU holds and has free with no model on it.
    idle_held_bytes: u64,
    idle_free_bytes: u64,
    stand_in: StandIn,
}

impl GpuFixture {
    fn new(gpus: usize, flags: &[&str]) -> Self {
        Self::on(&vec![Device::default(); gpus], flags)
    }

    fn on(devices: &[Device], flags: &[&str]) -> Self {
        let stand_in = StandIn::new(devices);
        let toml = format!("[models.cpu]\nsource = '{}'\ndevice = 'cpu'", tiny("llama3"));
        let server = Server::with_driver(stand_in.env(), &toml, flags);
        let gpu = stand_in.gpu(devices.len() - 1);
        Self { server, idle_held_bytes: gpu.held_bytes(), idle_free_bytes: gpu.free_bytes(), gpu, stand_in }
    }

    fn gpu_name(&self) -> String {
        format!("cuda:{}", self.gpu.ordinal())
    }

    /// Adds a model on the last GPU.
    fn add(&self, name: &str, source: &str) {
        self.add_with(name, json!({ "source": source, "device": self.gpu_name() }));
    }

    fn add_with(&self, name: &str, options: Value) {
        self.server.put(&format!("/models/{name}"), &options).ok();
    }

    fn load(&self, name: &str) {
        self.server.post("/models/load", &json!({ "model": name })).ok();
    }

    fn unload(&self, name: &str) {
        self.server.post("/models/unload", &json!({ "model": name })).ok();
    }

    fn complete(&self, request: &Value) -> Value {
        self.server.post("/v1/completions", request).ok()["choices"].take()
    }

    /// The last GPU's part of the status.
    fn device(&self) -> Value {
        self.server.status()["devices"].list().last().unwrap().clone()
    }

    /// One figure of the last GPU's ledger.
    fn ledger(&self, account: &str) -> u64 {
        self.device()["memory"][account].number()
    }

    /// What models and requests really hold on the last GPU.
    fn allocated_bytes(&self) -> u64 {
        self.gpu.held_bytes() - self.idle_held_bytes
    }

    /// Makes another process take all of the last GPU's memory except `bytes`.
    fn leave_free(&self, bytes: u64) {
        self.gpu.take_memory(self.idle_free_bytes.saturating_sub(bytes));
    }
}

impl Drop for GpuFixture {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.stand_in.violations(), [""; 0]);
        }
    }
}

/// What the tiny Llama takes on a GPU.
fn model_bytes() -> u64 {
    static BYTES: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        let fixture = GpuFixture::new(1, &[]);
        fixture.add("m", &tiny("llama3"));
        fixture.load("m");
        fixture.ledger("used")
    });
    *BYTES
}
