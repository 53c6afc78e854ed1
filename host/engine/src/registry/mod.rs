//! The names that requests may ask for. Looking one up never takes the scheduler's lock.

mod copies;
mod entry;
mod names;
mod reload;
mod sharing;
mod store;

use std::sync::Arc;

use bulkhead_hub::Files;
use parking_lot::Mutex;

pub(crate) use copies::SharedCopies;
pub(crate) use entry::Entry;
pub(crate) use reload::{in_model, validate_configured};
pub(crate) use sharing::WriteLock;

use crate::config::Config;
use crate::engine_core::EngineCore;
use crate::error::{Error, ErrorKind, quoted};
use crate::inspect::{Inspector, ModelInfo};
use crate::model_options::ModelOptions;
use crate::team::Team;
use names::Names;
use store::{Revision, Store};

const MAX_NAMES_IN_MESSAGE: usize = 50;

pub(crate) struct Registry {
    names: Names,
    configured: Mutex<Vec<(String, ModelOptions)>>,
    store: Option<Store>,
    /// The store's revision that `names` is known to match. It is held while `names` is replaced, so
    /// that a slow reader of the store cannot put back names that a later change has replaced.
    revision: Mutex<Option<Revision>>,
    /// This process's part of the [`WriteLock`].
    writers: Arc<tokio::sync::Mutex<()>>,
    pub inspector: Inspector,
    core: Arc<EngineCore>,
}

impl Registry {
    pub fn open(config: &Config, inspector: Inspector, core: Arc<EngineCore>) -> Result<Self, Error> {
        validate_configured(&config.models, &config.limits)?;
        let names = Names::new(core.clone());
        names.replace(
            config.models.iter().map(|(name, options)| Entry::new(name, options.clone())).collect(),
        )?;
        let configured_names = config.models.iter().map(|(name, _)| name.as_str());
        let registry = Self {
            names,
            configured: Mutex::new(config.models.clone()),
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
        self.names.list()
    }

    /// The entry with this name, or the default entry.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Entry>, Error> {
        self.get_for(None, name)
    }

    /// The same among the names that a team may use. The team learns nothing of the others, not even whether
    /// they exist.
    pub fn get_for(&self, team: Option<&Team>, name: Option<&str>) -> Result<Arc<Entry>, Error> {
        self.refresh();
        let is_allowed = |name: &str| team.is_none_or(|team| team.may_use(name));
        let allowed = |limit| self.names.list_matching(limit, is_allowed);
        let entry = match name {
            Some(name) => self.names.get(name).filter(|_| is_allowed(name)),
            None => allowed(1).pop(),
        };
        entry.ok_or_else(|| {
            let known: Vec<_> =
                allowed(MAX_NAMES_IN_MESSAGE).iter().map(|entry| quoted(&entry.name)).collect();
            let (kind, message) = match (team, name) {
                (Some(team), _) if known.is_empty() && team.models.is_some() => {
                    (ErrorKind::Rejected, format!("team {} may use none of the models", quoted(&team.name)))
                }
                (Some(team), Some(name)) if !is_allowed(name) => {
                    let (team, name, known) = (quoted(&team.name), quoted(name), known.join(", "));
                    (ErrorKind::Rejected, format!("team {team} may not use {name}; its models are {known}"))
                }
                (_, Some(name)) if !known.is_empty() => {
                    let (name, known) = (quoted(name), known.join(", "));
                    (ErrorKind::NotFound, format!("there is no model {name}; the models are {known}"))
                }
                _ => (ErrorKind::NotFound, "there are no models; add one first".into()),
            };
            Error::new(kind, message).at("model")
        })
    }

    /// What an entry's files hold, after downloading them if need be. With [`Files::All`], the result's
    /// `weights` is never an error.
    ///
    /// While a model is loaded its files are not looked at, so what happens to them does no harm.
    /// The exception is a tokenizer or an adapter that was evicted and has changed since: the model is then
    /// read afresh.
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
        let has_adapter = info
            .adapter()
            .is_none_or(|adapter| self.core.is_in_memory(adapter.id) || adapter.checkpoint.is_unchanged());
        (has_adapter && (can_serve || info.is_unchanged())).then_some(info)
    }
}
