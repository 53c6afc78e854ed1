//! The entry point, which joins the store, the compiler and the runtime.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::compile::{Compiler, Job, Priority};
use crate::digest::{digest_of_stream, hex_part};
use crate::error::Fault;
use crate::plugin::{Code, Source, checked_config};
use crate::runtime::Runtime;
use crate::store::{self, Store};
use crate::totals::Accounts;
use crate::{
    Cause, Error, Init, Kind, Limits, Plugin, PluginLimits, Prepared, Totals, blocking, builtins, lock,
};

/// Where a [`Sandbox`] keeps its files, and what it allows.
#[derive(Clone, Debug)]
pub struct Config {
    /// Uploads are kept in its `plugins` folder. Without one they last as long as the sandbox.
    pub data_dir: Option<PathBuf>,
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
    store: Store,
    compiler: Compiler,
    runtime: Arc<Runtime>,
    accounts: Accounts,
}

impl Sandbox {
    /// Opens the folders and starts the threads. Nothing is compiled yet.
    pub fn new(config: Config) -> Result<Sandbox, Error> {
        let Config { data_dir, cache_dir, limits } = config;
        let runtime = Runtime::new()
            .map_err(|error| Error::Internal(format!("cannot start the sandbox: {error:#}")))?;
        let runtime = Arc::new(runtime);
        Ok(Sandbox(Arc::new(Parts {
            builtins: builtins::all(&limits),
            compiler: Compiler::new(&cache_dir.join("plugins"), limits.cache_bytes, runtime.clone())?,
            store: Store::open(data_dir.map(|dir| dir.join("plugins")), limits.clone())?,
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

    /// Finds `NAME` or `NAME@sha256:DIGEST`.
    pub fn resolve(&self, reference: &str) -> Result<Plugin, Error> {
        let (name, digest) = split(reference)?;
        match (self.builtin(name), digest) {
            (Some(plugin), Some(digest)) if digest != plugin.digest() => {
                Err(store::unknown_version(name, digest, plugin.digest()))
            }
            (Some(plugin), _) => Ok(plugin.clone()),
            (None, _) => self.0.store.get(name, digest)?.ok_or_else(|| self.unknown(name)),
        }
    }

    /// The built-ins, then the current version of each upload by name.
    pub fn list(&self) -> Result<Vec<Plugin>, Error> {
        let plugins = [self.0.builtins.clone(), self.0.store.list()?].concat();
        // Another server that shares the folder may have deleted some.
        let names: HashSet<_> = plugins.iter().map(Plugin::name).collect();
        self.0.accounts.retain(|name| names.contains(name));
        Ok(plugins)
    }

    /// Checks a file and makes it the current version of `name`. The name keeps its config.
    pub async fn upload(&self, name: &str, file: &Path, limits: PluginLimits) -> Result<Plugin, Error> {
        self.check_writable(name)?;
        self.0.limits.permit(limits)?;
        let (code, kind) = self.check(name, file).await?;
        let (this, name) = (self.clone(), name.to_owned());
        blocking(move || this.0.store.put(&name, kind, &code, limits)).await
    }

    /// Checks a file as [`upload`](Self::upload) does, without storing it.
    pub async fn open(&self, file: &Path) -> Result<Plugin, Error> {
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let (code, kind) = self.check(&name, file).await?;
        let versions = [code.digest.clone()].into();
        Ok(Plugin { name, kind, code, config_json: "{}".into(), versions, limits: self.0.limits.clone() })
    }

    /// Sets the config of every version of `name`. The plugin first sees it when it is prepared.
    pub async fn configure(&self, name: &str, config_json: &str) -> Result<Plugin, Error> {
        self.check_writable(name)?;
        let config_json = checked_config(name, config_json)?.to_owned();
        let (this, name) = (self.clone(), name.to_owned());
        blocking(move || this.0.store.configure(&name, config_json)?.ok_or_else(|| this.unknown(&name))).await
    }

    /// Deletes a name with all its versions, or one old version.
    pub async fn remove(&self, reference: &str) -> Result<(), Error> {
        let (name, digest) = split(reference)?;
        self.check_writable(name)?;
        let (this, name, digest) = (self.clone(), name.to_owned(), digest.map(str::to_owned));
        blocking(move || {
            this.0.store.remove(&name, digest.as_deref())?.ok_or_else(|| this.unknown(&name))?;
            this.0.accounts.retain(|other| other != name || digest.is_some());
            Ok(())
        })
        .await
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

    fn check_writable(&self, name: &str) -> Result<(), Error> {
        match self.builtin(name) {
            Some(_) => Err(Error::Invalid(format!(
                "plugin `{name}` is built in and cannot be changed; use another name"
            ))),
            None => store::check_name(name),
        }
    }

    fn unknown(&self, name: &str) -> Error {
        let builtins: Vec<_> = self.0.builtins.iter().map(Plugin::name).collect();
        Error::Unknown(format!(
            "there is no plugin `{name:.80}`; upload it, or use one of {}",
            builtins.join(", ")
        ))
    }
}

fn split(reference: &str) -> Result<(&str, Option<&str>), Error> {
    match reference.split_once('@') {
        None => Ok((reference, None)),
        Some((name, digest)) if hex_part(digest).is_some() => Ok((name, Some(digest))),
        Some(_) => Err(Error::Invalid(format!(
            "`{reference:.160}` does not name a plugin; write NAME, or NAME@sha256: and 64 lowercase hex digits"
        ))),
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
