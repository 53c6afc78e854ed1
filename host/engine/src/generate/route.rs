//! Asks a name's router which models may serve a request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_hub::Files;
use bulkhead_sandbox::{Decision, Image, Init, Kind, Prepared, RouterModel, RouterRequest};
use bulkhead_scheduler::{Residency, ResidentId};

use super::output::PluginUsage;
use super::short_job;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::model_options::ModelOptions;
use crate::registry::{Entry, SharedCopies};
use crate::request::{Chat, Input, Origin, PluginCall, Request};
use crate::team::Team;
use crate::wait_times::WaitCause;

/// About right for English, with today's tokenizers.
const BYTES_PER_TOKEN: usize = 4;
/// How long routing waits to learn of models that have not been inspected. That is enough for files on
/// disk. A download goes on in the background.
const INSPECTION_WAIT: Duration = Duration::from_millis(250);

/// Every unloaded name lists what it would evict, so listing all the names of a shared copy would be quadratic.
const MAX_NAMES_OF_A_VICTIM: usize = 16;

/// A request on its way to one model.
pub(super) struct RoutedRequest<'a> {
    pub request: &'a Request,
    /// The name that the caller gave, which may be one that routes.
    pub requested: &'a Entry,
    pub served: &'a Arc<Entry>,
}

impl RoutedRequest<'_> {
    /// The names whose options apply: that of the router, if there is one, and then that of the model.
    pub fn names(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        let router = Some(self.requested).filter(|requested| requested.options.router.is_some());
        router.into_iter().chain([&**self.served])
    }

    /// The filters of the router's name, of the model's name, of the team and of the request, in that order.
    pub fn filters(&self) -> impl Iterator<Item = (&PluginCall, Origin)> {
        let of_names = self.names().flat_map(|entry| calls_of_name(entry, |options| &options.filters));
        let of_request = self.request.filters.iter().map(|call| (call, Origin::Request));
        of_names.chain(self.calls_of_team(|team| &team.filters)).chain(of_request)
    }

    /// The request's parsers come first, so that none of them sees what the operator's have removed.
    pub fn parsers(&self) -> impl Iterator<Item = (&PluginCall, Origin)> {
        let of_request = self.request.parsers.iter().map(|call| (call, Origin::Request));
        let of_names = self.names().rev().flat_map(|entry| calls_of_name(entry, |options| &options.parser));
        of_request.chain(of_names).chain(self.calls_of_team(|team| &team.parsers))
    }

    fn calls_of_team(&self, calls: fn(&Team) -> &[PluginCall]) -> Vec<(&PluginCall, Origin)> {
        let Some(team) = &self.request.team else { return Vec::new() };
        calls(team).iter().map(|call| (call, Origin::Team(team.name.clone()))).collect()
    }
}

fn calls_of_name(entry: &Entry, calls: fn(&ModelOptions) -> &[PluginCall]) -> Vec<(&PluginCall, Origin)> {
    calls(&entry.options).iter().map(|call| (call, Origin::Model(entry.name.clone()))).collect()
}

impl Engine {
    /// At least one model, in order of preference. Also what the router cost, if one ran.
    pub(crate) async fn route(
        &self,
        guard: &mut JobGuard,
        requested: &Arc<Entry>,
        request: &Request,
    ) -> Result<(Vec<Arc<Entry>>, Option<PluginUsage>), Error> {
        let Some(call) = &requested.options.router else { return Ok((vec![requested.clone()], None)) };
        if let Some(name) = &request.routed_to {
            let served = self.0.registry.get(Some(name))?;
            if served.options.router.is_some() {
                return Err(Error::invalid("routed_to", "names a router; name one of its models"));
            }
            return Ok((vec![served], None));
        }
        let router = self
            .prepare_plugin(guard, &self.resolve_for(guard.share(), &call.name, Kind::Router)?, Init::Router)
            .await?;
        let mut entries = self.0.registry.entries();
        entries.retain(|entry| entry.options.router.is_none());
        let uninspected = entries.iter().filter(|entry| entry.info().is_none());
        let inspections = uninspected.map(|entry| self.0.registry.inspect(entry, Files::Tokenizer));
        let inspections = tokio::time::timeout(INSPECTION_WAIT, futures::future::join_all(inspections));
        _ = guard.wait_times().during(WaitCause::Load, inspections).await;

        let (question, models) = (router_request(request, call.params_json()), self.router_models(&entries)?);
        let ask = |router: Prepared, image: Image| {
            let (question, models) = (question.clone(), models.clone());
            async move { router.route(&image, question, models).await }
        };
        let answer = short_job::run(guard, &router, None, ask).await;
        let (decision, usage) =
            answer.map_err(|error| error.set_by(&Origin::Model(requested.name.clone())))?;

        match decision {
            Decision::Reject(reason) => Err(Error::new(ErrorKind::Rejected, reason)),
            Decision::Serve(names) => {
                let by_name: HashMap<_, _> = entries.iter().map(|entry| (&entry.name, entry)).collect();
                // The sandbox has checked that the router chose among the names that it was offered.
                Ok((names.iter().map(|name| by_name[name].clone()).collect(), Some(usage.into())))
            }
        }
    }

