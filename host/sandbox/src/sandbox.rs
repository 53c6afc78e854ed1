//! The entry point, which joins the store, the compiler and the runtime.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::compile::{Compiler, Job, Priority};
use crate::digest::digest_of_stream;
use crate::error::Fault;
use crate::plugin::{Code, Source};
use crate::runtime::Runtime;
use crate::totals::Accounts;
use crate::{Cause, Error, Init, Kind, Limits, Plugin, Prepared, Totals, blocking, builtins, lock};

/// Where a [`Sandbox`] keeps its files, and what it allows.
#[derive(Clone, Debug)]
pub struct Config {
    /// Compiled plugins are kept in its `plugins` folder, which no other user may write to.
    pub cache_dir: PathBuf,
    /// The operator's limits.
    pub limits: Limits,
}

/// Stores, compiles and runs plugins. Clones share everything.
#[derive(Clone)]
pub struct Sandbox(Arc<Parts>);

struct Parts {
    limits: Limits,
    builtins: Vec<Plugin>,
    compiler: Compiler,
    runtime: Arc<Runtime>,
    accounts: Accounts,
}

impl Sandbox {
    /// Opens the folders and starts the threads. Nothing is compiled yet.
    pub fn new(config: Config) -> Result<Sandbox, Error> {
        let Config { cache_dir, limits } = config;
        let runtime = Runtime::new()
            .map_err(|error| Error::Internal(format!("cannot start the sandbox: {error:#}")))?;
        let runtime = Arc::new(runtime);
        Ok(Sandbox(Arc::new(Parts {
            builtins: builtins::all(&limits),
            compiler: Compiler::new(&cache_dir.join("plugins"), limits.cache_bytes, runtime.clone())?,
            runtime,
            accounts: Accounts::default(),
            limits,
        })))
    }

    /// Says whether forward passes want the CPU. Slow calls are throttled only while they do.
    pub fn set_contended(&self, contended: bool) {
        self.0.runtime.executor.set_contended(contended);
    }

    /// How many instances are alive.
    pub fn instances(&self) -> usize {
        self.0.runtime.instances()
    }

    /// What each plugin that has been wanted has cost. This reads no file and waits for no call.
    pub fn totals(&self) -> BTreeMap<String, Totals> {
        self.0.accounts.totals()
    }

    /// Forgets the totals of the names for which `exists` returns false.
    pub fn retain_totals(&self, exists: impl FnMut(&str) -> bool) {
        self.0.accounts.retain(exists);
    }

    /// The operator's limits.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The plugins that ship with the server.
    pub fn builtins(&self) -> &[Plugin] {
        &self.0.builtins
    }

    /// Copies a `.wasm` file, and has the compiler check that it is a plugin.
    pub async fn open(&self, name: &str, file: &Path) -> Result<Plugin, Error> {
        let (code, kind) = self.check(name, file).await?;
        Ok(Plugin::new(name, kind, code, "{}", self.0.limits.clone()))
    }

    /// Finds or makes the snapshot of a plugin after `init`.
    ///
    /// Concurrent calls share one job, which outlives them. A failure is remembered for a minute.
    pub async fn prepare(&self, plugin: &Plugin, init: Init) -> Result<Prepared, Error> {
        self.prepare_at(Priority::Awaited, plugin, init).await
    }

    /// Prepares a plugin when nothing else wants the compiler or the CPU. Returns when that is done.
    pub async fn prepare_in_background(&self, plugin: &Plugin, init: Init) {
        if let Err(error) = self.prepare_at(Priority::Background, plugin, init).await {
            tracing::debug!(%error, "could not prepare a plugin in advance");
        }
    }

    async fn prepare_at(&self, priority: Priority, plugin: &Plugin, init: Init) -> Result<Prepared, Error> {
        let (name, kind, wanted) = (plugin.name(), plugin.kind(), init.kind());
        if kind != wanted {
            return Err(Error::Invalid(format!("plugin `{name}` is a {kind}; name a {wanted} here")));
        }
        let job = Job::snapshot(plugin, init.clone());
        let account = self.0.accounts.open(name);
        let artifact = self.0.compiler.run(job, priority).await.map_err(|fault| {
            if matches!(fault, Fault::Failed(_)) {
                lock(&account).count_failure(Cause::Init);
            }
            fault.blame(name)
        })?;
        Ok(Prepared::new(self.0.runtime.clone(), plugin.clone(), artifact, account, &init))
    }

    async fn check(&self, name: &str, file: &Path) -> Result<(Arc<Code>, Kind), Error> {
        let (file, max_bytes) = (file.to_owned(), self.0.limits.upload_bytes);
        let staging = self.0.compiler.scratch_file()?;
        let code = Arc::new(blocking(move || stage(&file, staging, max_bytes)).await?);
        match self.0.compiler.run(Job::check(code.clone(), self.0.limits.clone()), Priority::Awaited).await {
            Ok(artifact) => Ok((code, artifact.facts.kind)),
            Err(Fault::Failed(cause)) => Err(Fault::Invalid(cause).blame(name)),
            Err(fault) => Err(fault.blame(name)),
        }
    }

    /// The built-in plugin with this name.
    pub fn builtin(&self, name: &str) -> Option<&Plugin> {
        self.0.builtins.iter().find(|plugin| plugin.name == name)
    }
}

/// Takes a private copy, so that the bytes that are checked are the bytes that are kept.
fn stage(path: &Path, mut staging: File, max_bytes: u64) -> Result<Code, Error> {
    let unreadable = |error: io::Error| Error::Invalid(format!("cannot read {}: {error}", path.display()));
    let mut file = File::open(path).map_err(unreadable)?.take(max_bytes.saturating_add(1));
    if io::copy(&mut file, &mut staging).map_err(unreadable)? > max_bytes {
        return Err(Error::TooLarge(format!(
            "the plugin is over the limit of {max_bytes} bytes; build it in release mode and strip it"
        )));
    }
    let digest =
        staging.rewind().and_then(|()| digest_of_stream(&staging)).map_err(Error::io("copy", path))?;
    Ok(Code { digest, source: Source::File(staging) })
}
