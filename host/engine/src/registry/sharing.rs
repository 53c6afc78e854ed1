//! Keeps the names in step with the data folder, which other replicas change too.
//!
//! Nothing watches the folder. Each lookup reads the folder's revision, and reads the records again if
//! that has changed.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::Registry;
use super::entry::Entry;
use super::store::{self, Contents, Record, Store};
use crate::error::{Error, ErrorKind};
use crate::model_options::ModelOptions;
use crate::process::may_stall;
use crate::shared_folder::Writer;

const MAX_MODELS: usize = 4096;

/// The right to add or remove a model, or to remove a plugin. One caller has it at a time, among all
/// the replicas, because a model's options may name a plugin and each change checks the other kind.
pub(crate) struct WriteLock {
    /// `None` without a data folder.
    pub(super) writer: Option<Writer>,
    _in_this_process: OwnedMutexGuard<()>,
}

impl Registry {
    /// Waits for the lock, and for the names to be as its last holder left them.
    pub async fn lock_for_writing(self: &Arc<Self>) -> Result<WriteLock, Error> {
        let (_in_this_process, registry) = (self.writers.clone().lock_owned().await, self.clone());
        let lock = move || {
            let writer = registry.store.as_ref().map(Store::writer).transpose()?;
            registry.catch_up(|_| false)?;
            Ok(WriteLock { writer, _in_this_process })
        };
        tokio::task::spawn_blocking(lock).await?
    }

    /// Stores an entry, and then serves it. This blocks.
    pub fn insert(&self, lock: &WriteLock, entry: Arc<Entry>) -> Result<(), Error> {
        if self.names.get(&entry.name).is_none() && self.names.len() >= MAX_MODELS {
            let message = format!("there are {MAX_MODELS} models; remove one first");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if let (Some(store), Some(writer)) = (&self.store, &lock.writer) {
            let rank = store.contents()?.rank(&entry.name);
            store::write(
                writer,
                &Record::new(&entry.name, &entry.options, self.configured(&entry.name).as_ref(), rank),
            )?;
        }
        // A lookup may have made an entry from the new record already. This one has been inspected, so it
        // takes that entry's place.
        self.edit(|entries| match entries.iter_mut().find(|other| other.name == entry.name) {
            Some(other) => *other = entry,
            None => entries.push(entry),
        })
    }

    /// This blocks.
    pub fn remove(&self, lock: &WriteLock, name: &str) -> Result<(), Error> {
        self.get(Some(name))?;
        if let Some(writer) = &lock.writer {
            store::remove(writer, name, self.configured(name).is_some())?;
        }
        self.edit(|entries| entries.retain(|entry| entry.name != name))
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<Arc<Entry>>)) -> Result<(), Error> {
        let _revision = self.revision.lock();
        let mut entries = self.names.list();
        edit(&mut entries);
        self.names.replace(entries)
    }

    /// If the folder cannot be read, the names stay as they were, so that serving goes on.
    pub(super) fn refresh(&self) {
        if let Err(error) = may_stall(|| self.catch_up(Store::is_being_written)) {
            tracing::warn!("other replicas' changes are not seen: {error}");
        }
    }

    /// Reads the records if the revision is new. This does not wait for a writer. While one is at work,
    /// the records may be half changed, so the revision is not noted and the next call reads them again.
    fn catch_up(&self, is_being_written: fn(&Store) -> bool) -> Result<(), Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let stored_revision = store.revision()?;
        let mut revision = self.revision.lock();
        if revision.as_ref() == Some(&stored_revision) {
            return Ok(());
        }
        let is_complete = !is_being_written(store);
        self.apply_records(store.contents()?)?;
        *revision = is_complete.then_some(stored_revision);
        Ok(())
    }

    /// Reads the folder for the first time, and logs where it disagrees with the configuration.
    pub(super) fn read_at_start(&self, store: &Store) -> Result<(), Error> {
        let contents = store.contents()?;
        for Record { name: model, overrides, .. } in &contents.records {
            match self.configured(model) {
                None => {}
                options if options == *overrides => {
                    tracing::info!(model, "a stored registration overrides the configuration");
                }
                Some(_) => tracing::warn!(model, "the configuration overrides a stored registration"),
            }
        }
        self.apply_records(contents)
    }

    /// The configured names come first.
    pub(super) fn apply_records(&self, contents: Contents) -> Result<(), Error> {
        let mut names = self.configured.lock().clone();
        names.retain(|(name, _)| !contents.is_removed(name));
        let configured = names.len();
        for record in contents.records {
            match names[..configured].iter_mut().find(|(name, _)| *name == record.name) {
                None => names.push((record.name, record.options)),
                Some((_, options)) if Some(&*options) == record.overrides.as_ref() => {
                    *options = record.options
                }
                Some(_) => {}
            }
        }
        self.names.replace(names.into_iter().map(|(name, options)| self.entry_with(&name, options)).collect())
    }

    /// An entry whose options have not changed is kept.
    pub(super) fn entry_with(&self, name: &str, options: ModelOptions) -> Arc<Entry> {
        match self.names.get(name) {
            Some(entry) if *entry.options == options => entry,
            Some(entry) => entry.with_options(options),
            None => Entry::new(name, options),
        }
    }

    pub fn configured(&self, name: &str) -> Option<ModelOptions> {
        self.configured.lock().iter().find(|(other, _)| other == name).map(|(_, options)| options.clone())
    }
}
