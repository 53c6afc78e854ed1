//! The plugins that ship with the server. `scripts/build-plugins` builds them from `plugins/`.

use std::sync::Arc;

use crate::digest::digest_of;
use crate::plugin::{Code, Source};
use crate::{Kind, Limits, Plugin, PluginLimits};

macro_rules! builtin {
    ($name:literal, $kind:ident, $memory_bytes:expr) => {
        ($name, Kind::$kind, $memory_bytes, include_bytes!(concat!("../builtins/", $name, ".wasm")))
    };
}

/// Name, kind, memory limit and code. An instance reserves its whole limit, so most are small.
/// A filter must hold a copy of the prompt, and a router one of the request's body.
const BUILTINS: &[(&str, Kind, Option<u64>, &[u8])] = &[
    builtin!("grammar", Filter, None),
    builtin!("prefix", Filter, Some(4 << 20)),
    builtin!("length", Filter, Some(4 << 20)),
    builtin!("ban", Filter, Some(8 << 20)),
    builtin!("jinja", Template, None),
    builtin!("warm-first", Router, Some(32 << 20)),
    builtin!("by-length", Router, Some(32 << 20)),
    builtin!("split", Router, Some(32 << 20)),
];

pub(crate) fn all(limits: &Limits) -> Vec<Plugin> {
    let plugin = |&(name, kind, memory_bytes, wasm): &(&str, _, _, &'static [u8])| {
        let digest = digest_of(wasm);
        Plugin {
            name: name.to_owned(),
            kind,
            config_json: "{}".into(),
            code: Arc::new(Code { digest, source: Source::Builtin(wasm) }),
            limits: limits.lowered(PluginLimits { memory_bytes, ..PluginLimits::default() }),
        }
    };
    BUILTINS.iter().map(plugin).collect()
}
