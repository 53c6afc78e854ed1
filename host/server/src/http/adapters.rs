//! vLLM's routes for adapters. An adapter is a model name here, so they add and remove a name.

use axum::http::StatusCode;
use bulkhead_engine::Error;
use serde::Deserialize;
use utoipa::ToSchema;

use super::app::State;
use super::body::JsonBody;
use super::error::ApiError;

#[derive(Deserialize, ToSchema)]
struct LoadAdapter {
    /// What requests will give as their `model`.
    lora_name: String,
    /// A PEFT folder on the server's machine, or a Hub id.
    lora_path: String,
    /// Replace the adapter that has this name.
    #[serde(default)]
    load_inplace: bool,
}

#[derive(Deserialize, ToSchema)]
struct UnloadAdapter {
    lora_name: String,
}

/// Serve an adapter on the model that it was trained on. Returns when the adapter is downloaded and checked.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Models", operation_id = "load_lora_adapter",
    request_body = LoadAdapter, responses((status = OK, body = String)))]
pub async fn load(app: State, body: JsonBody) -> Result<String, ApiError> {
    let LoadAdapter { lora_name, lora_path, load_inplace } = body.parse()?;
    let options = match app.engine.model(&lora_name).map(|model| model.options) {
        Err(_) => app.engine.options_for_adapter(&lora_path).await.map_err(renamed)?,
        Ok(options) if options.adapter.is_none() => {
            return Err(ApiError::invalid("lora_name", "is the name of a model; choose another"));
        }
        Ok(options) if load_inplace => {
            let mut options = (*options).clone();
            options.adapter = Some(lora_path);
            options
        }
        Ok(_) => {
            let problem = "names an adapter that has already been loaded; set `load_inplace` to replace it";
            return Err(ApiError::invalid("lora_name", problem));
        }
    };
    app.engine.add_model(&lora_name, options).await.map_err(renamed)?;
    Ok(format!("Success: LoRA adapter '{lora_name}' added successfully."))
}

/// Remove an adapter's name. Its running requests finish.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Models", operation_id = "unload_lora_adapter",
    request_body = UnloadAdapter, responses((status = OK, body = String)))]
pub async fn unload(app: State, body: JsonBody) -> Result<String, ApiError> {
    let UnloadAdapter { lora_name } = body.parse()?;
    if !app.engine.model(&lora_name).is_ok_and(|model| model.options.adapter.is_some()) {
        return Err(ApiError::new(StatusCode::NOT_FOUND, format!("there is no adapter {lora_name:?}")));
    }
    app.engine.remove_model(&lora_name).await?;
    Ok(format!("Success: LoRA adapter '{lora_name}' removed successfully."))
}

fn renamed(error: Error) -> ApiError {
    ApiError::from(error).renamed(&[("name", "lora_name"), ("adapter", "lora_path")])
}
