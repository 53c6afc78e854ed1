//! A WASI that gives access to nothing. It exists because the toolchains of many languages import
//! WASI whether or not the plugin uses it.
//!
//! There are no files, environment or arguments. Standard input is closed and output is discarded.

use wasmtime::component::{Linker, ResourceTable};
use wasmtime::{Result, bail};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

/// The most resources that an instance may hold open.
pub(super) const MAX_HANDLES: usize = 256;
const MAX_RANDOM_BYTES: u64 = 64 << 10;

/// The version that wasmtime-wasi defines. If the two differ, the traps below shadow nothing and the
/// tests of rogue plugins fail.
const VERSION: &str = "0.2.12";

/// The functions that trap, each with its interface and the reason for the error message.
const DENIED: &[(&str, &str, &str)] = &[
    ("clocks/monotonic-clock", "subscribe-duration", "plugins may not sleep"),
    ("clocks/monotonic-clock", "subscribe-instant", "plugins may not sleep"),
    ("sockets/tcp-create-socket", "create-tcp-socket", "plugins have no network"),
    ("sockets/udp-create-socket", "create-udp-socket", "plugins have no network"),
    ("sockets/ip-name-lookup", "resolve-addresses", "plugins have no network"),
];

pub(super) struct Wasi {
    context: WasiCtx,
    table: ResourceTable,
}

impl Wasi {
    pub(super) fn new() -> Wasi {
        let mut context = WasiCtx::builder();
        context
            .allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .max_random_size(MAX_RANDOM_BYTES);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        Wasi { context: context.build(), table }
    }

    pub(super) fn view(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.context, table: &mut self.table }
    }

    pub(super) fn holds_resources(&self) -> bool {
        !self.table.is_empty()
    }
}

pub(super) fn add_to_linker<T: WasiView + 'static>(linker: &mut Linker<T>) -> Result<()> {
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    linker.allow_shadowing(true);
    for &(interface, function, reason) in DENIED {
        let mut interface = linker.instance(&format!("wasi:{interface}@{VERSION}"))?;
        interface.func_new(function, move |_, _, _, _| bail!("it called `{function}`, but {reason}"))?;
    }
    Ok(())
}
