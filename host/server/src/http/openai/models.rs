//! The list of models, in OpenAI's shape.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use bulkhead_engine::ModelStatus;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::app::State;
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
}

/// List every model that a request may ask for, loaded or not.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_model_cards",
    responses((status = OK, body = ModelList)))]
pub async fn list(app: State) -> Result<Json<ModelList>, ApiError> {
    Ok(Json(ModelList { object: "list", data: app.engine.status()?.models.into_iter().map(card).collect() }))
}

/// Show one model.
#[utoipa::path(get, path = "/v1/models/{name}", tag = "OpenAI", operation_id = "show_model_card",
    params(("name" = String, Path)), responses((status = OK, body = ModelCard)))]
pub async fn show(
    app: State,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    Ok(Json(card(app.engine.model(&name?)?)))
}

fn card(model: ModelStatus) -> ModelCard {
    ModelCard { id: model.name, object: "model", created: 0, owned_by: "bulkhead" }
}
