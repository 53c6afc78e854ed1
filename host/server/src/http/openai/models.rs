//! The list of models, in OpenAI's shape.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::{Extension, Json};
use bulkhead_engine::ModelStatus;
use futures::{StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::app::{App, State};
use crate::http::caller::{Caller, Role};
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
    /// For a model with an adapter: a name of its base, if the caller may use one.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
    /// For a model with an adapter: the adapter's folder or Hub id. Only an admin gets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    root: Option<String>,
}

/// List every model that the caller may ask for, loaded or not.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", operation_id = "list_model_cards",
    responses((status = OK, body = ModelList)))]
pub async fn list(app: State, Extension(caller): Extension<Caller>) -> Result<Json<ModelList>, ApiError> {
    let models = caller.models(&app.engine)?;
    let cards = stream::iter(&models).then(|model| card(&app, &caller, model, &models));
    Ok(Json(ModelList { object: "list", data: cards.collect().await }))
}

/// Show one model.
#[utoipa::path(get, path = "/v1/models/{name}", tag = "OpenAI", operation_id = "show_model_card",
    params(("name" = String, Path)), responses((status = OK, body = ModelCard)))]
pub async fn show(
    app: State,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    let Path(name) = name?;
    // This comes first, so that a team cannot tell which of the names outside its list exist.
    if !caller.may_use(&name) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, format!("the team may not use the model {name:?}")));
    }
    let models = caller.models(&app.engine)?;
    let Some(model) = models.iter().find(|model| model.name == name) else {
        return Err(ApiError::invalid(
            "model",
            format!("{name:?} does not exist; /v1/models lists the models"),
        )
        .not_found());
    };
    Ok(Json(card(&app, &caller, model, &models).await))
}

/// `models` are all those that the caller may use.
async fn card(app: &App, caller: &Caller, model: &ModelStatus, models: &[ModelStatus]) -> ModelCard {
    let (options, context_length) = (&model.options, app.engine.context_tokens(&model.name).await);
    let is_base = |other: &&ModelStatus| {
        let other = &other.options;
        other.adapter.is_none() && other.source == options.source && other.revision == options.revision
    };
    ModelCard {
        id: model.name.clone(),
        object: "model",
        created: 0,
        owned_by: "bulkhead",
        max_model_len: context_length,
        context_length,
        parent: options
            .adapter
            .as_ref()
            .and_then(|_| models.iter().find(is_base))
            .map(|base| base.name.clone()),
        root: options.adapter.clone().filter(|_| caller.role == Role::Admin),
    }
}
