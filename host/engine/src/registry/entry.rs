//! A name, and what is known of its files.

use std::sync::Arc;

use bulkhead_scheduler::ResidentId;
use parking_lot::Mutex;

use crate::inspect::ModelInfo;
use crate::model_options::ModelOptions;

/// A name with one set of options. A request keeps the entry that it started with.
pub(crate) struct Entry {
    pub name: String,
    /// Shared, since they may be large and every status lists them.
    pub options: Arc<ModelOptions>,
    inspection: Mutex<Inspection>,
    /// Held while the entry's files are downloaded and inspected.
    pub(super) inspecting: Arc<tokio::sync::Mutex<()>>,
}

enum Inspection {
    None,
    /// Made under the name's earlier options. It keeps a loaded copy from being unloaded for having no
    /// name, but no request is served from it.
    Inherited(Arc<ModelInfo>),
    Own(Arc<ModelInfo>),
}

impl Entry {
    pub fn new(name: &str, options: ModelOptions) -> Arc<Self> {
        let inspection = Mutex::new(Inspection::None);
        Arc::new(Self {
            name: name.into(),
            options: Arc::new(options),
            inspection,
            inspecting: Arc::default(),
        })
    }

    /// The same name with the options that another replica or a reload gave it.
    pub(super) fn with_options(&self, options: ModelOptions) -> Arc<Self> {
        let entry = Self::new(&self.name, options);
        if let Some(info) = self.info().filter(|_| self.options.weights() == entry.options.weights()) {
            *entry.inspection.lock() = Inspection::Inherited(info);
        }
        entry
    }

    /// What was last seen of its files.
    pub fn info(&self) -> Option<Arc<ModelInfo>> {
        match &*self.inspection.lock() {
            Inspection::None => None,
            Inspection::Inherited(info) | Inspection::Own(info) => Some(info.clone()),
        }
    }

    /// The same, but only if it was seen under this entry's own options.
    pub(super) fn own_info(&self) -> Option<Arc<ModelInfo>> {
        if let Inspection::Own(info) = &*self.inspection.lock() { Some(info.clone()) } else { None }
    }

    /// Logs the inspection's warnings too, except those that an earlier inspection gave.
    pub(super) fn set_info(&self, info: Arc<ModelInfo>) {
        let earlier = self.own_info();
        let logged = earlier.as_ref().map_or(&[][..], |earlier| &earlier.generation.warnings);
        for warning in info.generation.warnings.iter().filter(|warning| !logged.contains(warning)) {
            tracing::warn!(model = self.name, "{warning}");
        }
        *self.inspection.lock() = Inspection::Own(info);
    }

    pub fn weights_id(&self) -> Option<ResidentId> {
        self.info()?.weights_id()
    }

    pub fn adapter_id(&self) -> Option<ResidentId> {
        Some(self.info()?.adapter()?.id)
    }
}
