//! `/v1/rerank`, `/v2/rerank` and `/rerank`, in the shape that Cohere, Jina and vLLM share.

use axum::{Extension, Json};
use bulkhead_engine::RerankRequest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{InputUsage, RetrievalFields};
use crate::http::body::JsonBody;
use crate::http::error::ApiError;
use crate::http::observe::trace::Trace;

#[derive(ToSchema)]
#[expect(dead_code, reason = "documents a body that is parsed in parts")]
#[schema(example = json!({ "model": "rerank", "query": "When is the boat?", "documents": ["At noon.", "It rains."] }))]
struct RerankBody {
    #[serde(flatten)]
    fields: RerankFields,
    #[serde(flatten)]
    shared: RetrievalFields,
}

#[derive(Deserialize, ToSchema)]
struct RerankFields {
    query: String,
    documents: Vec<GivenDocument>,
    /// Returns only this many of the best. 0 returns all, as does the default.
    #[serde(alias = "top_k")]
    top_n: Option<usize>,
    /// Whether each result has its document's text.
    return_documents: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = r#"expected a string or {"text": ...}"#)]
enum GivenDocument {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Document {
    text: String,
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    model: String,
    usage: InputUsage,
    /// Best first.
    results: Vec<RankedDocument>,
}

#[derive(Serialize, ToSchema)]
struct RankedDocument {
    /// The document's place in the request.
    index: usize,
    /// The sigmoid of the model's logit.
    relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

/// Sort documents by how well they answer a query.
#[utoipa::path(post, path = "/v1/rerank", tag = "Retrieval", request_body = RerankBody,
    responses((status = OK, body = Ranking)))]
pub async fn rerank(Extension(trace): Extension<Trace>, body: JsonBody) -> Result<Json<Ranking>, ApiError> {
    let (fields, shared): (RerankFields, RetrievalFields) = (body.parse()?, body.parse()?);
    // The engine charges for the texts from here on.
    drop(body);
    let texts = fields
        .documents
        .into_iter()
        .map(|(GivenDocument::Text(text) | GivenDocument::Object(Document { text }))| text);
    let mut request = RerankRequest::new(fields.query, texts);
    request.truncate = shared.truncate()?;
    (request.model, request.user, request.metadata) = (shared.model, shared.user, shared.metadata);
    let returned = if fields.return_documents == Some(true) { request.documents.clone() } else { Vec::new() };
    let _reservation = trace.reserve_intake(returned.iter().map(String::len).sum())?;

    let scores = trace.rerank(request).await?;

    let mut returned = returned.into_iter().map(|text| Document { text });
    let results = scores.logits.iter().enumerate().map(|(index, &logit)| RankedDocument {
        index,
        // In 32 bits, the scores of good documents would be rounded together just below 1.
        relevance_score: 1.0 / (1.0 + f64::from(-logit).exp()),
        document: returned.next(),
    });
    let mut results: Vec<_> = results.collect();
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(fields.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    Ok(Json(Ranking { model: scores.model, usage: InputUsage::new(scores.prompt_tokens), results }))
}

/// The same as `/v1/rerank`, where Cohere's current clients look for it.
#[utoipa::path(post, path = "/v2/rerank", tag = "Retrieval", request_body = RerankBody,
    responses((status = OK, body = Ranking)))]
pub async fn rerank_v2(trace: Extension<Trace>, body: JsonBody) -> Result<Json<Ranking>, ApiError> {
    rerank(trace, body).await
}

/// The same as `/v1/rerank`.
#[utoipa::path(post, path = "/rerank", tag = "Retrieval", request_body = RerankBody,
    responses((status = OK, body = Ranking)))]
pub async fn rerank_unversioned(trace: Extension<Trace>, body: JsonBody) -> Result<Json<Ranking>, ApiError> {
    rerank(trace, body).await
}
