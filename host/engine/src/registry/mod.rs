//! The names that requests may ask for. Looking one up never takes the scheduler's lock.

mod copies;
mod entry;
mod names;
mod sharing;
mod store;

use std::collections::HashSet;
use std::sync::Arc;

use bulkhead_hub::Files;
use parking_lot::Mutex;

pub(crate) use copies::SharedCopies;
pub(crate) use entry::Entry;
pub(crate) use sharing::WriteLock;

use crate::config::Config;
use crate::engine_core::EngineCore;
use crate::error::{Error, ErrorKind, quoted};
use crate::inspect::{Inspector, ModelInfo};
use crate::model_options::ModelOptions;
use names::Names;
use store::{Revision, Store};

const MAX_NAMES_IN_MESSAGE: usize = 50;

pub(crate) struct Registry {
    names: Names,
    configured: Vec<(String, ModelOptions)>,
    store: Option<Store>,
    /// The store's revision that `names` is known to match. It is held while `names` is replaced, so
    /// that a slow reader of the store cannot put back names that a later change has replaced.
    revision: Mutex<Option<Revision>>,
    /// This process's part of the [`WriteLock`].
    writers: Arc<tokio::sync::Mutex<()>>,
    inspector: Inspector,
    core: Arc<EngineCore>,
}

impl Registry {
    pub fn open(config: &Config, inspector: Inspector, core: Arc<EngineCore>) -> Result<Self, Error> {
        let mut seen = HashSet::new();
        for (name, options) in &config.models {
            let in_context =
                |error| Error::new(ErrorKind::Invalid, format!("model {}: {error}", quoted(name)));
            options.validate(name, &config.limits).map_err(in_context)?;
            if !seen.insert(name) {
                return Err(in_context(Error::invalid("name", "is given twice")));
            }
        }
        let names = Names::new(core.clone());
        names.replace(
            config.models.iter().map(|(name, options)| Entry::new(name, options.clone())).collect(),
        )?;
        let configured_names = config.models.iter().map(|(name, _)| name.as_str());
        let registry = Self {
            names,
            configured: config.models.clone(),
            store: config
                .data_dir
                .as_deref()
                .map(|folder| Store::open(folder, configured_names))
                .transpose()?,
            revision: Mutex::default(),
            writers: Arc::default(),
            inspector,
            core,
        };
        registry.store.iter().try_for_each(|store| registry.read_at_start(store))?;
        Ok(registry)
    }

    /// Every entry, with the default first. Like [`get`](Self::get), this checks the data folder for changes.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.refresh();
        self.names.list(usize::MAX)
    }

    /// The entry with this name, or the default entry.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Entry>, Error> {
        self.refresh();
        self.names.get(name).ok_or_else(|| {
            let known: Vec<_> =
                self.names.list(MAX_NAMES_IN_MESSAGE).iter().map(|entry| quoted(&entry.name)).collect();
            let message = match name {
                Some(name) if !known.is_empty() => {
                    format!("there is no model {}; the models are {}", quoted(name), known.join(", "))
                }
                _ => "there are no models; add one first".into(),
            };
            Error::new(ErrorKind::NotFound, message).at("model")
        })
    }

    /// What an entry's files hold, after downloading them if need be. With [`Files::All`], the result's
    /// `weights` is never an error.
    ///
    /// While a model is loaded its files are not looked at, so what happens to them does no harm.
    /// The exception is a tokenizer that was evicted and has changed since: the model is then read afresh.
    pub async fn inspect(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        files: Files,
    ) -> Result<Arc<ModelInfo>, Error> {
        let needs_weights = matches!(files, Files::All);
        if let Some(info) = self.cached_info(entry, needs_weights) {
            return Ok(info);
        }
        let inspecting = entry.inspecting.clone().lock_owned().await;
        let (registry, entry) = (self.clone(), entry.clone());
        // The thread keeps the lock, so a download outlives a caller that leaves and is not begun twice.
        let inspect = move || {
            let _inspecting = inspecting;
            if let Some(info) = registry.cached_info(&entry, needs_weights) {
                return Ok(info);
            }
            let info = Arc::new(registry.inspector.inspect(&entry.options, files)?);
            entry.set_info(info.clone());
            registry.names.note_inspection(&entry)?;
            match &info.weights {
                Err(error) if needs_weights => Err(error.clone()),
                _ => Ok(info),
            }
        };
        tokio::task::spawn_blocking(inspect).await?
    }

    /// What an entry's files hold, if they are on disk and readable. This never waits for a download.
    pub async fn inspect_offline(self: &Arc<Self>, entry: Arc<Entry>) -> Option<Arc<ModelInfo>> {
        let registry = self.clone();
        let inspect = move || {
            if let Some(info) = registry.cached_info(&entry, false) {
                return Some(info);
            }
            let info = Arc::new(registry.inspector.inspect_offline(&entry.options).ok()?);
            // An inspection that is under way, or has just ended, may have found more files.
            if let Ok(_inspecting) = entry.inspecting.try_lock()
                && entry.info().is_none()
            {
                entry.set_info(info.clone());
                registry.names.note_inspection(&entry).ok()?;
            }
            Some(info)
        };
        tokio::task::spawn_blocking(inspect).await.ok()?
    }

    /// The last inspection, if it still holds.
    fn cached_info(&self, entry: &Entry, needs_weights: bool) -> Option<Arc<ModelInfo>> {
        let info = entry.own_info().filter(|info| info.weights.is_ok() || !needs_weights)?;
        let can_serve = info.weights_id().is_some_and(|id| self.core.is_in_memory(id))
            && (self.core.is_in_memory(info.tokenizer_id) || info.is_tokenizer_unchanged());
        (can_serve || info.is_unchanged()).then_some(info)
    }
}
