//! Uploading, configuring and removing plugins, and getting them ready for a model.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use bulkhead_sandbox::{
    BUILTIN_PREFIX, FailureCause, Init, Kind, Plugin, Sandbox, Tokenizer, Totals, is_reserved_name,
    unique_name,
};
use bulkhead_scheduler::Share;
use serde::Serialize;
use serde_json::Value;

use crate::engine::Engine;
use crate::error::{Error, ErrorKind, quoted};
use crate::inspect::ModelInfo;
use crate::model_options::ModelOptions;
use crate::plugin_registry::{Change, OnInitFailure, Registered};
use crate::process::may_stall;
use crate::reply::format::default_parser;
use crate::request::PluginCall;
use crate::team::{Team, may_learn_of_plugin};
use crate::tokenizer::LoadedTokenizer;

/// A stored or built-in plugin.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PluginInfo {
    /// The name that requests use.
    pub name: String,
    /// What the plugin does.
    pub kind: PluginKind,
    /// `sha256:` and the digest of its bytes.
    pub digest: String,
    /// Whether it ships with Bulkhead.
    pub builtin: bool,
    /// Every digest that may follow `NAME@`.
    pub versions: Vec<String>,
    /// The digest that rolling back returns to. It is the current one if only the config or limits differ.
    pub previous: Option<String>,
    /// The digest of code that waits for a config before it becomes current.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<String>,
    /// The config that is passed to the plugin's `init`.
    pub config: Value,
    /// The limits in force.
    pub limits: PluginLimits,
    /// What the plugin has used since the engine started.
    pub totals: PluginTotals,
}

/// What all versions of a plugin have cost since the start, in failed and cancelled requests too.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PluginTotals {
    /// How many instances were created.
    pub instances: u64,
    /// The CPU time of all those instances.
    pub cpu_ms: f64,
    /// The most memory that any one instance had.
    pub peak_bytes: u64,
    /// How often the plugin failed, by cause: `init`, `time`, `memory`, `trap`, `error` or `output`.
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, u64>))]
    pub failures: BTreeMap<&'static str, u64>,
    /// Whether the plugin ships with Bulkhead.
    #[serde(skip)]
    pub builtin: bool,
}

/// What a plugin does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum PluginKind {
    /// Decides which tokens may come next.
    Filter,
    /// Turns a conversation into a prompt.
    Template,
    /// Chooses the model for a request.
    Router,
    /// Turns the output into content, reasoning and tool calls, or changes those.
    Parser,
    /// Reshapes the distribution that each token is drawn from.
    Sampler,
}

/// One plugin's limits, up to the engine's [`Limits`](crate::Limits), which are also the defaults.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PluginLimits {
    /// An instance's memory beyond its snapshot. All of it is reserved for each request.
    #[serde(rename = "memory")]
    pub memory_bytes: Option<u64>,
    /// CPU time of `start`, `plan`, `render` or `route`.
    pub start_ms: Option<u64>,
    /// CPU time of one `step`, `feed` or `finish`.
    pub step_ms: Option<u64>,
}

/// A change that makes another version of a plugin current. See [`Engine::change_plugin`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum PluginChange<'a> {
    /// New code, and perhaps a config that becomes current together with it.
    Upload {
        /// The Wasm.
        file: &'a Path,
        /// The new version's limits.
        limits: PluginLimits,
        /// With `None` the name keeps its config, and code for a name that is new is stored untried.
        config: Option<&'a Value>,
    },
    /// New code from a caller that can only send the config afterwards. Code that fails with the name's config
    /// becomes [`pending`](PluginInfo::pending), and the old version serves until the next config.
    UploadBeforeConfig {
        /// The Wasm.
        file: &'a Path,
        /// The new version's limits.
        limits: PluginLimits,
    },
    /// Another config for the plugin's `init`. Other digests of the name keep their configs.
    Configure(&'a Value),
    /// Returns to the code, config and limits that the name had before its last change. Fails with
    /// [`Conflict`](ErrorKind::Conflict) if there is no earlier version.
    RollBack,
}

impl Engine {
    /// Checks the Wasm in `file` and makes it the current version of `name`, which keeps its config.
    /// This is short for a [`change_plugin`](Self::change_plugin).
    pub async fn add_plugin(
        &self,
        name: &str,
        file: &Path,
        limits: PluginLimits,
    ) -> Result<PluginInfo, Error> {
        self.change_plugin(name, PluginChange::Upload { file, limits, config: None }, None).await
    }

