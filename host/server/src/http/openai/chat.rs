//! `/v1/chat/completions` and `/apply-template`.

use axum::response::Response;
use axum::{Extension, Json};
use bulkhead_engine::{Chat, Input, Message};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::chat_reply::{ChatChoice, ChatWriter};
use super::choices::Choices;
use super::constraints::ConstraintFields;
use super::envelope::{ChoiceWriter, Reply};
use super::options::{Options, UnsupportedOptions};
use super::tools::{self, ToolChoice};
use crate::http::app::State;
use crate::http::body::JsonBody;
use crate::http::caller::Role;
use crate::http::common::{Common, PluginReport, refuse_unsupported, reports};
use crate::http::error::ApiError;
use crate::http::observe::trace::Trace;
use crate::http::sampler_fields::SamplerFields;

#[derive(ToSchema)]
#[schema(example = json!({ "messages": [{ "role": "user", "content": "Hello" }], "max_tokens": 8 }))]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
pub struct ChatRequest {
    #[serde(flatten)]
    fields: ChatFields,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    constraints: ConstraintFields,
    #[serde(flatten)]
    common: Common,
    #[serde(flatten)]
    samplers: SamplerFields,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents what the engine's `Message` reads")]
struct ChatMessage {
    #[schema(example = "user")]
    role: String,
    /// A string, a list of `{"type": "text", "text"}`, or null.
    #[schema(example = "Hello")]
    content: Option<Value>,
    name: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Value>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct ChatFields {
    #[schema(value_type = Vec<ChatMessage>)]
    messages: Vec<Message>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters"}}`.
    #[serde(default)]
    tools: Vec<Value>,
    /// `required` or a named function is enforced by a grammar.
    tool_choice: Option<ToolChoice>,
    /// By default true, unless a call is required.
    parallel_tool_calls: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    /// By default true, unless `continue_final_message` is true.
    add_generation_prompt: Option<bool>,
    /// The reply continues the text of the last message instead of starting a new message.
    continue_final_message: Option<bool>,
    /// Variables for the template, such as `enable_thinking`.
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Map<String, Value>,
    /// Passed to the template as a variable.
    reasoning_effort: Option<String>,
}

#[derive(Deserialize)]
struct UnsupportedFields {
    functions: Option<Value>,
    function_call: Option<Value>,
    audio: Option<Value>,
    modalities: Option<Vec<String>>,
    web_search_options: Option<Value>,
    echo: Option<bool>,
}

/// Answer a conversation.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", operation_id = "chat_completions",
    request_body = ChatRequest,
    responses((status = OK, content((Reply<ChatChoice> = "application/json"), (String = "text/event-stream")))))]
pub async fn complete(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let mut fields: ChatFields = body.parse()?;
    body.parse::<UnsupportedFields>()?.refuse()?;
    body.parse::<UnsupportedOptions>()?.refuse()?;
    let mut request = body.parse::<Common>()?.request("".into(), &app);
    let mut reply_options = body.parse::<Options>()?.apply(&mut request, &app)?;
    reply_options.constrain(body.parse()?)?;
    body.parse::<SamplerFields>()?.apply(&mut request)?;

    request.logprobs = (fields.logprobs == Some(true)).then_some(fields.top_logprobs.unwrap_or(0));
    if request.logprobs.is_none() && fields.top_logprobs.is_some_and(|count| count > 0) {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    let tool_use = tools::tool_use(&fields.tools, fields.tool_choice.take(), fields.parallel_tool_calls)?;
    let parallel_calls = tool_use.allows_parallel_calls();
    tool_use.apply(&mut request, reply_options.format.take());
    let writer = || ChatWriter::new(request.logprobs.is_some(), parallel_calls);
    let writers = std::iter::repeat_with(writer).take(reply_options.choices).collect();
    let (inputs, reservation) = (vec![fields.into_input()], body.into_reservation());
    Choices { request, inputs, reply_options, writers, reservation }.respond(&app, role, trace).await
}

#[derive(Serialize, ToSchema)]
pub struct Rendered {
    prompt: String,
    pub tokens: Vec<u32>,
    pub model: String,
    plugins: Vec<PluginReport>,
}

/// The prompt that a chat request would run, without loading weights.
#[utoipa::path(post, path = "/apply-template", tag = "OpenAI", request_body = ChatRequest,
    responses((status = OK, body = Rendered)))]
pub async fn apply_template(
    app: State,
    Extension(role): Extension<Role>,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Json<Rendered>, ApiError> {
    let mut request = body.parse::<Common>()?.request(body.parse::<ChatFields>()?.into_input(), &app);
    request.truncate = body.parse::<Options>()?.truncate;
    let _reservation = body.into_reservation();
    let rendered = trace
        .render(request)
        .await
        .map_err(|error| ApiError::from(error).renamed(ChatWriter::FIELD_NAMES))?;
    let plugins = reports(rendered.plugins, &role);
    Ok(Json(Rendered { prompt: rendered.text, tokens: rendered.tokens, model: rendered.model, plugins }))
}

impl ChatFields {
    fn into_input(self) -> Input {
        let mut chat = Chat::new(self.messages);
        chat.tools = self.tools;
        chat.continue_final_message = self.continue_final_message == Some(true);
        chat.add_generation_prompt = self.add_generation_prompt.unwrap_or(!chat.continue_final_message);
        chat.variables = self.chat_template_kwargs;
        chat.variables.extend(self.reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        chat.into()
    }
}

impl UnsupportedFields {
    fn refuse(&self) -> Result<(), ApiError> {
        let text_only = "these models read and write only text";
        refuse_unsupported(&[
            ("functions", self.functions.is_some(), "use `tools`"),
            ("function_call", self.function_call.is_some(), "use `tool_choice`"),
            ("audio", self.audio.is_some(), text_only),
            ("modalities", self.modalities.iter().flatten().any(|modality| modality != "text"), text_only),
            ("web_search_options", self.web_search_options.is_some(), "offer a search as one of `tools`"),
            ("echo", self.echo == Some(true), "/apply-template shows the prompt"),
        ])
    }
}
