//! Turns Wasm into machine code and snapshots, in a child process.
//!
//! Cranelift can be made to take gigabytes and minutes, and `init` is a plugin's own code. A
//! child bounds both, and gives all its memory back when it exits.

mod cache;
mod child;
mod helper;
mod inspect;
mod protocol;
mod queue;
mod snapshot;

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use self::cache::Artifact;
use self::cache::Cache;
pub use self::helper::run_helper_if_asked;
pub(crate) use self::queue::Priority;
use self::queue::{Outcome, Queue, Turn};
use crate::digest::{Key, key_of};
use crate::error::Fault;
use crate::plugin::{Code, Source};
use crate::runtime::Runtime;
use crate::{Error, Init, Limits, Plugin, lock};

/// One piece of work for the child.
pub(crate) struct Job {
    code: Arc<Code>,
    /// The config and argument of `init`. Without them the code is only checked.
    init: Option<(Arc<str>, Init)>,
    init_time: Duration,
    limits: Limits,
}

impl Job {
    pub(crate) fn check(code: Arc<Code>, limits: Limits) -> Job {
        Job { code, init: None, init_time: limits.start, limits }
    }

    pub(crate) fn snapshot(plugin: &Plugin, init: Init) -> Job {
        let init = Some((plugin.config_json.clone(), init));
        Job { code: plugin.code.clone(), init, init_time: plugin.init_time(), limits: plugin.limits.clone() }
    }

    fn is_builtin(&self) -> bool {
        matches!(self.code.source, Source::Builtin(_))
    }

    /// An upload's time for `init` is part of the key, so that one owner's tight limit cannot fail
    /// another's copy of the same code.
    fn key(&self, compatibility: u64) -> Key {
        let (config_json, argument) = match &self.init {
            Some((config_json, init)) => (&**config_json, init.key()),
            None => ("", Key::default()),
        };
        let init_ms = if self.is_builtin() { 0 } else { self.init_time.as_millis() };
        key_of::<&[u8]>([
            env!("CARGO_PKG_VERSION").as_bytes(),
            &compatibility.to_le_bytes(),
            self.code.digest.as_bytes(),
            config_json.as_bytes(),
            &argument,
            &init_ms.to_le_bytes(),
        ])
    }
}

/// Runs jobs one at a time, and remembers their results.
pub(crate) struct Compiler(Arc<Shared>);

struct Shared {
    cache: Cache,
    runtime: Arc<Runtime>,
    compatibility: u64,
    queue: Mutex<Queue<Arc<Job>>>,
    arrived: Condvar,
}

impl Compiler {
    pub(crate) fn new(cache_dir: &Path, cache_bytes: u64, runtime: Arc<Runtime>) -> Result<Compiler, Error> {
        helper::check_installed()?;
        let shared = Arc::new(Shared {
            cache: Cache::open(cache_dir, cache_bytes)?,
            compatibility: runtime.compatibility(),
            runtime,
            queue: Mutex::new(Queue::new()),
            arrived: Condvar::new(),
        });
        let compiler = Compiler(shared.clone());
        let thread = std::thread::Builder::new().name("plugin-compiler".into()).spawn(move || shared.serve());
        thread.map_err(|error| Error::Internal(format!("cannot start the plugin compiler: {error}")))?;
        Ok(compiler)
    }

    pub(crate) async fn run(&self, job: Job, priority: Priority) -> Outcome {
        let key = job.key(self.0.compatibility);
        if let Some(artifact) = self.0.cache.recall(&key) {
            return Ok(artifact);
        }
        let shared = self.0.clone();
        let found = tokio::task::spawn_blocking(move || shared.cache.find(&key));
        if let Some(artifact) = found.await.map_err(Fault::internal)? {
            return Ok(artifact);
        }
        let mut outcome = {
            let mut queue = lock(&self.0.queue);
            // The same job may have finished since the first look.
            if let Some(artifact) = self.0.cache.recall(&key) {
                return Ok(artifact);
            }
            queue.join(key, job.is_builtin(), Arc::new(job), priority, Instant::now())?
        };
        self.0.arrived.notify_one();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(Fault::internal("the compiler has stopped")))
    }

    /// A file with no name, on the cache's disk.
    pub(crate) fn scratch_file(&self) -> Result<File, Error> {
        tempfile::tempfile_in(self.0.cache.dir()).map_err(Error::io("create a file in", self.0.cache.dir()))
    }
}

impl Drop for Compiler {
    fn drop(&mut self) {
        lock(&self.0.queue).close();
        self.0.arrived.notify_one();
    }
}

impl Shared {
    fn serve(&self) {
        while let Some(turn) = self.next_turn() {
            let started = Instant::now();
            let attempt = std::panic::AssertUnwindSafe(|| self.attempt(&turn, started));
            let outcome =
                std::panic::catch_unwind(attempt).unwrap_or(Err(Fault::internal("the compiler panicked")));
            let (digest, elapsed) = (&turn.job.code.digest, started.elapsed());
            tracing::debug!(digest, ?elapsed, fault = ?outcome.as_ref().err(), "compiled a plugin");
            match outcome.transpose() {
                Some(outcome) => lock(&self.queue).finish(&turn, outcome, Instant::now()),
                None => lock(&self.queue).requeue(&turn, elapsed),
            }
        }
    }

    fn next_turn(&self) -> Option<Turn<Arc<Job>>> {
        let is_idle = |queue: &mut Queue<_>| !queue.is_closed() && queue.next().is_none();
        self.arrived.wait_while(lock(&self.queue), is_idle).unwrap_or_else(PoisonError::into_inner).next()
    }

    /// `None` if the job gave way to another.
    fn attempt(&self, turn: &Turn<Arc<Job>>, started: Instant) -> Result<Option<Arc<Artifact>>, Fault> {
        let is_contended = || self.runtime.executor.is_contended();
        let niceness = match turn.priority {
            Priority::Background => 10,
            Priority::Awaited if turn.job.is_builtin() => 0,
            Priority::Awaited => 5,
        };
        let threads = if is_contended() {
            1
        } else {
            std::thread::available_parallelism().map_or(1, usize::from).min(8)
        };
        let output = self.cache.new_file().map_err(Fault::internal)?;
        let must_yield = || lock(&self.queue).must_yield(turn, started.elapsed(), is_contended());
        let Some(facts) = child::run(&turn.job, output.path(), niceness, threads, must_yield)? else {
            return Ok(None);
        };
        self.cache.insert(turn.key, output, facts).map(Some).map_err(Fault::internal)
    }
}
