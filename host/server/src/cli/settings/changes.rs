//! Which settings a reload finds changed.

use std::collections::{BTreeMap, BTreeSet};

use super::Settings;

/// The names of those of the given fields in which two values differ.
macro_rules! differing {
    ($new:ident, $old:ident: $($field:ident)*) => {
        [$((stringify!($field), $new.$field != $old.$field)),*]
            .into_iter()
            .filter_map(|(name, differs)| differs.then(|| name.to_owned()))
    };
}

impl Settings {
    /// The keys that differ from `old`, of those that a reload applies.
    pub fn reloadable_changes(&self, old: &Self) -> Vec<String> {
        differing!(self, old: api_key admin_key plugin_key allow_origin allow_host insecure shutdown_wait model)
            .chain(differing_tables("models", &self.models, &old.models))
            .chain(differing_tables("teams", &self.teams, &old.teams))
            .collect()
    }

    /// The keys that differ from `old`, of those that are read only at the start.
    pub fn changes_that_need_restart(&self, old: &Self) -> Vec<String> {
        let (limits, old_limits) = (self.limits.by_key(), old.limits.by_key());
        differing!(self, old: host port data_dir cache_dir memory plugin_memory device gpu_memory backend)
            .chain(differing!(self, old: quantize speculation threads max_input_tokens max_total_tokens))
            .chain(differing!(self, old: max_batch_size max_loaded_models swap_wait))
            .chain(differing_tables("limits", &limits, &old_limits))
            .collect()
    }
}

/// `PARENT.NAME` for each entry that was added, changed or removed.
fn differing_tables<T: PartialEq>(
    parent: &str,
    new: &BTreeMap<String, T>,
    old: &BTreeMap<String, T>,
) -> Vec<String> {
    let names: BTreeSet<_> = new.keys().chain(old.keys()).collect();
    names
        .into_iter()
        .filter(|&name| new.get(name) != old.get(name))
        .map(move |name| format!("{parent}.{name}"))
        .collect()
}
