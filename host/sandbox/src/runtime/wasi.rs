//! A WASI with nothing in it, so that guests in other languages load.
//!
//! There are no files, environment or arguments. Standard input is closed and output is discarded.

use wasmtime::component::{Linker, ResourceTable};
use wasmtime::{Result, bail};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use super::guest::Guest;

/// The most resources that an instance may hold open.
pub(super) const MAX_HANDLES: usize = 256;
const MAX_RANDOM_BYTES: u64 = 64 << 10;

/// The version that wasmtime-wasi defines. The `wasi` tests fail if the two drift apart.
const VERSION: &str = "0.2.12";

/// Functions that trap: interface, function and the reason given.
const DENIED: &[(&str, &str, &str)] = &[
    ("clocks/monotonic-clock", "subscribe-duration", "plugins may not sleep"),
    ("clocks/monotonic-clock", "subscribe-instant", "plugins may not sleep"),
    ("sockets/tcp-create-socket", "create-tcp-socket", "plugins have no network"),
    ("sockets/udp-create-socket", "create-udp-socket", "plugins have no network"),
    ("sockets/ip-name-lookup", "resolve-addresses", "plugins have no network"),
];

pub(super) struct Wasi {
    context: WasiCtx,
    pub(super) table: ResourceTable,
}

pub(super) fn add_to_linker(linker: &mut Linker<Guest>) -> Result<()> {
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    linker.allow_shadowing(true);
    for &(interface, function, reason) in DENIED {
        let mut interface = linker.instance(&format!("wasi:{interface}@{VERSION}"))?;
        interface.func_new(function, move |_, _, _, _| bail!("it called `{function}`, but {reason}"))?;
    }
    Ok(())
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        let wasi = self.wasi.get_or_insert_with(|| {
            let mut context = WasiCtx::builder();
            context
                .allow_tcp(false)
                .allow_udp(false)
                .allow_ip_name_lookup(false)
                .max_random_size(MAX_RANDOM_BYTES);
            let mut table = ResourceTable::new();
            table.set_max_capacity(MAX_HANDLES);
            Box::new(Wasi { context: context.build(), table })
        });
        WasiCtxView { ctx: &mut wasi.context, table: &mut wasi.table }
    }
}
