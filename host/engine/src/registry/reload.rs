//! Replaces the configured names while the engine runs.

use std::collections::{HashMap, HashSet};

use super::entry::Entry;
use super::{Registry, WriteLock, store};
use crate::error::{Error, ErrorKind, quoted};
use crate::limits::Limits;
use crate::model_options::ModelOptions;

pub(crate) fn validate_configured(models: &[(String, ModelOptions)], limits: &Limits) -> Result<(), Error> {
    let mut seen = HashSet::new();
    for (name, options) in models {
        options.validate(name, limits).map_err(|error| in_model(name, &error))?;
        if !seen.insert(name) {
            return Err(in_model(name, &Error::invalid("name", "is given twice")));
        }
    }
    Ok(())
}

/// Says which of several configured models an error is about.
pub(crate) fn in_model(name: &str, error: &Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("model {}: ", quoted(name))).and_error(error)
}

impl Registry {
    /// What was done to a configured name through [`insert`](Self::insert) or [`remove`](Self::remove) stands,
    /// unless `models` defines that name differently than before. This blocks.
    pub fn set_configured(&self, lock: &WriteLock, models: Vec<(String, ModelOptions)>) -> Result<(), Error> {
        let _revision = self.revision.lock();
        let previous: HashMap<_, _> = self.configured.lock().iter().cloned().collect();
        let is_edited = |name: &String, options| previous.get(name) != Some(options);

        if let Some((store, writer)) = self.store.as_ref().zip(lock.writer.as_ref()) {
            let before = store.contents()?;
            for (name, options) in &models {
                if before.is_removed(name) && is_edited(name, options) {
                    store::restore(writer, name)?;
                }
            }
            let contents = store.contents()?;
            *self.configured.lock() = models;
            return self.apply_records(contents);
        }
        let mut entries: Vec<_> = models
            .iter()
            .filter_map(|(name, options)| match is_edited(name, options) {
                true => Some(self.entry_with(name, options.clone())),
                false => self.names.get(name),
            })
            .collect();
        let names: HashSet<_> = models.iter().map(|(name, _)| name).collect();
        let was_added =
            |entry: &Entry| !names.contains(&entry.name) && previous.get(&entry.name) != Some(&entry.options);
        entries.extend(self.names.list().into_iter().filter(|entry| was_added(entry)));
        *self.configured.lock() = models;
        self.names.replace(entries)
    }
}
