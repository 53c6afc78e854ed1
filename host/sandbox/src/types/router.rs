//! What a router is asked, and what it answers.

use std::collections::HashSet;

use serde::Deserialize;

use super::message::Message;
use crate::error::{Fault, truncate_message};

/// A request that has no model yet.
#[derive(Clone, Debug)]
pub struct RouterRequest {
    /// The parameters for this router.
    pub params_json: String,
    /// The conversation. A plain prompt is given as one `user` message.
    pub messages: Vec<Message>,
    /// A JSON array of tools in OpenAI's shape.
    pub tools_json: Option<String>,
    /// Estimated from the text's length, since no tokenizer has been chosen yet.
    pub prompt_tokens_estimate: u32,
    /// The caller's limit on the reply.
    pub max_tokens: Option<u32>,
    /// The request's `user` field, which is not authenticated.
    pub user: Option<String>,
    /// The request's `metadata` field, which is not authenticated.
    pub metadata: Vec<(String, String)>,
    /// A random number that is drawn for each request.
    pub random: u64,
    /// The name of the caller's team, which is authenticated.
    pub team: Option<String>,
}

/// A model that a router may choose.
#[derive(Clone, Debug)]
pub struct RouterModel {
    /// The name that requests use.
    pub name: String,
    /// The labels that the operator gave the model.
    pub labels: Vec<(String, String)>,
    /// Whether the model's weights are in memory.
    pub residency: Residency,
    /// The most tokens in a prompt and its reply.
    pub context_tokens: u32,
    /// How many requests the model is generating for.
    pub running: u32,
    /// How many requests are waiting for the model.
    pub waiting: u32,
    /// The models that loading this one now would evict.
    pub would_evict: Vec<String>,
}

/// Whether a model's weights are in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Residency {
    /// Ready to serve.
    Loaded,
    /// Being loaded.
    Loading,
    /// Finishing its requests before it is evicted.
    Draining,
    /// Not in memory.
    Unloaded,
}

/// A router's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// One or more of the offered models, each once, in order of preference.
    Serve(Vec<String>),
    /// Refuses the request, with the reason to give the caller.
    Reject(String),
}

impl Decision {
    pub(crate) fn checked(self, offered: &[String]) -> Result<Decision, Fault> {
        let names = match self {
            Decision::Reject(reason) => return Ok(Decision::Reject(truncate_message(reason))),
            Decision::Serve(names) if names.is_empty() => {
                return Err(Fault::Failed("it chose no model".into()));
            }
            Decision::Serve(names) => names,
        };
        let offered: HashSet<_> = offered.iter().collect();
        if let Some(name) = names.iter().find(|name| !offered.contains(name)) {
            return Err(Fault::Failed(format!("it chose a model that was not offered: {name:?}")));
        }
        let mut seen = HashSet::new();
        let chosen = names.iter().filter(|&name| seen.insert(name)).cloned().collect();
        Ok(Decision::Serve(chosen))
    }
}
