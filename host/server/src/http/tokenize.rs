//! `/tokenize`, which has one shape in TGI and another in vLLM.
//!
//! vllm-router asks for the tokens of every request. If it gets none, it routes by load alone and says nothing.

use axum::{Extension, Json};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::app::State;
use super::body::JsonBody;
use super::caller::Role;
use super::common::{Common, refuse_unsupported};
use super::error::ApiError;
use super::observe::trace::Trace;
use super::openai::chat::{self, ChatRequest};
use super::tgi::{self, GenerateRequest, Piece};

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
enum TokenizeRequest {
    Tgi(Box<GenerateRequest>),
    Prompt { prompt: String, model: Option<String> },
    Chat(Box<ChatRequest>),
}

/// The fields that tell the shapes apart.
#[derive(Deserialize)]
struct Inputs {
    inputs: Option<IgnoredAny>,
    messages: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct VllmFields {
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Tokenized {
    /// For `inputs`.
    Tgi(Vec<Piece>),
    /// For `prompt` or `messages`.
    Vllm { tokens: Vec<u32>, count: usize, max_model_len: Option<usize> },
}

/// Split TGI's `inputs`, or vLLM's `prompt` or `messages`, into tokens, without loading weights.
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeRequest,
    responses((status = OK, body = Tokenized)))]
pub async fn tokenize(
    app: State,
    role: Extension<Role>,
    trace: Extension<Trace>,
    body: JsonBody,
) -> Result<Json<Tokenized>, ApiError> {
    let is_chat = match body.parse()? {
        Inputs { inputs: None, messages: Some(_), prompt: None } => true,
        Inputs { inputs: None, messages: None, prompt: Some(_) } => false,
        Inputs { inputs: None, messages: Some(_), prompt: Some(_) } => {
            return Err(ApiError::invalid("prompt", "conflicts with `messages`; give only one"));
        }
        _ => return tgi::tokenize(&app, &trace, body).await.map(|pieces| Json(Tokenized::Tgi(pieces))),
    };
    let VllmFields { prompt, add_special_tokens, return_token_strs } = body.parse()?;
    refuse_unsupported(&[
        // vLLM adds them to a prompt by default, and leaves those of a chat to its template.
        (
            "add_special_tokens",
            add_special_tokens == Some(is_chat),
            "the tokens are those that the model would get",
        ),
        ("return_token_strs", return_token_strs == Some(true), "send `inputs` to get each token's text"),
    ])?;
    let (tokens, model) = if let Some(prompt) = prompt {
        let request = body.parse::<Common>()?.request(prompt.into(), &app);
        let _reservation = body.into_reservation();
        let rendered = trace.render(request).await;
        let rendered = rendered.map_err(|error| ApiError::from(error).renamed(&[("input", "prompt")]))?;
        (rendered.tokens, rendered.model)
    } else {
        let Json(rendered) = chat::apply_template(app.clone(), role, trace, body).await?;
        (rendered.tokens, rendered.model)
    };
    let max_model_len = app.engine.context_tokens(&model).await;
    Ok(Json(Tokenized::Vllm { count: tokens.len(), tokens, max_model_len }))
}
