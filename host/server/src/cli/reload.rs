//! Applies the configuration file to a running server, on SIGHUP and for `POST /reload`.
//!
//! One loop makes every reload. So reloads cannot race, and a client that hangs up cannot leave one half done.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use bulkhead_engine::{Engine, Limits, ModelOptions};
use parking_lot::Mutex;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot};

use super::settings::Settings;
use crate::flags;
use crate::http::app::App;
use crate::http::reload::{Refusal, Reloaded};

type Reply = oneshot::Sender<Result<Reloaded, Refusal>>;

pub struct Reloader {
    pub app: Arc<App>,
    pub engine: Engine,
    pub limits: Limits,
    /// Whether only this machine can connect.
    pub is_local: bool,
    pub file: Option<PathBuf>,
    /// What the flags and variables give. They override the file at each reload, as they did at the start.
    pub flags: Settings,
    pub at_start: Settings,
    pub applied: Mutex<Applied>,
}

/// The settings of the last reload that succeeded, or else those of the start.
#[derive(Clone)]
pub struct Applied {
    pub settings: Settings,
    pub models: Vec<(String, ModelOptions)>,
}

impl Reloader {
    /// Never returns.
    pub async fn run(&self, mut hangups: Signal, mut requests: mpsc::Receiver<Reply>) {
        loop {
            let reply = tokio::select! {
                Some(reply) = requests.recv() => Some(reply),
                _ = hangups.recv() => None,
            };
            let (outcome, to_load) = match self.reload().await {
                Ok((reloaded, to_load)) => (Ok(reloaded), to_load),
                Err(refusal) => (Err(refusal), Vec::new()),
            };
            log(&outcome);
            // A download can take an hour, and a key may have to be revoked meanwhile.
            let engine = self.engine.clone();
            tokio::spawn(async move {
                let failures = load_all(&engine, to_load).await;
                let outcome = outcome.map(|mut reloaded| {
                    reloaded.warnings.extend(failures);
                    reloaded
                });
                reply.map(|reply| reply.send(outcome))
            });
        }
    }

    /// Also returns the models to load: as at the start, the default and the pinned ones, if they are new.
    async fn reload(&self) -> Result<(Reloaded, Vec<String>), Refusal> {
        let file = self.file.clone().ok_or(Refusal::NoFile)?;
        self.apply(file).await.map_err(|error| Refusal::BadFile(flags::message_with_causes(&error)))
    }

    async fn apply(&self, file: PathBuf) -> anyhow::Result<(Reloaded, Vec<String>)> {
        let flags = self.flags.clone();
        let settings = tokio::task::spawn_blocking(move || flags.fill_from_file(&file)).await??;
        let old = self.applied.lock().clone();

        // The limits that wait for a restart are checked too, so that a file which reloads also starts.
        settings.limits.http(&settings.key_lines)?;
        let models = settings.engine_config()?.models;
        let access = settings.access(self.is_local, &self.limits)?;
        // A file that an editor has only begun to write must not open the server to everyone.
        ensure!(
            access.has_keys() || !self.app.access().has_keys() || settings.insecure == Some(true),
            "the file leaves no key, which would make everyone an admin; set `insecure = true` to do that"
        );
        // A team whose plugin was missing before does not hold up other changes, such as a revoked key.
        let mut warnings = Vec::new();
        for (team, error) in settings.teams_with_missing_plugins(&access, &self.engine) {
            if !settings.has_same_plugins(&old.settings, &team) {
                return Err(error);
            }
            warnings.push(flags::message_with_causes(&error));
        }

        // Such a file would not start. The engine checks only the names that it already serves.
        if let Some((name, ModelOptions { source: Some(source), .. })) = models.first() {
            let is_missing = source.starts_with(['/', '.']) && !Path::new(source).exists();
            if is_missing && models.first() != old.models.first() {
                let problem = anyhow!("the default model {name:?} is not at {source:?}");
                return Err(settings.locate_model_error(name, None, problem));
            }
        }

        // This is the last step that can fail, and it changes all or nothing.
        if models != old.models {
            self.engine.set_configured_models(models.clone()).await?;
        }
        self.app.set_access(access);

        warnings.extend(settings.unmatched_team_models(&self.engine));
        let mut applied = settings.reloadable_changes(&old.settings);
        // The order of the tables decides the default model, and changing it changes no key.
        if models != old.models && !applied.iter().any(|key| key.starts_with("model")) {
            applied.push("models".into());
        }
        let reloaded = Reloaded {
            applied,
            needs_restart: settings.changes_that_need_restart(&self.at_start),
            overridden: settings.key_lines.overridden().to_vec(),
            warnings,
        };
        let is_new_default = |model| Some(model) == models.first() && Some(model) != old.models.first();
        let is_newly_pinned = |model: &(String, ModelOptions)| model.1.pinned && !old.models.contains(model);
        let to_load = models.iter().filter(|&model| is_new_default(model) || is_newly_pinned(model));
        let to_load =
            to_load.filter(|(_, options)| options.router.is_none()).map(|(name, _)| name.clone()).collect();
        *self.applied.lock() = Applied { settings, models };
        Ok((reloaded, to_load))
    }
}

fn log(outcome: &Result<Reloaded, Refusal>) {
    match outcome {
        Err(refusal) => tracing::error!("cannot reload: {}", refusal.message()),
        Ok(Reloaded { applied, needs_restart, overridden, warnings }) => {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            tracing::info!(?applied, ?needs_restart, ?overridden, "reloaded");
        }
    }
}

/// Logs and returns the failures.
async fn load_all(engine: &Engine, models: Vec<String>) -> Vec<String> {
    let mut failures = Vec::new();
    for name in models {
        if let Err(error) = engine.load(&name).await {
            let failure = format!("cannot load the model {name:?}: {}", flags::message(&error));
            tracing::error!("{failure}");
            failures.push(failure);
        }
    }
    failures
}
