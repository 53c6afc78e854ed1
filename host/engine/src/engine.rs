//! The engine and the life of its models.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bulkhead_hub::Files;
use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::Key;

use crate::driver::{Demand, Driver, Recipe};
use crate::intake::{Intake, Reservation};
use crate::plugin_registry::PluginRegistry;
use crate::registry::{Entry, Inspected, Registry, Turn};
use crate::status::Recent;
use crate::{Config, Error, ModelOptions};

/// Serves models within one memory budget for each device.
///
/// Clones share one engine, which frees everything when the last of them and the last
/// [`Generation`](crate::Generation) are dropped. Its async methods need a Tokio runtime.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub config: Config,
    pub driver: Arc<Driver>,
    pub registry: Arc<Registry>,
    pub sandbox: Sandbox,
    pub plugins: PluginRegistry,
    pub intake: Intake,
    pub backend: String,
    pub generated_tokens: AtomicU64,
    pub recent: Recent,
    /// Held while a model's built-in plugins are prepared in the background.
    pub warming: Arc<tokio::sync::Mutex<()>>,
}

impl Engine {
    /// Starts an engine with nothing loaded. [`init`](crate::init) must have been called.
    pub fn new(config: Config) -> Result<Self, Error> {
        config.validate()?;
        let inspector = config.inspector()?;
        let scheduler = config.scheduler(&inspector.devices)?;
        let intake = Intake::new(scheduler.reserved_bytes, config.limits.waiting_requests)?;
        let sandbox = Sandbox::new(config.sandbox()?)?;
        let plugins = PluginRegistry::open(config.data_dir.as_deref(), &sandbox)?;
        let backend = inspector.devices.describe();
        let driver = Driver::start(scheduler, inspector.devices.gpus.clone(), &sandbox)?;
        let registry = Registry::open(&config, inspector, driver.clone()).inspect_err(|_| driver.stop())?;
        Ok(Self(Arc::new(Parts {
            config,
            driver,
            registry: Arc::new(registry),
            sandbox,
            plugins,
            intake,
            backend,
            generated_tokens: AtomicU64::new(0),
            recent: Recent::default(),
            warming: Arc::default(),
        })))
    }

    /// Adds a name or replaces its options, and stores that in the data folder.
    ///
    /// The checkpoint is downloaded and checked first, and nothing changes if that fails. It is
    /// loaded now only if it is pinned. A loaded model drains only if its weights have changed.
    pub async fn add_model(&self, name: &str, mut options: ModelOptions) -> Result<(), Error> {
        options.validate(name, &self.0.config.limits)?;
        // The registration may be read from another working directory.
        if let Some(source) = options.source.as_mut().filter(|source| Path::new(source).exists()) {
            *source = std::path::absolute(&source).map_err(Error::internal)?.to_string_lossy().into_owned();
        }
        let entry = Entry::new(name, options);
        self.check_plugins(&entry.options)?;
        if entry.options.router.is_none() {
            let model = self.0.registry.inspect(&entry, Files::All).await?;
            // Only a pinned model must fit beside the others now, and not beside what it replaces.
            let mut beside = self.0.registry.entries();
            beside.retain(|other| entry.options.pinned && other.options.pinned && other.name != name);
            // One that was pinned through another replica holds no room here until it is loaded.
            for other in &beside {
                _ = self.load(&other.name).await;
            }
            let beside: Vec<_> = beside.iter().filter_map(|other| other.weights_key()).collect();
            let stay = |key| beside.contains(&key);
            self.0.driver.room_beside(&self.demand_to_load(model, stay)?, stay)?;
        }
        let added = entry.clone();
        self.manage(move |engine, turn| {
            engine.check_plugins(&added.options)?;
            engine.0.registry.insert(turn, added)
        })
        .await?;
        if entry.options.pinned { self.load(name).await } else { Ok(()) }
    }

    /// Removes a name. Its running requests finish, and then its memory is freed.
    pub async fn remove_model(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.manage(move |engine, turn| engine.0.registry.remove(turn, &name)).await
    }

    /// Loads a model ahead of its requests, making room as a request would. There is never a need to.
    pub async fn load(&self, name: &str) -> Result<(), Error> {
        let _place = self.0.intake.enter()?;
        let entry = self.with_weights(name)?;
        let model = self.0.registry.inspect(&entry, Files::All).await?;
        let claim = self.0.driver.claim(self.demand_to_load(model, |_| true)?).await?;
        self.warm_builtins(&entry, claim.lexicon());
        Ok(())
    }

    /// Lets a model's running requests finish, and returns when its memory is free. Requests that
    /// come meanwhile wait and load it again.
    pub async fn unload(&self, name: &str) -> Result<(), Error> {
        match self.with_weights(name)?.weights_key() {
            Some(key) => self.0.driver.unload(key).await,
            None => Ok(()),
        }
    }

    /// Charges memory that the caller holds for a request, such as a body that it has read, to the
    /// [intake budget](crate::Limits::intake_bytes). A server does this to stay within the engine's budget.
    ///
    /// This never waits. It fails with [`Overloaded`](crate::ErrorKind::Overloaded) if the budget is full
    /// for now, and with [`TooLarge`](crate::ErrorKind::TooLarge) if `bytes` could never fit.
    pub fn reserve_intake(&self, bytes: usize) -> Result<Reservation, Error> {
        self.0.intake.reserve(bytes)
    }

    /// The part of the [intake budget](crate::Limits::intake_bytes) that the engine leaves unused, for the
    /// caller's own buffers of requests and replies that are in transit.
    pub fn transfer_budget_bytes(&self) -> usize {
        self.0.intake.transfer_bytes
    }

    fn with_weights(&self, name: &str) -> Result<Arc<Entry>, Error> {
        let entry = self.0.registry.get(Some(name))?;
        match entry.options.router {
            Some(_) => {
                Err(Error::invalid("model", "names a router, which has no weights; name one of its models"))
            }
            None => Ok(entry),
        }
    }

    /// The model's device is chosen with regard to the pinned models that `stay`.
    fn demand_to_load(&self, model: Arc<Inspected>, stay: impl Fn(Key) -> bool) -> Result<Demand, Error> {
        let placement = self.0.driver.place_beside(model.weights.clone()?, 0, stay)?;
        let residents = vec![Recipe::Model(placement), Recipe::Tokenizer(model)];
        Ok(Demand { arrival: self.0.driver.now(), residents, ..Demand::default() })
    }

    /// Runs a change to the registry to its end, even if the caller leaves.
    async fn manage(
        &self,
        change: impl FnOnce(&Self, &Turn) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let (turn, engine) = (self.0.registry.turn().await?, self.clone());
        tokio::task::spawn_blocking(move || change(&engine, &turn)).await?
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.driver.stop();
    }
}
