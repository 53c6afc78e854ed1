//! The plugins that requests may name: the built-ins, and the uploads in the data folder.

mod record;
mod reference;
mod store;
mod trial;
mod upgrade;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use bulkhead_sandbox::{
    BUILTIN_PREFIX, Kind, Plugin, PluginLimits, Sandbox, check_config, is_reserved_name, released_digests,
    unique_name,
};
use tokio::task::spawn_blocking;

use self::reference::{check_name, split, unknown_version};
pub(crate) use self::store::{Change, Registered};
use self::store::{Decision, Proposal, Store};
pub(crate) use self::upgrade::OnInitFailure;
use crate::error::{Error, ErrorKind, quoted};

const MAX_NAMES_IN_MESSAGE: usize = 20;

#[derive(Clone)]
pub(crate) struct PluginRegistry {
    sandbox: Sandbox,
    store: Arc<Store>,
}

impl PluginRegistry {
    /// Without a data folder, uploads last as long as the registry.
    pub fn open(data_dir: Option<&Path>, sandbox: &Sandbox) -> Result<Self, Error> {
        let store = Store::open(data_dir.map(|dir| dir.join("plugins")), sandbox.limits().clone())?;
        Ok(Self { sandbox: sandbox.clone(), store: Arc::new(store) })
    }

    /// Finds `NAME`, `NAME@sha256:DIGEST` or `builtin:NAME`. For a name that is not reserved, the first two
    /// read the data folder.
    pub fn get(&self, reference: &str) -> Result<Registered, Error> {
        let (name, digest) = split(reference)?;
        self.find(name, digest)?.ok_or_else(|| self.unknown_name(name))
    }

    /// Like [`get`](Self::get), for a plugin that must be of one kind. An error lists those that are,
    /// apart from the uploads for which `is_listed` is false.
    pub fn get_of_kind(
        &self,
        reference: &str,
        kind: Kind,
        is_listed: impl Fn(&str) -> bool,
    ) -> Result<Plugin, Error> {
        let (name, digest) = split(reference)?;
        let (error_kind, problem) = match self.find(name, digest)? {
            Some(Registered { plugin, .. }) if plugin.kind() == kind => return Ok(plugin),
            Some(Registered { plugin, .. }) => {
                (ErrorKind::Invalid, format!("plugin {} is a {}, not a {kind}", quoted(name), plugin.kind()))
            }
            None => (ErrorKind::NotFound, format!("there is no plugin `{name:.80}`")),
        };
        let builtins = self.sandbox.builtins().iter().filter(|plugin| plugin.kind() == kind);
        let uploads = self.store.names_of_kind(kind).filter(|name| is_listed(name));
        let mut names = builtins.map(|plugin| plugin.name().to_owned()).chain(uploads);
        let listed = names.by_ref().take(MAX_NAMES_IN_MESSAGE).collect::<Vec<_>>().join(", ");
        let rest = if names.next().is_some() { " and others" } else { "" };
        Err(Error::new(error_kind, format!("{problem}; the {kind}s are {listed}{rest}")))
    }

    fn find(&self, name: &str, digest: Option<&str>) -> Result<Option<Registered>, Error> {
        let builtin = self.sandbox.builtin(name).map(builtin);
        let is_pinned_to =
            |found: &Registered| found.versions.iter().any(|version| Some(&**version) == digest);
        // An upload wins over a built-in of its name, but must not break a pin on the built-in's digest.
        if !is_only_builtin(name)
            && !builtin.as_ref().is_some_and(is_pinned_to)
            && let Some(upload) = self.store.get(name, digest)?
        {
            return Ok(Some(upload));
        }
        match (builtin, digest) {
            (Some(found), Some(digest)) if !is_pinned_to(&found) => {
                Err(unknown_version(name, digest, found.plugin.digest()))
            }
            (found, _) => Ok(found),
        }
    }

    /// The built-ins, and then the current version of each upload in order of name.
    pub fn list(&self) -> Result<Vec<Registered>, Error> {
        let all: Vec<_> = self.sandbox.builtins().iter().map(builtin).chain(self.store.list()?).collect();
        // Another replica may have deleted a plugin, and this is where that is noticed.
        let names: HashSet<_> = all.iter().map(|registered| unique_name(&registered.plugin)).collect();
        self.sandbox.retain_totals(|name| names.contains(name));
        Ok(all)
    }

    /// Checks that a file is a plugin, and returns the change that would store it. Nothing is stored yet.
    pub async fn check_upload(
        &self,
        name: &str,
        file: &Path,
        limits: PluginLimits,
        config_json: Option<String>,
    ) -> Result<Change, Error> {
        self.check_writable(name)?;
        self.sandbox.limits().check(limits)?;
        config_json.iter().try_for_each(|json| check_config(name, json).map(drop))?;
        Ok(Change::Upload { code: Box::new(self.sandbox.open(name, file).await?), limits, config_json })
    }

    async fn propose(&self, name: &str, change: Change) -> Result<Proposal, Error> {
        self.check_writable(name)?;
        let (this, name) = (self.clone(), name.to_owned());
        spawn_blocking(move || {
            // Another writer may delete a file after the record has been read, so a failure is retried.
            let attempt = || this.store.propose(&name, &change);
            attempt().or_else(|_| attempt())?.ok_or_else(|| this.unknown_upload(&name))
        })
        .await?
    }

    async fn commit(&self, proposal: Proposal, decision: Decision) -> Result<Option<Registered>, Error> {
        let store = self.store.clone();
        spawn_blocking(move || store.commit(proposal, decision)).await?
    }

    /// Deletes a name with all its versions, or one old version.
    pub async fn remove(&self, reference: &str) -> Result<(), Error> {
        let (name, digest) = split(reference)?;
        self.check_writable(name)?;
        let (this, name, digest) = (self.clone(), name.to_owned(), digest.map(str::to_owned));
        spawn_blocking(move || {
            this.store.remove(&name, digest.as_deref())?.ok_or_else(|| this.unknown_upload(&name))?;
            if digest.is_none() {
                this.sandbox.retain_totals(|other| other != name);
            }
            Ok(())
        })
        .await?
    }

    fn check_writable(&self, name: &str) -> Result<(), Error> {
        if is_only_builtin(name) { Err(self.unknown_upload(name)) } else { check_name(name) }
    }

    fn unknown_upload(&self, name: &str) -> Error {
        if self.sandbox.builtin(name).is_none() {
            return self.unknown_name(name);
        }
        let message = format!("plugin `{name}` is built in and cannot be changed; use another name");
        Error::new(ErrorKind::Invalid, message)
    }

    fn unknown_name(&self, name: &str) -> Error {
        let builtins = self.sandbox.builtins().iter().map(Plugin::name).collect::<Vec<_>>().join(", ");
        let message = format!("there is no plugin `{name:.80}`; upload it, or use one of {builtins}");
        Error::new(ErrorKind::NotFound, message)
    }
}

/// Whether no upload can have this name.
fn is_only_builtin(name: &str) -> bool {
    is_reserved_name(name) || name.starts_with(BUILTIN_PREFIX)
}

/// The digests of earlier releases name the current build, so that an upgrade breaks no pinned request
/// or stored model option.
fn builtin(plugin: &Plugin) -> Registered {
    let earlier = released_digests(plugin.name()).filter(|&digest| digest != plugin.digest());
    Registered {
        plugin: plugin.clone(),
        versions: earlier.map(str::to_owned).chain([plugin.digest().to_owned()]).collect(),
        previous: None,
        pending: None,
    }
}
