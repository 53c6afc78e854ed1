//! The state that all handlers share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bulkhead_engine::{Config, Engine};
use parking_lot::RwLock;
use tokio::sync::{Semaphore, watch};

use super::access::Access;
use super::observe::history::History;
use super::observe::traffic::Traffic;
use super::reload::ReloadSender;
use super::store::Store;
use super::transfers::Transfers;
use super::usage::Accounts;

pub struct App {
    pub(super) engine: Engine,
    pub(super) config: Config,
    pub(super) limits: Limits,
    access: RwLock<Arc<Access>>,
    pub(super) accounts: Accounts,
    /// Only `bulkhead serve` has settings to reload.
    pub(super) reloads: Option<ReloadSender>,
    pub(super) transfers: Transfers,
    pub(super) store: Store,
    /// Has a permit for each plugin upload that may be under way.
    pub(super) uploads: Semaphore,
    pub(super) traffic: Traffic,
    pub(super) history: History,
    /// The result of the last health check, so that only a change is logged.
    pub(super) was_healthy: AtomicBool,
    /// Becomes true at shutdown. Each connection holds a receiver, so the server can wait for them all to
    /// close.
    pub(super) stopping: watch::Sender<bool>,
}

/// Each upload takes up to the `plugin_upload` limit on disk while it waits for the compiler.
const MAX_CONCURRENT_UPLOADS: usize = 16;

impl App {
    pub fn new(engine: Engine, config: Config, limits: Limits, access: Access) -> Self {
        // The store has a share of its own, so it and the requests never take memory from each other.
        let store_bytes = engine.transfer_budget_bytes() / 4;
        let transfers = Transfers::new(engine.transfer_budget_bytes() - store_bytes);
        let accounts = Accounts::default();
        accounts.configure(&access.quotas());
        Self {
            engine,
            config,
            limits,
            access: RwLock::new(Arc::new(access)),
            accounts,
            reloads: None,
            transfers,
            store: Store::new(store_bytes),
            uploads: Semaphore::new(MAX_CONCURRENT_UPLOADS),
            traffic: Traffic::default(),
            history: History::default(),
            was_healthy: AtomicBool::new(true),
            stopping: watch::Sender::new(false),
        }
    }

    pub fn with_reloads(self, reloads: ReloadSender) -> Self {
        Self { reloads: Some(reloads), ..self }
    }

    pub fn access(&self) -> Arc<Access> {
        self.access.read().clone()
    }

    /// Requests that have begun go on as they were admitted.
    pub fn set_access(&self, access: Access) {
        // A new team has its account before its first request.
        self.accounts.configure(&access.quotas());
        *self.access.write() = Arc::new(access);
    }
}

/// The limits that apply only to HTTP. The engine has the others.
pub struct Limits {
    pub body_bytes: u64,
    pub json_depth: usize,
    /// The largest `n` in a request.
    pub choices: usize,
    pub connections: u32,
    /// How long a stream may be quiet before it gets a comment.
    pub keep_alive: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 8 << 20,
            json_depth: 128,
            choices: 16,
            connections: 4096,
            keep_alive: Duration::from_secs(10),
        }
    }
}

/// The extractor through which a handler reaches the [`App`].
pub type State = axum::extract::State<Arc<App>>;
