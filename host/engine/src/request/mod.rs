//! What a caller asks for, and the checks that need no model.

mod chat;
mod checks;
mod plugin_call;
mod sampling;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

pub use self::chat::Chat;
pub(crate) use self::checks::at_most;
use self::checks::{check_marker, check_range};
pub(crate) use self::plugin_call::{Origin, check_calls};
pub use self::plugin_call::{PluginCall, one_or_more_plugins};
pub use self::sampling::Sampling;
use crate::error::{Error, quoted};
use crate::limits::Limits;
use crate::reply::event::ParseOptions;
use crate::team::Team;
use crate::wait_times::WaitTimes;

const MAX_TOP_LOGPROBS: usize = 20;

/// One sequence to generate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The prompt.
    pub input: Input,
    /// The name of a registered model. The default is the first that was registered, of those that the
    /// team may use.
    pub model: Option<String>,
    /// The longest reply. The default is the model's own limit or else the rest of its context, cut to
    /// what the memory budget can hold.
    pub max_new_tokens: Option<usize>,
    /// Whether a `max_new_tokens` that the context or the memory budget cannot hold is cut to what is
    /// left. By default such a request is refused.
    pub clamp_max_new_tokens: bool,
    /// Keep only this many of the prompt's last tokens.
    pub truncate: Option<usize>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The sampler plugin that reshapes each token's distribution, in place of the model's own. It comes after
    /// everything in `sampling` but the temperature.
    pub sampler: Option<PluginCall>,
    /// The output ends at the first of these strings. A stop string may be a control token's name.
    pub stop: Vec<String>,
    /// Whether the stop string stays in the text.
    pub include_stop: bool,
    /// Give each generated token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Give the prompt's tokens too, with log-probabilities.
    pub prompt_logprobs: bool,
    /// Parse the output into content, reasoning and tool calls, and give them in
    /// [`Update::events`](crate::Update::events). This runs the built-in parser for the model's format,
    /// unless one of `parsers` or of the model's own reads the format. By default the output is not parsed.
    pub parse_reply: Option<ParseOptions>,
    /// Parser plugins to run, in order and before the model's own parsers.
    pub parsers: Vec<PluginCall>,
    /// After this many tokens of reasoning, the marker that ends it is forced and the answer follows.
    pub thinking_token_budget: Option<usize>,
    /// Text that the reply will probably repeat, such as a file that is being edited. It is a source of drafts for
    /// [speculation](crate::Speculation), so it changes how fast the reply comes and nothing else. It may be
    /// large, so the clones of a request share it.
    pub prediction: Option<Arc<str>>,
    /// Filter plugins to apply after the model's own filters.
    pub filters: Vec<PluginCall>,
    /// The template plugin that renders a chat, or a plain prompt as a single user message. A chat uses
    /// the model's template by default.
    pub template: Option<PluginCall>,
    /// Who is asking. It is passed to routers, and is not authenticated.
    pub user: Option<String>,
    /// Free-form data that is passed to routers. It is not authenticated.
    pub metadata: BTreeMap<String, String>,
    /// If `model` names a router, skip the router and use this model. Setting it to the
    /// [`Generation::model`](crate::Generation::model) of an earlier request keeps several samples of
    /// one prompt on one model. The router's own filters and template still apply.
    pub routed_to: Option<String>,
    /// Requests share cached prefixes only if they have the same team and the same salt.
    pub cache_salt: Option<String>,
    /// The team that is asking.
    pub team: Option<Arc<Team>>,
    /// Where to record what the request waits for.
    pub wait_times: Option<WaitTimes>,
}

/// A prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    /// Text, in which the name of a control token is read as that token.
    Text(String),
    /// Token ids, used as they are.
    Tokens(Vec<u32>),
    /// A conversation for a template to render.
    Chat(Chat),
}

impl Request {
    /// A greedy request for the default model.
    pub fn new(input: impl Into<Input>) -> Self {
        Self {
            input: input.into(),
            model: None,
            max_new_tokens: None,
            clamp_max_new_tokens: false,
            truncate: None,
            sampling: Sampling::default(),
            sampler: None,
            stop: Vec::new(),
            include_stop: false,
            logprobs: None,
            prompt_logprobs: false,
            parse_reply: None,
            parsers: Vec::new(),
            thinking_token_budget: None,
            prediction: None,
            filters: Vec::new(),
            template: None,
            user: None,
            metadata: BTreeMap::new(),
            routed_to: None,
            cache_salt: None,
            team: None,
            wait_times: None,
        }
    }

    pub(crate) fn validate(&self, limits: &Limits) -> Result<(), Error> {
        self.team.iter().try_for_each(|team| team.validate(limits))?;
        self.sampling.validate()?;
        check_range(
            "max_new_tokens",
            self.max_new_tokens,
            usize::from(!self.prompt_logprobs)..,
            "at least 1",
        )?;
        check_range("truncate", self.truncate, 1.., "at least 1")?;
        check_range("logprobs", self.logprobs, ..=MAX_TOP_LOGPROBS, format!("at most {MAX_TOP_LOGPROBS}"))?;
        at_most("stop", self.stop.len(), limits.stop_strings)?;
        self.stop.iter().try_for_each(|stop| check_marker("stop", stop))?;
        at_most("filters", self.filters.len(), limits.filters)?;
        at_most("parser", self.parsers.len(), limits.filters)?;
        check_calls(&self.filters, self.template.iter().chain(&self.parsers).chain(&self.sampler))?;
        self.validate_tool_names()?;
        match &self.input {
            Input::Chat(chat) => chat.validate(),
            _ => Ok(()),
        }
    }

    fn validate_tool_names(&self) -> Result<(), Error> {
        let Some(options) = &self.parse_reply else { return Ok(()) };
        let declared: HashSet<_> = self.callable_tools().into_iter().filter_map(tool_name).collect();
        match options.tool_names.iter().find(|name| !declared.contains(name.as_str())) {
            Some(name) => Err(Error::invalid(
                "tool_names",
                format!("has {}, which is not one of the chat's tools", quoted(name)),
            )),
            None if options.call_required && declared.is_empty() => {
                Err(Error::invalid("call_required", "is set, but `tool_names` is empty"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn team_name(&self) -> Option<String> {
        self.team.as_ref().map(|team| team.name.clone())
    }

    /// Those of the chat's tools that the reply may call.
    pub(crate) fn callable_tools(&self) -> Vec<&Value> {
        let (Input::Chat(chat), Some(options)) = (&self.input, &self.parse_reply) else { return Vec::new() };
        let names: HashSet<_> = options.tool_names.iter().map(String::as_str).collect();
        chat.tools.iter().filter(|tool| tool_name(tool).is_some_and(|name| names.contains(name))).collect()
    }

    /// Whether the reply must be a call or fit a response format, once any reasoning is over.
    pub(crate) fn constrains_answer(&self) -> bool {
        self.parse_reply
            .as_ref()
            .is_some_and(|options| options.call_required || options.response_format.is_some())
    }
}

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Chat> for Input {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

fn tool_name(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}
