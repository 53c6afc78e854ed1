//! Receives a plugin: its code alone, or a form with the code and its config.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::multipart::MultipartError;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use bulkhead_engine::Reservation;
use futures::channel::mpsc;
use futures::{SinkExt, Stream, StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;
use utoipa::ToSchema;

use crate::http::app::App;
use crate::http::body::{Chunks, JsonBody};
use crate::http::error::ApiError;

/// The form's parser keeps all that it is given until it finds a part's data, outside the memory budget.
/// This is many of the chunks that a connection delivers.
const MAX_UNPARSED_BYTES: usize = 1 << 20;

/// A plugin's code and config, which become current together.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form")]
pub struct UploadForm {
    #[schema(value_type = String, format = Binary)]
    code: Vec<u8>,
    /// JSON for the plugin's `init`. Without it, the name keeps its config.
    config: Option<Value>,
}

pub struct Upload {
    /// The code goes straight to disk, so that it takes nothing from the memory budget.
    pub code: TempPath,
    pub config: Option<(Value, Reservation)>,
}

impl Upload {
    pub async fn receive(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let content_type = request.headers().get(header::CONTENT_TYPE);
        let is_form = content_type
            .is_some_and(|it| it.as_bytes().to_ascii_lowercase().starts_with(b"multipart/form-data"));
        let (head, body) = request.into_parts();
        let limit_bytes = app.config.limits.plugin_upload_bytes;
        let chunks = Chunks::new(Request::from_parts(head.clone(), body), limit_bytes, "plugin_upload", app)?;
        let chunks = stream::try_unfold(chunks, async |mut chunks| {
            Ok::<_, ApiError>(chunks.next().await?.map(|chunk| (chunk, chunks)))
        });
        if !is_form {
            return Ok(Self { code: spool(chunks).await?, config: None });
        }

        // The parser is fed through a channel, so that a stalled or oversized body keeps its own error.
        let (mut sender, receiver) = mpsc::channel(0);
        let unparsed_bytes = &AtomicUsize::new(0);
        let feed = async move {
            let mut chunks = std::pin::pin!(chunks);
            while let Some(chunk) = chunks.try_next().await? {
                if unparsed_bytes.fetch_add(chunk.len(), Ordering::Relaxed) + chunk.len() > MAX_UNPARSED_BYTES
                {
                    return Err(not_a_form(format!("no part begins within {MAX_UNPARSED_BYTES} bytes")));
                }
                if sender.send(Ok::<_, Infallible>(chunk)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let parse = Self::parse_form(head, Body::from_stream(receiver), unparsed_bytes, app);
        Ok(futures::future::try_join(feed, parse).await?.1)
    }

    async fn parse_form(
        head: Parts,
        body: Body,
        unparsed_bytes: &AtomicUsize,
        app: &Arc<App>,
    ) -> Result<Self, ApiError> {
        let mut request = Request::from_parts(head.clone(), body);
        DefaultBodyLimit::disable().apply(&mut request);
        let form = Multipart::from_request(request, app).await;
        let mut form = form.map_err(|rejection| not_a_form(rejection.body_text()))?;
        let broken = |error: MultipartError| not_a_form(error.body_text());

        let (mut code, mut config) = (None, None);
        while let Some(part) = form.next_field().await.map_err(broken)? {
            let (name, has_blank_file_name) =
                (part.name().unwrap_or_default().to_owned(), part.file_name() == Some(""));
            let data = part.map_err(broken).inspect(|_| unparsed_bytes.store(0, Ordering::Relaxed));
            match name.as_str() {
                "code" if code.is_none() => code = Some(spool(data).await?),
                "config" if config.is_none() => {
                    let json = collect_config(data, app).await?;
                    // This is how a browser sends a file input that was left empty.
                    if !(has_blank_file_name && json.is_empty()) {
                        let parsed = parse_config(Request::from_parts(head.clone(), json.into()), app).await;
                        config =
                            Some(parsed.map_err(|error| error.with_note("That is in the part `config`"))?);
                    }
                }
                "code" | "config" => return Err(ApiError::invalid(&name, "is in the form twice")),
                _ => {
                    return Err(ApiError::invalid(&name, "is not a part here; they are `code` and `config`"));
                }
            }
        }
        let problem = "is missing from the form; to change only the config, PUT it to /plugins/{name}/config";
        Ok(Self { code: code.ok_or_else(|| ApiError::invalid("code", problem))?, config })
    }
}

async fn collect_config(
    chunks: impl Stream<Item = Result<Bytes, ApiError>>,
    app: &App,
) -> Result<Vec<u8>, ApiError> {
    let (transfer, mut chunks, mut bytes) = (app.transfers.begin(Vec::new()), std::pin::pin!(chunks), 0);
    while let Some(chunk) = chunks.try_next().await? {
        bytes += chunk.len() as u64;
        if bytes > app.limits.body_bytes {
            let message = format!("the part `config` is over the `body` limit of {}", app.limits.body_bytes);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        transfer.append(&chunk)?;
    }
    transfer.into_bytes()
}

/// Reads a config within the same limits as one that is a whole body.
async fn parse_config(request: Request, app: &Arc<App>) -> Result<(Value, Reservation), ApiError> {
    let body = JsonBody::from_request(request, app).await?;
    Ok((body.value()?, body.into_reservation()))
}

async fn spool(chunks: impl Stream<Item = Result<Bytes, ApiError>>) -> Result<TempPath, ApiError> {
    let cannot_spool = |error: io::Error| {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot keep the upload: {error}"))
    };
    let (file, path) = NamedTempFile::new().map_err(cannot_spool)?.into_parts();
    let (mut file, mut chunks) = (tokio::fs::File::from_std(file), std::pin::pin!(chunks));
    while let Some(chunk) = chunks.try_next().await? {
        file.write_all(&chunk).await.map_err(cannot_spool)?;
    }
    file.flush().await.map_err(cannot_spool)?;
    Ok(path)
}

fn not_a_form(cause: String) -> ApiError {
    ApiError::malformed(format!("the body is not valid multipart/form-data: {cause}"))
}
