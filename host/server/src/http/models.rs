//! Managing models.

use std::sync::Arc;

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::{Extension, Json};
use bulkhead_engine::{ModelOptions, ModelStatus};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::app::State;
use super::body::JsonBody;
use super::error::ApiError;
use super::observe::trace::Trace;

type Name = Result<Path<String>, PathRejection>;

/// A model's state and its options.
#[derive(Serialize, ToSchema)]
pub struct Model {
    #[serde(flatten)]
    status: ModelStatus,
    /// The options, in the form that `PUT` takes.
    #[schema(value_type = ModelOptions)]
    options: Arc<ModelOptions>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Which)]
struct ModelName {
    model: String,
}

#[derive(Serialize, ToSchema)]
pub struct Deleted {
    pub deleted: String,
}

/// List the models. The first is the default.
#[utoipa::path(get, path = "/models", tag = "Models", operation_id = "list_models",
    responses((status = OK, body = [Model])))]
pub async fn list(app: State) -> Result<Json<Vec<Model>>, ApiError> {
    Ok(Json(app.engine.status()?.models.into_iter().map(Into::into).collect()))
}

/// Show one model.
#[utoipa::path(get, path = "/models/{name}", tag = "Models", operation_id = "show_model",
    params(("name" = String, Path)), responses((status = OK, body = Model)))]
pub async fn show(app: State, name: Name) -> Result<Json<Model>, ApiError> {
    describe(&app, &name?)
}

/// Add a model or replace its options. Returns when the checkpoint is downloaded and checked.
#[utoipa::path(put, path = "/models/{name}", tag = "Models", operation_id = "add_model",
    params(("name" = String, Path)), request_body = ModelOptions, responses((status = OK, body = Model)))]
pub async fn add(app: State, name: Name, body: JsonBody) -> Result<Json<Model>, ApiError> {
    let name = name?;
    app.engine.add_model(&name, body.parse()?).await?;
    describe(&app, &name)
}

/// Remove a model. Its running requests finish.
#[utoipa::path(delete, path = "/models/{name}", tag = "Models", operation_id = "remove_model",
    params(("name" = String, Path)), responses((status = OK, body = Deleted)))]
pub async fn remove(app: State, name: Name) -> Result<Json<Deleted>, ApiError> {
    let Path(name) = name?;
    app.engine.remove_model(&name).await?;
    Ok(Json(Deleted { deleted: name }))
}

/// Load a model ahead of its requests.
#[utoipa::path(post, path = "/models/load", tag = "Models", request_body = ModelName,
    responses((status = OK, body = Model)))]
pub async fn load(
    app: State,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Json<Model>, ApiError> {
    let ModelName { model } = body.parse()?;
    trace.set_model(&app.engine.model(&model)?.name);
    app.engine.load(&model).await?;
    describe(&app, &model)
}

/// Let a model's running requests finish, then free its memory.
#[utoipa::path(post, path = "/models/unload", tag = "Models", request_body = ModelName,
    responses((status = OK, body = Model)))]
pub async fn unload(
    app: State,
    Extension(trace): Extension<Trace>,
    body: JsonBody,
) -> Result<Json<Model>, ApiError> {
    let ModelName { model } = body.parse()?;
    trace.set_model(&app.engine.model(&model)?.name);
    app.engine.unload(&model).await?;
    describe(&app, &model)
}

/// Answers a `PUT` to `/models/load` or `/models/unload`, which would otherwise get an unhelpful 405.
pub async fn reserved() -> ApiError {
    ApiError::invalid("name", "must not be `load` or `unload`, which are reserved")
}

fn describe(app: &State, name: &str) -> Result<Json<Model>, ApiError> {
    Ok(Json(app.engine.model(name)?.into()))
}

impl From<ModelStatus> for Model {
    fn from(status: ModelStatus) -> Self {
        Self { options: status.options.clone(), status }
    }
}
