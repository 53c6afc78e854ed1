//! The engine and the life of its models.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bulkhead_hub::Files;
use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{DeviceId, ResidentId, Share};
use parking_lot::Mutex;

use crate::config::Config;
use crate::devices::Gpu;
use crate::engine_core::{EngineCore, JobGuard, ResourceRequest};
use crate::error::Error;
use crate::inspect::{Inspector, ModelInfo};
use crate::intake::{Intake, Reservation};
use crate::model_options::ModelOptions;
use crate::plugin_registry::PluginRegistry;
use crate::registry::{Entry, Registry, SharedCopies, WriteLock, in_model, validate_configured};
use crate::status::Status;
use crate::team::{Team, share_of};
use crate::tokenizer::LoadedTokenizer;

/// Serves models within one memory budget for each device.
///
/// Clones share one engine, which frees everything when the last of them and the last
/// [`Generation`](crate::Generation) are dropped. Its async methods need a Tokio runtime.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<EngineInner>);

pub(crate) struct EngineInner {
    pub config: Config,
    pub core: Arc<EngineCore>,
    pub registry: Arc<Registry>,
    pub sandbox: Sandbox,
    pub plugins: PluginRegistry,
    pub intake: Intake,
    pub backend: String,
    pub generated_tokens: AtomicU64,
    pub accepted_draft_tokens: AtomicU64,
    pub rejected_draft_tokens: AtomicU64,
    /// The last status that [`Engine::recent_status`] got.
    pub recent_status: Mutex<Arc<Status>>,
    pub refreshing_status: Arc<tokio::sync::Mutex<()>>,
    /// Held while a model's built-in plugins are prepared in the background.
    pub warming: Arc<tokio::sync::Mutex<()>>,
}

impl Engine {
    /// Starts an engine with nothing loaded. [`init`](crate::init) must have been called.
    pub fn new(config: Config) -> Result<Self, Error> {
        config.validate()?;
        let inspector = Inspector::new(&config)?;
        let devices = &inspector.devices;
        let scheduler = config
            .scheduler(devices.cpu_prefill_tokens.clone(), devices.gpus.iter().map(Gpu::scheduler_config))?;
        let intake = Intake::new(scheduler.intake_bytes, config.limits.waiting_requests)?;
        let sandbox = Sandbox::new(config.sandbox()?)?;
        let plugins = PluginRegistry::open(config.data_dir.as_deref(), &sandbox)?;
        let backend = devices.describe();
        let core = EngineCore::start(scheduler, devices.gpus.clone(), &sandbox)?;
        let registry = Registry::open(&config, inspector, core.clone()).inspect_err(|_| core.stop())?;
        Ok(Self(Arc::new(EngineInner {
            config,
            core,
            registry: Arc::new(registry),
            sandbox,
            plugins,
            intake,
            backend,
            generated_tokens: AtomicU64::new(0),
            accepted_draft_tokens: AtomicU64::new(0),
            rejected_draft_tokens: AtomicU64::new(0),
            recent_status: Mutex::default(),
            refreshing_status: Arc::default(),
            warming: Arc::default(),
        })))
    }

    /// Adds a name or replaces its options, and stores that in the data folder.
    ///
    /// The checkpoint is downloaded and checked first, and nothing changes if that fails. The check
    /// loads the tokenizer too, if that evicts no model. The weights are loaded now only if
    /// the model is pinned. A loaded model drains only if its weights have changed.
    pub async fn add_model(&self, name: &str, mut options: ModelOptions) -> Result<(), Error> {
        options.validate(name, &self.0.config.limits)?;
        // The registration may be read from another working directory.
        let sources = options.source.iter_mut().chain(&mut options.adapter);
        for source in sources.filter(|source| Path::new(source).exists()) {
            *source = std::path::absolute(&source).map_err(Error::internal)?.to_string_lossy().into_owned();
        }
        let entry = Entry::new(name, options);
        self.check_plugins(&entry.options)?;
        if entry.options.router.is_none() {
            let model = self.0.registry.inspect(&entry, Files::All).await?;
            self.check_fits(&entry, model.clone()).await?;
            self.check_tokenizer(&model).await?;
        }
        let added = entry.clone();
        self.change_registry(move |engine, lock| {
            engine.check_plugins(&added.options)?;
            engine.0.registry.insert(lock, added)
        })
        .await?;
        if entry.options.pinned { self.load(name).await } else { Ok(()) }
    }

