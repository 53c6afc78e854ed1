//! Wasmtime, configured so that an instance is limited, interruptible and cheap to make.

mod executor;
mod fairness;
mod guest;
mod instance;
mod meter;
mod wasi;
pub(crate) mod wit;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine};

pub(crate) use self::executor::{Executor, thread_cpu_time};
pub(crate) use self::guest::Allowance;
use self::guest::Guest;
pub(crate) use self::instance::Instance;
pub(crate) use self::meter::Meter;
use crate::Kind;

const WASM_STACK_BYTES: usize = 512 << 10;
/// Host calls, such as the tokenizer, run on what the guest leaves of this.
const FIBER_STACK_BYTES: usize = 1 << 20;
/// What an instance can make resident besides its memories and tables: its stack, its handles
/// and wasmtime's records of it.
pub(crate) const OVERHEAD_BYTES: u64 = FIBER_STACK_BYTES as u64 + (256 << 10);

pub(crate) struct Runtime {
    pub(crate) engine: Engine,
    pub(crate) executor: Executor,
    linker: Linker<Guest>,
    instances: Arc<AtomicUsize>,
}

/// A component with its imports resolved and its exports found.
pub(crate) struct Linked {
    pre: InstancePre<Guest>,
    exports: ExportIndices,
    instances: Arc<AtomicUsize>,
}

enum ExportIndices {
    Filter(wit::filter::GuestIndices),
    Template(wit::template::GuestIndices),
    Router(wit::router::GuestIndices),
}

impl Runtime {
    pub(crate) fn new() -> wasmtime::Result<Runtime> {
        let mut config = Config::new();
        config
            .epoch_interruption(true)
            .max_wasm_stack(WASM_STACK_BYTES)
            .async_stack_size(FIBER_STACK_BYTES)
            // Otherwise a large, sparse snapshot is copied into each instance instead of mapped.
            .memory_guaranteed_dense_image_size(1 << 30)
            .wasm_memory64(false)
            .relaxed_simd_deterministic(true)
            .wasm_backtrace_max_frames(None)
            .generate_address_map(false);
        let engine = Engine::new(&config)?;

        let mut linker = Linker::new(&engine);
        wit::Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest)?;
        wasi::add_to_linker(&mut linker)?;
        Ok(Runtime { executor: Executor::new(engine.clone())?, engine, linker, instances: Arc::default() })
    }

    pub(crate) fn link(&self, component: &Component, kind: Kind) -> wasmtime::Result<Linked> {
        let pre = self.linker.instantiate_pre(component)?;
        let exports = match kind {
            Kind::Filter => ExportIndices::Filter(wit::filter::GuestIndices::new(&pre)?),
            Kind::Template => ExportIndices::Template(wit::template::GuestIndices::new(&pre)?),
            Kind::Router => ExportIndices::Router(wit::router::GuestIndices::new(&pre)?),
        };
        Ok(Linked { pre, exports, instances: self.instances.clone() })
    }

    pub(crate) fn instances(&self) -> usize {
        self.instances.load(Ordering::Relaxed)
    }

    /// Changes when this engine could not load what an earlier one compiled.
    pub(crate) fn compatibility(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.engine.precompile_compatibility_hash().hash(&mut hasher);
        hasher.finish()
    }
}
