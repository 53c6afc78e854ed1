//! Turns Wasm into machine code and snapshots, in a child process.
//!
//! Cranelift can be made to take gigabytes and minutes, and `init` is a plugin's own code. A
//! child process can be limited in both memory and time, and gives all its memory back when it exits.
//!
//! `parent` and `child` are the two ends of `protocol`. `inspect` and `snapshot` run only in the child.

mod cache;
mod child;
mod inspect;
mod job;
mod parent;
mod protocol;
mod queue;
mod snapshot;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

pub(crate) use self::cache::Artifact;
use self::cache::Cache;
pub use self::child::run_compiler_if_asked;
pub(crate) use self::job::Job;
pub(crate) use self::queue::Priority;
use self::queue::{Attempt, JobQueue, JobResult};
use crate::error::{Error, Fault};
use crate::runtime::WasmRuntime;

const MAX_COMPILE_THREADS: usize = 8;

/// Runs jobs one at a time, and caches their results.
pub(crate) struct Compiler(Arc<Shared>);

struct Shared {
    cache: Cache,
    runtime: Arc<WasmRuntime>,
    compatibility_hash: u64,
    queue: Mutex<JobQueue<Arc<Job>>>,
    job_arrived: Condvar,
}

impl Compiler {
    pub(crate) fn new(
        cache_dir: &Path,
        cache_bytes: u64,
        runtime: Arc<WasmRuntime>,
    ) -> Result<Compiler, Error> {
        child::check_installed()?;
        let shared = Arc::new(Shared {
            cache: Cache::open(cache_dir, cache_bytes)?,
            compatibility_hash: runtime.compatibility_hash(),
            runtime,
            queue: Mutex::new(JobQueue::new()),
            job_arrived: Condvar::new(),
        });
        let compiler = Compiler(shared.clone());
        let thread =
            std::thread::Builder::new().name("plugin-compiler".into()).spawn(move || shared.run_jobs());
        thread.map_err(|error| Error::Internal(format!("cannot start the plugin compiler: {error}")))?;
        Ok(compiler)
    }

    pub(crate) async fn run(&self, job: Job, priority: Priority) -> JobResult {
        let key = job.key(self.0.compatibility_hash);
        if let Some(artifact) = self.0.cache.get_open(&key) {
            return Ok(artifact);
        }
        let job = Arc::new(job);
        let found = tokio::task::spawn_blocking({
            let (shared, job) = (self.0.clone(), job.clone());
            move || shared.cache.get_from_disk(&key, |metadata| job.could_yield(metadata))
        });
        if let Some(artifact) = found.await.map_err(Fault::internal)? {
            return Ok(artifact);
        }
        let mut result = {
            let mut queue = self.0.queue.lock();
            // The same job may have finished since the cache was first checked.
            if let Some(artifact) = self.0.cache.get_open(&key) {
                return Ok(artifact);
            }
            queue.join(key, job.code.is_builtin(), job, priority, Instant::now())?
        };
        self.0.job_arrived.notify_one();
        let result = result.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Fault::internal("the compiler has stopped")))
    }

    /// An anonymous temporary file on the cache's disk.
    pub(crate) fn scratch_file(&self) -> Result<File, Error> {
        tempfile::tempfile_in(self.0.cache.dir()).map_err(Error::io("create a file in", self.0.cache.dir()))
    }
}

impl Drop for Compiler {
    fn drop(&mut self) {
        self.0.queue.lock().close();
        self.0.job_arrived.notify_one();
    }
}

impl Shared {
    fn run_jobs(&self) {
        while let Some(attempt) = self.next_attempt() {
            let started = Instant::now();
            let run = std::panic::AssertUnwindSafe(|| self.run_attempt(&attempt, started));
            let result =
                std::panic::catch_unwind(run).unwrap_or(Err(Fault::internal("the compiler panicked")));
            let (digest, elapsed) = (attempt.job.code.digest(), started.elapsed());
            tracing::debug!(digest, ?elapsed, fault = ?result.as_ref().err(), "compiled a plugin");
            match result.transpose() {
                Some(result) => self.queue.lock().finish(&attempt, result, Instant::now()),
                None => self.queue.lock().requeue(&attempt, elapsed),
            }
        }
    }

    fn next_attempt(&self) -> Option<Attempt<Arc<Job>>> {
        let mut queue = self.queue.lock();
        self.job_arrived.wait_while(&mut queue, |queue| !queue.is_closed() && queue.next().is_none());
        queue.next()
    }

    /// Returns `None` if the attempt was preempted.
    fn run_attempt(
        &self,
        attempt: &Attempt<Arc<Job>>,
        started: Instant,
    ) -> Result<Option<Arc<Artifact>>, Fault> {
        let threads = if self.runtime.executor.is_contended() {
            1
        } else {
            std::thread::available_parallelism().map_or(1, usize::from).min(MAX_COMPILE_THREADS)
        };
        let niceness = attempt.priority.niceness();
        let output = self.cache.new_file().map_err(Fault::internal)?;
        let should_preempt = || self.queue.lock().should_preempt(attempt, started.elapsed());
        let Some(metadata) = parent::run(&attempt.job, output.path(), niceness, threads, should_preempt)?
        else {
            return Ok(None);
        };
        self.cache.insert(attempt.key, output, metadata).map(Some).map_err(Fault::internal)
    }
}
