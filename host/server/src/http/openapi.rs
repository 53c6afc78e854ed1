//! `/openapi.json`, from the handlers' annotations and the types that they read and write.

use axum::Json;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};

use super::error::{ErrorBody, OpenAiErrorBody};
use super::{models, observe, openai, plugins, tgi};

#[derive(OpenApi)]
#[openapi(
    info(title = "Bulkhead"),
    paths(
        tgi::generate, tgi::generate_stream, tgi::generate_or_stream, tgi::tokenize,
        openai::chat::complete, openai::chat::apply_template, openai::completions::complete,
        openai::models::list, openai::models::show,
        models::list, models::show, models::add, models::remove, models::load, models::unload,
        plugins::list, plugins::show, plugins::upload, plugins::configure, plugins::remove,
        observe::health, observe::status, observe::info,
    ),
    components(schemas(ErrorBody, OpenAiErrorBody)),
    security((), ("key" = [])),
)]
struct Api;

pub async fn document() -> Json<openapi::OpenApi> {
    let mut api = Api::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("key", bearer);
    for (path, item) in &mut api.paths.paths {
        let schema =
            Ref::from_schema_name(if path.starts_with("/v1/") { "OpenAiErrorBody" } else { "ErrorBody" });
        let failure = ResponseBuilder::new()
            .description("A failure")
            .content("application/json", Content::new(Some(schema)));
        let failure = failure.build();
        for operation in
            [&mut item.get, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), failure.clone().into());
        }
    }
    Json(api)
}
