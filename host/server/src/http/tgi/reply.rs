//! TGI's replies, whole and streamed.

use bulkhead_engine::{Finish, FinishReason, Token, Update};
use serde::Serialize;
use utoipa::ToSchema;

use super::request::ReplyOptions;
use crate::http::caller::Role;
use crate::http::common::{PluginReport, reports};
use crate::http::sse::event;

#[derive(Serialize, ToSchema)]
pub struct GenerateReply {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
    /// The model that served the request, after routing.
    model: String,
    plugins: Vec<PluginReport>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    stream_details: StreamDetails,
    prefill: Vec<TgiToken>,
    tokens: Vec<TgiToken>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<Vec<TgiToken>>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ending)]
struct StreamDetails {
    /// `length`, `eos_token` or `stop_sequence`.
    finish_reason: &'static str,
    generated_tokens: usize,
    input_length: usize,
    /// Null when decoding was greedy.
    seed: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct TgiToken {
    id: u32,
    /// Joining the text of all tokens that are not special gives the generated text.
    text: String,
    /// The model's raw log-probability, before masks, biases and temperature.
    logprob: Option<f32>,
    special: bool,
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent<'a> {
    /// The token's position in the reply, counting from 1.
    index: usize,
    token: TgiToken,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<TgiToken>>,
    /// Null until the last event.
    generated_text: Option<&'a str>,
    /// Null until the last event.
    details: Option<StreamDetails>,
    model: &'a str,
    /// Only in the last event.
    #[serde(skip_serializing_if = "Option::is_none")]
    plugins: Option<Vec<PluginReport>>,
}

/// Turns one request's updates into its reply.
pub struct ReplyWriter {
    options: ReplyOptions,
    model: String,
    role: Role,
    text: String,
    index: usize,
}

impl ReplyWriter {
    pub fn new(mut options: ReplyOptions, model: &str, role: Role) -> Self {
        Self { text: std::mem::take(&mut options.prefix), options, model: model.into(), role, index: 0 }
    }

    pub fn complete(self, update: Update) -> GenerateReply {
        let generated_text = format!("{}{}", self.text, update.text());
        let details = update.finish.as_ref().filter(|_| self.options.details).map(|finish| Details {
            stream_details: self.stream_details(finish),
            prefill: update
                .prompt
                .iter()
                .map(|token| TgiToken { special: token.special, ..token.into() })
                .collect(),
            tokens: update.tokens.iter().map(Into::into).collect(),
            top_tokens: self.options.top_tokens.then(|| update.tokens.iter().map(alternatives).collect()),
        });
        let plugins = reports(update.finish.map(|finish| finish.plugins).unwrap_or_default(), &self.role);
        GenerateReply { generated_text, details, model: self.model, plugins }
    }

    pub fn events(&mut self, mut update: Update) -> String {
        let mut events = String::new();
        for (count, token) in (1..).zip(&update.tokens) {
            self.index += 1;
            self.text += &token.text;
            let finish = update.finish.take_if(|_| count == update.tokens.len());
            events += &event(&StreamEvent {
                index: self.index,
                token: token.into(),
                top_tokens: self.options.top_tokens.then(|| alternatives(token)),
                generated_text: finish.is_some().then_some(&self.text),
                details: finish.as_ref().map(|finish| self.stream_details(finish)),
                model: &self.model,
                plugins: finish.map(|finish| reports(finish.plugins, &self.role)),
            });
        }
        events
    }

    fn stream_details(&self, finish: &Finish) -> StreamDetails {
        StreamDetails {
            finish_reason: match finish.reason {
                FinishReason::EndToken => "eos_token",
                FinishReason::StopString => "stop_sequence",
                _ => "length",
            },
            generated_tokens: finish.generated_tokens,
            input_length: finish.prompt_tokens,
            seed: self.options.sampled.then_some(finish.seed),
        }
    }
}

fn alternatives(token: &Token) -> Vec<TgiToken> {
    token.alternatives.iter().map(|other| TgiToken { special: other.special, ..other.into() }).collect()
}

impl From<&Token> for TgiToken {
    /// Clients skip special tokens, so a special token that releases held-back text does not count as
    /// special.
    fn from(token: &Token) -> Self {
        let special = token.special && token.text.is_empty();
        let text =
            if special { String::from_utf8_lossy(&token.bytes).into_owned() } else { token.text.clone() };
        Self { id: token.id, text, logprob: token.logprob, special }
    }
}
