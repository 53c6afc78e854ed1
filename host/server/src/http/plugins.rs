//! Managing plugins.

mod upload;

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Extension, Json};
use bulkhead_engine::{PluginChange, PluginInfo, PluginLimits};
use serde::Deserialize;
use utoipa::IntoParams;

use self::upload::{Upload, UploadForm};
use super::app::{App, State};
use super::body::JsonBody;
use super::caller::{Caller, Role};
use super::error::ApiError;
use super::models::Deleted;
use crate::units::read_size;

/// Extracts the plugin's name from the path, and refuses a caller who may not manage that plugin.
pub struct ManagedPlugin(String);

impl FromRequestParts<Arc<App>> for ManagedPlugin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let Path(name) = Path::<String>::from_request_parts(parts, app).await?;
        parts.extensions.get::<Role>().unwrap_or(&Role::User).check_manages_plugin(&name)?;
        Ok(Self(name))
    }
}

/// A plugin's own limits, which may not exceed the server's.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UploadOptions {
    /// An instance's memory beyond its snapshot, such as `8MiB`.
    #[serde(default, deserialize_with = "read_size")]
    #[param(value_type = Option<String>)]
    memory: Option<u64>,
    /// CPU time of `start`, `plan`, `render` or `route`.
    start_ms: Option<u64>,
    /// CPU time of one `step`, `feed` or `finish`.
    step_ms: Option<u64>,
}

/// Upload a component, or a core module that carries its WIT world, alone or together with its config.
#[utoipa::path(put, path = "/plugins/{name}", tag = "Plugins", params(("name" = String, Path), UploadOptions),
    request_body(content((String = "application/octet-stream"), (UploadForm = "multipart/form-data"))),
    responses(
        (status = OK, body = PluginInfo),
        (status = ACCEPTED, body = PluginInfo, description = "The code waits for its config. Only the \
            `plugin push` of release 0.1.0 gets this."),
    ))]
pub async fn upload(
    app: State,
    Extension(caller): Extension<Caller>,
    ManagedPlugin(name): ManagedPlugin,
    options: Result<Query<UploadOptions>, QueryRejection>,
    request: Request,
) -> Result<(StatusCode, Json<PluginInfo>), ApiError> {
    let Query(UploadOptions { memory, start_ms, step_ms }) = options?;
    let mut limits = PluginLimits::default();
    (limits.memory_bytes, limits.start_ms, limits.step_ms) = (memory, start_ms, step_ms);
    let _permit = app.uploads.try_acquire().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many uploads are under way; try again shortly")
    })?;

    let may_send_config_next = is_released_cli(request.headers());
    let Upload { code, config } = Upload::receive(request, &app).await?;
    let change = match config.as_ref().map(|(config, _reservation)| config) {
        None if may_send_config_next => PluginChange::UploadBeforeConfig { file: &code, limits },
        config => PluginChange::Upload { file: &code, limits, config },
    };
    let plugin = app.engine.change_plugin(&name, change, caller.team.as_deref()).await?;
    Ok((if plugin.pending.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(plugin)))
}

/// The `plugin push` of release 0.1.0 sends the config second, and only if the code was accepted. Refusing
/// its code for the old config would leave it no way to upgrade. It can be told only by its bare headers.
fn is_released_cli(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|accept| accept == "*/*")
        && !headers.contains_key(header::USER_AGENT)
        && !headers.contains_key(header::CONTENT_TYPE)
}

/// Set the JSON that a plugin's `init` is given.
#[utoipa::path(put, path = "/plugins/{name}/config", tag = "Plugins", params(("name" = String, Path)),
    request_body = Value, responses((status = OK, body = PluginInfo)))]
pub async fn configure(
    app: State,
    Extension(caller): Extension<Caller>,
    ManagedPlugin(name): ManagedPlugin,
    body: JsonBody,
) -> Result<Json<PluginInfo>, ApiError> {
    let config = body.value()?;
    Ok(Json(app.engine.change_plugin(&name, PluginChange::Configure(&config), caller.team.as_deref()).await?))
}

/// Go back to the code, config and limits that a plugin had before its last change.
#[utoipa::path(post, path = "/plugins/{name}/rollback", tag = "Plugins", operation_id = "roll_back_plugin",
    params(("name" = String, Path)), responses((status = OK, body = PluginInfo)))]
pub async fn roll_back(
    app: State,
    Extension(caller): Extension<Caller>,
    ManagedPlugin(name): ManagedPlugin,
) -> Result<Json<PluginInfo>, ApiError> {
    Ok(Json(app.engine.change_plugin(&name, PluginChange::RollBack, caller.team.as_deref()).await?))
}

/// The built-in plugins, and those that the caller may manage.
#[utoipa::path(get, path = "/plugins", tag = "Plugins", operation_id = "list_plugins",
    responses((status = OK, body = [PluginInfo])))]
pub async fn list(app: State, Extension(role): Extension<Role>) -> Result<Json<Vec<PluginInfo>>, ApiError> {
    if role == Role::User {
        let message = "managing plugins needs the key given as --admin-key, or a team's key";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let mut plugins = app.engine.plugins()?;
    plugins.retain(|plugin| plugin.builtin || role.manages_plugin(&plugin.name));
    if role.team().is_some() {
        // A built-in's totals would tell one team about the requests of the others.
        for PluginInfo { totals, .. } in plugins.iter_mut().filter(|plugin| plugin.builtin) {
            (totals.instances, totals.cpu_ms, totals.peak_bytes) = (0, 0.0, 0);
            totals.failures.values_mut().for_each(|count| *count = 0);
        }
    }
    Ok(Json(plugins))
}

/// One plugin, as `NAME` or `NAME@sha256:DIGEST`.
#[utoipa::path(get, path = "/plugins/{name}", tag = "Plugins", operation_id = "show_plugin",
    params(("name" = String, Path)), responses((status = OK, body = PluginInfo)))]
pub async fn show(app: State, ManagedPlugin(name): ManagedPlugin) -> Result<Json<PluginInfo>, ApiError> {
    Ok(Json(app.engine.plugin(&name)?))
}

/// Remove a plugin, or one old version of it.
#[utoipa::path(delete, path = "/plugins/{name}", tag = "Plugins", operation_id = "remove_plugin",
    params(("name" = String, Path)), responses((status = OK, body = Deleted)))]
pub async fn remove(app: State, ManagedPlugin(name): ManagedPlugin) -> Result<Json<Deleted>, ApiError> {
    app.access().check_removable(&name)?;
    app.engine.remove_plugin(&name).await?;
    Ok(Json(Deleted { deleted: name }))
}