    /// Sets the config for a plugin's `init`. This is short for a [`change_plugin`](Self::change_plugin).
    pub async fn configure_plugin(&self, name: &str, config: &Value) -> Result<PluginInfo, Error> {
        self.change_plugin(name, PluginChange::Configure(config), None).await
    }

    /// Makes another version of `name` current. Running requests finish on the old version.
    ///
    /// The new version's `init` is first tried with the default model, or with that of the `team` that makes
    /// the change. If that fails, so does this, with [`Invalid`](ErrorKind::Invalid), and nothing changes.
    pub async fn change_plugin(
        &self,
        name: &str,
        change: PluginChange<'_>,
        team: Option<&Team>,
    ) -> Result<PluginInfo, Error> {
        let on_failure = match change {
            PluginChange::UploadBeforeConfig { .. } => OnInitFailure::AwaitConfig,
            _ => OnInitFailure::Refuse,
        };
        let change = match change {
            PluginChange::Upload { file, limits, config } => {
                self.check_upload(name, file, limits, config).await?
            }
            PluginChange::UploadBeforeConfig { file, limits } => {
                self.check_upload(name, file, limits, None).await?
            }
            PluginChange::Configure(config) => Change::Configure { config_json: config.to_string() },
            PluginChange::RollBack => Change::RollBack,
        };
        Ok(self.describe(self.try_and_commit(name, change, on_failure, team).await?))
    }

