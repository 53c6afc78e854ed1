//! The list of models, in OpenAI's shape.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use futures::{StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::app::{App, State};
use crate::http::error::ApiError;

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    /// Always 0, since the time is not recorded.
    created: u64,
    owned_by: &'static str,
    /// The longest prompt and reply together. Null for a router, and until the model is downloaded.
    max_model_len: Option<usize>,
    /// The same as `max_model_len`. That is vLLM's name for the length, and this is OpenRouter's.
    context_length: Option<usize>,
}

/// List every model that a request may ask for, loaded or not.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_model_cards",
    responses((status = OK, body = ModelList)))]
pub async fn list(app: State) -> Result<Json<ModelList>, ApiError> {
    let cards = stream::iter(app.engine.status()?.models).then(|model| card(&app, model.name));
    Ok(Json(ModelList { object: "list", data: cards.collect().await }))
}

/// Show one model.
#[utoipa::path(get, path = "/v1/models/{name}", tag = "OpenAI", operation_id = "show_model_card",
    params(("name" = String, Path)), responses((status = OK, body = ModelCard)))]
pub async fn show(
    app: State,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    Ok(Json(card(&app, app.engine.model(&name?)?.name).await))
}

async fn card(app: &App, id: String) -> ModelCard {
    let context_length = app.engine.context_tokens(&id).await;
    ModelCard {
        id,
        object: "model",
        created: 0,
        owned_by: "bulkhead",
        max_model_len: context_length,
        context_length,
    }
}
