//! `/v1/embeddings`.

use std::io;

use axum::Extension;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bulkhead_engine::{EmbedRequest, Embeddings, Input};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::fields::{InputUsage, RetrievalFields};
use crate::http::app::{App, State};
use crate::http::body::JsonBody;
use crate::http::error::ApiError;
use crate::http::observe::trace::Trace;

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
#[schema(example = json!({ "model": "embed", "input": ["The ferry leaves at noon.", "It rains."] }))]
struct EmbeddingRequest {
    #[serde(flatten)]
    fields: EmbeddingFields,
    #[serde(flatten)]
    shared: RetrievalFields,
}

#[derive(Deserialize, ToSchema)]
struct EmbeddingFields {
    input: EmbeddingInput,
    #[serde(default)]
    encoding_format: EncodingFormat,
    /// Keeps only the first numbers of each vector, which is then normalized if the model normalizes.
    dimensions: Option<usize>,
}

/// Texts get the model's special tokens. Token ids are the model's own, and are taken as they are.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, a list of strings, a list of token ids or a list of such lists"
)]
enum EmbeddingInput {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    #[default]
    Float,
    Base64,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is written in parts")]
struct EmbeddingList {
    object: &'static str,
    model: String,
    usage: InputUsage,
    data: Vec<Embedding>,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// The bytes of little-endian 32-bit floats.
    Base64(String),
}

/// Give a vector for each text.
#[utoipa::path(post, path = "/v1/embeddings", tag = "Retrieval", operation_id = "embeddings",
    request_body = EmbeddingRequest, responses((status = OK, body = EmbeddingList)))]
pub async fn create(
    app: State,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let (fields, shared): (EmbeddingFields, RetrievalFields) = (body.parse()?, body.parse()?);
    // The engine charges for the texts from here on.
    drop(body);
    let mut request = EmbedRequest::new(fields.input.into_list());
    (request.dimensions, request.truncate) = (fields.dimensions, shared.truncate()?);
    (request.model, request.user, request.metadata) = (shared.model, shared.user, shared.metadata);

    let embeddings = trace.embed(request).await;
    let embeddings = embeddings.map_err(|error| ApiError::from(error).renamed(&[("inputs", "input")]))?;
    let body = write(&app, embeddings, fields.encoding_format);
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// As JSON the vectors take three times the memory, so each is written only when the client is ready for it.
fn write(app: &App, embeddings: Embeddings, format: EncodingFormat) -> Body {
    let Embeddings { model, vectors, prompt_tokens, .. } = embeddings;
    let (count, vector_bytes) = (vectors.len(), vectors.first().map_or(0, |vector| size_of_val(&**vector)));
    let mut bytes = Vec::with_capacity(count * vector_bytes);
    bytes.extend(vectors.into_iter().flatten().flat_map(f32::to_le_bytes));
    let transfer = app.transfers.begin(bytes);

    let (model, usage) = (json!(model), json!(InputUsage::new(prompt_tokens)));
    let opening = format!(r#"{{"object":"list","model":{model},"usage":{usage},"data":["#);
    let items = (0..count).map(move |index| {
        let bytes = transfer.read(index * vector_bytes, vector_bytes)?;
        let embedding = match format {
            EncodingFormat::Float => {
                Vector::Floats(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
            }
            EncodingFormat::Base64 => Vector::Base64(BASE64_STANDARD.encode(bytes)),
        };
        let item = serde_json::to_string(&Embedding { object: "embedding", index, embedding })?;
        io::Result::Ok(item + if index + 1 < count { "," } else { "]}" })
    });
    Body::from_stream(futures::stream::iter(std::iter::once(Ok(opening)).chain(items)))
}

impl EmbeddingInput {
    fn into_list(self) -> Vec<Input> {
        match self {
            Self::Text(text) => vec![Input::Text(text)],
            Self::Texts(texts) => texts.into_iter().map(Input::Text).collect(),
            Self::Tokens(tokens) => vec![Input::Tokens(tokens)],
            Self::TokenLists(lists) => lists.into_iter().map(Input::Tokens).collect(),
        }
    }
}
