//! `POST /reload`. The work is done by `bulkhead serve`, which knows the file and the flags.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use utoipa::ToSchema;

use super::app::State;
use super::error::ApiError;

/// Asks for a reload, by sending the channel that its outcome goes to.
pub type ReloadSender = mpsc::Sender<oneshot::Sender<Result<Reloaded, Refusal>>>;

/// What a reload did. Settings are named by their keys in the file.
#[derive(Serialize, ToSchema)]
pub struct Reloaded {
    /// The settings that changed, and now apply.
    pub applied: Vec<String>,
    /// The settings that differ from those that the server started with, and apply only after a restart.
    pub needs_restart: Vec<String>,
    /// The settings in the file that have no effect, because a flag or a variable gives them too.
    pub overridden: Vec<String>,
    /// What does not work yet, such as a pinned model that could not be loaded.
    pub warnings: Vec<String>,
}

/// Why a reload changed nothing.
#[derive(Clone)]
pub enum Refusal {
    NoFile,
    BadFile(String),
}

impl Refusal {
    pub fn message(&self) -> String {
        match self {
            Self::NoFile => {
                "there is no file to reload, since the server was started without --config".into()
            }
            Self::BadFile(cause) => format!("nothing was changed: {cause}"),
        }
    }
}

/// Read the configuration file again, as SIGHUP does. A bad file changes nothing.
#[utoipa::path(post, path = "/reload", tag = "Server", responses((status = OK, body = Reloaded)))]
pub async fn reload(app: State) -> Result<Json<Reloaded>, ApiError> {
    let (reply, outcome) = oneshot::channel();
    // If the message is not sent it is dropped, and then `outcome` fails.
    _ = app.reloads.as_ref().ok_or(Refusal::NoFile)?.send(reply).await;
    let stopping = |_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping");
    Ok(Json(outcome.await.map_err(stopping)??))
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoFile => Self::new(StatusCode::CONFLICT, refusal.message()),
            Refusal::BadFile(_) => Self::malformed(refusal.message()),
        }
    }
}
