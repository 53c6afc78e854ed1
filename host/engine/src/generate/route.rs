//! Asks a name's router which models may serve a request.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_hub::Files;
use bulkhead_sandbox::{Decision, Init, Kind, Residency, RouterModel, RouterRequest};
use bulkhead_scheduler::Time;

use super::PluginUsage;
use crate::driver::Demand;
use crate::registry::Entry;
use crate::status::model_status;
use crate::{Chat, Engine, Error, ErrorKind, Input, Message, ModelState, Request};

/// About right for English, with today's tokenizers.
const BYTES_PER_TOKEN: usize = 4;
/// Enough for files on disk. A download goes on in the background.
const INSPECTION_WAIT: Duration = Duration::from_millis(250);

impl Engine {
    /// At least one model, in order of preference.
    pub(super) async fn route(
        &self,
        asked: &Arc<Entry>,
        request: &Request,
        arrival: Time,
    ) -> Result<(Vec<Arc<Entry>>, Option<PluginUsage>), Error> {
        let Some(call) = &asked.options.router else { return Ok((vec![asked.clone()], None)) };
        if let Some(name) = &request.routed_to {
            return Ok((vec![self.0.registry.get(Some(name))?], None));
        }
        let router = self.0.sandbox.prepare(&self.resolve(call, Kind::Router)?, Init::Router).await?;
        let mut entries = self.0.registry.entries();
        entries.retain(|entry| entry.options.router.is_none());
        let unseen = entries.iter().filter(|entry| entry.inspected().is_none());
        let inspections = unseen.map(|entry| self.0.registry.inspect(entry, Files::Tokenizer));
        _ = tokio::time::timeout(INSPECTION_WAIT, futures::future::join_all(inspections)).await;

        let claim = self
            .0
            .driver
            .claim(Demand { arrival, plugins: vec![router.clone()], ..Demand::default() })
            .await?;
        let question = router_request(request, call.params_json());
        let decided = router.route(claim.image(&router), question, self.router_models(&entries)?).await;
        let (decision, usage) = decided.map_err(|error| Error::from(error).in_options_of(&asked.name))?;

        let names = match decision {
            Decision::Reject(reason) => return Err(Error::new(ErrorKind::Rejected, reason)),
            Decision::Serve(names) => names,
        };
        // The sandbox has checked that they were offered.
        let chosen = names
            .iter()
            .filter_map(|name| entries.iter().find(|entry| entry.name == *name).cloned())
            .collect();
        Ok((chosen, Some(usage.into())))
    }

    fn router_models(&self, entries: &[Arc<Entry>]) -> Result<Vec<RouterModel>, Error> {
        self.0.driver.read(|state| {
            let describe = |entry: &Arc<Entry>| {
                let status = model_status(entry, state);
                let weights = entry.inspected().and_then(|model| model.weights.clone().ok());
                let victims =
                    weights.map(|weights| self.0.driver.would_evict(state, &weights)).unwrap_or_default();
                let evicted =
                    |other: &&Arc<Entry>| other.weights_key().is_some_and(|key| victims.contains(&key));
                RouterModel {
                    name: status.name,
                    labels: status.options.labels.clone().into_iter().collect(),
                    residency: match status.state {
                        ModelState::Loaded => Residency::Loaded,
                        ModelState::Loading => Residency::Loading,
                        ModelState::Draining => Residency::Draining,
                        ModelState::Unloaded => Residency::Unloaded,
                    },
                    // Where it is not known yet, the host's own check is what counts.
                    context_tokens: status
                        .context_tokens
                        .or(status.options.context_tokens)
                        .map_or(u32::MAX, saturate),
                    running: saturate(status.requests.running),
                    waiting: saturate(status.requests.waiting),
                    would_evict: entries.iter().filter(evicted).map(|other| other.name.clone()).collect(),
                }
            };
            entries.iter().map(describe).collect()
        })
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
        prompt_tokens_estimate: saturate(tokens.unwrap_or(bytes.div_ceil(BYTES_PER_TOKEN))),
        messages,
        tools_json,
        max_tokens: request.max_new_tokens.map(saturate),
        user: request.user.clone(),
        metadata: request.metadata.clone().into_iter().collect(),
        random: rand::random(),
    }
}

pub(super) fn saturate(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