    /// Removes `NAME` with all its versions, or one `NAME@sha256:DIGEST`, unless a model's options name it.
    pub async fn remove_plugin(&self, reference: &str) -> Result<(), Error> {
        let write_lock = self.0.registry.lock_for_writing().await?;
        let is_reference_to_plugin =
            |call: &PluginCall| call.name == reference || call.name.split('@').next() == Some(reference);
        let entries = self.0.registry.entries();
        if let Some(entry) =
            entries.iter().find(|entry| entry.options.plugins().any(|(call, _)| is_reference_to_plugin(call)))
        {
            let (plugin, model) = (quoted(reference), quoted(&entry.name));
            let message = format!("plugin {plugin} is in the options of model {model}; change those first");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        // The task holds the registry's lock, because the removal goes on even if this future is dropped.
        let (plugins, reference) = (self.0.plugins.clone(), reference.to_owned());
        let remove = async move {
            let _write_lock = write_lock;
            plugins.remove(&reference).await
        };
        tokio::spawn(remove).await?
    }

    /// The plugin called `NAME` or `NAME@sha256:DIGEST`.
    pub fn plugin(&self, reference: &str) -> Result<PluginInfo, Error> {
        Ok(self.describe(may_stall(|| self.0.plugins.get(reference))?))
    }

    /// Every plugin, the built-in ones too. A built-in whose name an upload has taken is `builtin:NAME`.
    pub fn plugins(&self) -> Result<Vec<PluginInfo>, Error> {
        let (plugins, totals) = (may_stall(|| self.0.plugins.list())?, self.0.sandbox.totals());
        let mut plugins: Vec<_> = plugins.into_iter().map(|plugin| describe(plugin, &totals)).collect();
        let uploads: HashSet<_> =
            plugins.iter().filter(|info| !info.builtin).map(|info| info.name.clone()).collect();
        for shadowed in plugins.iter_mut().filter(|info| info.builtin && uploads.contains(&info.name)) {
            shadowed.name.insert_str(0, BUILTIN_PREFIX);
        }
        Ok(plugins)
    }

    /// The totals of the plugins that have been prepared, by name. A built-in whose name is not reserved
    /// is `builtin:NAME` here. Unlike [`plugins`](Self::plugins), this reads no file.
    pub fn plugin_totals(&self) -> BTreeMap<String, PluginTotals> {
        let entry = |(name, totals): (String, _)| {
            let totals = summarise(totals, is_reserved_name(&name) || name.starts_with(BUILTIN_PREFIX));
            (name, totals)
        };
        self.0.sandbox.totals().into_iter().map(entry).collect()
    }

    async fn check_upload(
        &self,
        name: &str,
        file: &Path,
        PluginLimits { memory_bytes, start_ms, step_ms }: PluginLimits,
        config: Option<&Value>,
    ) -> Result<Change, Error> {
        let limits = bulkhead_sandbox::PluginLimits { memory_bytes, start_ms, step_ms };
        self.0.plugins.check_upload(name, file, limits, config.map(Value::to_string)).await
    }

    fn describe(&self, plugin: Registered) -> PluginInfo {
        describe(plugin, &self.0.sandbox.totals())
    }

    pub(crate) fn resolve(&self, reference: &str, kind: Kind) -> Result<Plugin, Error> {
        self.resolve_for(Share::default(), reference, kind)
    }

    /// The same for a team's request, whose error must not list the plugins of other teams.
    pub(crate) fn resolve_for(&self, share: Share, reference: &str, kind: Kind) -> Result<Plugin, Error> {
        may_stall(|| self.0.plugins.get_of_kind(reference, kind, |name| may_learn_of_plugin(share, name)))
    }

    pub(crate) fn check_plugins(&self, options: &ModelOptions) -> Result<(), Error> {
        options.plugins().try_for_each(|(call, kind)| self.resolve(&call.name, kind).map(drop))
    }

    /// Prepares the built-ins for a model in the background, so that a first request rarely waits for
    /// the compiler. This does nothing if it has been done for the model before.
    ///
    /// The task does not keep the model resident, so it delays no swap. Models take turns to prepare
    /// their filters, and hold their tokenizers weakly until then. So at most one evicted tokenizer is
    /// kept alive, outside the budget like the compiler that reads it.
    pub(crate) fn warm_builtins(&self, model: &Arc<ModelInfo>, tokenizer: &LoadedTokenizer) {
        if !model.begin_warming() {
            return;
        }
        let (sandbox, warming) = (self.0.sandbox.clone(), self.0.warming.clone());
        let template_model = model.template_model(tokenizer.vocabulary());
        let parser_model = model.parser_model(tokenizer.vocabulary());
        let parser = default_parser(
            template_model.chat_template.as_deref(),
            parser_model.response_template_json.is_some(),
        );
        let Tokenizer { vocabulary, encoder } = &tokenizer.for_plugins;
        let (model, vocabulary, encoder) =
            (Arc::downgrade(model), Arc::downgrade(vocabulary), Arc::downgrade(encoder));
        tokio::spawn(async move {
            // Every chat needs the template and the parser, so they do not wait behind another model's filters.
            prepare_builtins(&sandbox, Init::Template(template_model)).await;
            if let Some(parser) = sandbox.builtin(parser) {
                sandbox.prepare_in_background(parser, Init::Parser(parser_model)).await;
            }
            let _warming = warming.lock().await;
            if let Some((vocabulary, encoder)) = vocabulary.upgrade().zip(encoder.upgrade()) {
                prepare_builtins(&sandbox, Init::Filter(Tokenizer { vocabulary, encoder })).await;
            } else if let Some(model) = model.upgrade() {
                model.abandon_warming();
            }
            prepare_builtins(&sandbox, Init::Router).await;
        });
    }
}

/// Prepares each built-in of the kind that takes `init`.
async fn prepare_builtins(sandbox: &Sandbox, init: Init) {
    for plugin in sandbox.builtins().iter().filter(|plugin| plugin.kind() == init.kind()) {
        sandbox.prepare_in_background(plugin, init.clone()).await;
    }
}

fn describe(registered: Registered, totals: &BTreeMap<String, Totals>) -> PluginInfo {
    let Registered { plugin, versions, previous, pending } = registered;
    let bulkhead_sandbox::PluginLimits { memory_bytes, start_ms, step_ms } = plugin.limits();
    PluginInfo {
        name: plugin.name().into(),
        kind: match plugin.kind() {
            Kind::Filter => PluginKind::Filter,
            Kind::Template => PluginKind::Template,
            Kind::Router => PluginKind::Router,
            Kind::Parser => PluginKind::Parser,
            Kind::Sampler => PluginKind::Sampler,
        },
        digest: plugin.digest().into(),
        builtin: plugin.is_builtin(),
        versions,
        previous,
        pending,
        config: serde_json::from_str(plugin.config_json()).unwrap_or_default(),
        limits: PluginLimits { memory_bytes, start_ms, step_ms },
        totals: summarise(
            totals.get(&unique_name(&plugin)).copied().unwrap_or_default(),
            plugin.is_builtin(),
        ),
    }
}

fn summarise(totals: Totals, builtin: bool) -> PluginTotals {
    PluginTotals {
        instances: totals.instances,
        cpu_ms: totals.cpu.as_micros() as f64 / 1000.0,
        peak_bytes: totals.peak_bytes,
        failures: FailureCause::ALL.map(|cause| (cause.name(), totals.failures(cause))).into(),
        builtin,
    }
}
