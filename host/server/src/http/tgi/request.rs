//! TGI's request, and how it becomes the engine's.

use bulkhead_engine::unstable::replace_lone_surrogates;
use bulkhead_engine::{PluginCall, Request};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::http::app::App;
use crate::http::body::JsonBody;
use crate::http::common::{Common, Strings, refuse_unsupported, schema_filter};
use crate::http::error::ApiError;
use crate::http::sampler_fields::{Breakers, SamplerFields};

/// Other fields are refused, so that a misspelled filter cannot leave a reply unconstrained. Clients of
/// Hugging Face's hosted API send `options`, which does not bear on the result.
const FIELDS: &[&str] = &[
    "inputs",
    "parameters",
    "stream",
    "model",
    "filters",
    "template",
    "parser",
    "sampler",
    "thinking_token_budget",
    "prediction",
    "cache_salt",
    "user",
    "metadata",
    "options",
];

#[derive(Deserialize, ToSchema)]
pub struct GenerateFields {
    /// The prompt.
    #[schema(example = "The capital of France is")]
    inputs: String,
    #[serde(default)]
    parameters: Parameters,
    /// Only for `POST /`.
    stream: Option<bool>,
}

/// Decoding is greedy unless `do_sample`, `temperature`, `top_k`, `top_p` or `typical_p` is set.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "`SamplerParameters` reads llama.cpp's fields")]
struct Parameters {
    /// By default the rest of the context.
    #[schema(example = 20)]
    max_new_tokens: Option<usize>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    typical_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
    /// The stop text stays in the output.
    #[serde(alias = "stop_sequences")]
    stop: Option<Strings>,
    /// Keeps this many of the prompt's last tokens.
    truncate: Option<usize>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<usize>,
    grammar: Option<Grammar>,
    /// Must be 1.
    best_of: Option<u64>,
    /// Must be false.
    watermark: Option<bool>,
    /// The name of a registered model, like `model`.
    adapter_id: Option<String>,
    top_n_sigma: Option<f64>,
    xtc_probability: Option<f64>,
    xtc_threshold: Option<f64>,
    mirostat: Option<u8>,
    mirostat_tau: Option<f64>,
    mirostat_eta: Option<f64>,
    dry_multiplier: Option<f64>,
    dry_base: Option<f64>,
    dry_allowed_length: Option<u32>,
    dry_penalty_last_n: Option<i64>,
    dry_sequence_breakers: Option<Breakers>,
}

/// Reads llama.cpp's fields out of `parameters`. Flattening them into [`Parameters`] would lose the errors
/// that name a wrong or unknown field.
#[derive(Deserialize)]
struct SamplerParameters {
    #[serde(default)]
    parameters: SamplerFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
pub enum Grammar {
    /// A JSON schema, a string that holds one, or `{"name", "schema"}`.
    #[serde(alias = "json_object")]
    Json(Value),
    /// The same as `json`.
    JsonSchema(Value),
    Regex(String),
}

/// The options that concern the HTTP reply and not the engine's request.
pub struct ReplyOptions {
    pub stream: bool,
    pub details: bool,
    pub top_tokens: bool,
    pub sampled: bool,
    /// What `generated_text` starts with.
    pub prefix: String,
}

/// `stream` overrides the body's field of that name, for the routes that always or never stream.
pub fn parse(body: &JsonBody, stream: Option<bool>, app: &App) -> Result<(Request, ReplyOptions), ApiError> {
    body.allow_only(&[FIELDS, SamplerFields::NAMES].concat())?;
    let GenerateFields { inputs, parameters: given, stream: flag } = body.parse()?;
    let on = |flag: Option<bool>| flag == Some(true);
    let stream = on(stream.or(flag));
    refuse_unsupported(&[
        ("best_of", given.best_of.is_some_and(|count| count != 1), "send several requests"),
        ("watermark", on(given.watermark), "a filter can add one"),
        ("decoder_input_details", stream && on(given.decoder_input_details), "leave it out when streaming"),
    ])?;
    if let Some(top_p) = given.top_p.filter(|top_p| !(*top_p > 0.0 && *top_p <= 1.0)) {
        return Err(ApiError::invalid("top_p", format!("must be above 0 and at most 1, not {top_p}")));
    }

    let samples = on(given.do_sample) || given.top_k.is_some() || given.top_p.or(given.typical_p).is_some();
    let temperature = given.temperature.or((!samples).then_some(0.0));
    let top_tokens = given.top_n_tokens.unwrap_or(0);
    let options = ReplyOptions {
        stream,
        details: on(given.details) || on(given.decoder_input_details),
        top_tokens: top_tokens > 0,
        sampled: temperature != Some(0.0),
        prefix: if on(given.return_full_text) { inputs.clone() } else { String::new() },
    };

    let mut request = body.parse::<Common>()?.request(inputs.into(), app);
    request.model = given.model(request.model)?;
    request.max_new_tokens = given.max_new_tokens;
    request.truncate = given.truncate;
    request.stop = Strings::list(given.stop);
    request.include_stop = true;
    request.logprobs = (stream || options.details || options.top_tokens).then_some(top_tokens);
    request.prompt_logprobs = on(given.decoder_input_details);
    request.filters.extend(given.grammar.map(|grammar| grammar.filter("grammar")).transpose()?);
    body.parse::<SamplerParameters>()?.parameters.or(body.parse()?).apply(&mut request)?;
    let sampling = &mut request.sampling;
    sampling.temperature = temperature;
    sampling.top_k = given.top_k;
    sampling.top_p = given.top_p;
    sampling.typical_p = given.typical_p;
    sampling.repetition_penalty = given.repetition_penalty;
    sampling.frequency_penalty = given.frequency_penalty.unwrap_or(0.0);
    sampling.seed = given.seed;
    Ok((request, options))
}

/// The text and the model of a request to tokenize.
pub fn parse_inputs(body: &JsonBody, app: &App) -> Result<(String, Option<String>), ApiError> {
    let GenerateFields { inputs, parameters, .. } = body.parse()?;
    Ok((inputs, parameters.model(body.parse::<Common>()?.request("".into(), app).model)?))
}

impl Parameters {
    /// The model that `adapter_id` or the top-level `model` names.
    fn model(&self, model: Option<String>) -> Result<Option<String>, ApiError> {
        match (self.adapter_id.clone().filter(|adapter| !adapter.is_empty()), model) {
            (Some(adapter), Some(model)) if adapter != model => {
                Err(ApiError::invalid("adapter_id", "and `model` name different models; give only one"))
            }
            (adapter, model) => Ok(adapter.or(model)),
        }
    }
}

impl Grammar {
    pub fn filter(self, field: &str) -> Result<PluginCall, ApiError> {
        match self {
            Self::Regex(regex) => Ok(PluginCall::new("grammar", json!({ "regex": regex }))),
            Self::Json(Value::String(text)) | Self::JsonSchema(Value::String(text)) => {
                let not_json =
                    |error| ApiError::invalid(field, format!("has a schema that is not valid JSON: {error}"));
                let text = replace_lone_surrogates(&text).unwrap_or(text);
                serde_json::from_str(&text).map(schema_filter).map_err(not_json)
            }
            // `schema` is not a keyword of JSON Schema, so this must be the `{"name", "schema"}` wrapper.
            Self::Json(mut wrapper) | Self::JsonSchema(mut wrapper) if wrapper.get("schema").is_some() => {
                Ok(schema_filter(wrapper["schema"].take()))
            }
            Self::Json(schema) | Self::JsonSchema(schema) => Ok(schema_filter(schema)),
        }
    }
}
