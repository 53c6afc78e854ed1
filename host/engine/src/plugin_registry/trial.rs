//! Runs the `init` of a plugin's next version, to learn whether requests could use it.

use std::sync::Arc;

use bulkhead_sandbox::{Init, Kind, Plugin};

use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind, quoted};
use crate::inspect::ModelInfo;
use crate::registry::Entry;
use crate::status::Task;
use crate::team::{Team, share_of};
use crate::tokenizer::LoadedTokenizer;

/// Each model may cost the loading of a tokenizer and two compilations.
const MAX_MODELS: usize = 8;

pub(super) struct Trial {
    /// Why the candidate's `init` failed.
    pub failure: Option<Error>,
    pub current_works: bool,
}

impl Engine {
    /// The first model with which either version works decides. That is normally the default model, but
    /// a plugin may be written for the tokens of another. Returns `None` if there is no model to try.
    pub(super) async fn try_plugin(
        &self,
        candidate: &Plugin,
        current: Option<&Plugin>,
        team: Option<&Team>,
    ) -> Result<Option<Trial>, Error> {
        self.0.intake.queue.hold(share_of(team), self.try_with_models(candidate, current, team)).await
    }

    async fn try_with_models(
        &self,
        candidate: &Plugin,
        current: Option<&Plugin>,
        team: Option<&Team>,
    ) -> Result<Option<Trial>, Error> {
        if candidate.kind() == Kind::Router {
            return self.try_both(candidate, current, Init::Router).await.map(Some);
        }
        let (mut first_trial, mut tried_models) = (None, 0);
        for entry in self.trial_order(candidate.name(), team) {
            let Some(model) = self.0.registry.inspect_offline(entry.clone()).await else { continue };
            if model.task().is_some_and(|task| task != Task::Generate) {
                continue;
            }
            let mut guard = JobGuard::for_team(&self.0.core, share_of(team), None);
            match guard.acquire_tokenizer(&model).await {
                // No request can use a tokenizer that is damaged or too large.
                Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::DoesNotFit) => continue,
                acquired => acquired?,
            }
            let init = model.plugin_init(candidate.kind(), guard.tokenizer());
            let mut trial = self.try_both(candidate, current, init).await?;
            let with_model = format!(" (tried with model {})", quoted(&entry.name));
            trial.failure = trial.failure.map(|failure| failure.and_text(with_model));
            if trial.failure.is_none() || trial.current_works {
                return Ok(Some(trial));
            }
            first_trial.get_or_insert(trial);
            tried_models += 1;
            if tried_models == MAX_MODELS {
                break;
            }
        }
        Ok(first_trial)
    }

    /// The default model, then those whose options name the plugin, and then the others. A team gets only the
    /// models that its requests can reach, since `init` reads a model's tokens and its chat template.
    fn trial_order(&self, name: &str, team: Option<&Team>) -> Vec<Arc<Entry>> {
        let is_allowed = |entry: &Arc<Entry>| team.is_none_or(|team| team.may_use(&entry.name));
        let (mut entries, others): (Vec<_>, Vec<_>) =
            self.0.registry.entries().into_iter().partition(is_allowed);
        if entries.iter().any(|entry| entry.options.router.is_some()) {
            entries.extend(others);
        }
        if let Some((_default, rest)) = entries.split_first_mut() {
            rest.sort_by_cached_key(|entry| !entry.options.plugins().any(|(call, _)| call.name == name));
        }
        entries.retain(|entry| entry.options.router.is_none());
        entries
    }

    async fn try_both(
        &self,
        candidate: &Plugin,
        current: Option<&Plugin>,
        init: Init,
    ) -> Result<Trial, Error> {
        let failure = self.init_failure(candidate, init.clone()).await?;
        let current_works = match current {
            // The store opens a file without reading it, so damage shows only here. An upload repairs it.
            Some(current) => match self.init_failure(current, init).await {
                Err(error) if error.kind() == ErrorKind::Internal && failure.is_none() => false,
                failure => failure?.is_none(),
            },
            None => false,
        };
        Ok(Trial { failure, current_works })
    }

    /// Prepares a plugin as a request would, so that the next request finds the snapshot in the cache.
    /// The outer error is a failure that says nothing about the plugin, such as a full queue.
    async fn init_failure(&self, plugin: &Plugin, init: Init) -> Result<Option<Error>, Error> {
        // Totals are kept by name, and a failure that no request met does not belong in the name's.
        let (sandbox, pinned) = (&self.0.sandbox, format!("{}@{}", plugin.name(), plugin.digest()));
        let limits = sandbox.limits().lowered(plugin.limits());
        let plugin = Plugin::new(&pinned, plugin.kind(), plugin.code().clone(), plugin.config_json(), limits);
        let prepared = sandbox.prepare(&plugin, init).await.map_err(Error::from);
        sandbox.retain_totals(|name| !name.contains('@'));
        match prepared {
            Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Plugin) => Ok(Some(error)),
            prepared => prepared.map(|_| None),
        }
    }
}

impl ModelInfo {
    /// What the `init` of a plugin of this kind is told about the model.
    pub(crate) fn plugin_init(&self, kind: Kind, tokenizer: &LoadedTokenizer) -> Init {
        match kind {
            Kind::Filter => Init::Filter(tokenizer.for_plugins.clone()),
            Kind::Sampler => Init::Sampler(tokenizer.for_plugins.clone()),
            Kind::Parser => Init::Parser(self.parser_model(tokenizer.vocabulary())),
            Kind::Template => Init::Template(self.template_model(tokenizer.vocabulary())),
            Kind::Router => Init::Router,
        }
    }
}
