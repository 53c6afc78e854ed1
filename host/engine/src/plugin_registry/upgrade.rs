//! Decides whether a change to a plugin takes effect. No change may break a name that works.

use super::record::Step;
use super::store::{Change, Decision, Proposal, Registered};
use super::trial::Trial;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind};
use crate::team::Team;

/// An attempt is repeated only when another change has succeeded, and its trial is then mostly cached.
const MAX_ATTEMPTS: usize = 32;

/// What to do with uploaded code whose `init` fails with the config that its name has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnInitFailure {
    Refuse,
    AwaitConfig,
}

impl Engine {
    pub(crate) async fn try_and_commit(
        &self,
        name: &str,
        change: Change,
        on_failure: OnInitFailure,
        team: Option<&Team>,
    ) -> Result<Registered, Error> {
        // A second attempt to roll back would undo the other change, which the caller has not seen.
        let attempts = if matches!(change, Change::RollBack) { 1 } else { MAX_ATTEMPTS };
        for _ in 0..attempts {
            let proposal = self.0.plugins.propose(name, change.clone()).await?;
            let decision = match self.decide(&change, &proposal, on_failure, team).await? {
                Ok(decision) => decision,
                Err(failure) => return Err(self.refuse(&change, proposal, failure).await),
            };
            if let Some(stored) = self.0.plugins.commit(proposal, decision).await? {
                return Ok(stored);
            }
        }
        let message =
            format!("plugin `{name}` was changed by another call meanwhile; check it, and try again");
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// The inner error is the candidate's failure, for which the change must be refused.
    async fn decide(
        &self,
        change: &Change,
        proposal: &Proposal,
        on_failure: OnInitFailure,
        team: Option<&Team>,
    ) -> Result<Result<Decision, Error>, Error> {
        let Proposal { candidate, current, .. } = proposal;
        let (name, is_code_alone) =
            (candidate.name(), matches!(change, Change::Upload { config_json: None, .. }));
        let switch = |keeps_current| {
            Ok(Decision::Switch(match change {
                Change::RollBack => Step::Back,
                _ if keeps_current => Step::Forward,
                _ => Step::Repair,
            }))
        };
        if is_code_alone && current.is_none() {
            return Ok(switch(false));
        }
        let Some(Trial { failure, current_works }) =
            self.try_plugin(candidate, current.as_ref(), team).await?
        else {
            tracing::warn!("plugin `{name}` changes untried, as no model that generates text can be read");
            return Ok(switch(true));
        };
        Ok(match failure {
            None => switch(current_works),
            // Nothing can break, and the config that this code needs may be sent next.
            Some(_) if is_code_alone && !current_works => switch(false),
            Some(failure) if on_failure == OnInitFailure::AwaitConfig => {
                let cause = failure.to_string();
                tracing::warn!(cause, "the new code of plugin `{name}` waits for a config that it accepts");
                Ok(Decision::AwaitConfig)
            }
            Some(failure) => Err(failure),
        })
    }

    async fn refuse(&self, change: &Change, proposal: Proposal, failure: Error) -> Error {
        let outcome = match change {
            // Otherwise the current code could never be given another config.
            Change::Configure { .. } if proposal.has_pending_code() => {
                if let Err(error) = self.0.plugins.commit(proposal, Decision::DropPending).await {
                    return error;
                }
                "the current version stays, and the upload that waited for this config is dropped"
            }
            Change::Upload { config_json: None, .. } => {
                "nothing has changed. If the code needs another config, send the two together"
            }
            _ => "nothing has changed",
        };
        Error::new(ErrorKind::Invalid, format!("{failure}; {outcome}"))
    }
}
