//! `/openapi.json`, from the handlers' annotations and the types that they read and write.

use std::sync::LazyLock;

use axum::Json;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::error::{AnthropicErrorBody, ErrorBody, ErrorShape, OpenAiErrorBody};
use super::{
    adapters, dashboard, messages, models, observe, openai, plugins, reload, responses, retrieval, tgi, usage,
};

#[derive(OpenApi)]
#[openapi(
    info(title = "Bulkhead"),
    paths(
        tgi::generate, tgi::generate_stream, tgi::generate_or_stream, super::tokenize::tokenize,
        openai::chat::complete, openai::chat::apply_template, openai::completions::complete,
        openai::models::list, openai::models::show,
        responses::create, responses::show, responses::remove, messages::create, messages::count_tokens,
        models::list, models::show, models::add, models::remove, models::load, models::unload,
        adapters::load, adapters::unload,
        retrieval::embeddings::create, retrieval::rerank::rerank, retrieval::rerank::rerank_v2,
        retrieval::rerank::rerank_unversioned,
        plugins::list, plugins::show, plugins::upload, plugins::configure, plugins::roll_back, plugins::remove,
        observe::status::health, observe::status::status, observe::status::status_history, observe::status::info, observe::metrics::scrape,
        usage::report, reload::reload, dashboard::page, dashboard::file, document,
    ),
    components(schemas(ErrorBody, OpenAiErrorBody, AnthropicErrorBody)),
    security((), ("key" = []), ("x-api-key" = [])),
)]
struct Api;

/// The documented route that a path belongs to, and what stands for its `{name}` or `{id}`.
pub fn route_of(path: &str) -> Option<(&'static str, Option<&str>)> {
    static ROUTES: LazyLock<Vec<String>> = LazyLock::new(|| Api::openapi().paths.paths.into_keys().collect());
    let matches =
        ROUTES.iter().filter_map(|route| match route.split_once("{name}").or(route.split_once("{id}")) {
            Some((before, after)) => {
                Some((route.as_str(), Some(path.strip_prefix(before)?.strip_suffix(after)?)))
            }
            None => (route == path).then_some((route, None)),
        });
    matches.min_by_key(|(_, name)| name.map(str::len))
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", tag = "Server", responses((status = OK, body = Value)))]
pub async fn document() -> Json<Value> {
    // What is the same for every route is added here.
    let mut api = json!(Api::openapi());
    api["components"]["securitySchemes"] = json!({
        "key": { "type": "http", "scheme": "bearer" },
        "x-api-key": { "type": "apiKey", "in": "header", "name": "x-api-key" },
    });
    for (path, item) in api["paths"].as_object_mut().into_iter().flatten() {
        let name = match ErrorShape::of(path) {
            ErrorShape::Tgi => "ErrorBody",
            ErrorShape::OpenAi => "OpenAiErrorBody",
            ErrorShape::Anthropic => "AnthropicErrorBody",
        };
        let failure = json!({ "$ref": format!("#/components/schemas/{name}") });
        for operation in item.as_object_mut().into_iter().flat_map(|item| item.values_mut()) {
            let responses = &mut operation["responses"];
            if let Some(schema) = responses.pointer_mut("/200/content/text~1event-stream/schema") {
                *schema = event_schema(schema, &failure);
            }
            responses["default"] = json!({ "description": "A failure", "content": { "application/json": { "schema": failure } } });
        }
    }
    Json(api)
}

/// A handler's annotation gives the schema of an event's data. This wraps it in the schema of a server-sent
/// event, whose `data` is JSON text that holds either that data or a failure.
fn event_schema(data: &Value, failure: &Value) -> Value {
    let data = match data.get("$ref") {
        Some(_) => {
            json!({ "type": "string", "contentMediaType": "application/json", "contentSchema": { "anyOf": [data, failure] } })
        }
        None => data.clone(),
    };
    json!({ "type": "object", "required": ["data"], "properties": { "data": data } })
}