    /// Removes a name. Its running requests finish, and then its memory is freed.
    pub async fn remove_model(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.change_registry(move |engine, lock| engine.0.registry.remove(lock, &name)).await
    }

    /// Replaces [`Config::models`]. Running requests finish, and a loaded model drains only if no name has its
    /// weights any more. Nothing is loaded, not even a model that is now pinned.
    ///
    /// If a name that is served gets other options, its plugins and whatever files are at hand are checked first,
    /// so that a slip cannot break a name that works. Nothing changes if that fails.
    pub async fn set_configured_models(&self, models: Vec<(String, ModelOptions)>) -> Result<(), Error> {
        validate_configured(&models, &self.0.config.limits)?;
        for (name, options) in &models {
            let is_edited = self.0.registry.configured(name).as_ref() != Some(options);
            if is_edited && self.0.registry.get(Some(name)).is_ok() {
                let checked = self.check_without_download(&Entry::new(name, options.clone())).await;
                checked.map_err(|error| in_model(name, &error))?;
            }
        }
        self.change_registry(move |engine, lock| engine.0.registry.set_configured(lock, models)).await
    }

    /// Loads a model ahead of its requests, evicting others as a request would. This is never necessary.
    pub async fn load(&self, name: &str) -> Result<(), Error> {
        let load = async {
            let entry = self.entry_with_weights(name)?;
            let model = self.0.registry.inspect(&entry, Files::All).await?;
            let mut guard = JobGuard::new(&self.0.core);
            guard.acquire(self.resources_to_load(model.clone(), |_| true)?).await?;
            self.warm_builtins(&model, guard.tokenizer());
            Ok(())
        };
        self.0.intake.queue.hold(Share::default(), load).await
    }

    /// Lets a model's running requests finish, and returns when its memory is free. Requests that
    /// come meanwhile wait and load it again.
    ///
    /// For a name with an adapter, the base stays if a name serves it as it is, or if another of its adapters is loaded.
    pub async fn unload(&self, name: &str) -> Result<(), Error> {
        let entry = self.entry_with_weights(name)?;
        if let Some(adapter) = entry.adapter_id() {
            self.0.core.unload(adapter).await?;
        }
        let entries = self.0.registry.entries();
        let copies = SharedCopies::new(&entries);
        let Some(base) = copies.weights_id(&entry) else { return Ok(()) };
        let keeps_base = |other: &Arc<Entry>| {
            let has_adapter_loaded = other.adapter_id().is_some_and(|id| self.0.core.is_in_memory(id));
            (other.options.adapter.is_none() || has_adapter_loaded) && copies.weights_id(other) == Some(base)
        };
        if entry.options.adapter.is_some() && entries.iter().any(keeps_base) {
            return Ok(());
        }
        self.0.core.unload(base).await
    }

    /// The longest prompt and reply together that a model takes. This reads the model's settings if need be,
    /// but loads and downloads nothing. It is `None` for a router, and if the files are absent or damaged.
    pub async fn context_tokens(&self, name: &str) -> Option<usize> {
        let entry = self.entry_with_weights(name).ok()?;
        Some(self.0.registry.inspect_offline(entry).await?.context_tokens)
    }

    /// Charges memory that the caller holds for a request, such as a body that it has read, to the
    /// [intake budget](crate::Limits::intake_bytes). A server does this to stay within the engine's budget.
    ///
    /// This never waits. It fails with [`Overloaded`](crate::ErrorKind::Overloaded) if the budget is full
    /// for now, and with [`TooLarge`](crate::ErrorKind::TooLarge) if `bytes` could never fit.
    pub fn reserve_intake(&self, bytes: usize) -> Result<Reservation, Error> {
        self.reserve_intake_for(None, bytes)
    }

