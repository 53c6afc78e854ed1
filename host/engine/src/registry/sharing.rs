//! Keeps the names in step with the data folder, which other replicas change too.
//!
//! Nothing watches the folder. Each lookup reads its revision, and the records if that is new.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard};

use tokio::sync::OwnedMutexGuard;

use super::store::{self, Contents, Record, Revision, Store};
use super::{Entry, Registry};
use crate::process::may_stall;
use crate::shared_folder::Writer;
use crate::{Error, ErrorKind, ModelOptions};

const MAX_MODELS: usize = 4096;

/// The right to add or remove a model, or to remove a plugin, since each checks the other. One
/// caller has it at a time, among all the replicas.
pub(crate) struct Turn {
    writer: Option<Writer>,
    _here: OwnedMutexGuard<()>,
}

impl Registry {
    /// Waits for the turn, and for the names to be as its last holder left them.
    pub async fn turn(self: &Arc<Self>) -> Result<Turn, Error> {
        let (here, registry) = (self.turns.clone().lock_owned().await, self.clone());
        let take = move || {
            let writer = registry.store.as_ref().map(Store::writer).transpose()?;
            registry.catch_up(|_| false)?;
            Ok(Turn { writer, _here: here })
        };
        tokio::task::spawn_blocking(take).await?
    }

    /// Stores an entry, then serves it. Blocks.
    pub fn insert(&self, turn: &Turn, entry: Arc<Entry>) -> Result<(), Error> {
        let position = |entries: &[Arc<Entry>]| entries.iter().position(|other| other.name == entry.name);
        let known = self.known();
        if position(&known).is_none() && known.len() >= MAX_MODELS {
            let message = format!("there are {MAX_MODELS} models; remove one first");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if let (Some(store), Some(writer)) = (&self.store, &turn.writer) {
            let rank = store.contents()?.rank(&entry.name);
            store::write(
                writer,
                &Record::new(&entry.name, &entry.options, self.configured(&entry.name), rank),
            )?;
        }
        // This entry has been inspected, so it replaces one that a lookup made from the record.
        let _seen = self.seen();
        self.change(|entries| match position(entries) {
            Some(index) => entries[index] = entry.clone(),
            None => entries.push(entry.clone()),
        })
    }

    /// Blocks.
    pub fn remove(&self, turn: &Turn, name: &str) -> Result<(), Error> {
        self.get(Some(name))?;
        if let Some(writer) = &turn.writer {
            store::remove(writer, name, self.configured(name).is_some())?;
        }
        let _seen = self.seen();
        self.change(|entries| entries.retain(|entry| entry.name != name))
    }

    /// A folder that cannot be read leaves the names as they were, so that serving goes on.
    pub(super) fn refresh(&self) {
        if let Err(error) = may_stall(|| self.catch_up(Store::is_being_written)) {
            tracing::warn!("other replicas' changes are not seen: {error}");
        }
    }

    /// Does not wait for a writer. While one is at work, each call reads the records again.
    fn catch_up(&self, is_changing: fn(&Store) -> bool) -> Result<(), Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let revision = store.revision()?;
        let mut seen = self.seen();
        if seen.as_ref() == Some(&revision) {
            return Ok(());
        }
        let is_final = !is_changing(store);
        self.adopt(store.contents()?)?;
        *seen = is_final.then_some(revision);
        Ok(())
    }

    /// Reads the folder for the first time, and says where it disagrees with the configuration.
    pub(super) fn begin(&self, store: &Store) -> Result<(), Error> {
        let contents = store.contents()?;
        for Record { name: model, overrides, .. } in &contents.records {
            match self.configured(model) {
                None => {}
                options if options == overrides.as_ref() => {
                    tracing::info!(model, "a stored registration overrides the configuration");
                }
                Some(_) => tracing::warn!(model, "the configuration overrides a stored registration"),
            }
        }
        self.adopt(contents)
    }

    /// The configured names come first. An entry whose options are the same is kept.
    fn adopt(&self, contents: Contents) -> Result<(), Error> {
        let mut names = self.configured.clone();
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
        self.change(|entries| {
            let old: HashMap<_, _> = entries.drain(..).map(|entry| (entry.name.clone(), entry)).collect();
            entries.extend(names.into_iter().map(|(name, options)| match old.get(&name) {
                Some(entry) if *entry.options == options => entry.clone(),
                Some(entry) => entry.successor(options),
                None => Entry::new(&name, options),
            }));
        })
    }

    fn configured(&self, name: &str) -> Option<&ModelOptions> {
        self.configured.iter().find(|(other, _)| other == name).map(|(_, options)| options)
    }

    /// Also keeps a slow reader from putting back names that a later change has replaced.
    fn seen(&self) -> MutexGuard<'_, Option<Revision>> {
        crate::lock(&self.seen)
    }
}
