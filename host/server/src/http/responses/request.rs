//! From the body of a Responses request to the engine's request.

use bulkhead_engine::{Chat, PluginCall};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::input::InputReader;
use super::output::ItemFormat;
use super::reply::{Context, ResponseWriter, Storage};
use super::shapes::{Settings, to_text};
use super::tools::Tools;
use crate::http::access::KeyId;
use crate::http::app::App;
use crate::http::body::JsonBody;
use crate::http::caller::Role;
use crate::http::common::{Common, refuse_unsupported, schema_filter, strict_schema_filter};
use crate::http::conversation::history::{self, Item};
use crate::http::conversation::thinking::set_thinking;
use crate::http::conversation::tools::Function;
use crate::http::error::ApiError;
use crate::http::node::Node;
use crate::http::observe::trace::Trace;
use crate::http::openai::constraints::ConstraintFields;
use crate::http::openai::options::Options;
use crate::http::sampler_fields::SamplerFields;
use crate::http::single_reply::{SingleReply, read_options};

/// Allows for the pointers to a text that is kept until the reply ends.
const KEPT_TEXT_BYTES: usize = 64;

#[derive(ToSchema)]
#[schema(example = json!({ "input": "Hello", "max_output_tokens": 8 }))]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
pub struct ResponsesRequest {
    #[serde(flatten)]
    fields: ResponsesFields,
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
struct ResponsesFields {
    /// A string, or a list of messages, reasoning, calls, their outputs and references to stored items.
    #[serde(default)]
    #[schema(example = "Hello")]
    input: Value,
    /// A system message, which a later response does not inherit.
    instructions: Option<String>,
    /// A stored response, whose conversation comes before `input`.
    previous_response_id: Option<String>,
    /// By default true.
    store: Option<bool>,
    /// A ceiling, which is cut to what the context and the memory budget have left.
    #[schema(example = 20)]
    max_output_tokens: Option<usize>,
    /// Each has the type `function`, `custom` or `namespace`. Hosted tools, such as web search, are ignored.
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    tools: Value,
    /// `auto`, `none`, `required`, `{"type": "function", "name"}` or `{"type": "allowed_tools", "mode", "tools"}`.
    #[serde(default)]
    tool_choice: Value,
    /// By default true, unless a call is required.
    parallel_tool_calls: Option<bool>,
    /// `{"format": {"type", "schema", "strict"}}`, whose type is `text`, `json_object` or `json_schema`.
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    text: Value,
    #[serde(default)]
    reasoning: ReasoningOptions,
    /// `message.output_text.logprobs` and `reasoning.encrypted_content` have an effect.
    #[serde(default)]
    include: Vec<String>,
    top_logprobs: Option<usize>,
    /// No item is dropped even with `auto`. A prompt that is too long is refused.
    truncation: Option<String>,
    /// The newer name of `user`.
    safety_identifier: Option<String>,
    /// Variables for the template, such as `enable_thinking`.
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
struct ReasoningOptions {
    /// Passed to the template as `reasoning_effort`. `none` switches reasoning off.
    effort: Option<String>,
    /// If set, the whole reasoning is given as its summary too.
    summary: Option<String>,
}

#[derive(Deserialize)]
struct UnsupportedFields {
    background: Option<bool>,
    conversation: Option<Value>,
    prompt: Option<Value>,
    messages: Option<Value>,
}

pub fn translate(
    body: JsonBody,
    app: &App,
    trace: &Trace,
    role: Role,
    key: KeyId,
) -> Result<SingleReply<ResponseWriter>, ApiError> {
    let fields: ResponsesFields = body.parse()?;
    body.parse::<UnsupportedFields>()?.refuse()?;
    let (mut request, mut options) = read_options(&body, app)?;
    let mut reservation = body.into_reservation();
    let includes = |name: &str| fields.include.iter().any(|included| included == name);
    request.max_new_tokens = fields.max_output_tokens.or(request.max_new_tokens);
    request.user = request.user.or(fields.safety_identifier);
    request.logprobs = includes("message.output_text.logprobs").then_some(fields.top_logprobs.unwrap_or(0));

    let mut tools = Tools::default();
    tools.add(&Node::new("tools", &fields.tools))?;
    let reader = InputReader { store: &app.store, key, reservation: &mut reservation, tools: &mut tools };
    let items = reader.read(fields.previous_response_id.as_deref(), &Node::new("input", &fields.input))?;
    let storage = (fields.store != Some(false)).then(|| Storage {
        store: app.store.clone(),
        key,
        items: items.iter().map(to_text).collect(),
    });

    let tool_use =
        tools.read_choice(&Node::new("tool_choice", &fields.tool_choice), fields.parallel_tool_calls)?;
    let parallel_calls = tool_use.allows_parallel_calls();
    options.set_format("text.format", read_format(&Node::new("text", &fields.text))?)?;
    tool_use.apply(&mut request, options.format.take());

    let instructions = fields.instructions.clone().map(Item::System);
    let mut chat = Chat::new(history::messages(instructions.into_iter().chain(items))?);
    chat.tools = tools.functions.into_iter().map(Function::into_definition).collect();
    chat.variables = fields.chat_template_kwargs;
    if let Some(effort) = &fields.reasoning.effort {
        chat.variables.insert("reasoning_effort".into(), effort.as_str().into());
        set_thinking(effort != "none", &mut chat, &mut request);
    }
    request.input = chat.into();

    let or_default = |value: Value, default: Value| if value.is_null() { default } else { value };
    let settings = to_text(&Settings {
        instructions: fields.instructions,
        tools: or_default(fields.tools, json!([])),
        tool_choice: or_default(fields.tool_choice, json!("auto")),
        parallel_tool_calls: parallel_calls,
        text: or_default(fields.text, json!({ "format": { "type": "text" } })),
        reasoning: json!(fields.reasoning),
        max_output_tokens: request.max_new_tokens,
        temperature: request.sampling.temperature,
        top_p: request.sampling.top_p,
        metadata: json!(request.metadata),
        user: request.user.clone(),
        truncation: "disabled",
    });
    let kept_texts = storage.iter().flat_map(|storage| &storage.items).chain([&settings]);
    let kept_bytes = kept_texts.map(|text| text.len() + KEPT_TEXT_BYTES).sum::<usize>()
        + tools.declared.keys().map(|name| 2 * (name.len() + KEPT_TEXT_BYTES)).sum::<usize>();
    let writer = ResponseWriter::new(Context {
        format: ItemFormat {
            response: rand::random(),
            tools: tools.declared,
            has_summary: fields.reasoning.summary.is_some_and(|summary| summary != "none"),
            has_encrypted_content: includes("reasoning.encrypted_content"),
        },
        settings,
        previous_response_id: fields.previous_response_id,
        parallel_calls,
        has_logprobs: request.logprobs.is_some(),
        wants_truncation: fields.truncation.as_deref() == Some("auto"),
        storage,
        role,
        reservation: trace.reserve_intake(kept_bytes)?,
    });
    Ok(SingleReply { request, reservation, options, writer })
}

fn read_format(text: &Node) -> Result<Option<PluginCall>, ApiError> {
    text.optional(Node::kind)?;
    let format = text.get("format");
    match format.optional(Node::kind)? {
        None | Some(Some("text")) => Ok(None),
        Some(Some("json_object")) => Ok(Some(schema_filter(json!({ "type": "object" })))),
        Some(Some("json_schema")) => {
            let schema = format.get("schema");
            if schema.value.is_null() {
                return Err(schema.expected("a JSON schema"));
            }
            let filter = if format.get("strict").flag()? { strict_schema_filter } else { schema_filter };
            Ok(Some(filter(schema.value.clone())))
        }
        Some(_) => Err(format.get("type").expected("text, json_object or json_schema")),
    }
}

impl UnsupportedFields {
    fn refuse(&self) -> Result<(), ApiError> {
        refuse_unsupported(&[
            ("background", self.background == Some(true), "keep the connection open, or use `stream`"),
            ("conversation", self.conversation.is_some(), "use `previous_response_id`"),
            ("prompt", self.prompt.is_some(), "send its text as `instructions` or `input`"),
            ("messages", self.messages.is_some(), "send them as `input`"),
        ])
    }
}
