//! `/v1/completions`.

use axum::Extension;
use axum::response::Response;
use bulkhead_engine::{Input, Token, Update};
use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::choices::Choices;
use super::constraints::ConstraintFields;
use super::envelope::{ChoiceWriter, Reply, finish_reason};
use super::options::{Options, UnsupportedOptions};
use crate::http::app::State;
use crate::http::body::JsonBody;
use crate::http::caller::Role;
use crate::http::common::{Common, refuse_unsupported};
use crate::http::error::{ApiError, FieldNames};
use crate::http::integers::exact_integer;
use crate::http::observe::trace::Trace;
use crate::http::sampler_fields::SamplerFields;

/// The most prompts in one request.
pub const MAX_PROMPTS: usize = 64;
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
struct CompletionRequest {
    #[serde(flatten)]
    fields: CompletionFields,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    constraints: ConstraintFields,
    #[serde(flatten)]
    common: Common,
    #[serde(flatten)]
    samplers: SamplerFields,
}

#[derive(Deserialize, ToSchema)]
struct CompletionFields {
    #[serde(deserialize_with = "read_prompts")]
    #[schema(value_type = Prompts)]
    prompt: Vec<Input>,
    /// Start the text with the prompt, and with `logprobs` give the prompt's log-probabilities too.
    echo: Option<bool>,
    /// Give log-probabilities, with this many alternatives.
    logprobs: Option<usize>,
    /// Must be empty.
    suffix: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    #[schema(value_type = Vec<u32>)]
    Tokens(Vec<TokenId>),
    #[schema(value_type = Vec<Vec<u32>>)]
    TokenLists(Vec<Vec<TokenId>>),
}

/// An untagged enum reads its input before it knows the types, so ids such as `16.0` are converted here.
struct TokenId(u32);

impl<'de> Deserialize<'de> for TokenId {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let id = exact_integer(f64::deserialize(from)?).and_then(|id| id.try_into().ok());
        id.map(Self).ok_or_else(|| de::Error::custom("expected a token id"))
    }
}

fn read_prompts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Input>, D::Error> {
    let tokens = |ids: Vec<TokenId>| Input::Tokens(ids.into_iter().map(|TokenId(id)| id).collect());
    let inputs: Vec<_> = match Prompts::deserialize(from)? {
        Prompts::Text(text) => vec![Input::Text(text)],
        Prompts::Texts(texts) => texts.into_iter().map(Input::Text).collect(),
        Prompts::Tokens(ids) => vec![tokens(ids)],
        Prompts::TokenLists(lists) => lists.into_iter().map(tokens).collect(),
    };
    match inputs.len() {
        1..=MAX_PROMPTS => Ok(inputs),
        count => Err(de::Error::custom(format!("there must be 1 to {MAX_PROMPTS} prompts, not {count}"))),
    }
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    /// `stop` or `length`.
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    /// The model's raw log-probabilities, before masks, biases and temperature. A prompt's first token has
    /// none.
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<Object>>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// Each token's offset, in characters of this choice's text.
    text_offset: Vec<usize>,
}

/// Continue one or more plain prompts.
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", operation_id = "completions",
    request_body = CompletionRequest,
    responses((status = OK, content(
        (Reply<CompletionChoice> = "application/json"), (String = "text/event-stream")))))]
pub async fn complete(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let CompletionFields { prompt: inputs, echo, logprobs, suffix } = body.parse()?;
    refuse_unsupported(&[(
        "suffix",
        suffix.is_some_and(|suffix| !suffix.is_empty()),
        "spell it out in the prompt",
    )])?;
    body.parse::<UnsupportedOptions>()?.refuse()?;
    let mut request = body.parse::<Common>()?.request("".into(), &app);
    request.max_new_tokens = Some(DEFAULT_MAX_TOKENS);
    let mut reply_options = body.parse::<Options>()?.apply(&mut request, &app)?;
    reply_options.constrain(body.parse()?)?;
    body.parse::<SamplerFields>()?.apply(&mut request)?;
    request.filters.extend(reply_options.format.take());
    request.logprobs = logprobs;

    // Text can be echoed as it came, and then the prompt may come from the prefix cache.
    let is_verbatim =
        matches!(inputs[0], Input::Text(_)) && request.template.is_none() && request.truncate.is_none();
    request.prompt_logprobs =
        echo == Some(true) && (logprobs.is_some() || request.max_new_tokens == Some(0) || !is_verbatim);
    let mut reservation = body.into_reservation();
    let mut writers = Vec::new();
    for input in inputs.iter().flat_map(|input| std::iter::repeat_n(input, reply_options.choices)) {
        let echoed = match input {
            Input::Text(text) if echo == Some(true) && !request.prompt_logprobs => text,
            _ => "",
        };
        reservation.grow(echoed.len())?;
        writers.push(CompletionWriter { echoed: echoed.into(), logprobs: logprobs.is_some(), chars: 0 });
    }
    Choices { request, inputs, reply_options, writers, reservation }.respond(&app, role, trace).await
}

struct CompletionWriter {
    /// The prompt, if it is still to be echoed.
    echoed: String,
    logprobs: bool,
    /// The length of the text so far, for `text_offset`.
    chars: usize,
}

impl ChoiceWriter for CompletionWriter {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const FIELD_NAMES: FieldNames = &[("input", "prompt")];
    type Complete = CompletionChoice;
    type Chunk = CompletionChoice;

    fn complete(&mut self, index: usize, all: &Update) -> CompletionChoice {
        let mut text = std::mem::take(&mut self.echoed);
        let mut logprobs = self.logprobs.then(CompletionLogprobs::default);
        for token in all.prompt.iter().chain(&all.tokens) {
            logprobs.iter_mut().for_each(|logprobs| logprobs.push(token, self.chars));
            self.chars += token.text.chars().count();
            text += &token.text;
        }
        CompletionChoice { index, text, logprobs, finish_reason: all.finish.as_ref().map(finish_reason) }
    }

    fn chunks(&mut self, index: usize, update: &Update) -> Vec<CompletionChoice> {
        vec![self.complete(index, update)]
    }
}

impl CompletionLogprobs {
    fn push(&mut self, token: &Token, offset: usize) {
        let entry = |token: &Token| (token_label(token), token.logprob.into());
        self.tokens.push(token_label(token));
        self.token_logprobs.push(token.logprob);
        self.top_logprobs
            .push(token.logprob.map(|_| token.alternatives.iter().chain([token]).map(entry).collect()));
        self.text_offset.push(offset);
    }
}

/// Writes a token as OpenAI does, so that parts of characters stay distinct as keys.
fn token_label(token: &Token) -> String {
    String::from_utf8(token.bytes.clone()).unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}