    /// The same for one of a team's requests. The last of the budget is kept for the teams that hold little.
    pub fn reserve_intake_for(&self, team: Option<&Team>, bytes: usize) -> Result<Reservation, Error> {
        self.0.intake.reserve(share_of(team), bytes)
    }

    /// Fails unless the plugins that a team names exist, and are of the right kinds.
    pub fn check_team(&self, team: &Team) -> Result<(), Error> {
        team.plugins().try_for_each(|(call, kind)| self.resolve(&call.name, kind).map(drop))
    }

    /// The part of the [intake budget](crate::Limits::intake_bytes) that the engine leaves unused, for the
    /// caller's own buffers of requests and replies that are in transit.
    pub fn transfer_budget_bytes(&self) -> usize {
        self.0.intake.transfer_bytes
    }

    fn entry_with_weights(&self, name: &str) -> Result<Arc<Entry>, Error> {
        let entry = self.0.registry.get(Some(name))?;
        match entry.options.router {
            Some(_) => {
                Err(Error::invalid("model", "names a router, which has no weights; name one of its models"))
            }
            None => Ok(entry),
        }
    }

    /// Fails unless a new entry's model fits the budget. A pinned model must also fit beside the other
    /// pinned models, apart from the one that it replaces.
    async fn check_fits(&self, entry: &Entry, model: Arc<ModelInfo>) -> Result<(), Error> {
        let mut others = self.0.registry.entries();
        others.retain(|other| entry.options.pinned && other.options.pinned && other.name != entry.name);
        // A model that was pinned through another replica is not in this ledger until it is loaded.
        for other in &others {
            _ = self.load(&other.name).await;
        }
        let others: Vec<_> = others.iter().filter_map(|other| other.weights_id()).collect();
        let include_pinned = |id| others.contains(&id);
        self.0
            .core
            .available_bytes_beside(&self.resources_to_load(model, include_pinned)?, include_pinned)
            .map(drop)
    }

    /// Checks an entry as far as that takes no download of a model's weights, which could last for hours.
    async fn check_without_download(&self, entry: &Arc<Entry>) -> Result<(), Error> {
        self.check_plugins(&entry.options)?;
        let Some(source) = &entry.options.source else { return Ok(()) };
        let files = if Path::new(source).exists() { Files::All } else { Files::Tokenizer };
        self.0.registry.inspect(entry, files).await.map(drop)
    }

    /// Only loading a tokenizer shows that all of it is sound. That is not worth evicting a model for, so
    /// without spare memory a fault in it is left for the model's first request to find.
    async fn check_tokenizer(&self, model: &Arc<ModelInfo>) -> Result<(), Error> {
        let spare_bytes = self.0.core.snapshot()?.scheduler.spare_bytes[DeviceId::HOST];
        if LoadedTokenizer::bytes(&model.manifest) > spare_bytes {
            return Ok(());
        }
        self.0.intake.queue.hold(Share::default(), JobGuard::new(&self.0.core).acquire_tokenizer(model)).await
    }

    /// The model's device is chosen with regard to the pinned models for which `include_pinned` is true.
    fn resources_to_load(
        &self,
        model: Arc<ModelInfo>,
        include_pinned: impl Fn(ResidentId) -> bool,
    ) -> Result<ResourceRequest, Error> {
        let placement = self.0.core.place_beside(model.weights.clone()?, 0, include_pinned)?;
        Ok(ResourceRequest { model: Some(placement), tokenizer: Some(model), ..ResourceRequest::default() })
    }

    /// Runs a change to the registry to its end, even if the caller leaves.
    async fn change_registry(
        &self,
        change: impl FnOnce(&Self, &WriteLock) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let (lock, engine) = (self.0.registry.lock_for_writing().await?, self.clone());
        tokio::task::spawn_blocking(move || change(&engine, &lock)).await?
    }
}

impl Drop for EngineInner {
    fn drop(&mut self) {
        self.core.stop();
    }
}
