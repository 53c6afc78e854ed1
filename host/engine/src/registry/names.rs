//! The entries by name, and the eviction policies that follow from them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bulkhead_scheduler::{EvictionPolicy, ResidentId};
use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};

use super::entry::Entry;
use crate::engine_core::EngineCore;
use crate::error::Error;

pub(super) struct Names {
    by_name: DashMap<String, Arc<Entry>>,
    /// The same entries in the order of their registration. The first is the default.
    in_order: RwLock<Vec<Arc<Entry>>>,
    /// Held throughout a change, so that the core hears of changes in order. Lookups never take it.
    policies: Mutex<Policies>,
    core: Arc<EngineCore>,
}

/// What each name wants for its weights, its adapter and its tokenizer. Several names may share each.
#[derive(Default)]
struct Policies {
    by_name: HashMap<String, Vec<(ResidentId, EvictionPolicy)>>,
    /// How many names want each policy for a resident.
    by_resident: HashMap<ResidentId, BTreeMap<EvictionPolicy, usize>>,
    /// The residents whose policy the core has not been told since it may have changed.
    changed: BTreeSet<ResidentId>,
}

impl Names {
    pub fn new(core: Arc<EngineCore>) -> Self {
        Self { by_name: DashMap::new(), in_order: RwLock::default(), policies: Mutex::default(), core }
    }

    pub fn get(&self, name: &str) -> Option<Arc<Entry>> {
        self.by_name.get(name).map(|entry| entry.clone())
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    /// Every entry, with the default first.
    pub fn list(&self) -> Vec<Arc<Entry>> {
        self.in_order.read().clone()
    }

    /// The first `limit` of the entries whose names are wanted.
    pub fn list_matching(&self, limit: usize, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<Entry>> {
        self.in_order.read().iter().filter(|entry| is_wanted(&entry.name)).take(limit).cloned().collect()
    }

    /// Makes `entries` the whole list. A lookup meanwhile finds a name that stays, in its old or its new form.
    pub fn replace(&self, entries: Vec<Arc<Entry>>) -> Result<(), Error> {
        let mut policies = self.policies.lock();
        for entry in &entries {
            let old = self.by_name.insert(entry.name.clone(), entry.clone());
            if !old.is_some_and(|old| Arc::ptr_eq(&old, entry)) {
                policies.set(&entry.name, Some(entry));
            }
        }
        let names: BTreeSet<_> = entries.iter().map(|entry| &entry.name).collect();
        for removed in self.list().iter().filter(|old| !names.contains(&old.name)) {
            self.by_name.remove(&removed.name);
            policies.set(&removed.name, None);
        }
        *self.in_order.write() = entries;
        policies.publish(&self.core)
    }

    /// Takes note of what an entry's files have turned out to hold, unless the entry has been replaced
    /// or was never registered.
    pub fn note_inspection(&self, entry: &Arc<Entry>) -> Result<(), Error> {
        let mut policies = self.policies.lock();
        if self.get(&entry.name).is_some_and(|current| Arc::ptr_eq(&current, entry)) {
            policies.set(&entry.name, Some(entry));
        }
        policies.publish(&self.core)
    }
}

impl Policies {
    fn set(&mut self, name: &str, entry: Option<&Entry>) {
        for (id, policy) in self.by_name.remove(name).unwrap_or_default() {
            let counts = self.by_resident.entry(id).or_default();
            counts.entry(policy).and_modify(|count| *count -= 1);
            counts.retain(|_, count| *count > 0);
            self.changed.insert(id);
        }
        let Some((options, info)) = entry.and_then(|entry| Some((&entry.options, entry.info()?))) else {
            return;
        };
        let for_weights = EvictionPolicy { pinned: options.pinned, idle_timeout: options.idle_timeout };
        let mut wanted = vec![(info.tokenizer_id, EvictionPolicy::default())];
        wanted.extend(info.weights_id().map(|id| (id, for_weights)));
        let for_adapter = EvictionPolicy { pinned: false, ..for_weights };
        wanted.extend(info.adapter().map(|adapter| (adapter.id, for_adapter)));
        for &(id, policy) in &wanted {
            *self.by_resident.entry(id).or_default().entry(policy).or_default() += 1;
            self.changed.insert(id);
        }
        self.by_name.insert(name.to_owned(), wanted);
    }

    fn publish(&mut self, core: &Arc<EngineCore>) -> Result<(), Error> {
        while let Some(id) = self.changed.pop_first() {
            // A copy that names share stays for as long as any of them wants it to.
            let policy = self.by_resident[&id].keys().copied().reduce(|a, b| EvictionPolicy {
                pinned: a.pinned || b.pinned,
                idle_timeout: a.idle_timeout.zip(b.idle_timeout).map(|(a, b)| a.max(b)),
            });
            if policy.is_none() {
                self.by_resident.remove(&id);
            }
            core.set_policy(id, policy)?;
        }
        Ok(())
    }
}
