//! The names that requests may ask for.

mod entry;
mod inspect;
mod options;
mod sharing;
mod store;
mod weights;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use bulkhead_hub::Files;
use bulkhead_scheduler::{Key, Policy, Residency};
use entry::Sight;
use store::{Revision, Store};

use crate::driver::Driver;
use crate::error::quoted;
use crate::{Config, Error, ErrorKind};

pub(crate) use entry::Entry;
pub(crate) use inspect::{Inspected, Inspector};
pub use options::{DType, ModelOptions, Quantize};
pub(crate) use sharing::Turn;
pub(crate) use weights::{Candidate, Weights};

const MAX_NAMES_IN_MESSAGE: usize = 50;

pub(crate) struct Registry {
    /// The first is the default.
    entries: RwLock<Vec<Arc<Entry>>>,
    configured: Vec<(String, ModelOptions)>,
    store: Option<Store>,
    /// The store's revision that `entries` is known to match.
    seen: Mutex<Option<Revision>>,
    turns: Arc<tokio::sync::Mutex<()>>,
    inspector: Inspector,
    driver: Arc<Driver>,
}

impl Registry {
    pub fn open(config: &Config, inspector: Inspector, driver: Arc<Driver>) -> Result<Self, Error> {
        let mut entries: Vec<Arc<Entry>> = Vec::new();
        for (name, options) in &config.models {
            let in_context =
                |error| Error::new(ErrorKind::Invalid, format!("model {}: {error}", quoted(name)));
            options.validate(name, &config.limits).map_err(in_context)?;
            if entries.iter().any(|entry| entry.name == *name) {
                return Err(in_context(Error::invalid("name", "is given twice")));
            }
            entries.push(Entry::new(name, options.clone()));
        }
        let names = config.models.iter().map(|(name, _)| name.as_str());
        let registry = Self {
            entries: RwLock::new(entries),
            configured: config.models.clone(),
            store: config.data_dir.as_deref().map(|folder| Store::open(folder, names)).transpose()?,
            seen: Mutex::default(),
            turns: Arc::default(),
            inspector,
            driver,
        };
        registry.store.iter().try_for_each(|store| registry.begin(store))?;
        Ok(registry)
    }

    /// Reads the data folder and may call the driver, as [`get`](Self::get) does.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.refresh();
        self.known()
    }

    /// The entries as of the last lookup, for a caller that must not wait for a disk.
    pub fn known(&self) -> Vec<Arc<Entry>> {
        self.read().clone()
    }

    /// The entry with this name, or the default one.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Entry>, Error> {
        self.refresh();
        let entries = self.read();
        entries.iter().find(|entry| name.is_none_or(|name| entry.name == name)).cloned().ok_or_else(|| {
            let known: Vec<_> =
                entries.iter().take(MAX_NAMES_IN_MESSAGE).map(|entry| quoted(&entry.name)).collect();
            let message = match name {
                Some(name) if !known.is_empty() => {
                    format!("there is no model {}; the models are {}", quoted(name), known.join(", "))
                }
                _ => "there are no models; add one first".into(),
            };
            Error::new(ErrorKind::NotFound, message).at("model")
        })
    }

    /// What an entry's files hold. With [`Files::All`], its `weights` are there and sound.
    ///
    /// While a model is loaded its files are not looked at, so what happens to them does no harm.
    pub async fn inspect(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        files: Files,
    ) -> Result<Arc<Inspected>, Error> {
        let needs_weights = matches!(files, Files::All);
        if let Some(inspected) = self.current(entry, needs_weights) {
            return Ok(inspected);
        }
        let turn = entry.inspecting.clone().lock_owned().await;
        let (registry, entry) = (self.clone(), entry.clone());
        // The thread keeps the turn, so a download outlives a caller that leaves and is not begun twice.
        let inspect = move || {
            let _turn = turn;
            if let Some(inspected) = registry.current(&entry, needs_weights) {
                return Ok(inspected);
            }
            let inspected = Arc::new(registry.inspector.inspect(&entry.options, files)?);
            *entry.sight() = Sight::Own(inspected.clone());
            registry.change(|_| ())?;
            match &inspected.weights {
                Err(error) if needs_weights => Err(error.clone()),
                _ => Ok(inspected),
            }
        };
        tokio::task::spawn_blocking(inspect).await?
    }

    fn current(&self, entry: &Entry, needs_weights: bool) -> Option<Arc<Inspected>> {
        let Sight::Own(inspected) = entry.sight().clone() else { return None };
        if needs_weights && inspected.weights.is_err() {
            return None;
        }
        let is_resident =
            |key| self.driver.read(|state| state.scheduler.residency(key) != Residency::Unloaded);
        let resident = inspected.weights_key().is_some_and(|key| is_resident(key).unwrap_or(false));
        (resident || inspected.is_unchanged()).then_some(inspected)
    }

    /// Changes the entries and tells the driver, under one lock so that it hears of changes in order.
    fn change(&self, change: impl FnOnce(&mut Vec<Arc<Entry>>)) -> Result<(), Error> {
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut entries);
        let mut policies = BTreeMap::<Key, Policy>::new();
        for (key, options) in entries.iter().filter_map(|entry| Some((entry.weights_key()?, &entry.options)))
        {
            // A copy that names share stays for as long as any of them wants it.
            let policy =
                policies.entry(key).or_insert(Policy { pinned: false, idle_timeout: options.idle_timeout });
            policy.pinned |= options.pinned;
            policy.idle_timeout = policy.idle_timeout.zip(options.idle_timeout).map(|(a, b)| a.max(b));
        }
        self.driver.set_models(policies)
    }

    fn read(&self) -> RwLockReadGuard<'_, Vec<Arc<Entry>>> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }
}
