//! What the compiler is asked to do, and the key under which the result is cached.

use std::sync::Arc;
use std::time::Duration;

use super::protocol::Metadata;
use crate::digest::{CacheKey, hash_fields};
use crate::init::Init;
use crate::limits::Limits;
use crate::plugin::{Code, Plugin};

/// The work of one child process.
pub(crate) struct Job {
    pub(super) code: Arc<Code>,
    /// The config and argument of `init`. Without them the code is only checked.
    pub(super) init: Option<(Arc<str>, Init)>,
    /// The CPU time limit of `init`.
    pub(super) init_time: Duration,
    pub(super) limits: Limits,
}

impl Job {
    /// Finds out whether the code is a plugin, and of which kind.
    pub(crate) fn check(code: Arc<Code>, limits: Limits) -> Job {
        Job { code, init: None, init_time: limits.start, limits }
    }

    /// Runs `init` and compiles a snapshot of the result.
    pub(crate) fn snapshot(plugin: &Plugin, init: Init) -> Job {
        let init = Some((plugin.config_json.clone(), init));
        Job { code: plugin.code.clone(), init, init_time: plugin.init_time(), limits: plugin.limits.clone() }
    }

    /// Whether the compiler could have said this of the job. Every request reserves an instance's memory by
    /// the metadata, so a damaged figure in the cache would otherwise get them all refused.
    pub(super) fn could_yield(&self, metadata: &Metadata) -> bool {
        self.init.as_ref().is_none_or(|(_, init)| init.kind() == metadata.kind)
            && metadata.memory_bytes <= self.limits.snapshot_bytes()
    }

    /// An upload's time limit for `init` is part of the key. Failures are remembered by key, so otherwise
    /// one owner's tight limit could fail another owner's copy of the same code.
    pub(super) fn key(&self, compatibility_hash: u64) -> CacheKey {
        let (config_json, argument) = match &self.init {
            Some((config_json, init)) => (&**config_json, init.key()),
            None => ("", CacheKey::default()),
        };
        let init_ms = if self.code.is_builtin() { 0 } else { self.init_time.as_millis() };
        hash_fields::<&[u8]>([
            env!("CARGO_PKG_VERSION").as_bytes(),
            &compatibility_hash.to_le_bytes(),
            self.code.digest().as_bytes(),
            config_json.as_bytes(),
            &argument,
            &init_ms.to_le_bytes(),
        ])
    }
}