    /// What a router is told of each model. The time that this takes is linear in the number of
    /// names, and the scheduler's lock is held for none of it.
    fn router_models(&self, entries: &[Arc<Entry>]) -> Result<Vec<RouterModel>, Error> {
        let snapshot = self.0.core.snapshot()?;
        let copies = SharedCopies::new(entries);
        let mut names_of: HashMap<ResidentId, Vec<&String>> = HashMap::new();
        for entry in entries {
            copies
                .weights_id(entry)
                .into_iter()
                .for_each(|id| names_of.entry(id).or_default().push(&entry.name));
        }
        let describe = |entry: &Arc<Entry>| {
            let info = copies.info(entry);
            let weights = info.as_ref().and_then(|info| info.weights.as_ref().ok());
            let victims =
                weights.map(|weights| self.0.core.would_evict(&snapshot, weights)).unwrap_or_default();
            let sequences =
                weights.map(|weights| snapshot.scheduler.sequences(weights.id)).unwrap_or_default();
            RouterModel {
                name: entry.name.clone(),
                labels: entry.options.labels.clone().into_iter().collect(),
                residency: match weights
                    .map_or(Residency::Unloaded, |weights| snapshot.scheduler.residency(weights.id))
                {
                    Residency::Loaded => bulkhead_sandbox::Residency::Loaded,
                    Residency::Loading => bulkhead_sandbox::Residency::Loading,
                    Residency::Draining => bulkhead_sandbox::Residency::Draining,
                    Residency::Unloaded => bulkhead_sandbox::Residency::Unloaded,
                },
                // A context that is not known yet rules nothing out. The request is checked against it later.
                context_tokens: (info
                    .as_ref()
                    .map(|info| info.context_tokens)
                    .or(entry.options.context_tokens))
                .map_or(u32::MAX, saturating_u32),
                running: saturating_u32(sequences.running),
                waiting: saturating_u32(sequences.waiting),
                would_evict: victims
                    .iter()
                    .filter_map(|id| names_of.get(id))
                    .flat_map(|names| names.iter().take(MAX_NAMES_OF_A_VICTIM))
                    .map(|&name| name.clone())
                    .collect(),
            }
        };
        Ok(entries.iter().map(describe).collect())
    }
}

fn router_request(request: &Request, params_json: String) -> RouterRequest {
    let one_turn = |text: &str| Chat::new(vec![Message::new("user", text)]);
    let (chat, tokens) = match &request.input {
        Input::Chat(chat) => (chat, None),
        Input::Text(text) => (&one_turn(text), None),
        Input::Tokens(tokens) => (&one_turn(""), Some(tokens.len())),
    };
    let (messages, tools_json) = (chat.plugin_messages(), chat.tools_json());
    let texts = messages.iter().flat_map(|message| {
        message.content.iter().chain(message.tool_calls.iter().map(|call| &call.arguments_json))
    });
    let bytes: usize = texts.chain(&tools_json).map(String::len).sum();
    RouterRequest {
        params_json,
        prompt_tokens_estimate: saturating_u32(tokens.unwrap_or(bytes.div_ceil(BYTES_PER_TOKEN))),
        messages,
        tools_json,
        max_tokens: request.max_new_tokens.map(saturating_u32),
        user: request.user.clone(),
        metadata: request.metadata.clone().into_iter().collect(),
        random: rand::random(),
        team: request.team_name(),
    }
}

pub(super) fn saturating_u32(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
