//! A name, and what is known of its files.

use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_scheduler::Key;

use super::{Inspected, ModelOptions};

/// A name with one set of options. A request keeps the entry that it started with.
pub(crate) struct Entry {
    pub name: String,
    /// Shared, since they may be large and every status lists them.
    pub options: Arc<ModelOptions>,
    sight: Mutex<Sight>,
    pub(super) inspecting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
pub(super) enum Sight {
    Unseen,
    /// Under the name's earlier options. It keeps a loaded copy from being drained as nameless,
    /// but no request is served from it.
    Inherited(Arc<Inspected>),
    Own(Arc<Inspected>),
}

impl Entry {
    pub fn new(name: &str, options: ModelOptions) -> Arc<Self> {
        let sight = Mutex::new(Sight::Unseen);
        Arc::new(Self { name: name.into(), options: Arc::new(options), sight, inspecting: Arc::default() })
    }

    /// The same name with options that another replica gave it.
    pub(super) fn successor(&self, options: ModelOptions) -> Arc<Self> {
        let weights =
            |of: &ModelOptions| (of.source.clone(), of.revision.clone(), of.device, of.dtype, of.quantize);
        let successor = Self::new(&self.name, options);
        if let Some(inspected) =
            self.inspected().filter(|_| weights(&self.options) == weights(&successor.options))
        {
            *successor.sight() = Sight::Inherited(inspected);
        }
        successor
    }

    /// What was last seen of its files.
    pub fn inspected(&self) -> Option<Arc<Inspected>> {
        match &*self.sight() {
            Sight::Unseen => None,
            Sight::Inherited(inspected) | Sight::Own(inspected) => Some(inspected.clone()),
        }
    }

    pub fn weights_key(&self) -> Option<Key> {
        self.inspected()?.weights_key()
    }

    pub(super) fn sight(&self) -> MutexGuard<'_, Sight> {
        crate::lock(&self.sight)
    }
}
