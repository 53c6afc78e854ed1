//! A router's case: a request, the models on offer, and the decision that it must reach.

use std::collections::BTreeMap;
use std::time::Duration;

use bulkhead_sandbox::{Decision, Residency, RouterModel, RouterRequest};
use serde::Deserialize;
use serde_json::Value;

use super::outcome::{Outcome, Verdict};
use super::runner::{Runner, Setup};
use crate::message::Message;

#[derive(Deserialize)]
pub(super) struct RouterCase {
    #[serde(default)]
    request: Request,
    models: Vec<Model>,
    serve: Option<Serve>,
    reject: Option<Reject>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Request {
    params: Option<Value>,
    messages: Vec<Message>,
    prompt: Option<String>,
    tools: Option<Value>,
    prompt_tokens_estimate: Option<u32>,
    max_tokens: Option<u32>,
    team: Option<String>,
    user: Option<String>,
    metadata: BTreeMap<String, String>,
    random: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Model {
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    residency: Option<Residency>,
    context_tokens: Option<u32>,
    running: Option<u32>,
    waiting: Option<u32>,
    #[serde(default)]
    would_evict: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "`serve` must be a model's name or a list of names")]
enum Serve {
    First(String),
    StartingWith(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`reject` must be true or part of the reason")]
enum Reject {
    AnyReason(bool),
    Saying(String),
}

impl RouterCase {
    pub(super) fn has_expectation(&self) -> bool {
        self.serve.is_some() == matches!(self.reject, None | Some(Reject::AnyReason(false)))
    }

    pub(super) async fn run(&self, runner: &mut Runner<'_>, setup: &Setup) -> Verdict {
        let (prepared, image) = runner.load(&setup.plugin).await?;
        let models = self.models.iter().map(Model::with_defaults).collect();
        let (decision, usage) =
            prepared.route(&image, self.request.with_defaults(&setup.params_json), models).await?;
        runner.record(usage, Duration::ZERO);
        Ok(match (decision, &self.serve, &self.reject) {
            (Decision::Serve(names), Some(Serve::First(name)), _) if names.first() == Some(name) => None,
            (Decision::Serve(names), Some(Serve::StartingWith(first)), _) if names.starts_with(first) => None,
            (Decision::Serve(names), Some(_), _) => Some((Outcome::Failed, format!("it chose {names:?}"))),
            (Decision::Serve(names), None, _) => {
                Some((Outcome::WronglyAccepted, format!("it chose {names:?}")))
            }
            (Decision::Reject(reason), Some(_), _) => Some((Outcome::WronglyRejected, reason)),
            (Decision::Reject(reason), None, Some(Reject::Saying(part))) if !reason.contains(part) => {
                Some((Outcome::Failed, format!("it gave another reason: {reason}")))
            }
            (Decision::Reject(_), None, _) => None,
        })
    }
}

impl Request {
    fn with_defaults(&self, case_params_json: &str) -> RouterRequest {
        let prompt = self.prompt.iter().map(|prompt| Message::new("user", prompt));
        let messages: Vec<_> = self.messages.iter().cloned().chain(prompt).map(|message| message.0).collect();
        let text_bytes: usize = messages.iter().flat_map(|message| &message.content).map(String::len).sum();
        RouterRequest {
            params_json: self.params.as_ref().map_or_else(|| case_params_json.to_owned(), Value::to_string),
            messages,
            tools_json: self.tools.as_ref().map(Value::to_string),
            prompt_tokens_estimate: self.prompt_tokens_estimate.unwrap_or(text_bytes.div_ceil(4) as u32),
            max_tokens: self.max_tokens,
            user: self.user.clone(),
            metadata: self.metadata.clone().into_iter().collect(),
            random: self.random,
            team: self.team.clone(),
        }
    }
}

impl Model {
    fn with_defaults(&self) -> RouterModel {
        RouterModel {
            name: self.name.clone(),
            labels: self.labels.clone().into_iter().collect(),
            residency: self.residency.unwrap_or(Residency::Unloaded),
            context_tokens: self.context_tokens.unwrap_or(u32::MAX),
            running: self.running.unwrap_or(0),
            waiting: self.waiting.unwrap_or(0),
            would_evict: self.would_evict.clone(),
        }
    }
}
