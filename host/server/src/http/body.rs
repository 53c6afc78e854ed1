//! Reads request bodies within their limits, and charges them to the budget.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use bulkhead_engine::Reservation;
use bulkhead_engine::unstable::replace_lone_surrogates;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;
use serde_json::value::RawValue;

use super::app::App;
use super::caller::Caller;
use super::error::ApiError;
use super::integers::Field;
use crate::type_errors::{Syntax, reword};

/// The most memory that one parsed JSON value takes, apart from its text. `[0,0,0]` is far larger parsed
/// than sent.
const NODE_BYTES: usize = 160;
/// A longer body takes long enough to parse that other requests should move to another thread.
const INLINE_PARSE_BYTES: usize = 128 << 10;

/// A JSON body, whatever its content type says.
pub struct JsonBody {
    bytes: Vec<u8>,
    /// Covers the bytes, and also the values that are parsed from them.
    reservation: Reservation,
}

impl FromRequest<Arc<App>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let team = request.extensions().get::<Caller>().and_then(|caller| caller.team.clone());
        let mut chunks = Chunks::new(request, app.limits.body_bytes, "body", app)?;
        let transfer = app.transfers.begin(Vec::new());
        while let Some(chunk) = chunks.next().await? {
            transfer.append(&chunk)?;
        }
        let bytes = transfer.into_bytes()?;
        let mut body =
            Self { reservation: app.engine.reserve_intake_for(team.as_deref(), bytes.len())?, bytes };
        let (nodes, depth) = body.with_text(measure);
        if depth > app.limits.json_depth {
            let limit = app.limits.json_depth;
            return Err(ApiError::malformed(format!(
                "the body nests {depth} levels deep, and the limit is {limit}"
            )));
        }
        body.reservation.grow(body.bytes.len() + nodes * NODE_BYTES)?;
        if let Some(rewritten) = body.with_text(|text| replace_lone_surrogates(str::from_utf8(text).ok()?)) {
            body.bytes = rewritten.into_bytes();
        }
        Ok(body)
    }
}

impl JsonBody {
    /// Reads the fields that `T` has. The body must be an object, and a field that is null is absent.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        self.with_text(|text| {
            let fields = fields(text)?.into_iter().map(|(name, value)| (name, Field(value)));
            serde_path_to_error::deserialize(MapDeserializer::new(fields)).map_err(wrong_field)
        })
    }

    /// Refuses the first field that is not one of `known`.
    pub fn allow_only(&self, known: &[&str]) -> Result<(), ApiError> {
        match self.with_text(|text| {
            fields(text).map(|fields| fields.into_keys().find(|name| !known.contains(&name.as_str())))
        })? {
            Some(name) => {
                Err(ApiError::invalid(&name, format!("is not a field here; they are {}", known.join(", "))))
            }
            None => Ok(()),
        }
    }

    /// Parses the body as any JSON value.
    pub fn value(&self) -> Result<Value, ApiError> {
        self.with_text(|text| serde_json::from_slice(text).map_err(not_json))
    }

    /// Frees the body's text. Keep the reservation for as long as the values that were parsed from the body.
    pub fn into_reservation(self) -> Reservation {
        self.reservation
    }

    fn text(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes)
    }

    /// Runs `parse` on the text, without holding up a worker of the runtime if the text is long.
    fn with_text<T>(&self, parse: impl FnOnce(&[u8]) -> T) -> T {
        if self.bytes.len() <= INLINE_PARSE_BYTES {
            parse(self.text())
        } else {
            tokio::task::block_in_place(|| parse(self.text()))
        }
    }
}

fn fields(text: &[u8]) -> Result<BTreeMap<String, &RawValue>, ApiError> {
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(ApiError::malformed("the body must be a JSON object in UTF-8"));
    }
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(text).map_err(not_json)?;
    fields.retain(|_, value| value.get() != "null");
    Ok(fields)
}

fn wrong_field(error: serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let (path, problem) = (error.path().to_string(), error.into_inner().to_string());
    // Drop serde's line and column, which count from the start of the field and not of the body.
    let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(problem, _)| problem);
    let problem = reword(problem, Syntax::Json);
    if path == "." {
        ApiError::malformed(problem)
    } else if let Some(rest) = problem.strip_prefix(&format!("`{path}` ")) {
        ApiError::invalid(&path, rest.to_owned())
    } else {
        ApiError::invalid(&path, format!("is wrong: {problem}"))
    }
}

fn not_json(error: serde_json::Error) -> ApiError {
    ApiError::malformed(format!("the body is not valid JSON: {error}"))
}

/// Returns an upper bound on the number of values in JSON text, and the depth of their nesting.
fn measure(text: &[u8]) -> (usize, usize) {
    let (mut nodes, mut depth, mut deepest) = (1, 0usize, 0);
    let (mut in_string, mut escaped) = (false, false);
    for &byte in text {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' => nodes += 1,
            b'[' | b'{' => {
                // A container allocates capacity for a few values from the start.
                nodes += 3;
                depth += 1;
                deepest = deepest.max(depth);
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    (nodes, deepest)
}

/// Reads a body in chunks, within limits on its size and on how long it may stall.
pub struct Chunks {
    stream: BodyDataStream,
    received_bytes: u64,
    limit_bytes: u64,
    limit_name: &'static str,
    stall: Duration,
}

impl Chunks {
    pub fn new(
        request: Request,
        limit_bytes: u64,
        limit_name: &'static str,
        app: &App,
    ) -> Result<Self, ApiError> {
        let declared_bytes = request.body().size_hint().lower();
        let stream = request.into_body().into_data_stream();
        let chunks =
            Self { stream, received_bytes: 0, limit_bytes, limit_name, stall: app.config.limits.stall };
        chunks.check(declared_bytes, "").map(|()| chunks)
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let Ok(chunk) = tokio::time::timeout(self.stall, self.stream.next()).await else {
            let message = format!("no more of the body came for {}", humantime::format_duration(self.stall));
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        };
        let chunk =
            chunk.transpose().map_err(|error| ApiError::malformed(format!("the body broke off: {error}")))?;
        self.received_bytes += chunk.as_ref().map_or(0, Bytes::len) as u64;
        self.check(self.received_bytes, "at least ").map(|()| chunk)
    }

    fn check(&self, bytes: u64, qualifier: &str) -> Result<(), ApiError> {
        let Self { limit_bytes, limit_name, .. } = self;
        if bytes > *limit_bytes {
            let message = format!(
                "the body has {qualifier}{bytes} bytes, and the `{limit_name}` limit is {limit_bytes}"
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn brackets_in_strings_are_text() {
        assert_eq!(super::measure(br#"{"a[\"[,": [1, [], "\\"], "b": "}}"}"#), (13, 3));
    }
}
