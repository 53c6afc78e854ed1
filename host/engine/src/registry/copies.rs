//! Which names share one copy of their weights.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_scheduler::ResidentId;

use super::entry::Entry;
use crate::inspect::ModelInfo;
use crate::model_options::WeightsOptions;

/// An index over a list of entries.
///
/// A name's files are not inspected until the name is first used. Until then, the name is taken to share
/// the weights of any inspected name that has the same [`WeightsOptions`].
pub(crate) struct SharedCopies<'a> {
    inspected: HashMap<WeightsOptions<'a>, Arc<ModelInfo>>,
    first_names: HashMap<ResidentId, &'a str>,
}

impl<'a> SharedCopies<'a> {
    pub fn new(entries: &'a [Arc<Entry>]) -> Self {
        let inspected = entries.iter().filter_map(|entry| {
            Some((entry.options.weights(), entry.info().filter(|info| info.weights.is_ok())?))
        });
        let mut copies = Self { inspected: inspected.collect(), first_names: HashMap::new() };
        for entry in entries {
            if let Some(id) = copies.weights_id(entry) {
                copies.first_names.entry(id).or_insert(&entry.name);
            }
        }
        copies
    }

    /// What is known of an entry's files, from its own inspection or from that of another name.
    pub fn info(&self, entry: &Entry) -> Option<Arc<ModelInfo>> {
        match entry.info() {
            Some(own) if own.weights.is_ok() => Some(own),
            own => self.inspected.get(&entry.options.weights()).cloned().or(own),
        }
    }

    pub fn weights_id(&self, entry: &Entry) -> Option<ResidentId> {
        self.info(entry)?.weights_id()
    }

    /// The first of the names that have these weights.
    pub fn first_name(&self, id: ResidentId) -> Option<&'a str> {
        self.first_names.get(&id).copied()
    }
}
