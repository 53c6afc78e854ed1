//! The one place where a failure becomes a status and a body.

use std::fmt::Display;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bulkhead_engine::ErrorKind;
use serde::Serialize;
use utoipa::ToSchema;

use crate::flags;
use crate::type_errors::reword_number;

/// Longer messages are shortened, since a message may quote megabytes of what the caller sent.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    field: Option<String>,
    exceeded_context_tokens: Option<usize>,
    /// The `Retry-After` of a 429.
    retry_seconds: u64,
}

/// The engine's names for fields, each with the name that a route gives it.
pub type FieldNames = &'static [(&'static str, &'static str)];

/// A failure on any route outside `/v1`.
#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    error: String,
    error_type: &'static str,
}

/// A failure on a route under `/v1/messages`.
#[derive(Serialize, ToSchema)]
pub struct AnthropicErrorBody {
    r#type: &'static str,
    error: AnthropicError,
}

#[derive(Serialize, ToSchema)]
struct AnthropicError {
    r#type: &'static str,
    message: String,
}

/// A failure on any other route under `/v1`.
#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorBody {
    error: OpenAiError,
}

#[derive(Serialize, ToSchema)]
struct OpenAiError {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

/// The API whose clients call a path, and so read its errors.
pub enum ErrorShape {
    Tgi,
    OpenAi,
    Anthropic,
}

impl ErrorShape {
    pub fn of(path: &str) -> Self {
        match path.strip_prefix("/v1/") {
            Some(rest) if rest.split('/').next() == Some("messages") => Self::Anthropic,
            Some(_) => Self::OpenAi,
            None => Self::Tgi,
        }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            // Cut the middle, since the cause tends to come before the quotation and the remedy after it.
            let half = MAX_MESSAGE_BYTES / 2;
            message.replace_range(
                message.floor_char_boundary(half)..message.ceil_char_boundary(message.len() - half),
                "...",
            );
        }
        Self { status, message, field: None, exceeded_context_tokens: None, retry_seconds: 1 }
    }

    pub fn malformed(message: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        let field = &field[..field.floor_char_boundary(MAX_MESSAGE_BYTES)];
        Self { field: Some(field.into()), ..Self::malformed(format!("`{field}` {problem}")) }
    }

    pub fn not_found(self) -> Self {
        Self { status: StatusCode::NOT_FOUND, ..self }
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        Self { retry_seconds: seconds, ..self }
    }

    pub fn with_note(self, note: &str) -> Self {
        Self { message: format!("{}. {note}", self.message), ..self }
    }

    pub fn exceeds_context(&self) -> bool {
        self.exceeded_context_tokens.is_some()
    }

    /// Replaces the engine's names for fields with the names that the caller used.
    pub fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        if self.field.is_some() {
            for (engine_name, wire_name) in names {
                self.message = self.message.replace(&format!("`{engine_name}`"), &format!("`{wire_name}`"));
                self.field =
                    self.field.map(|field| if field == *engine_name { (*wire_name).into() } else { field });
            }
        }
        self
    }

    pub fn body(&self) -> ErrorBody {
        ErrorBody { error: self.message.clone(), error_type: self.error_type() }
    }

    pub fn error_type(&self) -> &'static str {
        self.labels().0
    }

    /// The message, if the failure is the server's own.
    pub fn internal_message(&self) -> Option<&str> {
        (self.status == StatusCode::INTERNAL_SERVER_ERROR).then_some(&self.message)
    }

    pub fn openai_body(&self) -> OpenAiErrorBody {
        let ((mut code, r#type), mut message) = (self.labels(), self.message.clone());
        if let Some(tokens) = self.exceeded_context_tokens {
            code = "context_length_exceeded";
            // Some clients go by phrases and not by the code. LangChain looks for "prompt is too long", or in
            // a stream for "exceeds the context window". LiteLLM looks for the second sentence.
            message = format!(
                "The prompt is too long and exceeds the context window. \
                 This model's maximum context length is {tokens} tokens: {message}"
            );
        } else if code == "not_found" && self.field.as_deref() == Some("model") {
            code = "model_not_found";
        }
        OpenAiErrorBody { error: OpenAiError { message, r#type, param: self.field.clone(), code } }
    }

    pub fn anthropic_body(&self) -> AnthropicErrorBody {
        let r#type = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            408 => "timeout_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            424 | 500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Anthropic's clients look for "prompt is too long" too.
        let message = self.openai_body().error.message;
        AnthropicErrorBody { r#type: "error", error: AnthropicError { r#type, message } }
    }

    /// The error's `error_type`, and OpenAI's broader `type`.
    fn labels(&self) -> (&'static str, &'static str) {
        match self.status.as_u16() {
            401 => ("unauthorized", "authentication_error"),
            403 => ("forbidden", "permission_error"),
            404 => ("not_found", "invalid_request_error"),
            405 => ("method_not_allowed", "invalid_request_error"),
            408 => ("timeout", "invalid_request_error"),
            409 => ("conflict", "invalid_request_error"),
            413 => ("too_large", "invalid_request_error"),
            422 => ("validation", "invalid_request_error"),
            424 => ("plugin", "plugin_error"),
            429 => ("overloaded", "rate_limit_error"),
            502 => ("download", "server_error"),
            503 => ("unavailable", "server_error"),
            _ => ("internal", "server_error"),
        }
    }
}

impl From<bulkhead_engine::Error> for ApiError {
    fn from(error: bulkhead_engine::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid | ErrorKind::DoesNotFit => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Rejected => StatusCode::FORBIDDEN,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Plugin => StatusCode::FAILED_DEPENDENCY,
            ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Download => StatusCode::BAD_GATEWAY,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self {
            field: error.field().map(Into::into),
            exceeded_context_tokens: error.exceeded_context_tokens(),
            ..Self::new(status, flags::message(&error))
        }
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Self::malformed(rejection.body_text())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::malformed(reword_number(&rejection.body_text()))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, self.retry_seconds.into())),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(advice);
        response.extensions_mut().insert(self);
        response
    }
}

/// Puts any failure under `/v1` in its API's shape, whether a handler, a middleware or the router made the failure.
pub async fn use_shape_of_api(request: Request, next: Next) -> Response {
    let shape = ErrorShape::of(request.uri().path());
    let mut response = next.run(request).await;
    let Some(error) = response.extensions().get::<ApiError>() else { return response };
    let body = match shape {
        ErrorShape::Tgi => return response,
        ErrorShape::OpenAi => serde_json::to_vec(&error.openai_body()),
        ErrorShape::Anthropic => serde_json::to_vec(&error.anthropic_body()),
    };
    if response.status() == StatusCode::UNPROCESSABLE_ENTITY {
        *response.status_mut() = StatusCode::BAD_REQUEST;
    }
    response.headers_mut().remove(header::CONTENT_LENGTH);
    *response.body_mut() = Body::from(body.unwrap_or_default());
    response
}
